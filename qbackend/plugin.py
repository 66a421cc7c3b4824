"""Everything that a plugin may import. The built-in plugins use nothing else.

A plugin is a module with `qbackend_api = 1` and hooks, marked with `hookimpl`, that return its `Quantizer`,
`Kernel`, `Backend` or `Format` objects. `qbackend/backends/portable.py` is a whole one.
"""

from qbackend.core.backend import Backend, DeviceInfo
from qbackend.core.bitsandbytes_scales import BitsAndBytesScales
from qbackend.core.dequantizing import DequantizingKernel
from qbackend.core.expert_cache import SCORE_DECAY, SCORE_GAIN, ExpertCache, ExpertFetcher
from qbackend.core.format import SCALE_DTYPES, Config, Format, LayerTensors, StoredWeight, Written
from qbackend.core.fused_ops import Operations, Projections, SharedOutput, TokenBatch
from qbackend.core.kernel import Kernel, Packed, Stack
from qbackend.core.kv_cache import KVCache
from qbackend.core.model_spec import (
    MLP,
    Activation,
    Adapter,
    Attention,
    Clamp,
    Convolution,
    DenseLinear,
    ExpertGroups,
    GatedDeltaNet,
    Latent,
    Linear,
    MoE,
    Norm,
    PackedEmbedding,
    PackedLinear,
    PerLayerInput,
    Rotary,
    ShortConvolution,
    Sublayer,
)
from qbackend.core.packing import centred, pack_codes, pack_fields, uncentred, unpack_codes, unpack_fields
from qbackend.core.quantizer import Quantizer
from qbackend.core.registry import hookimpl
from qbackend.core.rounding import Hessian, block_absmax, round_weight
from qbackend.core.scale_search import refit_scales, search_scales
from qbackend.core.scales import ScaleSpec
from qbackend.core.weights import (
    E2M1_VALUES,
    E4M3_MAX,
    NF4_VALUES,
    WEIGHT_FEATURES,
    QuantizedWeight,
    WeightSpec,
    ceil_div,
    code_values,
    input_scales,
)
from qbackend.errors import BackendUnavailableError, CheckpointError, OptionError, first_line
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.portable_ops import PortableOperations
from qbackend.utils.progress import working

__all__ = [
    "E2M1_VALUES",
    "E4M3_MAX",
    "MLP",
    "NF4_VALUES",
    "SCALE_DTYPES",
    "SCORE_DECAY",
    "SCORE_GAIN",
    "WEIGHT_FEATURES",
    "Activation",
    "Adapter",
    "Attention",
    "Backend",
    "BackendUnavailableError",
    "BitsAndBytesScales",
    "CheckpointError",
    "Clamp",
    "Config",
    "Convolution",
    "DenseLinear",
    "DequantizingKernel",
    "DeviceInfo",
    "ExpertCache",
    "ExpertFetcher",
    "ExpertGroups",
    "Format",
    "GatedDeltaNet",
    "Hessian",
    "KVCache",
    "Kernel",
    "Latent",
    "LayerTensors",
    "Linear",
    "MoE",
    "Norm",
    "Operations",
    "OptionError",
    "Packed",
    "PackedEmbedding",
    "PackedLinear",
    "PerLayerInput",
    "PortableOperations",
    "Projections",
    "QuantizedLinear",
    "QuantizedWeight",
    "Quantizer",
    "Rotary",
    "ScaleSpec",
    "SharedOutput",
    "ShortConvolution",
    "Stack",
    "StoredWeight",
    "Sublayer",
    "TokenBatch",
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


def __getattr__(name: str) -> type:
    """A plugin with operations for qbackend 0.1 still imports, so it keeps its kernels and is told of the change."""
    if name in ("Block", "Decoder", "Routed", "Rows"):
        return object
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
