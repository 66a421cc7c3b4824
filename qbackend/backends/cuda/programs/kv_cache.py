"""Finds a token in a `KVCache`, and converts FP8 codes, which kernels take as bytes since Ampere has no such type."""

import triton
import triton.language as tl


@triton.jit
def place_of(slot: tl.tensor, capacity: tl.tensor, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    """Where the ring holds a slot. Only a cache under a window wraps, so the others are spared the division."""
    if SLIDING_WINDOW is not None:
        slot %= capacity
    return tl.cast(slot, tl.int64)


@triton.jit
def locate(
    block_table: tl.tensor,  # or None
    head: tl.tuple,  # the sequence, the KV head, and the cache's capacity and strides between pages and between heads
    place: tl.tensor,
    mask: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,  # None without a block table
    PLACE_STRIDE: tl.constexpr,
) -> tl.tuple:
    """The offsets of some places' first features among the keys or values, and their offsets among the scales."""
    sequence, kv_head, capacity, page_stride, head_stride = head
    if block_table is None:
        page = sequence.to(tl.int64)
        page_size = capacity
    else:
        pages = block_table + sequence.to(tl.int64) * (capacity // PAGE_SIZE)
        unsigned_place = place.to(tl.uint32)  # so that dividing is a shift
        page = tl.load(pages + unsigned_place // PAGE_SIZE, mask, 0).to(tl.int64)
        page_size = PAGE_SIZE
        place = unsigned_place % PAGE_SIZE
    offset = page * page_stride + kv_head.to(tl.int64) * head_stride + place.to(tl.int64) * PLACE_STRIDE
    return offset, (page * KV_HEADS + kv_head) * page_size + place


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The power of two that `quantize_heads` gives a head of this largest magnitude. It is infinite for NaN."""
    exponent_bits = largest.to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(exponent_bits.to(tl.float32, bitcast=True), 2.0**-100) * 2.0**-7


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    """Exactly `1 / scale`, by negating the exponent."""
    return (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def exponent(scale: tl.tensor) -> tl.tensor:
    """Exactly `log2(scale)`, or NaN for an infinite scale."""
    return tl.fma(scale, 0.0, ((scale.to(tl.int32, bitcast=True) >> 23) - 127).to(tl.float32))


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """Round float32 numbers of up to 448 to E4M3, with ties to even."""
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # the sum's last bit is worth 2**-9
    code = tl.where(magnitude < 2.0**-6, subnormal, tl.where(magnitude <= 448, normal, 0x7F))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """E4M3 codes as float16. Without `HAS_FP8`, NaN is lost here, and only its head's infinite scale shows it."""
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = bits.to(tl.float16, bitcast=True) * 256  # the exponents' biases differ by 8
    return values


@triton.jit
def decode_byte(pairs: tl.tensor, BYTE: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Like `decode`, for the first or the second code in each 16 bits. Triton would take them apart one at a time."""
    if HAS_FP8:
        code: tl.constexpr = f"""{{
            .reg .b32 sorted; .reg .b16 half0, half1;
            prmt.b32 sorted, $1, 0, 0x3120; mov.b32 {{half0, half1}}, sorted; cvt.rn.f16x2.e4m3x2 $0, half{BYTE};
        }}"""
        values = tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.float16, True, 2)
    else:
        values = decode((pairs >> (8 * BYTE)).to(tl.uint8), HAS_FP8)
    return values
