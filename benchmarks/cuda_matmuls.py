"""Times one Llama block's four matmuls on CUDA beside cuBLAS and bitsandbytes, in microseconds.

    python benchmarks/cuda_matmuls.py [CONFIG.json] [--rows 1 8 16 64 256 2048] [--only nf4 q4_k] [--imitate sm_75]

Each figure is the median of 15 replays of a CUDA graph, over copies of the weights that together far
exceed the L2 cache. Each matmul waits for the one before it, as in a model.
"""

import argparse
import json
import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from shapes import block_shapes
from torch import Tensor

from qbackend.backends.cuda.cards import IMITATE_VARIABLE, IMITATIONS
from qbackend.backends.cuda.graphs import capture
from qbackend.backends.cuda.kernel import FP8MatmulKernel, TritonKernel
from qbackend.backends.cuda.operations import CudaOperations
from qbackend.conformance.samples import COMPACT_ENCODINGS, random_weight
from qbackend.plugin import Adapter, PackedLinear, QuantizedWeight, Quantizer
from qbackend.quantizers import FP8, NF4, Int8GPTQ

COPIES = 6
Matmul = Callable[[Tensor], object]


def microseconds(calls: list[Callable[[], object]]) -> float:
    """The median time that the GPU takes to make all the calls, as one CUDA graph."""

    def run() -> None:
        for call in calls:
            call()

    replay = capture(torch.device("cuda", torch.cuda.current_device()), run)
    times = []
    for _ in range(15):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        replay()  # so that the timed replay is queued before the GPU reaches it
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000)
    return statistics.median(times)


def random_codes(encoding: str, weight: Tensor) -> QuantizedWeight:
    """A weight of the same shape, in an encoding that files have and no quantizer makes."""
    rows, columns = weight.shape
    sample = random_weight(COMPACT_ENCODINGS[encoding](64, columns)).to(weight.device)
    return sample.take_rows(torch.arange(rows, device=weight.device) % 64)


def ours(source: Quantizer | str, weight: Tensor, rank: int = 0, batch_invariant: bool = False) -> Matmul:
    """A layer as the fused step runs it, with a float32 adapter if it is given a rank."""
    quantized = random_codes(source, weight) if isinstance(source, str) else source.quantize(weight)
    kernel = (
        TritonKernel() if FP8MatmulKernel().refusal(quantized.spec, weight.device, weight.dtype) else FP8MatmulKernel()
    )
    rows, columns = weight.shape
    draw = partial(torch.randn, device=weight.device)
    adapters = (Adapter(draw(rank, columns), draw(rows, rank), scale=1.0),) if rank else ()
    layer = PackedLinear("layer", kernel, kernel.prepare(quantized), quantized.spec, None, adapters)
    return partial(CudaOperations(weight.device, weight.dtype, batch_invariant).linear, layers=[layer])


def bitsandbytes(weight: Tensor) -> Matmul:
    import bitsandbytes as bnb

    codes, state = bnb.functional.quantize_4bit(weight, quant_type="nf4")
    return lambda x: bnb.matmul_4bit(x, codes.t(), state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", type=Path, default=Path(__file__).parent / "shapes/llama-3.1-8b.json")
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 8, 16, 64, 256, 2048])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--only", nargs="*", default=[""], help="the lines whose names end in one of these")
    parser.add_argument("--imitate", choices=IMITATIONS, help="use a lesser GPU's kernels and limits")
    options = parser.parse_args()
    if options.imitate:
        os.environ[IMITATE_VARIABLE] = options.imitate
    draw = partial(torch.randn, device="cuda", dtype=getattr(torch, options.dtype))
    config = json.loads(options.config.read_text())
    weights = [draw(shape) * 0.02 for _ in range(COPIES) for shape in block_shapes(config)]
    contenders: dict[str, Callable[[Tensor], Matmul]] = {
        "dense cuBLAS": lambda weight: partial(F.linear, weight=weight),
        "bitsandbytes nf4": bitsandbytes,
        "qbackend nf4": partial(ours, NF4()),
        "qbackend nf4, invariant": partial(ours, NF4(), batch_invariant=True),
        "qbackend nf4, LoRA 16": partial(ours, NF4(), rank=16),
        "qbackend int8-gptq": partial(ours, Int8GPTQ()),
        "qbackend fp8": partial(ours, FP8()),
        "qbackend fp8 activations": partial(ours, FP8(activations=True)),
        **{f"qbackend {name}": partial(ours, name) for name in ("q4_k", "q6_k", "q8_0", "mxfp4", "nvfp4")},
    }
    print(f"{torch.cuda.get_device_name():24}", *(f"{rows:7}" for rows in options.rows))
    for name, prepare in contenders.items():
        if not name.endswith(tuple(options.only)):
            continue
        matmuls = [prepare(weight) for weight in weights]
        times = []
        for rows in options.rows:
            inputs = {columns: draw(rows, columns) for columns in {weight.shape[1] for weight in weights}}
            calls = [partial(matmul, inputs[w.shape[1]]) for matmul, w in zip(matmuls, weights, strict=True)]
            times.append(microseconds(calls) / COPIES)
        print(f"{name:24}", *(f"{time:7.1f}" for time in times), flush=True)


if __name__ == "__main__":
    main()
