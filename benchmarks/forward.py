"""Times one forward pass on the CPU, as a share of the dense model's time in the same dtype.

python benchmarks/forward.py openai-community/gpt2 google/flan-t5-base google-bert/bert-base-uncased
"""

import argparse
import timeit
from functools import partial

import torch
import transformers

from qbackend import load
from qbackend.nn.inputs import run_inputs

ROWS = (1, 8, 64, 512)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"{'tokens':44}", *(f"{rows:8}" for rows in ROWS))
    for name in options.models:
        models = {
            quant: load(name, quant, "cpu", calibration=False, dtype=options.dtype) for quant in ("nf4", "int8", "fp8")
        }
        dense = getattr(transformers, type(models["nf4"]).__name__)
        models = {"dense": dense.from_pretrained(name, dtype=options.dtype), **models}
        times = {key: [float("inf")] * len(ROWS) for key in models}
        for index, rows in enumerate(ROWS):
            batch = {"input_ids": torch.randint(1000, (1, rows))}
            for key, model in list(models.items()) * 3:  # in turns, so that a slow spell touches all alike
                seconds = timeit.repeat(partial(run_inputs, model, batch), number=1, repeat=1 if rows > 64 else 3)
                times[key][index] = min(times[key][index], *seconds)
        base = times.pop("dense")
        print(f"{name + ' dense, ms':44}", *(f"{1000 * time:8.1f}" for time in base))
        for key, found in times.items():
            print(
                f"{'  ' + key:44}", *(f"{time / own:8.2f}" for time, own in zip(found, base, strict=True)), flush=True
            )


if __name__ == "__main__":
    main()
