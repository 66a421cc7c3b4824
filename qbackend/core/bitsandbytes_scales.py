"""What the NF4 quantizer and the bitsandbytes format must agree on: block sizes, tables and double-quantized scales."""

import torch

from qbackend.core.scales import ScaleSpec

_FP4_MAGNITUDES = (torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3], dtype=torch.float32, device="cpu") / 12).tolist()


class BitsAndBytesScales:
    """The sizes that bitsandbytes allows, and its double quantization, which rounds the scales to 8 bits."""

    BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)  # weights that share a scale
    NESTED_BLOCK_SIZE = 256  # scales that share a super-scale
    FP4_VALUES = (*_FP4_MAGNITUDES, *(0.0 - magnitude for magnitude in _FP4_MAGNITUDES))  # so no zero is negative

    @classmethod
    def double_quantized(cls, table: tuple[float, ...], block_size: int) -> ScaleSpec:
        """The encoding of scales whose codes stand for the values in `table`."""
        return ScaleSpec(table, super_block=cls.NESTED_BLOCK_SIZE * block_size, flat=True)
