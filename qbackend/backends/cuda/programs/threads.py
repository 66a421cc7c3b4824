"""Single instructions, for programs written from one thread's point of view.

A one-dimensional tensor with as many elements as the program has threads has just one layout: element
`i` in thread `i`. So an elementwise PTX block on such tensors is that instruction, run by each thread.
"""

import triton
import triton.language as tl
from triton.language import inline_asm_elementwise as asm


@triton.jit
def start_next_launch(OVERLAP: tl.constexpr) -> None:
    """Let the next program in the stream begin, up to its own `await_inputs`."""
    if OVERLAP:
        asm("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every program must call this before it reads an activation, writes anything, or ends."""
    if OVERLAP:
        asm("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def stream_16_bytes(pointer: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Four words that are read only once. They hold anything where not `wanted`."""
    code: tl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $5, 0; @p ld.global.L1::no_allocate.v4.b32 {$0,$1,$2,$3}, [$4]; }"
    )
    return asm(code, "=r,=r,=r,=r,l,r", [pointer.to(tl.int64), wanted.to(tl.int32)], (tl.int32,) * 4, False, 1)


@triton.jit
def stream_8_bytes(pointer: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p ld.global.L1::no_allocate.v2.b32 {$0,$1}, [$2]; }"
    return asm(code, "=r,=r,l,r", [pointer.to(tl.int64), wanted.to(tl.int32)], (tl.int32, tl.int32), False, 1)


@triton.jit
def load_16_bytes(pointer: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $5, 0; @p ld.global.v4.b32 {$0,$1,$2,$3}, [$4]; }"
    return asm(code, "=r,=r,=r,=r,l,r", [pointer.to(tl.int64), wanted.to(tl.int32)], (tl.int32,) * 4, False, 1)


@triton.jit
def issue_loads() -> None:
    """Keep the loads above from being put off. The assembler would, to save registers, until they are needed."""
    asm("bar.warp.sync 0xffffffff; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def shared_memory(thread: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """The address of memory that the program's threads share."""
    code: tl.constexpr = f"{{ .shared .align 128 .b8 room[{BYTES}]; mov.u32 $0, room; }} // $1"
    return asm(code, "=r,r", [thread], tl.int32, False, 1)


@triton.jit
def reserve_scratch(thread: tl.tensor, pointer: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """The address of Triton's own shared memory, and whether it has `BYTES`. A program can declare only 48 KB.

    Triton sizes it for the program's operations, so this holds a gather of that size. It runs only if that failed.
    """
    is_there = asm("mov.u32 $0, %dynamic_smem_size;", "=r", [], tl.int32, False, 1) >= BYTES
    if not is_there:
        source = tl.arange(0, BYTES // 8).to(tl.int64) + pointer.to(tl.int64)
        asm("// $0 $1", "=r,l", [tl.gather(source, thread, 0)], tl.int32, False, 1)
    return asm("mov.u32 $0, global_smem; // $1", "=r,r", [thread], tl.int32, False, 1), is_there


@triton.jit
def make_signals(thread: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The address of up to 16 barriers, 8 bytes apart, that each tell when a copy has arrived."""
    code: tl.constexpr = """{
        .shared .align 8 .b8 signals[128]; .reg .pred p; .reg .b32 at;
        mov.u32 $0, signals; setp.ne.b32 p, $2, 0; mad.lo.u32 at, $1, 8, $0;
        @p mbarrier.init.shared::cta.b64 [at], 1;
        fence.proxy.async.shared::cta;
    }"""
    signals = asm(code, "=r,r,r", [thread, (thread < COUNT).to(tl.int32)], tl.int32, False, 1)
    tl.debug_barrier()
    return signals


@triton.jit
def start_copy(target: tl.tensor, source: tl.tensor, BYTES: tl.constexpr, signal: tl.tensor, wanted: tl.tensor) -> None:
    code: tl.constexpr = """{
        .reg .pred p; setp.ne.b32 p, $5, 0;
        @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$4], $3;
        @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4];
    } // $0"""
    operands = [target, source.to(tl.int64), tl.full(target.shape, BYTES, tl.int32), signal, wanted.to(tl.int32)]
    asm(code, "=r,r,l,r,r,r", operands, tl.int32, False, 1)


@triton.jit
def await_copy(signal: tl.tensor, parity: tl.tensor) -> None:
    """`parity` is that of the number of copies that the signal has told of before."""
    code: tl.constexpr = """{
        .reg .pred p;
        again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;
        @!p bra.uni again;
    } // $0"""
    asm(code, "=r,r,r", [signal, parity], tl.int32, False, 1)


@triton.jit
def prefetch(pointer: tl.tensor, wanted: tl.tensor) -> None:
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0"
    asm(code, "=r,l,r", [pointer.to(tl.int64), wanted.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def store_shared(address: tl.tensor, words: tl.tuple) -> None:
    code: tl.constexpr = "st.shared.v4.b32 [$1], {$2,$3,$4,$5}; // $0"
    asm(code, "=r,r,r,r,r,r", [address, words[0], words[1], words[2], words[3]], tl.int32, False, 1)


@triton.jit
def load_shared(address: tl.tensor) -> tl.tensor:
    return asm("ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, False, 1)


@triton.jit
def dot_bytes(left: tl.tensor, right: tl.constexpr, addend: tl.tensor) -> tl.tensor:
    return asm(
        "dp4a.u32.u32 $0, $1, $2, $3;",
        "=r,r,r,r",
        [left, tl.full(left.shape, right, tl.uint32), addend],
        tl.int32,
        True,
        1,
    )


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, picks: tl.constexpr) -> tl.tensor:
    return asm(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, tl.full(low.shape, picks, tl.int32)], tl.int32, True, 1
    )


@triton.jit
def pair(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two float32 numbers as one word of 16-bit floats."""
    code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return asm(code, "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def add_pairs(left: tl.tensor, right: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if tl.bfloat16 == DTYPE else "fma.rn.f16x2 $0, $1, $2, $3;"
    ones = tl.full(left.shape, 0x3F803F80 if tl.bfloat16 == DTYPE else 0x3C003C00, tl.int32)
    return asm(code, "=r,r,r,r", [left, ones, right], tl.int32, True, 1)


@triton.jit
def scale_pair(both: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE:
        scaled = asm("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [both, pair(scale, scale, DTYPE)], tl.int32, True, 1)
    else:  # a scale can be too small for float16, though the weight that it gives is not
        low, high = both.to(tl.int16).to(DTYPE, bitcast=True), (both >> 16).to(tl.int16).to(DTYPE, bitcast=True)
        scaled = pair(low.to(tl.float32) * scale, high.to(tl.float32) * scale, DTYPE)
    return scaled


@triton.jit
def multiply_tiles(a: tl.tuple, b: tl.tuple, c: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """A warp's `a[16, 16] @ b[16, 8] + c`, from each thread's fragments."""
    kinds: tl.constexpr = "bf16.bf16" if tl.bfloat16 == DTYPE else "f16.f16"
    code: tl.constexpr = (
        "mma.sync.aligned.m16n8k16.row.col.f32."
        + kinds
        + ".f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
    )
    operands = [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]]
    return asm(code, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r", operands, (tl.float32,) * 4, False, 1)
