"""Times the CPU's matmul with a bfloat16 output head and float32 activations, beside torch's own.

    python benchmarks/cpu_dense.py [--vocabulary 49152] [--features 2048]

Figures are milliseconds, the best of five passes. The first line is the time that it takes just to read the head.
"""

import argparse
import timeit
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from qbackend.backends.cpu.operations import CpuOperations
from qbackend.plugin import DenseLinear

TOKEN_COUNTS = (1, 2, 4, 8)


def milliseconds(work: Callable[[], object]) -> str:
    work()  # it may compile
    return f"{1000 * min(timeit.repeat(work, number=1, repeat=5)):10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--features", type=int, default=2048)
    options = parser.parse_args()
    weight = torch.randn(options.vocabulary, options.features).bfloat16()
    head = DenseLinear("head", weight, bias=None, is_narrow=True)
    methods = {
        "qbackend": partial(CpuOperations(torch.float32).linear, layers=[head]),
        "torch, float32 head": partial(F.linear, weight=weight.float()),
        "torch, all bfloat16": lambda x: F.linear(x.bfloat16(), weight),
    }
    print(f"{'reading it':20}", milliseconds(weight.view(torch.int32).amax))
    print(f"{'tokens':20}", *(f"{count:10}" for count in TOKEN_COUNTS))
    for name, multiply in methods.items():
        cells = [milliseconds(partial(multiply, torch.randn(count, options.features))) for count in TOKEN_COUNTS]
        print(f"{name:20}", *cells, flush=True)


if __name__ == "__main__":
    main()
