"""Packed codes to vectors of unscaled weights, in each instruction set's fastest way."""

from qbackend.backends.cpu.layout import NIBBLES, STEP, TILE
from qbackend.backends.cpu.vectors import F16, F32, I8, I16, I32, Emitter, Value


class CodeReader:
    """Decodes one step of eight columns, for the rows that one vector spans.

    Values are exact, except that a table is rounded to bfloat16 where the processor multiplies pairs.
    """

    def __init__(self, e: Emitter, bits: int, values: str | tuple[float, ...]) -> None:
        self.e, self.bits, self.values = e, bits, values
        self.step_bytes = STEP * TILE * bits // 8
        self.gain = 256.0 if values == "e4m3" and e.isa.lanes >= 8 else 1.0  # to be multiplied into the scale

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
        if e.isa.lanes == 8:
            low, high = (e.vector(F32, self.values[at : at + 8]).call("llvm.x86.avx2.permps", codes) for at in (0, 8))
            return high.where((words << 28 - 4 * nibble).compare("<", 0), low)
        if e.isa.byte_lookup is None:
            table, found = e.vector(F32, self.values), e.zeros(4).ir
            for lane in range(4):
                found = e.builder.insert_element(found, table.lane((codes & 15).lane(lane)).ir, I32(lane))
            return Value(e.builder, found)
        # Each byte of the values from a table of its own. LLVM shares a lookup among the four columns that it covers.
        indices = (words.view(I8, 16) >> 4 * (nibble % 2)) & 15
        indices = indices.shuffle([4 * lane + byte for byte in range(4) for lane in range(4)])
        table = e.vector(F32, self.values).view(I8, 64)
        planes = [table.shuffle(range(plane, 64, 4)).call(e.isa.byte_lookup, indices) for plane in range(4)]
        half, quarter = divmod(nibble // 2, 2)
        byte_pairs = [8 * half + lane + 16 * side for lane in range(8) for side in (0, 1)]
        low, high = (planes[at].shuffle(byte_pairs, planes[at + 1]).view(I16, 8) for at in (0, 2))
        return low.shuffle([4 * quarter + lane + 8 * side for lane in range(4) for side in (0, 1)], high).view(F32, 4)
