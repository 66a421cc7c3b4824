"""Two ways to pack small numbers, each along the last axis.

*Codes* are packed into bytes, with the first in the highest bits. `QuantizedWeight.codes` is stored so. Codes of 5
or 6 bits go in runs of 32: first 16 bytes with the low four bits of each, then 4 or 8 bytes with their high bits.
*Fields* are packed into int32 words, with the first in the lowest bits. GPTQ, AWQ and compressed-tensors do so.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

RUN = 32  # codes of 5 or 6 bits that are packed together


def packing_unit(bits: int) -> int:
    """The fewest codes that fill whole bytes of their own. Rows are padded to a multiple of it."""
    return RUN if 8 % bits else 8 // bits


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes into bytes. Two 4-bit codes share a byte, with the even column in the high half."""
    if bits == 8:
        return codes
    if padding := -codes.shape[-1] % packing_unit(bits):
        codes = F.pad(codes, (0, padding))
    if bits == 4:
        return _fill_bytes(codes, 4)
    runs = codes.unflatten(-1, (-1, RUN))
    return torch.cat([_fill_bytes(runs & 15, 4), _fill_bytes(runs >> 4, bits - 4)], dim=-1).flatten(-2)


def _fill_bytes(numbers: Tensor, bits: int) -> Tensor:
    """Pack uint8 numbers of 1, 2 or 4 bits, with the first of each byte highest."""
    if bits == 8:
        return numbers
    if numbers.is_cpu and numbers.is_contiguous() and numbers.storage_offset() % 2 == 0:
        pairs = numbers.flatten().view(torch.int16)  # since a CPU's vectors cannot read every other byte
        joined = ((pairs << bits) | (pairs >> 8)).to(torch.uint8).view(*numbers.shape[:-1], numbers.shape[-1] // 2)
    else:
        joined = numbers[..., 0::2] * 2**bits + numbers[..., 1::2]
    return _fill_bytes(joined, 2 * bits)


def unpack_codes(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Undo `pack_codes`, giving one uint8 for each of `columns` codes."""
    if bits == 8:
        return packed
    if bits == 4:
        return torch.stack([packed >> 4, packed & 15], dim=-1).flatten(-2)[..., :columns]
    runs = packed.unflatten(-1, (-1, RUN * bits // 8))
    low_bits = unpack_codes(runs[..., : RUN // 2], 4, RUN)
    high_bits = (runs[..., RUN // 2 :, None] >> _shifts(bits - 4, packed.device)) & (2 ** (bits - 4) - 1)
    return (low_bits + high_bits.flatten(-2) * 16).flatten(-2)[..., :columns]


def _shifts(bits: int, device: torch.device) -> Tensor:
    """Where each number of so many bits lies in a byte."""
    return torch.arange(8 - bits, -1, -bits, dtype=torch.int32, device=device).to(torch.uint8)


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
