"""Times speculative decoding and the screened head on a real model's greedy answers, by kind of prompt.

    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --llama-cpp BIN --gguf FILE
    python benchmarks/speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --save answers.json
    python benchmarks/speculation.py benchmarks/shapes/llama-3.1-8b.json --replay answers.json --device cuda:0

A replay forces a real model's answers through a shape's real steps, so its gain is a projection. Rates are of decoding
alone. The ways take turns on each prompt, so that a shared machine's drift falls on all alike.
"""

import argparse
import json
import random
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

import qbackend
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.generation.drafters import ContextDrafter

HELD_OUT = Path(__file__).parent / "prompts" / "held_out.json"
LOOKUP_DRAFT = 3  # llama.cpp's default


class Case(NamedTuple):
    kind: str
    prompt: list[int]
    answer: list[int] | None = None  # if it is to be forced


class Timing(NamedTuple):
    tokens: int
    seconds: float
    answer: list[int] | None = None


class Clock:
    """A streamer that notes when each token comes, after the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def force(text: list[int], ids: Tensor, scores: Tensor) -> Tensor:
    scores[:, text[ids.shape[1]]] = torch.inf
    return scores


def time_ours(model: PreTrainedModel, new: int, case: Case, full_head: bool = False) -> Timing:
    options: dict[str, Any] = {"max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    if case.answer is not None:
        processor = partial(force, case.prompt + case.answer)
        options |= {"max_new_tokens": len(case.answer), "eos_token_id": None, "logits_processor": [processor]}
    elif full_head:  # a processor of the caller's is given every logit
        options["logits_processor"] = [lambda _, scores: scores]
    ids = torch.tensor([case.prompt], device=model.device)
    clock = Clock()
    output = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    answer = output[0, ids.shape[1] :].tolist()
    return Timing(len(answer) - 1, clock.times[-1] - clock.times[1], answer)


def time_llama_cpp(options: argparse.Namespace, decode: Callable[[list[int]], str], draft: int, case: Case) -> Timing:
    """Its answers are its own, since its weights are rounded in another way."""
    command = [options.llama_cpp / "llama-lookup", "-m", options.gguf, "-p", decode(case.prompt), "-n", options.new]
    command += ["-t", torch.get_num_threads(), "--temp", 0, "--spec-draft-n-max", draft, "-c", 1024, "--no-escape"]
    log = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stderr
    tokens, seconds = re.findall(r"decoded +(\d+) tokens in +([\d.]+) seconds", log)[0]
    return Timing(int(tokens) - 1, float(seconds))


def never_accepted(length: int) -> Case:
    """A text over a few tokens, which repeats itself all the time, but never as the drafter guesses."""
    rng = random.Random(0)
    alphabet = range(100, 108)
    prompt = rng.choices(alphabet, k=128)
    drafter = ContextDrafter(prompt, longest_draft=1)
    answer: list[int] = []
    for _ in range(length):
        guesses = drafter.draft(row_cost=0.0)
        answer.append(rng.choice([token for token in alphabet if token not in guesses]))
        drafter.append(answer[-1])
    return Case("never accepted", prompt, answer)


def read_cases(options: argparse.Namespace) -> list[Case]:
    if options.replay:
        return [Case(*case) for case in json.loads(options.replay.read_text())]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    template = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=True)
    return [
        Case(kind, template([{"role": "user", "content": text}])["input_ids"])
        for kind, texts in json.loads(options.prompts.read_text()).items()
        for text in texts
    ]


def load(options: argparse.Namespace, speculate: bool) -> PreTrainedModel:
    source = RandomWeights(Path(options.model), options.device) if options.replay else options.model
    settings = {"calibration": False, "batch_invariant": True, "speculate": speculate}
    return qbackend.load(source, options.quant, options.device, **settings)


def print_table(timings: dict[str, dict[str, list[Timing]]]) -> None:
    print(" | ".join(["tokens/s", *next(iter(timings.values()))]))
    for way, by_kind in timings.items():
        rates = [sum(one.tokens for one in runs) / sum(one.seconds for one in runs) for runs in by_kind.values()]
        print(" | ".join([way, *(f"{rate:.1f}" for rate in rates)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, default=HELD_OUT)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quant", default="nf4")
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--save", type=Path, help="write the prompts and answers, for --replay")
    parser.add_argument("--replay", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of a native build's programs")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    cases = read_cases(options)
    plain = load(options, speculate=False)
    speculating = load(options, speculate=True)
    ours = {
        "one token a step, full head": partial(time_ours, plain, options.new, full_head=True),
        "one token a step": partial(time_ours, plain, options.new),
        "speculating": partial(time_ours, speculating, options.new),
    }
    ways: dict[str, Callable[[Case], Timing]] = dict(ours)
    if options.llama_cpp:
        peer = partial(time_llama_cpp, options, AutoTokenizer.from_pretrained(options.model).decode)
        ways |= {"llama.cpp": partial(peer, 0), "llama.cpp, n-gram lookup": partial(peer, LOOKUP_DRAFT)}
    for way in ours.values():
        way(cases[-1])  # compiles, and makes the screen

    timings: dict[str, dict[str, list[Timing]]] = {name: defaultdict(list) for name in ways}
    answered = []
    for case in cases:
        results = {name: way(case) for name, way in ways.items()}
        (answer,) = {tuple(results[name].answer or ()) for name in ours}  # they must all be the same
        answered.append(case._replace(answer=list(answer)))
        for name, result in results.items():
            timings[name][case.kind].append(result)
    for by_kind in timings.values():
        by_kind["all"] = [result for results in by_kind.values() for result in results]
    print_table(timings)
    if options.save:
        options.save.write_text(json.dumps(answered))

    print(qbackend.report(speculating).to_dict()["speculation"], qbackend.report(plain).to_dict()["head_screen"])
    worst = never_accepted(options.new)
    rounds = [[time_ours(model, options.new, worst).seconds for model in (plain, speculating)] for _ in range(3)]
    without, with_drafts = map(min, zip(*rounds, strict=True))
    print(f"when no draft is ever accepted, speculation costs {with_drafts / without - 1:.1%}")


if __name__ == "__main__":
    main()
