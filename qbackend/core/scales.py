"""How the scale or the offset of each block of a weight is stored, and the reference that turns it into float32."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

FLOAT_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

ScaleValues = Literal["float32", "float16", "bfloat16", "int8", "e4m3", "e8m0"] | tuple[float, ...]


@dataclass(frozen=True)
class ScaleSpec:
    """The encoding of a weight's scales, or of its offsets. Each is `value * super_scale + constant`, in float32.

    Attributes:
        values: What is stored for each block. It is a float or an `"int8"` of that dtype, or else a uint8 code:
            `"e4m3"` reads it as `float8_e4m3fn`, `"e8m0"` as `2**(code - 127)`, and a tuple is a lookup table.
        super_block: How many columns of a row share a super-scale, if there are any. Only 8-bit values have them.
        super_dtype: The dtype of the super-scales.
        divides: Whether values are divided by their super-scale, and not multiplied.
        flat: Whether super-blocks run over the flattened weight and a constant is added, as in bitsandbytes.
    """

    values: ScaleValues = "float32"
    super_block: int | None = None
    super_dtype: Literal["float32", "float16"] = "float32"
    divides: bool = False
    flat: bool = False

    def __post_init__(self) -> None:
        if self.is_8_bit and len(scale_values(self.values)) != 256:
            raise ValueError("a table of scales must have 256 entries")
        if self.super_block is None:
            if self.divides or self.flat or self.super_dtype != "float32":
                raise ValueError("scales without super-blocks have no super-scales to describe")
        elif self.super_block < 1 or not self.is_8_bit:
            raise ValueError("super-blocks must have a positive size, and hold 8-bit scales")
        if self.super_dtype not in ("float32", "float16"):
            raise ValueError(f"super-scales must be float32 or float16, not {self.super_dtype!r}")

    @property
    def is_8_bit(self) -> bool:
        return not isinstance(self.values, str) or self.values not in FLOAT_DTYPES

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of what is stored for each block."""
        if not self.is_8_bit:
            return FLOAT_DTYPES[str(self.values)]
        return torch.int8 if self.values == "int8" else torch.uint8

    @property
    def features(self) -> frozenset[str]:
        """What a kernel must declare to be given such scales."""
        if self.flat:
            return frozenset({"8-bit scales", "flat super-blocks"})
        if self.is_8_bit:
            return frozenset({"8-bit scales"})
        return frozenset() if self.values == "float32" else frozenset({"16-bit scales"})

    def table(self, device: torch.device | str = "cpu") -> Tensor:
        """The float32 value of each byte, for 8-bit scales."""
        return torch.tensor(scale_values(self.values), dtype=torch.float32, device=device)

    def decode(self, stored: Tensor, super_scales: Tensor | None = None) -> Tensor:
        """The float32 values of stored scales, under super-scales that broadcast to them. It adds no constant."""
        values = _device_table(self.values, stored.device)[stored.int()] if stored.dtype == torch.uint8 else stored
        if super_scales is None:
            return values.float()
        return values.float() / super_scales.float() if self.divides else values.float() * super_scales.float()


FLOAT32_SCALES = ScaleSpec()


@cache
def scale_values(values: ScaleValues) -> tuple[float, ...]:
    """The number that each byte stands for, in the order of the bytes."""
    every_byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    if values == "int8":
        return tuple(every_byte.view(torch.int8).float().tolist())
    if values == "e4m3":
        return tuple(every_byte.view(torch.float8_e4m3fn).float().tolist())
    if values == "e8m0":
        return (*(2.0 ** (code - 127) for code in range(255)), float("nan"))
    if isinstance(values, tuple):
        return values
    raise ValueError(f"unknown encoding of scales {values!r}")


@cache
def _device_table(values: ScaleValues, device: torch.device) -> Tensor:
    """Cached on the device, so that dequantizing can be captured in a CUDA graph."""
    return torch.tensor(scale_values(values), dtype=torch.float32, device=device)


def repeat_each(tensor: Tensor, times: int, length: int) -> Tensor:
    """Repeat each element along the last axis, and keep the first `length` of the result."""
    repeated = tensor[..., None].expand(*tensor.shape, min(times, length))
    return repeated.flatten(-2)[..., :length]
