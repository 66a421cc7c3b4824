"""Measures quantization loss: mean KL divergence from the dense model, in float32, on 1,024 tokens of each text.

    python benchmarks/quality.py HuggingFaceTB/SmolLM2-135M-Instruct PROSE.txt [MORE.txt ...]

Python's reference manual and the source of its argparse module are always among the texts.
"""

import argparse
import inspect
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from transformers import PreTrainedModel

import qbackend
from qbackend.calibration.automatic import sample_from_model
from qbackend.nn.state import state_of
from qbackend.tools.quality import compare_predictions


@cache
def sampled_text(name: str) -> torch.Tensor:
    """What `calibration="auto"` samples, so that neither side's time includes making it."""
    return sample_from_model(qbackend.load(name, "int8", calibration=False))


def with_gptqmodel(name: str) -> PreTrainedModel:
    """On the same data and with the same groups and dtype as int8 GPTQ."""
    from gptqmodel import GPTQModel, QuantizeConfig

    tokens = sampled_text(name)
    placement = qbackend.plan(name, "int8").placement
    settings = QuantizeConfig(bits=8, group_size=placement.quantizer.group_size, sym=True, offload_to_disk=False)
    started = time.perf_counter()
    model = GPTQModel.load(name, settings, dtype=placement.dtype)
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens], batch_size=8)
    seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        loaded = qbackend.load(folder)
    state_of(loaded).record.seconds = seconds
    return loaded


METHODS: dict[str, Callable[[str], PreTrainedModel]] = {
    "nf4-plain": partial(qbackend.load, quant="nf4"),  # the codes of bitsandbytes
    "nf4-calibrated": partial(qbackend.load, quant="nf4", calibration="auto"),
    "int8-plain": partial(qbackend.load, quant="int8", calibration=False),
    "int8-gptq": partial(qbackend.load, quant="int8"),
    "fp8": partial(qbackend.load, quant="fp8"),
    "int8-fp8-cache": partial(qbackend.load, quant="int8", calibration=False, kv_cache="fp8"),
    "nf4-fp8-cache": partial(qbackend.load, quant="nf4", kv_cache="fp8"),
    "int8-same-data": lambda name: qbackend.load(name, "int8", calibration=sampled_text(name)),
    "gptqmodel": with_gptqmodel,
    "smallest": partial(qbackend.load, preset="smallest"),
    "accurate": partial(qbackend.load, preset="accurate"),
    "fastest": partial(qbackend.load, preset="fastest"),
}
DEFAULT_METHODS = ["nf4-plain", "nf4-calibrated", "int8-plain", "int8-gptq", "fp8"]


def kl_divergence(model: PreTrainedModel, ids: torch.Tensor, dense_logits: torch.Tensor) -> float:
    """The mean KL divergence from the dense model over one batch."""
    logits = model(ids.to(model.device)).logits
    return compare_predictions(zip(ids, dense_logits, logits, strict=True)).kl_divergence


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="*", type=Path)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=DEFAULT_METHODS)
    parser.add_argument("--checkpoints", nargs="*", default=[], help="the same model as other tools quantized it")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    texts = {"manual": " ".join(topics[key] for key in sorted(topics)), "code": inspect.getsource(argparse)[3000:]}
    texts |= {path.stem: path.read_text(encoding="utf-8") for path in options.texts}
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = [torch.tensor(tokenizer(text[:30_000])["input_ids"][:1024]).view(2, 512) for text in texts.values()]
    dense = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    expected = [dense(ids).logits for ids in tokens]
    del dense
    print(f"{'':16}", *(f"{name[:10]:>10}" for name in texts), "      mean  load, s")
    for method in (*options.methods, *options.checkpoints):
        model = METHODS[method](options.model) if method in METHODS else qbackend.load(method)
        seconds = qbackend.report(model).to_dict()["seconds"]
        model = model.float()
        losses = [kl_divergence(model, ids, logits) for ids, logits in zip(tokens, expected, strict=True)]
        cells = [f"{loss:10.5f}" for loss in (*losses, sum(losses) / len(losses))]
        print(f"{method[-16:]:16}", *cells, f"{seconds:8.0f}", flush=True)


if __name__ == "__main__":
    main()
