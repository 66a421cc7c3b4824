"""Times one Llama block's four matmuls on the CPU, in each instruction set that this processor has.

    python benchmarks/cpu_matmuls.py [CONFIG.json]
    python benchmarks/cpu_matmuls.py --best-only --quants nf4 q4_k mxfp4 --tokens 1 2 4 8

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
from qbackend.conformance.samples import COMPACT_ENCODINGS, random_weight
from qbackend.core.registry import registry
from qbackend.plugin import Kernel, Packed, QuantizedWeight, WeightSpec

# For each x86 instruction set, a processor that has nothing better.
PROCESSORS = {"avx512": "skylake-avx512", "avx2": "haswell", "ssse3": "core2", "generic": "x86-64"}
MEMORY_BOUND_TOKENS = 16  # up to so many must miss the caches, so they go over several copies of the weights
WEIGHT_COPIES = 6
QUANTS = ("nf4", "int8-gptq", "fp8")


def time_block(kernel: Kernel, weights: list[tuple[Packed, WeightSpec]], num_tokens: int, dtype: torch.dtype) -> float:
    """Seconds for one matmul with each of the weights."""
    copies = WEIGHT_COPIES if num_tokens <= MEMORY_BOUND_TOKENS else 1
    calls = []
    for packed, spec in weights * copies:
        x = torch.randn(num_tokens, spec.columns, dtype=dtype)
        clone = {name: tensor.clone() for name, tensor in packed.items()}
        calls.append(partial(kernel.multiply, x, clone, spec, None))
    return min(timeit.repeat(lambda: [call() for call in calls], number=1)) / copies


def make_weight(quant: str, shape: tuple[int, int]) -> QuantizedWeight:
    """A random weight from a quantizer, or in one of the conformance suite's compact encodings."""
    if quant in COMPACT_ENCODINGS:
        return random_weight(COMPACT_ENCODINGS[quant](*shape))
    return registry().quantizer(quant).quantize(torch.randn(shape))


def print_timings(label: str, kernel_name: str, dtype: torch.dtype, options: argparse.Namespace) -> None:
    """Print a line of the table for each format that the kernel accepts."""
    kernel = registry().kernels[kernel_name]
    shapes = block_shapes(json.loads(options.config.read_text()))
    for quant in options.quants:
        if kernel.refusal(make_weight(quant, (64, 256)).spec, torch.device("cpu"), dtype):
            continue
        quantized = [make_weight(quant, shape) for shape in shapes]
        weights = [(kernel.prepare(weight), weight.spec) for weight in quantized]
        cells = [f"{1000 * time_block(kernel, weights, num_tokens, dtype):8.2f}" for num_tokens in options.tokens]
        print(f"{label:12} {kernel_name:12} {quant:14}", *cells, flush=True)


def run_with(isa: InstructionSet) -> None:
    """Print a lesser instruction set's lines. That takes a new process, since Numba's target is fixed at import."""
    features = ",".join(f"+{feature}" for feature in isa.features)
    environment = {**os.environ, "NUMBA_CPU_NAME": PROCESSORS[isa.name], "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, __file__, *sys.argv[1:], "--best-only"], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", type=Path, default=Path(__file__).parent / "shapes/llama-3.2-1b.json")
    parser.add_argument("--quants", nargs="+", default=QUANTS, help=f"or any of {', '.join(COMPACT_ENCODINGS)}")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 256])
    parser.add_argument("--kernels", nargs="+", default=["cpu-integer", "cpu-vector"])
    parser.add_argument("--best-only", action="store_true", help="print only the best instruction set's lines")
    options = parser.parse_args()
    best = instruction_set()
    dtype = torch.bfloat16 if best.has_bf16_dot else torch.float32
    print(f"{'tokens':40}", *(f"{num_tokens:8}" for num_tokens in options.tokens), flush=True)
    for kernel_name in options.kernels:
        print_timings(best.name, kernel_name, dtype, options)
    if options.best_only:
        return

    if best.name != "neon":
        for lesser in BEST_FIRST[BEST_FIRST.index(best) + 1 :]:
            if lesser.name in PROCESSORS:
                run_with(lesser)
    print_timings(best.name, "portable", torch.float32, options)


if __name__ == "__main__":
    main()
