"""Times the ordinary next steps after a first `generate()`, each as a share of that one's speed in the same run.

    python benchmarks/uses.py benchmarks/shapes/llama-3.1-8b.json --device cuda:0
    python benchmarks/uses.py benchmarks/shapes/smollm2-360m.json --new 64 --long 4000

A rate is new tokens over the time of whole calls, except that the long contexts time decoding alone and the prefills
the prompt alone.
Each is a median after two warm-ups. The plain call is timed first and last, to show any drift.
A use that leaves the fused step is an error.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import peft
import torch
import transformers
from speculation import force, never_accepted
from torch import Tensor
from transformers import PreTrainedModel

import qbackend
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.tools.speed import time_generation
from qbackend.utils.compat import CACHE

PROMPT = 128
THREADS = 16
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def rate(tokens: int, work: Callable[[], Tensor]) -> float:
    started = time.perf_counter()
    work().cpu()
    return tokens / (time.perf_counter() - started)


class Uses:
    """Each public method runs one use once, and returns its tokens a second."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.new = options.new
        self.models: list[torch.nn.Module] = []
        self.model = self._load()

    def _load(self, **settings: object) -> PreTrainedModel:
        options = self.options
        source = RandomWeights(options.shape, options.device)
        settings |= {"device": options.device, "calibration": False, "speculate": False}
        self.models.append(qbackend.load(source, **{"quant": options.quant, "dtype": options.dtype} | settings))
        return self.models[-1]

    def _ids(self, count: int, sequences: int = 1) -> Tensor:
        generator = torch.Generator().manual_seed(count)
        ids = torch.randint(1, self.model.config.vocab_size, (sequences, count), generator=generator)
        return ids.to(self.model.device)

    def _generate(self, model: torch.nn.Module, ids: Tensor | None = None, **settings: object) -> float:
        ids = self._ids(PROMPT) if ids is None else ids
        settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": self.new, **GREEDY, **settings}
        return rate(len(ids) * settings["max_new_tokens"], lambda: model.generate(input_ids=ids, **settings))

    def plain(self) -> float:
        return self._generate(self.model)

    def second_turn(self) -> float:
        first = self.model.generate(self._ids(1993), max_new_tokens=8, return_dict_in_generate=True, **GREEDY)
        ids = torch.cat([first.sequences, self._ids(29)], dim=1)
        return self._generate(self.model, ids, max_new_tokens=min(128, self.new), **{CACHE: first[CACHE]})

    @cached_property
    def _adapted(self) -> torch.nn.Module:
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        self.models.append(peft.get_peft_model(copy.deepcopy(self.model), config).eval())
        return self.models[-1]

    def lora(self) -> float:
        return self._generate(self._adapted)

    def beams(self) -> float:
        return self._generate(self.model, num_beams=4)

    def _never_accepted(self, **settings: object) -> float:
        """The text is forced, by a logits processor that needs the full head."""
        _, prompt, answer = never_accepted(self.new)
        ids = torch.tensor([prompt], device=self.model.device)
        return self._generate(self.model, ids, logits_processor=[partial(force, prompt + answer)], **settings)

    def failed_lookup(self) -> float:
        return self._never_accepted(prompt_lookup_num_tokens=5)

    @cached_property
    def _assistant(self) -> PreTrainedModel:
        """So small that the time is all the large model's and the loop's."""
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
        small = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=self.model.config.vocab_size, **sizes)
        )
        small.generation_config.eos_token_id = None
        self.models.append(qbackend.load(small, "nf4", self.options.device, dtype=self.model.dtype))
        return self.models[-1]

    def failed_assistant(self) -> float:
        return self._never_accepted(assistant_model=self._assistant, pad_token_id=None)

    @torch.no_grad()
    def _own_loop(self, context: int) -> float:
        output = self.model(self._ids(context), logits_to_keep=1)
        output.logits.cpu()  # so that the prefill is not timed

        def loop() -> Tensor:
            latest = output
            for _ in range(self.new):
                token = latest.logits[:, -1:].argmax(-1)
                token.item()  # as a loop that looks for the end of the text does
                latest = self.model(token, **{CACHE: latest[CACHE]})
            return latest.logits

        return rate(self.new, loop)

    def own_loop(self) -> float:
        return self._own_loop(PROMPT)

    def own_loop_long(self) -> float:
        return self._own_loop(self.options.long // 4)

    def top_p(self) -> float:
        return self._generate(self.model, do_sample=True, top_k=0, top_p=0.9, temperature=0.7)

    def threads(self) -> float:
        new = min(128, self.new)
        started = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(partial(self._generate, max_new_tokens=new), [self.model] * THREADS))
        return THREADS * new / (time.perf_counter() - started)

    def long_context(self) -> float:
        return time_generation(self.model, 1, self.options.long, self.new, repeats=1).decode

    @cached_property
    def _with_fp8_cache(self) -> PreTrainedModel:
        return self._load(kv_cache="fp8")

    def long_context_fp8(self) -> float:
        return time_generation(self._with_fp8_cache, 1, self.options.long, self.new, repeats=1).decode

    @cached_property
    def _invariant(self) -> PreTrainedModel:
        return self._load(batch_invariant=True)

    def batch_invariant(self) -> float:
        return self._generate(self._invariant)

    def prefill_2048(self) -> float:
        return time_generation(self.model, 1, 2048, 2, repeats=1).prefill

    def prefill_2048_invariant(self) -> float:
        return time_generation(self._invariant, 1, 2048, 2, repeats=1).prefill

    def batch_64(self) -> float:
        return self._generate(self.model, self._ids(PROMPT, 64), max_new_tokens=min(128, self.new))

    def batch_64_invariant(self) -> float:
        return self._generate(self._invariant, self._ids(PROMPT, 64), max_new_tokens=min(128, self.new))

    @cached_property
    def _with_fp8_activations(self) -> PreTrainedModel:
        return self._load(quant=qbackend.FP8(activations=True))

    def fp8_activations(self) -> float:
        return self._generate(self._with_fp8_activations)

    def fp8_activations_batch_256(self) -> float:
        return self._generate(self._with_fp8_activations, self._ids(PROMPT, 256), max_new_tokens=min(128, self.new))


GPU_ONLY = ("fp8_activations", "fp8_activations_batch_256")
NAMES = [name for name, member in vars(Uses).items() if callable(member) and not name.startswith("_")]
WARM_UPS = 2  # a short prompt is recorded when its size comes again
WARM_THEMSELVES = ("long_context", "long_context_fp8", "prefill_2048", "prefill_2048_invariant")


def median_rate(uses: Uses, name: str, repeats: int) -> float:
    use = getattr(uses, name)
    for _ in range(0 if name in WARM_THEMSELVES else WARM_UPS):
        use()
    speed = statistics.median(use() for _ in range(repeats))
    if any(qbackend.report(model).to_dict()["calls"]["stock"] for model in uses.models):
        raise SystemExit(f"{name} left the fused step")
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", type=Path, help="the config file of a model like Llama, which gets random weights")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quant", default="nf4")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--uses", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--new", type=int, default=256)
    parser.add_argument("--long", type=int, default=32_000, help="the long prompt; an own loop gets a quarter of it")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    uses = Uses(options)
    print("use | tokens/s | share of plain")
    plain = median_rate(uses, "plain", options.repeats)
    print(f"plain | {plain:,.1f} | 1", flush=True)
    for name in options.uses:
        if name != "plain" and (name not in GPU_ONLY or options.device.type == "cuda"):
            speed = median_rate(uses, name, options.repeats)
            print(f"{name} | {speed:,.1f} | {speed / plain:.2f}", flush=True)
    print(f"plain, at the end | {median_rate(uses, 'plain', options.repeats):,.1f} |")


if __name__ == "__main__":
    main()
