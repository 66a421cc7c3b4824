"""A pytest plugin under which any processor runs the CPU tasks as they are written for AVX-512 BF16.

LLVM splits wide vectors to suit the real processor. Only the three intrinsics need replacing, as Intel defines them.
"""

from qbackend.backends import cpu
from qbackend.backends.cpu import compiler, isa, kernel
from qbackend.backends.cpu.vectors import F32, Value


def permute(table, indices):
    indices &= table.lanes - 1
    result = table
    for lane in range(table.lanes):
        result = result.with_lane(lane, table.lane(indices.lane(lane)))
    return result


def dot_of_pairs(total, left, right):
    high = (left & -0x10000).view(F32).fma((right & -0x10000).view(F32), total)
    return (left << 16).view(F32).fma((right << 16).view(F32), high)


EMULATED = {
    "llvm.x86.avx512.permvar.hi.512": permute,
    "llvm.x86.avx512.permvar.sf.512": permute,
    "llvm.x86.avx512bf16.dpbf16ps.512": dot_of_pairs,
}
real_call = Value.call


def call(self, name, *others, **options):
    return EMULATED[name](self, *others) if name in EMULATED else real_call(self, name, *others, **options)


Value.call = call
cpu.instruction_set = compiler.instruction_set = kernel.instruction_set = lambda: isa.BEST_FIRST[0]
