"""Turns packed codes into vectors of values, in each instruction set's fastest way.

A vector holds one column of consecutive rows (see `layout.py`). Scales and zero points are applied later.

    codes   instruction set     method
    int8    any                 convert to float32, and subtract 128
    FP8     AVX2, AVX-512       move the bits into a float16, which the processor converts
    FP8     others              build the float32 with integer arithmetic
    4-bit   AVX-512 BF16        one permute of a bfloat16 table gives two columns (`bf16_pairs`)
    4-bit   AVX-512             one permute of a float32 table
    4-bit   AVX2, SSSE3, NEON   look each byte of the float32 up separately (`_look_up_bytes`)
    4-bit   generic             look each lane up in turn

Every method is exact. A 4-bit table, which 4-bit integers use too, arrives already rounded.
"""

import torch

from qbackend.backends.cpu.layout import K_STEP, N_TILE, NIBBLES, WeightConstants
from qbackend.backends.cpu.vectors import F16, F32, I8, I16, I32, Emitter, Value

# Two orders for the 16 bytes that hold four rows' words. With the rows a to d, and their bytes 0 to 3:
_BYTES_BY_ROW = (0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)  # a0 b0 c0 d0 a1 b1 c1 d1 a2 ...
_PAIRS_BY_ROW = (0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)  # a0 a1 b0 b1 c0 c1 d0 d1 a2 ...


class Dequantizer:
    """Reads the codes of one step: `K_STEP` columns of an n_tile, which take `step_bytes`.

    Its values are too small by `scale_factor`, a power of two that the caller multiplies in with the scale.
    """

    def __init__(self, e: Emitter, constants: WeightConstants) -> None:
        self.e = e
        self.bits = constants.bits
        self.step_bytes = K_STEP * N_TILE * self.bits // 8
        self._is_int8 = constants.values == "int"
        self.scale_factor = fp8_scale_factor(e) if constants.values == "e4m3" else 1.0
        self._table = list(constants.values) if isinstance(constants.values, tuple) else []
        self._table_is_bfloat16 = torch.tensor(self._table, device="cpu").bfloat16().tolist() == self._table

    def floats(self, step: Value, row: Value, column: int) -> Value:
        """The float32 values of one `column` of the step at address `step`, for a vector of rows from `row` on."""
        e = self.e
        if self.bits == 4:
            words = e.load(step + row * 4, I32, e.isa.lanes)
            return self._look_up(words, NIBBLES[column])
        codes = e.load(step + row + column * N_TILE, I8, e.isa.lanes)
        if self._is_int8:
            return codes.convert("zext", I32).convert("sitofp", F32) - 128.0
        return fp8_values(e, codes)

    def bf16_pairs(self, step: Value, row: Value, column: int) -> Value:
        """An even 4-bit `column` and the next, as a bfloat16 pair in each of 16 int32 lanes.

        The permute reads five bits of each 16-bit index. The table is given twice, so the fifth needs no mask.
        """
        table_bits = self.e.vector(F32, self._table * 2).view(I32) >> 16
        indices = self.e.load(step + row * 4, I16, 32) >> 4 * NIBBLES[column]
        table = table_bits.convert("trunc", I16)
        return table.call("llvm.x86.avx512.permvar.hi.512", indices).view(I32, 16)

    def _look_up(self, words: Value, nibble: int) -> Value:
        """The table's value for one nibble of each word."""
        e = self.e
        if e.isa.byte_lookup:
            return self._look_up_bytes(e.isa.byte_lookup, words, nibble)
        table = e.vector(F32, self._table)
        codes = words >> 4 * nibble
        if e.isa.lanes == 16:
            return table.call("llvm.x86.avx512.permvar.sf.512", codes)  # reads only the low four bits
        codes &= 15
        values = e.zeros(e.isa.lanes)
        for lane in range(e.isa.lanes):
            values = values.with_lane(lane, table.lane(codes.lane(lane)))
        return values

    def _look_up_bytes(self, intrinsic: str, words: Value, nibble: int) -> Value:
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
        num_bytes = 4 * lanes
        table_bytes = self.e.vector(F32, self._table).view(I8, 64)
        byte, nibble_in_byte = divmod(nibble, 2)
        half_of_word, byte_in_half = divmod(byte, 2)

        # Order the bytes so that plain interleaving brings each row's value to its own lane.
        order = _PAIRS_BY_ROW if self._table_is_bfloat16 else _BYTES_BY_ROW
        order_in_vector = [start + offset for start in range(0, num_bytes, 16) for offset in order]
        ordered = words.view(I8, num_bytes).shuffle(order_in_vector)
        shifted = ordered.view(I16, num_bytes // 2) >> 4 * nibble_in_byte  # x86 cannot shift single bytes
        codes = (shifted & 0x0F0F).view(I8, num_bytes)

        def look_up_plane(plane: int) -> Value:
            table = table_bytes.shuffle(list(range(plane, 64, 4)) * (num_bytes // 16))
            return table.call(intrinsic, codes)

        def look_up_halves(low_plane: int) -> Value:
            low_bytes = look_up_plane(low_plane)
            high_bytes = look_up_plane(low_plane + 1)
            return _interleave(low_bytes, high_bytes, half_of_word).view(I16, num_bytes // 2)

        if self._table_is_bfloat16:
            pairs = look_up_halves(2).view(I32, lanes)  # each lane has two columns of its row
            bits = pairs & ~0xFFFF if byte_in_half else pairs << 16
            return bits.view(F32)
        return _interleave(look_up_halves(0), look_up_halves(2), byte_in_half).view(F32, lanes)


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
