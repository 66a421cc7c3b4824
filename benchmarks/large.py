"""Loads a config with random weights onto a GPU and generates, and says what that takes in time and memory.

python benchmarks/large.py benchmarks/shapes/qwen3-30b-a3b.json
python benchmarks/large.py benchmarks/shapes/llama-3.1-8b.json --quant int8 --calibration 128 512
"""

import argparse
from pathlib import Path

import torch
import transformers

import qbackend
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.tools.speed import time_generation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--quant", default="nf4")
    parser.add_argument("--calibration", nargs=2, type=int, metavar=("SEQUENCES", "TOKENS"), help="of random ids")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    device = torch.device("cuda:0")
    source = RandomWeights(options.config, device)
    calibration = [torch.randint(1000, options.calibration)] if options.calibration else False
    model = qbackend.load(source, options.quant, device, calibration=calibration, speculate=False)
    print(f"load                      {qbackend.report(model).to_dict()['seconds']:8.1f} s")
    speed = time_generation(model, batch=1, prompt=128, new=256)
    print(f"128 tokens in, 256 out    {speed.overall:8.1f} tokens/s")
    print(f"weights                   {model.get_memory_footprint() / 1e9:8.2f} GB")
    print(f"allocated afterwards      {torch.cuda.memory_allocated() / 1e9:8.2f} GB")
    print(f"allocated at the peak     {torch.cuda.max_memory_allocated() / 1e9:8.2f} GB")


if __name__ == "__main__":
    main()
