"""Which form of the CPU kernels this processor runs."""

import platform
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # float32 numbers in a vector
    registers: int
    needs: tuple[str, ...] = ()
    byte_lookup: str | None = None  # looks bytes up in a table of 16, in each 128 bits of a vector

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512bf16" in self.needs


_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
BEST_FIRST = (
    InstructionSet("avx512-bf16", 16, 32, (*_AVX512, "avx512bf16")),
    InstructionSet("avx512", 16, 32, _AVX512),
    InstructionSet("avx2", 8, 16, ("avx2", "fma", "f16c"), "llvm.x86.avx2.pshuf.b"),
    InstructionSet("neon", 4, 32, ("neon",), "llvm.aarch64.neon.tbl1.v16i8"),
    InstructionSet("ssse3", 4, 16, ("ssse3",), "llvm.x86.ssse3.pshuf.b.128"),
    InstructionSet("generic", 4, 16),
)


@cache
def instruction_set() -> InstructionSet:
    """The best form that Numba's target allows, so `NUMBA_CPU_FEATURES` can select a lesser one."""
    from numba.core import codegen, config

    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if platform.machine().lower() in ("aarch64", "arm64"):
        enabled.add("neon")  # part of the architecture, and not every system lists it
    return next(isa for isa in BEST_FIRST if enabled.issuperset(isa.needs))
