"""Times one Llama block's four products on the CPU, in each instruction set that this processor has.

    python benchmarks/cpu_products.py [CONFIG.json]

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

from qbackend.backends.cpu.isa import BEST_FIRST, instruction_set
from qbackend.core.registry import registry

PROCESSORS = {"avx512": "skylake-avx512", "avx2": "haswell", "ssse3": "core2", "generic": "x86-64"}
ROWS = {1: 6, 256: 1}  # and the copies of the weights for each
QUANTS = ("nf4", "int8-gptq", "fp8")


def show(label: str, kernel_name: str, dtype: torch.dtype, shapes: list[tuple[int, int]]) -> None:
    kernel, times = registry().kernels[kernel_name], []
    for quant in QUANTS:
        weights = [registry().quantizer(quant).quantize(torch.randn(shape)) for shape in shapes]
        prepared = [(kernel.prepare(weight), weight.spec) for weight in weights]
        for rows, copies in ROWS.items():
            calls = [
                partial(kernel.multiply, x, {name: part.clone() for name, part in packed.items()}, spec, None)
                for packed, spec in prepared * copies
                for x in [torch.randn(rows, spec.columns, dtype=dtype)]
            ]
            times.append(min(timeit.repeat(lambda calls=calls: [call() for call in calls], number=1)) / copies)
    print(f"{label:22}", *(f"{1000 * time:13.2f}" for time in times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", type=Path, default=Path(__file__).parent / "shapes/llama-3.2-1b.json")
    parser.add_argument("--this-form-only", action="store_true")
    options, form = parser.parse_args(), instruction_set()
    shapes = block_shapes(json.loads(options.config.read_text()))
    if not options.this_form_only:
        print(f"{'format, rows':22}", *(f"{f'{quant}, {rows}':>13}" for quant in QUANTS for rows in ROWS), flush=True)
    show(form.name, "cpu-vector", torch.bfloat16 if form.has_bf16_dot else torch.float32, shapes)
    if options.this_form_only:
        return
    for lesser in BEST_FIRST[BEST_FIRST.index(form) + 1 :]:
        if lesser.name in PROCESSORS and form.name != "neon":
            features = ",".join(f"+{feature}" for feature in lesser.needs)
            target = {"NUMBA_CPU_NAME": PROCESSORS[lesser.name], "NUMBA_CPU_FEATURES": features}
            command = [sys.executable, __file__, str(options.config), "--this-form-only"]
            subprocess.run(command, env={**os.environ, **target}, check=True)
    show("portable kernel", "portable", torch.float32, shapes)


if __name__ == "__main__":
    main()
