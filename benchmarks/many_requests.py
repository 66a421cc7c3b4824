"""Times transformers' continuous batching over the fused step, beside a static batch and beside the dense model.

    python benchmarks/many_requests.py benchmarks/shapes/llama-3.1-8b.json --device cuda
    python benchmarks/many_requests.py HuggingFaceTB/SmolLM2-135M-Instruct --requests 32 --at-a-time 4 --new 32

Prompts and answers are from half to one and a half times their mean length. Every figure is in output tokens a
second, with the prompts' time included, and is the median after a warm-up. No prompt comes twice, so none is cached.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from generate import dense_model
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from qbackend import load, release, report
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.utils.batching_compat import PAGE_SIZE

WAVES = 4  # with few requests at a time, there are so many times more in all
PATIENCE = 600  # seconds for one result
DENSE_PAGE_SIZE = 32


class Workload(NamedTuple):
    """Some requests, and their mean lengths."""

    requests: int = 256
    prompt: int = 128
    new: int = 128

    def lengths(self, mean: int, seed: int) -> list[int]:
        """Spread evenly about the mean, in a random order."""
        lengths = [round(mean * (0.5 + (index + 0.5) / self.requests)) for index in range(self.requests)]
        random.Random(seed).shuffle(lengths)
        return lengths

    def prompts(self, model: PreTrainedModel) -> list[list[int]]:
        """New tokens on each call."""
        return [random_tokens(model, length).tolist() for length in self.lengths(self.prompt, seed=0)]


class Comparison(NamedTuple):
    """One line of the table."""

    name: str
    rate: float
    baseline_name: str
    baseline: float


def random_tokens(model: PreTrainedModel, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.get_text_config().vocab_size // 2, shape)


def median_rate(prepare: Callable[[], Callable[[], int]], repeats: int) -> float:
    """`prepare` makes the inputs, and returns the call to time, which gives its number of output tokens."""
    rates = []
    for _ in range(repeats + 1):
        call = prepare()
        started = time.perf_counter()
        rates.append(call() / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def static_rate(model: PreTrainedModel, workload: Workload, repeats: int) -> float:
    """One full batch through `generate()`, in which every prompt and every answer has the mean length."""

    def call(ids: torch.Tensor) -> int:
        options = {"max_new_tokens": workload.new, "do_sample": False, "eos_token_id": None}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, workload.prompt :].cpu().numel()

    shape = (workload.requests, workload.prompt)
    return median_rate(lambda: partial(call, random_tokens(model, *shape).to(model.device)), repeats)


def count_tokens(results: list[Any]) -> int:
    for result in results:
        if result is None or result.error:
            raise RuntimeError("A request did not finish." if result is None else result.error)
    return sum(len(result.generated_tokens) for result in results)


def served_rate(model: PreTrainedModel, workload: Workload, repeats: int, **settings: Any) -> float:
    """All the requests at once, to a manager that is already running, as a server's is."""
    generation = GenerationConfig(eos_token_id=-1)
    config = ContinuousBatchingConfig(**settings)
    answer_lengths = workload.lengths(workload.new, seed=1)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=config) as manager:

        def call(prompts: list[list[int]]) -> int:
            for prompt, length in zip(prompts, answer_lengths, strict=True):
                manager.add_request(prompt, max_new_tokens=length)
            return count_tokens([manager.get_result(timeout=PATIENCE) for _ in prompts])

        return median_rate(lambda: partial(call, workload.prompts(model)), repeats)


def one_call_rate(model: PreTrainedModel, workload: Workload, repeats: int) -> float:
    """`generate_batch`, which makes and ends a manager. It takes one length for all the answers."""

    def call(prompts: list[list[int]]) -> int:
        generation = GenerationConfig(max_new_tokens=workload.new, eos_token_id=-1)
        return count_tokens(list(model.generate_batch(prompts, generation, progress_bar=False).values()))

    return median_rate(lambda: partial(call, workload.prompts(model)), repeats)


def dense_settings(workload: Workload, at_a_time: int, device: torch.device) -> dict[str, dict[str, Any]]:
    """Those worth trying. The cache and the steps are small, since the stock forward's masks grow with both."""
    longest = 3 * (workload.prompt + workload.new) // 2
    small = {
        PAGE_SIZE: DENSE_PAGE_SIZE,
        "num_blocks": 3 * at_a_time * (longest // DENSE_PAGE_SIZE + 2) // 2,
        "max_batch_tokens": 2 * workload.prompt + at_a_time,
        "max_requests_per_batch": at_a_time,
    }
    if device.type != "cuda":
        return {"eager": small}
    graphs = small | {
        "use_cuda_graph": True,
        "q_padding_interval_size": 4 * at_a_time,
        "kv_padding_interval_size": 1024,
    }
    return {
        "graphs": graphs | {"use_async_batching": False},
        "graphs, async": graphs | {"use_async_batching": True},
        "graphs, async, less padding": graphs | {"use_async_batching": True, "q_padding_interval_size": at_a_time},
    }


def compare(
    model: PreTrainedModel, dense: PreTrainedModel | None, workload: Workload, at_a_time: int = 16, repeats: int = 3
) -> Iterator[Comparison]:
    """A loaded model against its own static batch, and then against the dense model's best settings if given one."""
    stock_calls = report(model).to_dict()["calls"]["stock"]
    static = static_rate(model, workload, repeats)
    release(model)
    name = f"{workload.requests} requests"
    yield Comparison(name, served_rate(model, workload, repeats), "static batch", static)
    yield Comparison(f"{name}, one call", one_call_rate(model, workload, repeats), "static batch", static)
    if dense is not None:
        few = workload._replace(requests=WAVES * at_a_time)
        rate = served_rate(model, few, repeats, max_requests_per_batch=at_a_time)
        choices = dense_settings(few, at_a_time, dense.device)
        dense_rates = {label: served_rate(dense, few, repeats, **settings) for label, settings in choices.items()}
        best = max(dense_rates, key=dense_rates.__getitem__)
        yield Comparison(f"{at_a_time} at a time", rate, f"bf16 ({best})", dense_rates[best])
    calls = report(model).to_dict()["calls"]
    if calls["stock"] != stock_calls:
        raise RuntimeError(f"The fused step did not run, because {calls['last_fallback']}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quant", default="nf4")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--prompt", type=int, default=128, help="the mean length")
    parser.add_argument("--new", type=int, default=128, help="the mean length")
    parser.add_argument("--at-a-time", type=int, default=16, help="beside the dense model; 0 leaves that out")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    source = RandomWeights(Path(options.model), options.device) if Path(options.model).is_file() else options.model
    invariant = options.batch_invariant
    model = load(source, options.quant, options.device, calibration=False, dtype="bfloat16", batch_invariant=invariant)
    dense = dense_model(options.model, options.device) if options.at_a_time else None
    workload = Workload(options.requests, options.prompt, options.new)
    print(f"{'':26} {'tokens/s':>9} {'ratio':>6}  against")
    for name, rate, baseline_name, baseline in compare(model, dense, workload, options.at_a_time, options.repeats):
        print(f"{name:26} {rate:9.1f} {rate / baseline:6.2f}  {baseline_name}: {baseline:.1f}", flush=True)


if __name__ == "__main__":
    main()
