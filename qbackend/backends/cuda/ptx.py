"""Generates the inline PTX that depends on an encoding or a tile size.

In a block, `$0, $1, ...` are its outputs and then its inputs. Registers have 32 bits, so each holds four bytes of
codes or a pair of 16-bit floats. Dequantizing is done with bit operations on whole registers, chiefly these two:

    prmt d, a, b, selector     Each of the selector's low four hex digits picks one byte of d: 0 to 3 from a, and
                               4 to 7 from b. Adding 8 to a digit gives that byte's sign bit, eight times over.
    lop3 d, a, b, c, table     Any bitwise function of three inputs: 0xEA is (a & b) | c, and 0x6A is (a & b) ^ c.

The values are unscaled. Kernels apply zero points and scales themselves.
"""

from functools import cache
from typing import NamedTuple

import torch

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def _pair(value: float, dtype: torch.dtype) -> str:
    """The literal for a register that has `value` in both halves."""
    bits = int(torch.tensor(value, dtype=dtype, device="cpu").view(torch.int16)) & 0xFFFF
    return hex(bits << 16 | bits)


def _block(registers: str, lines: list[str]) -> str:
    """Put instructions in a scope that has its own 32-bit registers."""
    return "\n".join(["{", f".reg .b32 {registers};", *lines, "}"])


def dequantize_8bit(values: str | tuple[float, ...], dtype: torch.dtype) -> str:
    """PTX that turns four "e4m3" or "int" codes in `$2` into their exact values, in order, in `$0` and `$1`."""
    lines = []
    for half in range(2):
        # Each of these takes two of the codes, and leaves their values as `a * b + c`.
        if values == "e4m3":
            lines += _e4m3_terms(half, dtype)
        elif dtype == torch.float16:
            lines += _int8_terms_in_float16(half)
        else:
            lines += _int8_terms_in_bfloat16(half)
        lines.append(f"fma.rn.{TYPE_NAMES[dtype]}x2 ${half}, a, b, c;")
    return _block("a, b, c", lines)


def _e4m3_terms(half: int, dtype: torch.dtype) -> list[str]:
    """Line a code's fields up with the wider float's, and multiply by the difference in exponent bias.

    The code `seeeemmm` becomes `s0000eeeemmm0000` in bfloat16, and `s0eeeemmm0000000` in float16.
    """
    if dtype == torch.bfloat16:
        shift = 4
        mask = 0x87F087F0
        bias_factor = 2.0**120
    else:
        shift = 7
        mask = 0xBF80BF80
        bias_factor = 2.0**8
    sign_extend = (0x9180, 0xB3A2)[half]  # each of two bytes to 16 bits
    return [
        f"prmt.b32 a, $2, 0, {sign_extend};",
        f"shl.b32 a, a, {shift};",
        f"and.b32 a, a, {mask};",
        f"mov.b32 b, {_pair(bias_factor, dtype)};",
        f"mov.b32 c, {_pair(-0.0, dtype)};",
    ]


def _int8_terms_in_float16(half: int) -> list[str]:
    """The byte 0x64 above a code is the float16 `1024 + code`. Subtracting 1152 leaves `code - 128`."""
    selector = (0x4140, 0x4342)[half]
    return [
        f"prmt.b32 a, $2, 0x64, {selector};",
        f"mov.b32 b, {_pair(1.0, torch.float16)};",
        f"mov.b32 c, {_pair(-1152.0, torch.float16)};",
    ]


def _int8_terms_in_bfloat16(half: int) -> list[str]:
    """The byte 0x43 above a code's low seven bits is the bfloat16 `128 + those bits`; there is no room for eight.

    Subtracting 128 if the eighth bit is set, and 256 if not, leaves `code - 128`.
    """
    selector = (0x4140, 0x4342)[half]
    return [
        f"prmt.b32 a, $2, 0x43, {selector};",
        "lop3.b32 c, a, 0x00800080, 0xC380C380, 0x6A;",  # 0xC380 is -256, and 0xC300 is -128
        "and.b32 a, a, 0xFF7FFF7F;",
        f"mov.b32 b, {_pair(1.0, torch.bfloat16)};",
    ]


def dequantize_4bit(table: tuple[float, ...], dtype: torch.dtype) -> str:
    """PTX that looks up the eight codes in `$4`: the low nibbles' values go in `$0, $1`, and the high in `$2, $3`.

    The table is held in the instructions themselves. One `prmt` looks four codes up among eight bytes, so for each
    byte of the values there are three: one for entries 0 to 7, one for 8 to 15, and one to choose between them.
    """
    value_bytes = torch.tensor(table, dtype=dtype, device="cpu").view(torch.uint8).view(16, 2)
    # The 16 values' low bytes as four words, and their high bytes likewise.
    low_bytes, high_bytes = value_bytes.T.contiguous().view(torch.int32).tolist()
    lines = [
        "and.b32 index, $4, 0x77777777;",  # each code's low three bits
        "shr.u32 side, $4, 1;",
        "lop3.b32 side, side, 0x44444444, 0x32103210, 0xEA;",  # picks from `b` where a code's top bit is set
    ]
    for half in range(2):
        if half == 1:  # move on to the other four codes
            lines += ["shr.u32 index, index, 16;", "shr.u32 side, side, 16;"]
        for target, signed_words in (("low", low_bytes), ("high", high_bytes)):
            words = [hex(word & 0xFFFFFFFF) for word in signed_words]
            lines += [
                f"prmt.b32 a, {words[0]}, {words[1]}, index;",
                f"prmt.b32 b, {words[2]}, {words[3]}, index;",
                f"prmt.b32 {target}, a, b, side;",
            ]
        lines += [
            f"prmt.b32 first{half}, low, high, 0x6240;",  # join the bytes of the two low nibbles' values
            f"prmt.b32 second{half}, low, high, 0x7351;",  # and of the two high nibbles'
        ]
    for output, register in enumerate(("first0", "first1", "second0", "second1")):
        lines.append(f"mov.b32 ${output}, {register};")
    return _block("index, side, a, b, low, high, first0, first1, second0, second1", lines)


class WarpgroupMMA(NamedTuple):
    """The PTX blocks of `programs.warpgroup`."""

    mma: str  # starts multiplying one k-tile, and returns once the k-tile before it is done
    wait: str  # waits for the last k-tile
    constraints: str  # of the accumulators, which are the outputs of both blocks and their first inputs


@cache
def warpgroup_mma(tile_tokens: int, dtype: torch.dtype, accumulate: bool) -> WarpgroupMMA:
    """PTX that adds one k-tile's `weights[64, 64] @ inputs[64, tile_tokens]` to a warpgroup's accumulators.

    Unless `accumulate`, the product replaces what they held, and the `mma` block waits for nothing.

    After the accumulators, the `mma` block takes 16 pairs of weights and the inputs' address in shared memory. The
    inputs are 8 x 8 matrices, which lie 128 bytes apart along the input features and 1,024 along the tokens.
    """
    num_accumulators = tile_tokens // 2  # in each thread
    first_weight = 2 * num_accumulators
    address = first_weight + 16
    type_name = TYPE_NAMES[dtype]
    accumulators = ", ".join(f"${index}" for index in range(num_accumulators))
    # `wgmma` takes a 64-bit descriptor of the inputs: their address and two strides, in units of 16 bytes.
    feature_stride = 128 // 16
    token_stride = 1024 // 16
    lines = [".reg .b64 inputs;", "wgmma.fence.sync.aligned;"]
    for step in range(4):  # 16 input features each
        keeps_sums = int(accumulate or step > 0)
        weights = ", ".join(f"${first_weight + 4 * step + index}" for index in range(4))
        lines += [
            f"bfe.u32 low, ${address}, 4, 14;",
            f"add.u32 low, low, {(feature_stride << 16) + step * 2 * feature_stride};",
            f"mov.b64 inputs, {{low, {token_stride}}};",
            f"wgmma.mma_async.sync.aligned.m64n{tile_tokens}k16.f32.{type_name}.{type_name}",
            f"{{{accumulators}}}, {{{weights}}}, inputs, {keeps_sums}, 1, 1, 0;",
        ]
    lines.append("wgmma.commit_group.sync.aligned;")
    if accumulate:
        lines.append("wgmma.wait_group.sync.aligned 1;")
    outputs = ["=f"] * num_accumulators
    tied_inputs = [str(index) for index in range(num_accumulators)]
    return WarpgroupMMA(
        mma=_block("low", lines), wait="wgmma.wait_group.sync.aligned 0;", constraints=",".join(outputs + tied_inputs)
    )
