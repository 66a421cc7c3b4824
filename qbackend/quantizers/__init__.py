"""The built-in quantizers."""

from qbackend.plugin import Quantizer, hookimpl
from qbackend.quantizers.fp8 import FP8
from qbackend.quantizers.gptq import Int8GPTQ
from qbackend.quantizers.nf4 import NF4

qbackend_api = 1

__all__ = ["FP8", "NF4", "Int8GPTQ"]


@hookimpl
def qbackend_quantizers() -> list[Quantizer]:
    return [NF4(), Int8GPTQ(), FP8()]
