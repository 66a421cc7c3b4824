"""Times the portable kernel against an earlier commit's, on one 2048 x 4096 layer.

    python benchmarks/portable_matmuls.py [--device cpu] [--baseline 7fce452] [--dtypes float32]

Times are milliseconds, the best of several that alternate between the two. A dense matmul in the same dtype shows how
much of that is not dequantizing. The last table counts the bytes that one token's operations read and write on a device
other than the CPU, for each weight.
"""

import argparse
import subprocess
import sys
import time
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qbackend.core.registry import registry
from qbackend.plugin import QuantizedWeight

SHAPE = (2048, 4096)
TOKEN_COUNTS = (1, 16, 512)
QUANTS = ("nf4", "int8-gptq", "fp8")
SECONDS_FOR_EACH = 0.5

Matmul = Callable[[Tensor], Tensor]


def module_at(commit: str, path: str) -> types.ModuleType:
    """A file of the repository, as it was at a commit."""
    source = subprocess.run(["git", "show", f"{commit}:{path}"], capture_output=True, text=True, check=True).stdout
    module = sys.modules[f"{commit}:{path}"] = types.ModuleType(f"{commit}:{path}")
    exec(source, vars(module))
    return module


def both_kernels(commit: str, weight: QuantizedWeight) -> list[Matmul]:
    """The earlier kernel, over that commit's own dequantization, and today's."""
    weights = module_at(commit, "qbackend/weights.py")
    spec = weight.spec
    old_spec = weights.WeightSpec(spec.rows, spec.columns, spec.bits, spec.values, spec.block)
    old_kernel = module_at(commit, "qbackend/portable.py").PortableKernel()
    old_kernel.restore = lambda packed, _: weights.QuantizedWeight(old_spec, **packed)
    kernel = registry().kernels["portable"]
    return [
        partial(old_kernel.multiply, packed=weight.tensors(), spec=old_spec, bias=None),
        partial(kernel.multiply, packed=kernel.prepare(weight), spec=spec, bias=None),
    ]


def best_seconds(matmuls: Sequence[Matmul], x: Tensor) -> list[float]:
    backend = registry().backend(x.device.type)
    best = [float("inf")] * len(matmuls)
    deadline = time.perf_counter() + SECONDS_FOR_EACH
    rounds = 0
    while rounds < 2 or time.perf_counter() < deadline:
        for index, matmul in enumerate(matmuls):
            started = time.perf_counter()
            matmul(x)
            backend.synchronize(x.device)
            best[index] = min(best[index], time.perf_counter() - started)
        rounds += 1
    return best


class Traffic(TorchDispatchMode):
    """Adds up the bytes of every operation's inputs and outputs. A broadcast input counts once."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None) -> object:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "view" not in func.__name__:
            for tensor in tree_leaves((args, result)):
                if isinstance(tensor, Tensor):
                    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
                    self.total += torch.Size(sizes).numel() * tensor.itemsize
        return result


def bytes_for_each_weight(matmul: Matmul) -> float:
    x = torch.empty(1, SHAPE[1], dtype=torch.bfloat16, device="meta")
    with Traffic() as traffic:
        matmul(x)
    return traffic.total / (SHAPE[0] * SHAPE[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--baseline", default="7fce452", help="a commit with the files of version 0.1.0")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    options = parser.parse_args()
    dense = torch.randn(SHAPE)
    weights = {quant: registry().quantizer(quant).quantize(dense) for quant in QUANTS}

    print(f"{'dtype':9} {'format':10} {'tokens':>6} {'baseline':>9} {'now':>9} {'dense':>9} {'speed-up':>9}")
    for name in options.dtypes:
        dtype = getattr(torch, name)
        dense_matmul = partial(F.linear, weight=dense.to(options.device, dtype))
        for quant, weight in weights.items():
            matmuls = [*both_kernels(options.baseline, weight.to(options.device)), dense_matmul]
            for num_tokens in TOKEN_COUNTS:
                x = torch.randn(num_tokens, SHAPE[1]).to(options.device, dtype)
                seconds = best_seconds(matmuls, x)
                cells = " ".join(f"{1000 * each:9.2f}" for each in seconds)
                print(f"{name:9} {quant:10} {num_tokens:6} {cells} {seconds[0] / seconds[1]:8.1f}x", flush=True)

    print(f"\n{'format':10} {'baseline':>9} {'now':>9}  (bytes for each weight, in bfloat16)")
    for quant, weight in weights.items():
        before, after = map(bytes_for_each_weight, both_kernels(options.baseline, weight.to("meta")))
        print(f"{quant:10} {before:9.1f} {after:9.1f}")


if __name__ == "__main__":
    main()
