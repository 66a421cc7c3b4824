"""Times mixtures of experts and models that are larger than the GPU, in NF4 at batch 1 with random weights.

    python benchmarks/scaling.py                                  # every part
    python benchmarks/scaling.py offload --llama-cpp llama.cpp/build/bin

experts   decoding of three mixtures that are all on the GPU
offload   a mixture with its experts in host memory, and the time of one expert on the CPU and over PCIe
split     a dense model with half its blocks on the CPU, against the time of those halves on their own devices
load      the checked load of a large mixture, once the kernels are compiled

Tokens are sampled, since greedy search with random weights repeats itself, which a cache of experts would reward.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import llama_cpp
import torch
import transformers
from expert_hits import top_share
from transformers import PreTrainedModel

import qbackend
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.checks.kernels import KernelChecker
from qbackend.core.model_spec import MoE, parts_of
from qbackend.core.registry import registry
from qbackend.generation.fused_step import FusedStep
from qbackend.nn.experts import expert_stacks
from qbackend.nn.stack import QuantizedStack
from qbackend.nn.state import state_of
from qbackend.tools.speed import Speed, time_generation

SHAPES = Path(__file__).parent / "shapes"
HOST = torch.device("cpu")
PROMPT = 128
TIMED_LAYERS = 8  # whose experts are together far larger than a processor's caches


def random_weights(config: Path, device: torch.device) -> RandomWeights:
    return RandomWeights(config, registry().backend(device.type).work_device(device))


def load(source: RandomWeights, devices: list[torch.device], **settings: object) -> PreTrainedModel:
    gc.collect()
    return qbackend.load(source, "nf4", devices, dtype="bfloat16", speculate=False, **settings)


def speed(model: PreTrainedModel, prompt: int, new: int) -> Speed:
    result = time_generation(model, 1, prompt, new, do_sample=True)
    calls = qbackend.report(model).to_dict()["calls"]
    if calls["static"] or calls["stock"]:
        raise SystemExit(f"The model left the fused step: {calls}")
    return result


def show(label: str, value: float, unit: str) -> None:
    print(f"{label:64}{value:10,.1f} {unit}", flush=True)


def step_of(model: PreTrainedModel) -> FusedStep:
    return state_of(model).engine.paths_for(model).step


def experts(options: argparse.Namespace) -> None:
    for config in options.mixtures:
        source = random_weights(config, options.device)
        show(f"{config.stem}, decode", speed(load(source, [options.device]), PROMPT, options.new).decode, "tokens/s")


def offload(options: argparse.Namespace) -> None:
    limits = {"max_memory": {options.device: options.memory}, "context": options.long + options.new}
    model = load(random_weights(options.mixture, options.device), [options.device, HOST], **limits)
    caches = step_of(model).expert_caches
    if not caches:
        raise SystemExit(f"{options.mixture.stem} has no cached experts in {options.memory}.")
    show(f"{options.mixture.stem} in {options.memory}, decode", speed(model, PROMPT, options.new).decode, "tokens/s")
    counts = torch.stack([cache.counts.cpu() for cache in caches])
    show("  experts cached", 100 * caches[0].num_slots / caches[0].num_experts, "%")
    show("  uses that go to that many of the most used", 100 * top_share(counts.sum(1), caches[0].num_slots), "%")
    show("  hits, prompts included", 100 * counts[:, 0].sum() / counts.sum(), "%")
    show(f"  prefill of {options.long}", speed(model, options.long, 2).prefill, "tokens/s")
    compare_misses(model)

    if options.llama_cpp:
        cache_bytes = qbackend.report(model).to_dict()["expert_cache"]["bytes"]
        on_host = len(caches) - cache_bytes // sum(tensor.nbytes for tensor in caches[0].host)
        del model, caches
        gc.collect()
        torch.cuda.empty_cache()
        peer = llama_cpp.Model(options.llama_cpp, options.mixture, "Q4_0")
        flags = ("-ngl", 99, "--n-cpu-moe", on_host, "-ub", options.long)
        show(
            f"  llama.cpp Q4_0 --n-cpu-moe {on_host}, decode", peer.rates(PROMPT, options.new, 3, *flags)[1], "tokens/s"
        )
        show(f"  its prefill of {options.long}", peer.rates(options.long, 1, 3, *flags)[0], "tokens/s")


def compare_misses(model: PreTrainedModel) -> None:
    """What a decode step pays for an expert that is not cached: to fetch it, or else to multiply on the CPU."""
    step = step_of(model)
    backend = registry().backend(step.device.type)
    mixtures = [part for part in parts_of(step.spec) if isinstance(part, MoE)][:TIMED_LAYERS]
    top_k = mixtures[0].top_k
    choices = torch.arange(mixtures[0].down.count // top_k * top_k).view(-1, 1, top_k)
    on_device = choices.to(step.device)

    def fetch_each() -> None:
        for moe in mixtures:
            moe.cache.clear()
            for chosen in on_device:
                moe.cache.fetch(chosen)

    modules = [module for module in model.modules() if expert_stacks(module)][:TIMED_LAYERS]
    stacks = [stack for module in modules for stack in module.stacks().values()]
    on_cpu = [QuantizedStack(stack.name, stack.weights(), HOST, stack.dtype, KernelChecker(None)) for stack in stacks]

    def multiply_each() -> None:
        for stack in on_cpu:
            x = torch.ones(top_k, stack.in_features, dtype=stack.dtype)
            for chosen in choices:
                stack(x, chosen[0])

    def microseconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            backend.synchronize(step.device)
            started = time.perf_counter()
            work()
            backend.synchronize(step.device)
            times.append(time.perf_counter() - started)
        return 1e6 * statistics.median(times) / (len(mixtures) * choices.numel())

    expert_bytes = sum(tensor[0].nbytes for tensor in mixtures[0].cache.host)
    with step.guard():
        fetch = backend.capture(step.device, fetch_each) if mixtures[0].cache.fetcher.is_recordable else fetch_each
        for label, work in (("fetched over PCIe", fetch), (f"on {torch.get_num_threads()} CPU threads", multiply_each)):
            taken = microseconds(work)
            show(f"  one expert, {label} ({expert_bytes / taken / 1e3:.1f} GB/s)", taken, "microseconds")


def split(options: argparse.Namespace) -> None:
    devices = [options.device, HOST]
    source = random_weights(options.dense, options.device)
    num_blocks = source.skeleton.config.num_hidden_layers

    limits = None
    while True:
        plan = qbackend.plan(source, "nf4", devices, dtype="bfloat16", max_memory=limits).to_dict()
        planned = plan["devices"][str(options.device)]
        if len(planned["blocks"]) <= num_blocks // 2:
            break
        limits = {options.device: planned["total"] - 1}

    def token_seconds(blocks: int, devices: list[torch.device], **settings: object) -> float:
        shorter = random_weights(options.dense, options.device)
        del shorter.skeleton.base_model.layers[blocks:]
        shorter.skeleton.config.num_hidden_layers = blocks
        return 1 / speed(load(shorter, devices, **settings), PROMPT, options.new // 4).decode

    on_host = num_blocks - len(planned["blocks"])
    together = token_seconds(num_blocks, devices, max_memory=limits)
    # The embedding and the head are on the accelerator, so the CPU's time for them is taken out.
    host_half = token_seconds(on_host + 1, [HOST]) - token_seconds(1, [HOST])
    halves = token_seconds(num_blocks - on_host, [options.device]) + host_half
    show(f"{options.dense.stem} with {on_host} of {num_blocks} blocks on the CPU, decode", 1 / together, "tokens/s")
    show("  its time over that of its two halves alone", 100 * (together / halves - 1), "% more")


def checked_load(options: argparse.Namespace) -> None:
    source = random_weights(options.mixture, options.device)
    for label in ("first checked load", "checked load with compiled kernels"):
        show(
            f"{options.mixture.stem}, {label}",
            qbackend.report(load(source, [options.device])).to_dict()["seconds"],
            "s",
        )


PARTS = {"experts": experts, "offload": offload, "split": split, "load": checked_load}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, "all"], default="all")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--memory", default="10GiB", help="of the device, for offload")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs, built for the device")
    mixtures = [SHAPES / f"{name}.json" for name in ("qwen3.5-35b-a3b", "gpt-oss-20b", "deepseek-v2-lite")]
    parser.add_argument("--mixtures", type=Path, nargs="+", default=mixtures, help="the configs for experts")
    parser.add_argument("--mixture", type=Path, default=SHAPES / "qwen3-30b-a3b.json", help="for offload and load")
    parser.add_argument("--dense", type=Path, default=SHAPES / "llama-3.1-8b.json", help="for split")
    parser.add_argument("--new", type=int, default=256)
    parser.add_argument("--long", type=int, default=2048, help="the prompt whose prefill is timed")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in PARTS if "all" in options.parts else options.parts:
        PARTS[name](options)


if __name__ == "__main__":
    main()
