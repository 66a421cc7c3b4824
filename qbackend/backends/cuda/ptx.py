"""PTX that depends on an encoding or a tile. `$n` are an inline block's outputs, then its inputs."""

from functools import cache

import torch

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def _pair(value: float, dtype: torch.dtype) -> str:
    return hex((int(torch.tensor(value, dtype=dtype, device="cpu").view(torch.int16)) & 0xFFFF) * 0x10001)


def _block(registers: str, lines: list[str]) -> str:
    return "\n".join(["{", f".reg .b32 {registers};", *lines, "}"])


def decode_bytes(values: str, dtype: torch.dtype) -> str:
    """Four 8-bit codes in `$2` to their exact values, in order, in `$0` and `$1`."""
    fma, lines = f"fma.rn.{TYPE_NAMES[dtype]}x2", []
    for half, out in enumerate(("$0", "$1")):
        if values == "e4m3":
            # Line the fields up with the wider float's, and multiply by the difference in exponent bias.
            shift, mask, gain = (4, 0x87F087F0, 2.0**120) if dtype == torch.bfloat16 else (7, 0xBF80BF80, 2.0**8)
            lines += [
                f"prmt.b32 a, $2, 0, {(0x9180, 0xB3A2)[half]};",  # each byte, sign-extended to 16 bits
                f"shl.b32 a, a, {shift};",
                f"and.b32 a, a, {mask};",
                f"mov.b32 b, {_pair(gain, dtype)};",
                f"mov.b32 c, {_pair(-0.0, dtype)};",
                f"{fma} {out}, a, b, c;",
            ]
        elif dtype == torch.float16:
            lines += [
                f"prmt.b32 a, $2, 0x64, {(0x4140, 0x4342)[half]};",  # 1024 + code
                f"mov.b32 b, {_pair(1.0, dtype)};",
                f"mov.b32 c, {_pair(-1152.0, dtype)};",
                f"{fma} {out}, a, b, c;",
            ]
        else:
            # bfloat16 has room for seven bits: 128 + those, less 128 if the eighth is set and 256 if not.
            lines += [
                f"prmt.b32 a, $2, 0x43, {(0x4140, 0x4342)[half]};",
                "lop3.b32 c, a, 0x00800080, 0xC380C380, 0x6A;",
                "and.b32 a, a, 0xFF7FFF7F;",
                f"mov.b32 b, {_pair(1.0, dtype)};",
                f"{fma} {out}, a, b, c;",
            ]
    return _block("a, b, c", lines)


def decode_nibbles(table: tuple[float, ...], dtype: torch.dtype) -> str:
    """Four bytes in `$4` to the values of their low halves in `$0, $1` and of their high halves in `$2, $3`.

    A byte permute looks four codes up in an 8-byte table, so each byte of a value takes two and a choice.
    """
    value_bytes = torch.tensor(table, dtype=dtype, device="cpu").view(torch.uint8).view(16, 2)
    planes = [
        [hex(word & 0xFFFFFFFF) for word in plane] for plane in value_bytes.T.contiguous().view(torch.int32).tolist()
    ]
    lines = [
        "and.b32 index, $4, 0x77777777;",
        "shr.u32 side, $4, 1;",
        "lop3.b32 side, side, 0x44444444, 0x32103210, 0xEA;",
    ]
    for half in (0, 1):
        if half:
            lines += ["shr.u32 index, index, 16;", "shr.u32 side, side, 16;"]
        for target, words in zip(("low", "high"), planes, strict=True):
            lines += [
                f"prmt.b32 a, {words[0]}, {words[1]}, index;",
                f"prmt.b32 b, {words[2]}, {words[3]}, index;",
                f"prmt.b32 {target}, a, b, side;",
            ]
        lines += [f"prmt.b32 first{half}, low, high, 0x6240;", f"prmt.b32 second{half}, low, high, 0x7351;"]
    lines += [f"mov.b32 ${out}, {name};" for out, name in enumerate(("first0", "first1", "second0", "second1"))]
    return _block("index, side, a, b, low, high, first0, first1, second0, second1", lines)


@cache
def warpgroup_products(rows: int, dtype: torch.dtype) -> dict[str, str]:
    """Blocks that add a window to a warpgroup's `[64, rows]` totals, and the constraints of those totals.

    `START` takes the totals, 16 words of weights and the inputs' address, and returns once the window before
    is done. The inputs are 8 x 8 matrices: 128 bytes apart along the columns, and 1,024 along the rows.
    """
    count, kind = rows // 2, TYPE_NAMES[dtype]
    totals, lines = ", ".join(f"${index}" for index in range(count)), ["wgmma.fence.sync.aligned;"]
    for step in range(4):
        weights = ", ".join(f"${2 * count + 4 * step + index}" for index in range(4))
        lines += [
            f"bfe.u32 low, ${2 * count + 16}, 4, 14;",
            f"add.u32 low, low, {(128 // 16 << 16) + step * 256 // 16};",
            f"mov.b64 inputs, {{low, {1024 // 16}}};",
            f"wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.{kind}.{kind}",
            f"{{{totals}}}, {{{weights}}}, inputs, 1, 1, 1, 0;",
        ]
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 1;"]
    return {
        "START": _block("low", [".reg .b64 inputs;", *lines]),
        "FINISH": "wgmma.wait_group.sync.aligned 0;",
        "OPERANDS": ",".join(["=f"] * count + [str(index) for index in range(count)]),
    }
