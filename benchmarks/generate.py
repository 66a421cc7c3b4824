"""Times `generate()` beside its peers, in one run.

    python benchmarks/generate.py benchmarks/shapes/llama-3.1-8b.json --device cuda --new 256
    python benchmarks/generate.py HuggingFaceTB/SmolLM2-360M-Instruct --device cpu --peers bf16 bitsandbytes

A config file gives that shape with random weights. Every row keeps the output head in bfloat16.
With --rounds the rows take turns and each shows its median, so that a shared machine's drift falls on all alike.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import torch
import transformers
from torch import nn

from qbackend import load
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.nn.tree import linear_layers, replace_modules
from qbackend.tools.speed import time_generation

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


class Row(NamedTuple):
    name: str
    batch: int
    prompt: int
    new: int
    rates: Callable[[], Sequence[float]]


def beside_a_busy_process(row: Row) -> Row:
    def rates() -> Sequence[float]:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                return row.rates()
            finally:
                neighbour.kill()

    return row._replace(name=f"{row.name}, busy", rates=rates)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    prompt, new, usual_threads = options.prompt, options.new, torch.get_num_threads()

    def row(name: str, model: Any, *sizes: int, threads: int = usual_threads, **settings: Any) -> Row:
        def rates() -> Sequence[float]:
            torch.set_num_threads(threads)
            speed = time_generation(model, *sizes, repeats=options.repeats, **settings)
            torch.set_num_threads(usual_threads)
            return astuple(speed)

        return Row(name, *sizes, rates)

    for quant in options.quants:
        source = RandomWeights(Path(options.model), options.device) if Path(options.model).is_file() else options.model
        settings = {"calibration": False, "dtype": options.dtype, "batch_invariant": options.batch_invariant}
        name, model = f"qbackend {quant}", load(source, quant, options.device, **settings)
        yield from (row(name, model, batch, prompt, new) for batch in (1, *options.batches))
        yield from (row(name, model, 1, length, new) for length in options.contexts)
        if options.sampling:
            yield row(f"{name}, sampling", model, 1, prompt, new, **SAMPLING)
            yield row(f"{name}, stop token", model, 1, prompt, new, eos_token_id=2**30)  # which never comes
        if options.busy:
            yield beside_a_busy_process(row(name, model, 1, prompt, new))
        yield from (row(f"{name}, {count} threads", model, 1, prompt, new, threads=count) for count in options.threads)
    for kind in ("IQ4_NL", "Q8_0") if options.llama_cpp else ():
        peer = llama_cpp.Model(options.llama_cpp, Path(options.model), kind)
        for length in (prompt, *options.contexts):
            yield Row(f"llama.cpp {kind}", 1, length, new, partial(peer.rates, length, new, options.repeats))
    for name in options.peers:
        model = PEERS[name](dense_model(options.model, options.device))
        yield row(name, model, 1, prompt, options.peer_new)
        if options.compile_peers:
            yield row(f"{name}, compiled", model, 1, prompt, new, cache_implementation="static")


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
    parser.add_argument("--busy", action="store_true", help="also beside a process that never rests")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of a native build's llama-bench and llama-quantize")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3, help="timed calls in each round, after a warm-up")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    print(f"{'tokens/s':28} batch prompt   new    prefill     decode    overall")
    # A single round loads the models as it goes; more rounds hold them all.
    turns = list(rows(options)) if options.rounds > 1 else rows(options)
    earlier = [[row.rates() for row in turns] for _ in range(options.rounds - 1)]
    for at, row in enumerate(turns):
        medians = map(statistics.median, zip(row.rates(), *(rates[at] for rates in earlier), strict=True))
        print(f"{row.name:28} {row.batch:5} {row.prompt:6} {row.new:5}", *(f"{x:10.1f}" for x in medians), flush=True)


if __name__ == "__main__":
    main()
