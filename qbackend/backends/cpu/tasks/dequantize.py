"""Packed codes to vectors of unscaled weights, in each instruction set's fastest way."""

import torch

from qbackend.backends.cpu.layout import NIBBLES, STEP, TILE
from qbackend.backends.cpu.vectors import F16, F32, I8, I16, I32, Emitter, Value

# Orders of the 16 bytes that hold four rows' words.
_BYTES_BY_ROW = [4 * row + byte for byte in range(4) for row in range(4)]
_PAIRS_BY_ROW = [4 * row + 2 * pair + byte for pair in range(2) for row in range(4) for byte in range(2)]


class CodeReader:
    """Decodes one step of eight columns, for the rows that one vector spans.

    Values are exact. A table comes rounded to the compute dtype.
    """

    def __init__(self, e: Emitter, bits: int, values: str | tuple[float, ...]) -> None:
        self.e, self.bits, self.values = e, bits, values
        self.step_bytes = STEP * TILE * bits // 8
        self.gain = 256.0 if values == "e4m3" and e.isa.lanes >= 8 else 1.0  # to be multiplied into the scale
        self._is_bfloat16 = bits == 4 and torch.tensor(values, device="cpu").bfloat16().tolist() == list(values)

    def floats(self, step: Value, row: Value, column: int) -> Value:
        e, lanes = self.e, self.e.isa.lanes
        if self.bits == 4:
            return self._look_up(e.load(step + row * 4, I32, lanes), NIBBLES[column])
        codes = e.load(step + row + column * TILE, I8, lanes)
        if self.values == "int":
            return codes.convert("zext", I32).convert("sitofp", F32) - 128.0
        if self.gain != 1.0:
            # Shifted into float16's fields, a code is its value over 256, subnormals included.
            return ((codes.convert("sext", I16) << 7) & -0x4080).view(F16).convert("fpext", F32)
        wide = codes.convert("sext", I32)
        magnitude = wide & 0x7F
        normal = ((magnitude << 20) + (120 << 23)).view(F32)
        value = (magnitude.convert("sitofp", F32) * 2.0**-9).where(magnitude.compare("<", 8), normal)
        return (value.view(I32) | (wide & -(2**31))).view(F32)

    def table_pairs(self, step: Value, row: Value, column: int) -> Value:
        """A 4-bit column and the next as bfloat16 pairs, in one permute. Its fifth index bit picks a copy."""
        table = self.e.vector(F32, [*self.values, *self.values]).view(I32) >> 16
        halves = self.e.load(step + row * 4, I16, 32) >> 2 * column
        return table.convert("trunc", I16).call("llvm.x86.avx512.permvar.hi.512", halves).view(I32, 16)

    def _look_up(self, words: Value, nibble: int) -> Value:
        assert isinstance(self.values, tuple)
        e, codes = self.e, words >> 4 * nibble
        if e.isa.lanes == 16:
            return e.vector(F32, self.values).call("llvm.x86.avx512.permvar.sf.512", codes)
        if e.isa.byte_lookup:
            return self._look_up_bytes(words, *divmod(nibble, 2))
        table, found = e.vector(F32, self.values), e.zeros(4).ir
        for lane in range(4):
            found = e.builder.insert_element(found, table.lane((codes & 15).lane(lane)).ir, I32(lane))
        return Value(e.builder, found)

    def _look_up_bytes(self, words: Value, byte: int, high_nibble: int) -> Value:
        """Each byte of the values from a table of its own. LLVM shares a lookup among the columns that it covers."""
        assert isinstance(self.values, tuple)
        lanes, lookup, table = self.e.isa.lanes, self.e.isa.byte_lookup, self.e.vector(F32, self.values).view(I8, 64)
        assert lookup
        size, (half, quarter) = 4 * lanes, divmod(byte, 2)
        # Ordered so that plain interleaving brings each row's value to its own lane.
        order = _PAIRS_BY_ROW if self._is_bfloat16 else _BYTES_BY_ROW
        ordered = words.view(I8, size).shuffle([start + at for start in range(0, size, 16) for at in order])
        indices = ((ordered.view(I16, size // 2) >> 4 * high_nibble) & 0x0F0F).view(I8, size)

        def halfwords(plane: int) -> Value:
            tables = (table.shuffle([*range(at, 64, 4)] * (size // 16)) for at in (plane, plane + 1))
            low, high = (part.call(lookup, indices) for part in tables)
            return _interleave(low, high, half).view(I16, size // 2)

        if self._is_bfloat16:
            pairs = halfwords(2).view(I32, lanes)
            return (pairs & -0x10000 if quarter else pairs << 16).view(F32)
        return _interleave(halfwords(0), halfwords(2), quarter).view(F32, lanes)


def _interleave(left: Value, right: Value, half: int) -> Value:
    """Lanes of both in turn, from one half of each 128 bits."""
    assert left.lanes
    run = 128 // left.element.width
    picks = [start + at for start in range(half * run // 2, left.lanes, run) for at in range(run // 2)]
    return left.shuffle([pick + side for pick in picks for side in (0, left.lanes)], right)
