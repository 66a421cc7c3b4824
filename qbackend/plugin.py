"""Everything that a plugin may import. The built-in plugins use nothing else."""

from qbackend.contract import Backend, Config, DeviceInfo, Format, Kernel, Packed, Quantizer, Stack, Written
from qbackend.decoding.operations import Activation, Attention, Block, Decoder, Norm, Operations, Routed, Rows
from qbackend.errors import BackendUnavailableError, CheckpointError, OptionError, first_line
from qbackend.fields import centred, pack_fields, uncentred, unpack_fields
from qbackend.fitting import refit_scales, search_scales
from qbackend.layer import QuantizedLinear
from qbackend.progress import working
from qbackend.registry import hookimpl
from qbackend.rounding import Hessian, block_absmax, round_weight
from qbackend.stored import SCALE_DTYPES, LayerTensors, StoredWeight
from qbackend.weights import (
    E4M3_MAX,
    NF4_VALUES,
    QuantizedWeight,
    WeightSpec,
    ceil_div,
    code_values,
    input_scales,
    pack_codes,
    unpack_codes,
)

__all__ = [
    "E4M3_MAX",
    "NF4_VALUES",
    "SCALE_DTYPES",
    "Activation",
    "Attention",
    "Backend",
    "BackendUnavailableError",
    "Block",
    "CheckpointError",
    "Config",
    "Decoder",
    "DeviceInfo",
    "Format",
    "Hessian",
    "Kernel",
    "LayerTensors",
    "Norm",
    "Operations",
    "OptionError",
    "Packed",
    "QuantizedLinear",
    "QuantizedWeight",
    "Quantizer",
    "Routed",
    "Rows",
    "Stack",
    "StoredWeight",
    "WeightSpec",
    "Written",
    "block_absmax",
    "ceil_div",
    "centred",
    "code_values",
    "first_line",
    "hookimpl",
    "input_scales",
    "pack_codes",
    "pack_fields",
    "refit_scales",
    "round_weight",
    "search_scales",
    "uncentred",
    "unpack_codes",
    "unpack_fields",
    "working",
]
