"""Times one forward pass on the CPU, as a fraction of the dense model's time in the same dtype.

python benchmarks/forward.py openai-community/gpt2 google/flan-t5-base google-bert/bert-base-uncased
"""

import argparse
import timeit
from functools import partial

import torch
import transformers
from torch import nn

from qbackend import load
from qbackend.nn.inputs import run_inputs

TOKEN_COUNTS = (1, 8, 64, 512)
QUANTS = ("nf4", "int8", "fp8")
ROUNDS = 3


def best_seconds(models: dict[str, nn.Module], num_tokens: int) -> dict[str, float]:
    """Each model's quickest forward pass. They take turns, so that a slow spell touches all alike."""
    batch = {"input_ids": torch.randint(1000, (1, num_tokens))}
    repeats = 1 if num_tokens > 64 else 3
    best = dict.fromkeys(models, float("inf"))
    for _ in range(ROUNDS):
        for label, model in models.items():
            seconds = timeit.repeat(partial(run_inputs, model, batch), number=1, repeat=repeats)
            best[label] = min(best[label], *seconds)
    return best


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"{'tokens':44}", *(f"{num_tokens:8}" for num_tokens in TOKEN_COUNTS))
    for name in options.models:
        quantized = {quant: load(name, quant, "cpu", calibration=False, dtype=options.dtype) for quant in QUANTS}
        stock_class = getattr(transformers, type(quantized["nf4"]).__name__)
        models = {"dense": stock_class.from_pretrained(name, dtype=options.dtype), **quantized}
        columns = [best_seconds(models, num_tokens) for num_tokens in TOKEN_COUNTS]
        print(f"{name + ' dense, ms':44}", *(f"{1000 * seconds['dense']:8.1f}" for seconds in columns))
        for quant in QUANTS:
            ratios = [seconds[quant] / seconds["dense"] for seconds in columns]
            print(f"{'  ' + quant:44}", *(f"{ratio:8.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
