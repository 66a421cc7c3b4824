"""Times one Llama block's four matmuls on the CPU, in each instruction set that this processor has.

    python benchmarks/cpu_matmuls.py [CONFIG.json]

Figures are milliseconds: the best of five passes over copies of the weights that exceed the caches.
"""

import argparse
import json
import os
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import torch
from shapes import block_shapes

from qbackend.backends.cpu.isa import BEST_FIRST, InstructionSet, instruction_set
from qbackend.core.registry import registry
from qbackend.plugin import Kernel, Packed, WeightSpec

# For each x86 instruction set, a processor that has nothing better.
PROCESSORS = {"avx512": "skylake-avx512", "avx2": "haswell", "ssse3": "core2", "generic": "x86-64"}
# Token counts, and the copies of the weights for each. One token is bound by memory, so it must miss the caches.
WEIGHT_COPIES = {1: 6, 256: 1}
QUANTS = ("nf4", "int8-gptq", "fp8")


def time_block(kernel: Kernel, weights: list[tuple[Packed, WeightSpec]], num_tokens: int, dtype: torch.dtype) -> float:
    """Seconds for one matmul with each of the weights."""
    copies = WEIGHT_COPIES[num_tokens]
    calls = []
    for packed, spec in weights * copies:
        x = torch.randn(num_tokens, spec.columns, dtype=dtype)
        clone = {name: tensor.clone() for name, tensor in packed.items()}
        calls.append(partial(kernel.multiply, x, clone, spec, None))
    return min(timeit.repeat(lambda: [call() for call in calls], number=1)) / copies


def print_timings(label: str, kernel_name: str, dtype: torch.dtype, shapes: list[tuple[int, int]]) -> None:
    """Print one line of the table."""
    kernel = registry().kernels[kernel_name]
    cells = []
    for quant in QUANTS:
        quantized = [registry().quantizer(quant).quantize(torch.randn(shape)) for shape in shapes]
        weights = [(kernel.prepare(weight), weight.spec) for weight in quantized]
        for num_tokens in WEIGHT_COPIES:
            seconds = time_block(kernel, weights, num_tokens, dtype)
            cells.append(f"{1000 * seconds:13.2f}")
    print(f"{label:22}", *cells, flush=True)


def run_with(isa: InstructionSet, config: Path) -> None:
    """Print the line of a lesser instruction set. That takes a new process, since Numba's target is fixed at import."""
    features = ",".join(f"+{feature}" for feature in isa.features)
    environment = {**os.environ, "NUMBA_CPU_NAME": PROCESSORS[isa.name], "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, __file__, str(config), "--best-only"], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", type=Path, default=Path(__file__).parent / "shapes/llama-3.2-1b.json")
    parser.add_argument("--best-only", action="store_true", help="print only the best instruction set's line")
    options = parser.parse_args()
    shapes = block_shapes(json.loads(options.config.read_text()))
    best = instruction_set()
    dtype = torch.bfloat16 if best.has_bf16_dot else torch.float32
    if options.best_only:
        print_timings(best.name, "cpu-vector", dtype, shapes)
        return

    headings = [f"{quant}, {num_tokens}".rjust(13) for quant in QUANTS for num_tokens in WEIGHT_COPIES]
    print(f"{'format, tokens':22}", *headings, flush=True)
    print_timings(best.name, "cpu-vector", dtype, shapes)
    if best.name != "neon":
        for lesser in BEST_FIRST[BEST_FIRST.index(best) + 1 :]:
            if lesser.name in PROCESSORS:
                run_with(lesser, options.config)
    print_timings("portable kernel", "portable", torch.float32, shapes)


if __name__ == "__main__":
    main()
