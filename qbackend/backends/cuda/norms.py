"""Launches the norm kernel, and turns a `Norm` into the arguments that kernels take."""

from torch import Tensor

from qbackend.backends.cuda.launch import launch, next_power_of_2
from qbackend.backends.cuda.programs import rowwise
from qbackend.plugin import Norm


def rms_arguments(norm: Norm | None) -> tuple[Tensor | None, float | None, float | None]:
    """The weight, its offset and the epsilon. An epsilon of None tells a kernel that there is no norm."""
    if norm is None:
        return None, None, None
    return norm.weight, float(norm.weight_offset), float(norm.eps)


def normalize(
    x: Tensor,
    norm: Norm | None,
    stream: Tensor | None = None,
    branch_scale: float = 1.0,
    output_scale: Tensor | None = None,
    *,
    overlap: bool,
) -> Tensor:
    """`norm(x)`, or with a stream, `(stream + branch_scale * norm(x)) * output_scale`. Rows of `x` may be strided."""
    num_tokens, width = x.shape
    stride = x.stride(0)
    # Triton orders a sum by whether 16 divides the stride, which must not differ between one token and several.
    if width % 16 or stride % 16:
        x = x.contiguous()
        stride = width
    out = x.new_empty((num_tokens, width))
    bias = None if norm is None else norm.bias
    block = next_power_of_2(width)
    launch(
        rowwise.norm, (num_tokens,),
        x, stride, *rms_arguments(norm), bias, stream, float(branch_scale), output_scale, out,
        WIDTH=width, CENTERED=norm is not None and norm.centered, BLOCK=block, OVERLAP=overlap,
        num_warps=max(1, min(8, block // 512)),
    )  # fmt: skip
    return out
