"""Times every feature in NF4, through Python and the command line, beside the dense model where it has the feature.

    python benchmarks/features.py HuggingFaceTB/SmolLM2-135M-Instruct [--device cuda:0] [--skip calibrat]

A config file is first written out as a checkpoint of random weights. Python figures are of a second call.
"""

import argparse
import copy
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from generate import dense_model

import qbackend
from qbackend.cli.flags import DEFAULT_MODEL
from qbackend.utils.compat import CACHE


def seconds(work: Callable[[], object], warm: bool = True) -> float:
    """The time of one call, after an untimed one if `warm`."""
    if warm:
        seconds(work, warm=False)
    started = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - started


def model_features(model: transformers.PreTrainedModel, folder: str) -> dict[str, Callable[[], object]]:
    """A call that exercises each feature of a model, by the feature's name."""

    def ids(batch: int, count: int) -> torch.Tensor:
        return torch.randint(1000, (batch, count), device=model.device)

    def generate(batch: int, prompt: int, new: int, **options: object) -> Callable[[], object]:
        return lambda: model.generate(ids(batch, prompt), max_new_tokens=new, eos_token_id=None, **options)

    @torch.no_grad()
    def own_loop() -> None:
        output = model(ids(1, 500))
        for _ in range(32):
            output = model(ids(1, 1), **{CACHE: output[CACHE]})

    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj", "v_proj"])).eval()

    def lora_step(num_tokens: int) -> None:
        tokens = ids(1, num_tokens)
        adapted(tokens, labels=tokens).loss.backward()

    return {
        "generate 32": generate(1, 16, 32),
        "prompt of 3,000": generate(1, 3000, 1),
        "batch 100, 8 new": generate(100, 8, 8),
        "4 beams, 32 new": generate(1, 16, 32, num_beams=4),
        "own loop, 500 + 32": own_loop,
        "hidden states, 32 new": generate(1, 16, 32, output_hidden_states=True, return_dict_in_generate=True),
        "LoRA, 32 new": lambda: adapted.generate(ids(1, 16), max_new_tokens=32, eos_token_id=None),
        "LoRA step, 128 tokens": partial(lora_step, 128),
        "LoRA step, 2,048 tokens": partial(lora_step, 2048),
        "save": partial(model.save_pretrained, folder),
        "deepcopy": partial(copy.deepcopy, model),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--skip", default="^$", help="a regular expression of features to leave out")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def show(feature: str, *works: Callable[[], object], warm: bool = True) -> None:
        if not re.search(options.skip, feature):
            print(f"{feature:24}", *(f"{seconds(work, warm):9.2f}" for work in works), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        name = options.model
        dense = dense_model(options.model, options.device)
        if Path(name).is_file():
            name = f"{folder}/source"
            dense.save_pretrained(name)
            transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(name)
        load = partial(qbackend.load, name, "nf4", options.device, speculate=False)
        model = load()
        saved = f"{folder}/saved"
        model.save_pretrained(saved)
        print(f"{'seconds':24}  qbackend     dense")
        ours = model_features(model, saved)
        stock = model_features(dense, f"{folder}/dense")
        for feature, work in ours.items():
            show(feature, work, stock[feature])
        del dense, stock
        show("load, unchecked", partial(load, check=False), warm=False)
        show("load", load, warm=False)
        show("load, full check", partial(load, check="full"), warm=False)
        show("reload", partial(qbackend.load, saved, device=options.device), warm=False)
        show("plan", partial(qbackend.plan, name, "nf4", options.device))
        show("compare", partial(qbackend.compare, model, model))
        show("load, calibrated", partial(load, calibration="auto"), warm=False)
        on_device = ["--device", str(options.device)]
        commands = [
            ["--help"],
            ["devices"],
            ["plan", name, *on_device],
            ["run", name, "--max-new-tokens", "32", *on_device],
            ["quantize", name, "-o", saved, *on_device],
            ["compare", name, "--devices", f"cpu,{options.device}"],
            ["bench", name, *on_device],
        ]
        for command in commands:
            run = partial(subprocess.run, [sys.executable, "-m", "qbackend", *command], capture_output=True, check=True)
            show(f"qbackend {command[0]}", run, warm=False)


if __name__ == "__main__":
    main()
