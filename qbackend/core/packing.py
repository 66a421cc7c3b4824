"""Two ways to pack 4-bit or 8-bit numbers, each along the last axis.

*Codes* are packed into bytes, with the first of a pair in the high half. `QuantizedWeight.codes` is stored so.
*Fields* are packed into int32 words, with the first in the lowest bits. GPTQ, AWQ and compressed-tensors do so.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes into bytes. Two 4-bit codes share a byte, with the even column in the high half."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = F.pad(codes, (0, 1))
    return codes[..., 0::2] * 16 + codes[..., 1::2]


def unpack_codes(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Undo `pack_codes`, giving one uint8 for each of `columns` codes."""
    if bits == 8:
        return packed
    return torch.stack([packed >> 4, packed & 15], dim=-1).flatten(-2)[..., :columns]


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """Pack uint8 fields into int32 words, from the lowest bits up. The last word is padded with zeros."""
    fields_per_word = 32 // bits
    fields = F.pad(fields, (0, -fields.shape[-1] % fields_per_word))
    as_bytes = fields if bits == 8 else fields[..., 0::2] + fields[..., 1::2] * 16
    words = as_bytes.contiguous().flatten().view(torch.int32)
    return words.view(*as_bytes.shape[:-1], -1)


def unpack_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Undo `pack_fields`, giving one uint8 for each of `count` fields."""
    as_bytes = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return as_bytes[..., :count]
    return torch.stack([as_bytes & 15, as_bytes >> 4], dim=-1).flatten(-2)[..., :count]


def centred(fields: Tensor, bits: int) -> Tensor:
    """Convert a checkpoint's unsigned zero points to the signed int8 ones of `QuantizedWeight.zeros`."""
    return (fields.short() - 2 ** (bits - 1)).to(torch.int8).contiguous()


def uncentred(zeros: Tensor, bits: int) -> Tensor:
    """Undo `centred`, giving unsigned zero points as uint8."""
    return (zeros.short() + 2 ** (bits - 1)).to(torch.uint8)
