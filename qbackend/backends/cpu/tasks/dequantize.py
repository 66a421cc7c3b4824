"""Turns packed codes into vectors of values, in each instruction set's fastest way.

A vector holds one column of consecutive rows (see `layout.py`). Scales and zero points are applied later.

    codes   instruction set     method
    int8    any                 convert to float32, and subtract 128 if they are signed
    5, 6    any                 join the low and high bits of four columns at once, and go on as for int8
    FP8     AVX2, AVX-512       move the bits into a float16, which the processor converts
    FP8     others              build the float32 with integer arithmetic
    4-bit   AVX-512 BF16        one permute of a bfloat16 table gives two columns (`bf16_pairs`)
    4-bit   AVX-512             one permute of a float32 table
    4-bit   AVX2, SSSE3, NEON   look each byte of the float32 up separately (`_look_up_bytes`)
    4-bit   generic             look each lane up in turn

Every method is exact. A 4-bit table, which 4-bit integers use too, arrives already rounded.
For the integer matmul, `int16_pairs` gives integer codes as they are, and looks the others up in a table of int16.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from qbackend.backends.cpu.layout import K_STEP, N_TILE, NIBBLES, WeightConstants
from qbackend.backends.cpu.vectors import F16, F32, I8, I16, I32, Emitter, Value

# Three orders for the 16 bytes that hold four rows' words. With the rows a to d, and their bytes 0 to 3:
_BYTES_BY_ROW = (0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)  # a0 b0 c0 d0 a1 b1 c1 d1 a2 ...
_PAIRS_BY_ROW = (0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)  # a0 a1 b0 b1 c0 c1 d0 d1 a2 ...
_HALVES_BY_ROW = (0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15)  # a0 a2 b0 b2 c0 c2 d0 d2 a1 ...


class Step(NamedTuple):
    """Where the codes of `K_STEP` columns of an n_tile are."""

    codes: Value
    high_bits: Value  # the words that hold the rest of 5-bit or 6-bit codes
    high_shift: Value  # the step's first bit in each byte of those


class Dequantizer:
    """Reads the codes of one `Step`, which take `step_bytes` without their high bits.

    Its values are too small by `scale_factor`, a power of two that the caller multiplies in with the scale.
    """

    def __init__(self, e: Emitter, constants: WeightConstants) -> None:
        self.e = e
        self.bits = constants.bits
        self.num_high_bits = self.bits - 4 if self.bits in (5, 6) else 0
        self.step_bytes = K_STEP * N_TILE * (self.bits - self.num_high_bits) // 8
        self.is_fp8 = constants.values == "e4m3"
        self.code_offset = 2 ** (self.bits - 1) if constants.values == "int" else 0  # the code that stands for zero
        self.scale_factor = fp8_scale_factor(e) if self.is_fp8 else 1.0
        self._table = list(constants.values) if isinstance(constants.values, tuple) else []
        self._table_is_bfloat16 = torch.tensor(self._table, device="cpu").bfloat16().tolist() == self._table

    def floats(self, step: Step, row: Value, column: int, lanes: int) -> Value:
        """The float32 values of one `column` of a step, for a vector of rows from `row` on.

        Only 8-bit codes may be read with more than the instruction set's `lanes`.
        """
        e = self.e
        if self.bits == 4:
            return self._look_up(e.load(step.codes + row * 4, I32, lanes), NIBBLES[column])
        if self.bits == 8:
            codes = e.load(step.codes + row + column * N_TILE, I8, lanes)
            if self.is_fp8:
                return fp8_values(e, codes)
            integers = codes.convert("zext", I32)
        else:
            byte, nibble_in_byte = divmod(NIBBLES[column], 2)
            integers = (self._whole_codes(step, row, nibble_in_byte) >> 8 * byte) & 0xFF
        return integers.convert("sitofp", F32) - float(self.code_offset)

    def _whole_codes(self, step: Step, row: Value, nibble_in_byte: int) -> Value:
        """A byte for each of the four codes whose low bits are in that nibble of a word's bytes."""
        e = self.e
        words = e.load(step.codes + row * 4, I32, e.isa.lanes)
        codes = (words >> 4 * nibble_in_byte) & 0x0F0F0F0F
        if not self.num_high_bits:
            return codes
        high_bits = e.load(step.high_bits + row * 4, I32, e.isa.lanes) >> step.high_shift
        mask = 0x10101010 * (2**self.num_high_bits - 1)
        return codes | ((high_bits << 4 - self.num_high_bits * nibble_in_byte) & mask)

    def bf16_pairs(self, step: Step, row: Value, column: int) -> Value:
        """An even 4-bit `column` and the next, as a bfloat16 pair in each of 16 int32 lanes.

        The permute reads five bits of each 16-bit index. The table is given twice, so the fifth needs no mask.
        """
        table_bits = self.e.vector(F32, self._table * 2).view(I32) >> 16
        indices = self.e.load(step.codes + row * 4, I16, 32) >> 4 * NIBBLES[column]
        table = table_bits.convert("trunc", I16)
        return table.call("llvm.x86.avx512.permvar.hi.512", indices).view(I32, 16)

    def int16_pairs(self, step: Step, row: Value, column: int, table: Sequence[int] | None) -> Value:
        """An even `column` and the next, as an int16 pair in each int32 lane: the codes, or their `table` entries."""
        e = self.e
        lanes = e.isa.lanes
        byte, nibble_in_byte = divmod(NIBBLES[column], 2)
        if self.bits == 8:
            even = e.load(step.codes + row + column * N_TILE, I8, lanes)
            odd = e.load(step.codes + row + (column + 1) * N_TILE, I8, lanes)
            side_by_side = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
            pairs = even.shuffle(side_by_side, odd).convert("zext", I16)
        elif table is not None:
            codes = _nibbles(e.load(step.codes + row * 4, I32, lanes), _HALVES_BY_ROW, nibble_in_byte)
            pairs = self._look_up_halves(e.vector(I16, table).view(I8, 32), 0, codes, byte)
        elif self.bits == 4:
            pairs = (e.load(step.codes + row * 4, I16, 2 * lanes) >> 4 * NIBBLES[column]) & 15
        else:
            pairs = (self._whole_codes(step, row, nibble_in_byte).view(I16, 2 * lanes) >> 8 * byte) & 0xFF
        return pairs.view(I32, lanes)

    def _look_up(self, words: Value, nibble: int) -> Value:
        """The table's value for one nibble of each word."""
        e = self.e
        if e.isa.byte_lookup:
            return self._look_up_bytes(words, nibble)
        table = e.vector(F32, self._table)
        codes = words >> 4 * nibble
        if e.isa.lanes == 16:
            return table.call("llvm.x86.avx512.permvar.sf.512", codes)  # reads only the low four bits
        codes &= 15
        values = e.zeros(e.isa.lanes)
        for lane in range(e.isa.lanes):
            values = values.with_lane(lane, table.lane(codes.lane(lane)))
        return values

    def _look_up_bytes(self, words: Value, nibble: int) -> Value:
        """`_look_up` by an instruction that can only index a table of 16 bytes, such as `pshufb`.

        The 16 float32 values are cut into four such tables: plane `p` has byte `p` of each. The results
        from the planes are then interleaved into whole numbers. In each 128 bits:

            16 codes -+- plane 0 -+- 8 low halves --+
                      +- plane 1 -+                 +- 4 float32 values
                      +- plane 2 -+- 8 high halves -+
                      +- plane 3 -+

        A bfloat16 table needs only planes 2 and 3. One lookup covers four columns, of which this returns
        one. The other three emit the same lookup, and LLVM keeps a single copy.
        """
        lanes = self.e.isa.lanes
        table_bytes = self.e.vector(F32, self._table).view(I8, 64)
        byte, nibble_in_byte = divmod(nibble, 2)
        half_of_word, byte_in_half = divmod(byte, 2)

        # Order the bytes so that plain interleaving brings each row's value to its own lane.
        order = _PAIRS_BY_ROW if self._table_is_bfloat16 else _BYTES_BY_ROW
        codes = _nibbles(words, order, nibble_in_byte)
        high_halves = self._look_up_halves(table_bytes, 2, codes, half_of_word)
        if self._table_is_bfloat16:
            pairs = high_halves.view(I32, lanes)  # each lane has two columns of its row
            bits = pairs & ~0xFFFF if byte_in_half else pairs << 16
            return bits.view(F32)
        low_halves = self._look_up_halves(table_bytes, 0, codes, half_of_word)
        return _interleave(low_halves, high_halves, byte_in_half).view(F32, lanes)

    def _look_up_halves(self, table_bytes: Value, low_plane: int, codes: Value, half: int) -> Value:
        """Two neighbouring bytes of a table's entries as int16, for one `half` of each 16 codes."""
        isa = self.e.isa
        assert isa.byte_lookup
        assert table_bytes.lanes
        planes = []
        for plane in (low_plane, low_plane + 1):
            indices = list(range(plane, table_bytes.lanes, table_bytes.lanes // 16))
            planes.append(table_bytes.shuffle(indices * (isa.lanes // 4)).call(isa.byte_lookup, codes))
        return _interleave(planes[0], planes[1], half).view(I16, 2 * isa.lanes)


def _nibbles(words: Value, order: Sequence[int], nibble_in_byte: int) -> Value:
    """One nibble of each byte, with each 16 bytes put in an order."""
    assert words.lanes
    num_bytes = 4 * words.lanes
    order_in_vector = [start + offset for start in range(0, num_bytes, 16) for offset in order]
    ordered = words.view(I8, num_bytes).shuffle(order_in_vector)
    shifted = ordered.view(I16, num_bytes // 2) >> 4 * nibble_in_byte  # x86 cannot shift single bytes
    return (shifted & 0x0F0F).view(I8, num_bytes)


def fp8_values(e: Emitter, codes: Value) -> Value:
    """The values of e4m3 codes, too small by `fp8_scale_factor`."""
    return _fp8_over_256(codes) if e.isa.converts_float16 else _fp8(codes)


def fp8_scale_factor(e: Emitter) -> float:
    return 256.0 if e.isa.converts_float16 else 1.0


def _fp8_over_256(codes: Value) -> Value:
    """The values of e4m3 codes, divided by 256.

    The bits `s eeee mmm` become the float16 `s 0eeee mmm0000000`, whose exponent's bias is 8 more.
    That holds for subnormals too.
    """
    shifted = codes.convert("sext", I16) << 7
    return (shifted & ~0x407F).view(F16).convert("fpext", F32)  # the mask clears the second copy of the sign


def _fp8(codes: Value) -> Value:
    """The values of e4m3 codes, without float16 instructions."""
    extended = codes.convert("sext", I32)
    magnitude = extended & 0x7F
    normal = ((magnitude << 20) + (120 << 23)).view(F32)  # the exponent's bias goes from 7 to 127
    subnormal = magnitude.convert("sitofp", F32) * 2.0**-9
    absolute = subnormal.where(magnitude.compare("<", 8), normal).view(I32)
    sign = extended & -(2**31)
    return (absolute | sign).view(F32)


def _interleave(left: Value, right: Value, half: int) -> Value:
    """Alternate the lanes of two vectors, from the low (0) or high (1) half of each 128 bits, as x86's unpack does."""
    assert left.lanes
    lanes_in_128_bits = 128 // left.element.width
    lanes_in_half = lanes_in_128_bits // 2
    indices = []
    for start in range(half * lanes_in_half, left.lanes, lanes_in_128_bits):
        for lane in range(start, start + lanes_in_half):
            indices += [lane, left.lanes + lane]
    return left.shuffle(indices, right)
