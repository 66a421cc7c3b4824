"""What the NF4 quantizer and the bitsandbytes format must agree on: block sizes, and double-quantized scales."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor


@dataclass(frozen=True, eq=False)
class BitsAndBytesScales:
    """A weight's scales under bitsandbytes' double quantization, which rounds the scales themselves to 8 bits.

    The fields have bitsandbytes' names, which are also the keys of `QuantizedWeight.extras`.
    """

    BLOCK_SIZES: ClassVar[tuple[int, ...]] = (32, 64, 128, 256, 512, 1024, 2048, 4096)  # weights that share a scale
    NESTED_BLOCK_SIZE: ClassVar[int] = 256  # scales that share an entry of `nested_absmax`

    absmax: Tensor  # uint8 [blocks]: each scale's code
    nested_absmax: Tensor  # float32 [ceil(blocks / 256)]: the scales of those codes
    nested_quant_map: Tensor  # float32 [256]: the value of each code
    nested_offset: Tensor  # float32 []: the scales' mean, which was subtracted before rounding

    def dequantize(self) -> Tensor:
        """The float32 scale of each block."""
        factors = self.nested_absmax.repeat_interleave(self.NESTED_BLOCK_SIZE)[: len(self.absmax)]
        return self.nested_quant_map[self.absmax.long()] * factors + self.nested_offset

    def to_extras(self) -> dict[str, Tensor]:
        """Copies of the fields, by name, for `QuantizedWeight.extras`."""
        return {name: tensor.clone() for name, tensor in vars(self).items()}
