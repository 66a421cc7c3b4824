"""Runs GGUF files on the CPU beside llama.cpp: perplexity, memory, and tokens a second at one token a step.

    python benchmarks/gguf_files.py LLAMA_BUILD/bin MODEL.gguf [MORE.gguf ...]

A config from benchmarks/shapes/ stands for a Q4_K_M file of that shape with random weights, which has no perplexity.
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

import qbackend
from qbackend.tools.speed import time_generation

RUN_LENGTH = 512


@torch.no_grad()
def perplexity(model: PreTrainedModel, file: Path, text: str, count: int) -> float:
    """As llama-perplexity defines it: each run of tokens begins with BOS, if texts do, and its second half counts."""
    tokenizer = qbackend.load_tokenizer(file)
    runs = torch.tensor(tokenizer(text).input_ids[: count * RUN_LENGTH]).view(count, RUN_LENGTH)
    if tokenizer("").input_ids:
        runs[:, 0] = tokenizer.bos_token_id
    half = RUN_LENGTH // 2
    losses = [
        F.cross_entropy(model(run[None], logits_to_keep=half).logits[0, :-1].float(), run[half + 1 :]) for run in runs
    ]
    return torch.stack(losses).mean().exp().item()


def print_perplexities(model: PreTrainedModel, peer: llama_cpp.File, count: int) -> None:
    text = "\n".join(topics.values())[: 16 * count * RUN_LENGTH]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.txt")
        path.write_text(text, encoding="utf-8")
        theirs = peer.perplexity(path, RUN_LENGTH, count)
    ours = perplexity(model, peer.file, text, count)
    print(f"  perplexity  {ours:.4f}, llama.cpp {theirs:.4f} ({ours / theirs - 1:+.2%})")


def print_speeds(model: PreTrainedModel, peer: llama_cpp.File, options: argparse.Namespace) -> None:
    ours = []
    theirs = []
    for _ in range(options.rounds):  # in turns, since other work may share the memory bandwidth
        speed = time_generation(model, 1, options.prompt, options.new, repeats=1)
        ours.append([speed.prefill, speed.decode])
        theirs.append(peer.rates(options.prompt, options.new, repeats=1))
    for index, phase in enumerate(["prefill", "decode"]):
        our_rate, their_rate = (statistics.median(rates[index] for rates in side) for side in (ours, theirs))
        print(f"  {phase:<10}  {our_rate:.1f} tokens/s, llama.cpp {their_rate:.1f} ({our_rate / their_rate:.2f}x)")


def measure(peer: llama_cpp.File, has_text: bool, options: argparse.Namespace) -> None:
    started = time.perf_counter()
    model = qbackend.load(peer.file, device="cpu", speculate=False)
    print(f"{peer.file.name}, loaded and checked in {time.perf_counter() - started:.1f} s")
    held = qbackend.report(model).to_dict()["bytes"]
    stored = peer.file.stat().st_size
    print(f"  weights     {held / 2**20:.0f} MiB, the file {stored / 2**20:.0f} MiB ({held / stored:.2f}x)")
    if has_text and options.runs:
        print_perplexities(model, peer, options.runs)
    if options.rounds:
        print_speeds(model, peer, options)
    print(f"  calls       {qbackend.report(model).to_dict()['calls']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder of a native build of llama.cpp")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=8, help=f"of {RUN_LENGTH} tokens of Python's manual, or 0")
    parser.add_argument("--rounds", type=int, default=3, help="of timing, or 0")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new", type=int, default=64)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files made from configs")
    options = parser.parse_args()
    for file in options.files:
        if file.suffix == ".json":
            measure(llama_cpp.Model(options.programs, file, "Q4_K_M", options.keep, bf16_head=False), False, options)
        else:
            measure(llama_cpp.File(options.programs, file), True, options)
        gc.collect()


if __name__ == "__main__":
    main()
