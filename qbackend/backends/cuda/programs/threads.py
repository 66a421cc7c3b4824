"""Single PTX instructions, for kernels that are written from one thread's point of view, as in CUDA C.

Triton normally decides which thread holds which element. But a one-dimensional tensor with as many elements as
the program has threads has just one layout:

    thread = tl.arange(0, THREADS)      element i is in thread i, so this is threadIdx.x
    lane   = thread % 32
    warp   = thread // 32

So any tensor of that shape is one register in each thread, and an elementwise PTX block on such tensors is that
instruction, run by each thread. A "word" is 32 bits, and a "pair" is a word that holds two 16-bit floats.

`asm` takes the PTX, the register constraints, the inputs, the output dtypes, whether the block is pure, and how
many elements it takes at once. Every block must have an output, so those with none name it in a comment: `// $0`.

With `OVERLAP` (programmatic dependent launch, from Hopper on), a kernel starts before the one ahead of it ends:

    kernel 1   ... start_next_launch ------------------ end
    kernel 2                 load weights, await_inputs ... read kernel 1's output
"""

import triton
import triton.language as tl
from triton.language import inline_asm_elementwise as asm


@triton.jit
def start_next_launch(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel in the stream begin, and run up to its own `await_inputs`."""
    if OVERLAP:
        asm("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the previous kernel to end. Call this before reading an activation, writing anything, or ending."""
    if OVERLAP:
        asm("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def stream_16_bytes(pointer: tl.tensor, mask: tl.tensor, WHOLE_LINE: tl.constexpr = False) -> tl.tuple:
    """Load four words that are read only once, so are not kept in L1. They hold anything where `mask` is false.

    `WHOLE_LINE` brings the rest of their cache line into L2, for when another warp is about to read it.
    """
    hints: tl.constexpr = "L1::no_allocate.L2::128B" if WHOLE_LINE else "L1::no_allocate"
    code: tl.constexpr = f"{{ .reg .pred p; setp.ne.b32 p, $5, 0; @p ld.global.{hints}.v4.b32 {{$0,$1,$2,$3}}, [$4]; }}"
    return asm(code, "=r,=r,=r,=r,l,r", [pointer.to(tl.int64), mask.to(tl.int32)], (tl.int32,) * 4, False, 1)


@triton.jit
def stream_8_bytes(pointer: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Like `stream_16_bytes`, for two words."""
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p ld.global.L1::no_allocate.v2.b32 {$0,$1}, [$2]; }"
    return asm(code, "=r,=r,l,r", [pointer.to(tl.int64), mask.to(tl.int32)], (tl.int32, tl.int32), False, 1)


@triton.jit
def load_16_bytes(pointer: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Like `stream_16_bytes`, but through L1, for data that other programs read too."""
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $5, 0; @p ld.global.v4.b32 {$0,$1,$2,$3}, [$4]; }"
    return asm(code, "=r,=r,=r,=r,l,r", [pointer.to(tl.int64), mask.to(tl.int32)], (tl.int32,) * 4, False, 1)


@triton.jit
def issue_loads() -> None:
    """Start the loads above now. To save registers, the assembler would put them off until they are needed."""
    asm("bar.warp.sync 0xffffffff; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointer: tl.tensor, mask: tl.tensor) -> None:
    """Ask for the cache line at `pointer` to be brought into L2."""
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0"
    asm(code, "=r,l,r", [pointer.to(tl.int64), mask.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def static_shared_memory(thread: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Declare shared memory, of which a kernel may declare 48 KB in all, and return its address."""
    code: tl.constexpr = f"{{ .shared .align 128 .b8 room[{BYTES}]; mov.u32 $0, room; }} // $1"
    return asm(code, "=r,r", [thread], tl.int32, False, 1)


@triton.jit
def dynamic_shared_memory(thread: tl.tensor, pointer: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """Return the address of Triton's own shared memory, which can exceed 48 KB, and whether it has `BYTES`.

    Triton sizes that memory for the kernel's operations and has no way to ask for more. So this contains a gather
    that needs `BYTES`, which never runs if the trick worked. `pointer` only keeps it from being optimized away.
    """
    is_large_enough = asm("mov.u32 $0, %dynamic_smem_size;", "=r", [], tl.int32, False, 1) >= BYTES
    if not is_large_enough:
        source = tl.arange(0, BYTES // 8).to(tl.int64) + pointer.to(tl.int64)
        asm("// $0 $1", "=r,l", [tl.gather(source, thread, 0)], tl.int32, False, 1)
    address = asm("mov.u32 $0, global_smem; // $1", "=r,r", [thread], tl.int32, False, 1)
    return address, is_large_enough


@triton.jit
def store_shared(address: tl.tensor, words: tl.tuple) -> None:
    """Store four words in shared memory."""
    code: tl.constexpr = "st.shared.v4.b32 [$1], {$2,$3,$4,$5}; // $0"
    asm(code, "=r,r,r,r,r,r", [address, words[0], words[1], words[2], words[3]], tl.int32, False, 1)


@triton.jit
def load_shared(address: tl.tensor) -> tl.tensor:
    """Load one word from shared memory."""
    return asm("ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, False, 1)


@triton.jit
def make_mbarriers(thread: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Set up `COUNT` barriers (at most 16) for `start_copy`, 8 bytes apart, and return the first one's address."""
    code: tl.constexpr = """{
        .shared .align 8 .b8 signals[128]; .reg .pred p; .reg .b32 at;
        mov.u32 $0, signals; setp.ne.b32 p, $2, 0; mad.lo.u32 at, $1, 8, $0;
        @p mbarrier.init.shared::cta.b64 [at], 1;
        fence.proxy.async.shared::cta;
    }"""
    mbarriers = asm(code, "=r,r,r", [thread, (thread < COUNT).to(tl.int32)], tl.int32, False, 1)
    tl.debug_barrier()
    return mbarriers


@triton.jit
def start_copy(target: tl.tensor, source: tl.tensor, BYTES: tl.constexpr, mbarrier: tl.tensor, mask: tl.tensor) -> None:
    """Start a bulk copy from global to shared memory, which signals `mbarrier` when done. One thread does this."""
    code: tl.constexpr = """{
        .reg .pred p; setp.ne.b32 p, $5, 0;
        @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$4], $3;
        @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4];
    } // $0"""
    operands = [target, source.to(tl.int64), tl.full(target.shape, BYTES, tl.int32), mbarrier, mask.to(tl.int32)]
    asm(code, "=r,r,l,r,r,r", operands, tl.int32, False, 1)


@triton.jit
def await_copy(mbarrier: tl.tensor, parity: tl.tensor) -> None:
    """Wait for a copy to arrive. `parity` is the number of earlier copies on this barrier, modulo 2."""
    code: tl.constexpr = """{
        .reg .pred p;
        again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;
        @!p bra.uni again;
    } // $0"""
    asm(code, "=r,r,r", [mbarrier, parity], tl.int32, False, 1)


@triton.jit
def dot_bytes(left: tl.tensor, right: tl.constexpr, addend: tl.tensor) -> tl.tensor:
    """The dot product of two words' four unsigned bytes, plus `addend`."""
    operands = [left, tl.full(left.shape, right, tl.uint32), addend]
    return asm("dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selector: tl.constexpr) -> tl.tensor:
    """Pick four bytes, one for each hex digit of `selector`: 0 to 3 are those of `low`, and 4 to 7 of `high`."""
    operands = [low, high, tl.full(low.shape, selector, tl.int32)]
    return asm("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def make_pair(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round two float32 numbers to `DTYPE`, and pack them in one word."""
    code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return asm(code, "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def split_pair(pair: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The low and high halves of a pair, in float32."""
    low = pair.to(tl.int16).to(DTYPE, bitcast=True)
    high = (pair >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def add_pairs(left: tl.tensor, right: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Add two pairs, as `left * 1 + right`, since Ampere has no plain addition of bfloat16."""
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if tl.bfloat16 == DTYPE else "fma.rn.f16x2 $0, $1, $2, $3;"
    ones = tl.full(left.shape, 0x3F803F80 if tl.bfloat16 == DTYPE else 0x3C003C00, tl.int32)
    return asm(code, "=r,r,r,r", [left, ones, right], tl.int32, True, 1)


@triton.jit
def scale_pair(pair: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Multiply both halves of a pair by a float32 scale."""
    if tl.bfloat16 == DTYPE:
        scaled = asm("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [pair, make_pair(scale, scale, DTYPE)], tl.int32, True, 1)
    else:  # a scale can be too small for float16, though the weight that it gives is not
        low, high = split_pair(pair, DTYPE)
        scaled = make_pair(low * scale, high * scale, DTYPE)
    return scaled


@triton.jit
def mma(a: tl.tuple, b: tl.tuple, c: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """A warp's `a[16, 16] @ b[16, 8] + c[16, 8]` on the tensor cores. `fragments` shows what each thread holds."""
    types: tl.constexpr = "bf16.bf16" if tl.bfloat16 == DTYPE else "f16.f16"
    code: tl.constexpr = (
        "mma.sync.aligned.m16n8k16.row.col.f32."
        + types
        + ".f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
    )
    operands = [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]]
    return asm(code, "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r", operands, (tl.float32,) * 4, False, 1)
