"""The instruction sets that the CPU kernels can be compiled for, and which one this processor gets."""

import platform
from dataclasses import dataclass
from functools import cache

MAX_LANES = 16  # float32 numbers in the widest vector of any instruction set


@dataclass(frozen=True)
class InstructionSet:
    """What the tasks need to know of a processor's vector instructions."""

    name: str
    lanes: int  # float32 numbers in a vector
    registers: int  # vector registers
    features: tuple[str, ...] = ()  # what the processor must have, by LLVM's names
    byte_lookup: str | None = None  # an intrinsic that indexes a table of 16 bytes, in each 128 bits of a vector
    int16_dot: str | None = None  # an intrinsic that multiplies int16 numbers, and adds each pair of products

    @property
    def converts_float16(self) -> bool:
        """Whether the tasks may leave it to the processor to turn float16 into float32."""
        return self.lanes >= 8

    @property
    def has_bf16_dot(self) -> bool:
        """Whether one instruction multiplies pairs of bfloat16 numbers and adds them to float32 sums."""
        return "avx512bf16" in self.features


_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
BEST_FIRST = (
    InstructionSet("avx512-bf16", lanes=16, registers=32, features=(*_AVX512, "avx512bf16")),
    InstructionSet("avx512", lanes=16, registers=32, features=_AVX512),
    InstructionSet(
        "avx2",
        lanes=8,
        registers=16,
        features=("avx2", "fma", "f16c"),
        byte_lookup="llvm.x86.avx2.pshuf.b",
        int16_dot="llvm.x86.avx2.pmadd.wd",
    ),
    InstructionSet("neon", lanes=4, registers=32, features=("neon",), byte_lookup="llvm.aarch64.neon.tbl1.v16i8"),
    InstructionSet(
        "ssse3",
        lanes=4,
        registers=16,
        features=("ssse3",),
        byte_lookup="llvm.x86.ssse3.pshuf.b.128",
        int16_dot="llvm.x86.sse2.pmadd.wd",
    ),
    InstructionSet("generic", lanes=4, registers=16),
)


@cache
def instruction_set() -> InstructionSet:
    """The best instruction set that Numba's target allows. `NUMBA_CPU_FEATURES` can select a lesser one."""
    from numba.core import codegen, config

    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if platform.machine().lower() in ("aarch64", "arm64"):
        enabled.add("neon")  # part of the architecture, and not every system lists it
    return next(isa for isa in BEST_FIRST if enabled.issuperset(isa.features))
