"""Measures quantization loss: mean KL divergence from the dense model, in float32, on 1,024 tokens of each text.

    python benchmarks/quality.py HuggingFaceTB/SmolLM2-135M-Instruct PROSE.txt [MORE.txt ...]

Python's reference manual and the source of its argparse module are always among the texts.
"""

import argparse
import inspect
import tempfile
import time
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import qbackend
from qbackend.calibration.automatic import sample_from_model
from qbackend.nn.state import state_of
from qbackend.tools.quality import compare_predictions


@cache
def sampled_text(name: str) -> torch.Tensor:
    """What `calibration="auto"` samples, so that neither side's time includes making it."""
    return sample_from_model(qbackend.load(name, "int8", calibration=False))


def with_gptqmodel(name: str) -> Any:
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


METHODS: dict[str, Any] = {
    "nf4-plain": lambda name: qbackend.load(name, "nf4"),  # the codes of bitsandbytes
    "nf4-calibrated": lambda name: qbackend.load(name, "nf4", calibration="auto"),
    "int8-plain": lambda name: qbackend.load(name, "int8", calibration=False),
    "int8-gptq": lambda name: qbackend.load(name, "int8"),
    "fp8": lambda name: qbackend.load(name, "fp8"),
    "int8-same-data": lambda name: qbackend.load(name, "int8", calibration=sampled_text(name)),
    "gptqmodel": with_gptqmodel,
    **{
        name: lambda model, name=name: qbackend.load(model, preset=name) for name in ("smallest", "accurate", "fastest")
    },
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="*", type=Path)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS)[:5])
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
        seconds, model = qbackend.report(model).to_dict()["seconds"], model.float()
        runs = (
            zip(ids, exact, model(ids.to(model.device)).logits, strict=True)
            for ids, exact in zip(tokens, expected, strict=True)
        )
        found = [compare_predictions(run)["kl_divergence"] for run in runs]
        print(
            f"{method[-16:]:16}",
            *(f"{x:10.5f}" for x in (*found, sum(found) / len(found))),
            f"{seconds:8.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
