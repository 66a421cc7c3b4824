"""Times `generate()` beside its peers, in one run.

    python benchmarks/generate.py benchmarks/shapes/llama-3.1-8b.json --device cuda --new 256
    python benchmarks/generate.py HuggingFaceTB/SmolLM2-360M-Instruct --device cpu --peers bf16 bitsandbytes

A config file gives that shape with random weights. Every row keeps the output head in bfloat16.
"""

import argparse
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp
import torch
import transformers
from torch import nn

from qbackend import load
from qbackend.bench import time_generation
from qbackend.structure import linear_layers, replace_modules
from qbackend.synthetic import RandomWeights

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


def dense_model(name: str, device: torch.device) -> Any:
    if not Path(name).is_file():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    with device:
        config = transformers.AutoConfig.from_pretrained(name)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def with_bitsandbytes(model: Any) -> Any:
    """The layers that `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")` gives."""
    import bitsandbytes as bnb

    def convert(layer: Any) -> nn.Module:
        packed = bnb.nn.Linear4bit(
            layer.in_features, layer.out_features, False, torch.bfloat16, False, "nf4", device="meta"
        )
        packed.weight = bnb.nn.Params4bit(layer.weight.data, False, compress_statistics=False, quant_type="nf4")
        packed.bias = layer.bias
        return packed.to(layer.weight.device).eval()

    replace_modules(model, {layer: convert(layer) for layer in linear_layers(model.model).values()})
    return model


def with_torchao(model: Any) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model.model, Int8WeightOnlyConfig())
    return model


PEERS: dict[str, Callable[[Any], Any]] = {
    "bf16": lambda model: model,
    "bitsandbytes": with_bitsandbytes,
    "torchao": with_torchao,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quants", nargs="*", default=["nf4", "int8-gptq", "fp8"])
    parser.add_argument("--peers", nargs="*", default=["bitsandbytes"], choices=PEERS)
    parser.add_argument("--compile-peers", action="store_true", help="also with a static cache, which compiles")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--peer-new", type=int, default=32)
    parser.add_argument("--batches", nargs="*", type=int, default=[], help="further batch sizes")
    parser.add_argument("--contexts", nargs="*", type=int, default=[], help="further prompt lengths")
    parser.add_argument("--threads", nargs="*", type=int, default=[], help="further thread counts")
    parser.add_argument("--sampling", action="store_true")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of a native build's llama-bench and llama-quantize")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    def show(name: str, model: Any, batch: int, prompt: int, new: int, **settings: Any) -> None:
        speed = time_generation(model, batch, prompt, new, **settings)
        figures = f"{speed.prefill:10.0f} {speed.decode:9.1f} {speed.overall:9.1f}"
        print(f"{name:28} {batch:5} {prompt:6} {new:5} {figures}", flush=True)

    print(f"{'tokens/s':28} batch prompt   new    prefill    decode   overall")
    for quant in options.quants:
        source = RandomWeights(Path(options.model), options.device) if Path(options.model).is_file() else options.model
        model = load(
            source,
            quant,
            options.device,
            calibration=False,
            dtype=options.dtype,
            batch_invariant=options.batch_invariant,
        )
        cases = [(batch, options.prompt) for batch in (1, *options.batches)] + [(1, size) for size in options.contexts]
        for batch, prompt in cases:
            show(f"qbackend {quant}", model, batch, prompt, options.new)
        if options.sampling:
            show(f"qbackend {quant}, sampling", model, 1, options.prompt, options.new, **SAMPLING)
        usual = torch.get_num_threads()
        for threads in options.threads:
            torch.set_num_threads(threads)
            show(f"qbackend {quant}, {threads} threads", model, 1, options.prompt, options.new)
        torch.set_num_threads(usual)
    for kind in ("IQ4_NL", "Q8_0") if options.llama_cpp else ():
        prompts = options.prompt, *options.contexts
        for prompt, rates in llama_cpp.measure(
            options.llama_cpp, Path(options.model), kind, prompts, options.new
        ).items():
            print(
                f"{'llama.cpp ' + kind:28} {1:5} {prompt:6} {options.new:5} {rates[0]:10.0f} {rates[1]:9.1f}",
                flush=True,
            )
    for peer in options.peers:
        model = None
        gc.collect()
        model = PEERS[peer](dense_model(options.model, options.device))
        show(peer, model, 1, options.prompt, options.peer_new)
        if options.compile_peers:
            show(f"{peer}, compiled", model, 1, options.prompt, options.new, cache_implementation="static")


if __name__ == "__main__":
    main()
