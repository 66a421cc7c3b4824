"""Times tensor parallelism on the fused step and on the stock forward, beside one rank that holds the whole model.

torchrun --standalone --nproc-per-node 2 benchmarks/ranks.py benchmarks/shapes/pythia-160m.json --new 32
torchrun --standalone --nproc-per-node 2 benchmarks/ranks.py benchmarks/shapes/llama-3.1-8b.json --device cuda
"""

import argparse
import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import qbackend
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.tools.speed import time_generation

PROMPT = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--device", default="cpu", help="a kind of device")
    parser.add_argument("--new", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", qbackend.SlowPathWarning)
    device = torch.device(options.device, None if options.device == "cpu" else int(os.environ["LOCAL_RANK"]))

    def measure(label: str, model: transformers.PreTrainedModel, path: str) -> None:
        before = qbackend.report(model).to_dict()["calls"][path]
        speed = time_generation(model, 1, PROMPT, options.new, options.repeats, do_sample=True)
        if qbackend.report(model).to_dict()["calls"][path] == before:
            raise SystemExit(f"{label} did not run: {qbackend.report(model).to_dict()['calls']}")
        if dist.get_rank() == 0:
            print(f"{label:32}{speed.decode:10.1f} tokens/s", flush=True)

    model = qbackend.load(RandomWeights(options.config, device), "nf4", device, parallel="tensor")
    measure(f"{dist.get_world_size()} ranks, fused step", model, "fused")
    model.base_model.register_forward_hook(lambda *_: None)
    measure(f"{dist.get_world_size()} ranks, stock forward", model, "stock")
    qbackend.release(model)
    del model
    if dist.get_rank() == 0:
        measure(
            "one rank, fused step",
            qbackend.load(RandomWeights(options.config, device), "nf4", device, speculate=False),
            "fused",
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
