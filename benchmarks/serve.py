"""Times `qbackend serve` through the openai client, beside `generate()` on the same prompts.

    python benchmarks/serve.py HuggingFaceTB/SmolLM2-135M-Instruct

A rate is the answers' tokens over the whole time, prompts included, in the best round. Answers are greedy and streamed.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import openai
import torch

import qbackend
from qbackend.tools.prompts import encode_turns

HELD_OUT = Path(__file__).parent / "prompts" / "held_out.json"
CONTEXT = 1024


def turns(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def rate(answer_all: Callable[[list[str]], Iterable[int]], prompts: list[str], rounds: int) -> float:
    """`answer_all` gives the length of each prompt's answer."""
    rates = []
    for number in range(rounds):
        started = time.perf_counter()
        # Numbered, since the batch would find a prompt that it has seen in its cache.
        tokens = sum(answer_all([f"{number + 1}. {prompt}" for prompt in prompts]))
        rates.append(tokens / (time.perf_counter() - started))
    return max(rates)


def time_generate(options: argparse.Namespace, prompts: list[str]) -> float:
    model = qbackend.load(options.model, options.quant, options.device)
    tokenizer = qbackend.load_tokenizer(options.model)

    def ask(prompt: str, count: int = options.new) -> int:
        ids = torch.tensor([encode_turns(tokenizer, turns(prompt))], device=model.device)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return output.shape[1] - ids.shape[1]

    ask("Count to ten.", count=8)  # makes the screened head
    return rate(partial(map, ask), prompts, options.rounds)


def ask_server(client: openai.OpenAI, count: int, prompt: str) -> int:
    settings = {"max_tokens": count, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    *_, last = client.chat.completions.create(model="model", messages=turns(prompt), **settings)
    return last.usage.completion_tokens


@contextmanager
def server(options: argparse.Namespace, batching: str) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "qbackend", "serve", options.model, "--name", "model", "--port", "0"]
    command += ["--quant", options.quant, "--device", options.device, "--context", str(CONTEXT), "--batching", batching]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+/v1", line)))
            yield openai.OpenAI(base_url=url, api_key="none")
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quant", default="nf4")
    parser.add_argument("--new", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batching", nargs="+", default=["auto", "always"])
    options = parser.parse_args()
    prompts = [texts[0] for texts in json.loads(HELD_OUT.read_text()).values()]  # one of each kind

    print(f"tokens/s | one client | {len(prompts)} clients")
    for batching in options.batching:
        with server(options, batching) as client, ThreadPoolExecutor(len(prompts)) as pool:
            ask_server(client, 8, "Count to ten.")
            ask = partial(ask_server, client, options.new)
            alone = rate(partial(map, ask), prompts, options.rounds)
            together = rate(partial(pool.map, ask), [f"Now: {prompt}" for prompt in prompts], options.rounds)
        print(f"--batching {batching} | {alone:.1f} | {together:.1f}", flush=True)
    print(f"generate() | {time_generate(options, prompts):.1f} |")


if __name__ == "__main__":
    main()
