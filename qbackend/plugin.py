"""Everything that a plugin may import. The built-in plugins use nothing else.

A plugin is a module with `qbackend_api = 1` and hooks, marked with `hookimpl`, that return its `Quantizer`,
`Kernel`, `Backend` or `Format` objects. `qbackend/backends/portable.py` is a whole one in a few lines.
"""

from qbackend.core.backend import Backend, DeviceInfo
from qbackend.core.bitsandbytes_scales import BitsAndBytesScales
from qbackend.core.format import SCALE_DTYPES, Config, Format, LayerTensors, StoredWeight, Written
from qbackend.core.fused_ops import Activation, Attention, Block, Decoder, Norm, Operations, Routed, Rows
from qbackend.core.kernel import Kernel, Packed, Stack
from qbackend.core.packing import centred, pack_codes, pack_fields, uncentred, unpack_codes, unpack_fields
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import hookimpl
from qbackend.core.rounding import Hessian, block_absmax, round_weight
from qbackend.core.scale_search import refit_scales, search_scales
from qbackend.core.weights import E4M3_MAX, NF4_VALUES, QuantizedWeight, WeightSpec, ceil_div, code_values, input_scales
from qbackend.errors import BackendUnavailableError, CheckpointError, OptionError, first_line
from qbackend.nn.linear import QuantizedLinear
from qbackend.utils.progress import working

__all__ = [
    "E4M3_MAX",
    "NF4_VALUES",
    "SCALE_DTYPES",
    "Activation",
    "Attention",
    "Backend",
    "BackendUnavailableError",
    "BitsAndBytesScales",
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
