"""Says how often a real mixture of experts would find its experts in the cache, for caches of several sizes.

    python benchmarks/expert_hits.py ibm-granite/granite-3.1-1b-a400m-instruct

The model answers a few prompts, and its routers' choices are then put through the cache itself. It needs no GPU.
"""

import argparse
from collections import defaultdict
from functools import partial

import torch
import transformers
from torch import Tensor, nn

import qbackend
from qbackend.generation.verify.routing import Choices
from qbackend.nn.tree import routers
from qbackend.plugin import ExpertCache, ExpertFetcher

PROMPTS = (
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists, and test it.",
    "Erzähle eine kurze Geschichte über einen Leuchtturm.",
    "A train covers 210 km in 1.5 hours. How long does it need for 490 km? Work step by step.",
)
SHARES = (0.125, 0.25, 0.5, 0.75)

Steps = list[Tensor]  # one layer's `[tokens, top_k]` choices


def top_share(uses: Tensor, count: int) -> float:
    """How skewed the routing is: the share of `[layers, experts]` uses that go to each layer's `count` most used."""
    return (uses.topk(count).values.sum() / uses.sum()).item()


def choices_by_layer(name: str, new: int) -> tuple[list[Steps], int]:
    """The steps of one answer after another, and the number of experts."""
    model = qbackend.load(name, "nf4")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = []
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        text = model.generate(**inputs.to(model.device), max_new_tokens=new, do_sample=False)
        texts.append((text, inputs["input_ids"].shape[1]))

    chosen: dict[str, list[Tensor]] = defaultdict(list)

    def note(name: str, _router: nn.Module, _inputs: object, outputs: tuple[Tensor, ...]) -> None:
        chosen[name].append(Choices.of(outputs).experts.cpu())

    for path, router in routers(model).items():
        if not path.endswith("shared_expert_gate"):
            router.register_forward_hook(partial(note, path))
    with torch.no_grad():
        for text, _ in texts:
            model.base_model(text)
    layers = []
    for by_text in chosen.values():
        steps = []
        for experts, (_, prompt_length) in zip(by_text, texts, strict=True):
            steps += [experts[:prompt_length], *experts[prompt_length:].split(1)]
        layers.append(steps)
    return layers, 1 + max(int(step.max()) for steps in layers for step in steps)


def decode_counts(steps: Steps, num_experts: int, num_slots: int) -> Tensor:
    """As `ExpertCache.counts`, for the steps of one token."""
    cache = ExpertCache(
        ExpertFetcher(torch.device("cpu")), [torch.empty(num_experts)], [torch.empty(num_experts)], num_slots
    )
    for step in steps:
        before = cache.counts.clone()
        cache.fetch(step)
        if len(step) > 1:
            cache.counts.copy_(before)
    return cache.counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--new", type=int, default=96, help="tokens of each answer")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    layers, num_experts = choices_by_layer(options.model, options.new)
    print(f"{len(layers)} layers choose {layers[0][0].shape[1]} of {num_experts} experts")
    print("experts cached | uses that go to that many of the most used | hits while decoding")
    for share in SHARES:
        num_slots = round(share * num_experts)
        counts = torch.stack([decode_counts(steps, num_experts, num_slots) for steps in layers])
        hit_rate = counts[:, 0].sum() / counts.sum()
        print(f"{num_slots / num_experts:.0%} | {top_share(counts.sum(1), num_slots):.0%} | {hit_rate:.0%}", flush=True)


if __name__ == "__main__":
    main()
