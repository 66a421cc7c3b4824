"""Packing codes into bytes, and unsigned fields into 32-bit words."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unpack_fields(words: Tensor, bits: int, count: int) -> Tensor:
    data = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return (data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2))[..., :count]


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    fields = F.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    data = fields if bits == 8 else fields[..., 0::2] + fields[..., 1::2] * 16
    return data.contiguous().flatten().view(torch.int32).view(*data.shape[:-1], -1)


def centred(fields: Tensor, bits: int) -> Tensor:
    """Unsigned zero points as the weight description has them."""
    return (fields.short() - 2 ** (bits - 1)).to(torch.int8).contiguous()


def uncentred(zeros: Tensor, bits: int) -> Tensor:
    return (zeros.short() + 2 ** (bits - 1)).to(torch.uint8)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """One uint8 a code to the stored form: 4-bit codes share a byte, the even column in the high half."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = F.pad(codes, (0, 1))
    return codes[..., 0::2] * 16 + codes[..., 1::2]


def unpack_codes(packed: Tensor, bits: int, columns: int) -> Tensor:
    if bits == 8:
        return packed
    return torch.stack([packed >> 4, packed & 15], dim=-1).flatten(-2)[..., :columns]
