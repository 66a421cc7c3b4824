"""Which form of the CPU kernels this processor runs."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # float32 numbers in a vector
    registers: int
    needs: tuple[str, ...] = ()

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512bf16" in self.needs


_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
BEST_FIRST = (
    InstructionSet("avx512-bf16", 16, 32, (*_AVX512, "avx512bf16")),
    InstructionSet("avx512", 16, 32, _AVX512),
    InstructionSet("avx2", 8, 16, ("avx2", "fma", "f16c")),
    InstructionSet("generic", 4, 16),
)


@cache
def instruction_set() -> InstructionSet:
    """The best form that Numba's target allows, so `NUMBA_CPU_FEATURES` can select a lesser one."""
    from numba.core import codegen, config

    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return next(isa for isa in BEST_FIRST if enabled.issuperset(isa.needs))
