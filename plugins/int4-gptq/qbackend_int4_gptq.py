"""4-bit GPTQ. The solver, the kernels and the GPTQ format all go by the weight's spec, so only the grid is new."""

from qbackend import Int8GPTQ
from qbackend.plugin import Quantizer, hookimpl

qbackend_api = 1


class Int4GPTQ(Int8GPTQ):
    """GPTQ on a symmetric 4-bit grid."""

    name = "int4-gptq"
    aliases = ("int4",)
    bits = 4


@hookimpl
def qbackend_quantizers() -> list[Quantizer]:
    """Offer the quantizer."""
    return [Int4GPTQ()]
