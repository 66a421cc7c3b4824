"""Times `generate()` beside its peers, in one run.

    python benchmarks/generate.py benchmarks/shapes/llama-3.1-8b.json --device cuda --new 256
    python benchmarks/generate.py HuggingFaceTB/SmolLM2-360M-Instruct --device cpu --peers bf16 bitsandbytes

A config file gives that shape with random weights. Every row keeps the output head in bfloat16, except
those of --gguf-types, where qbackend and llama.cpp open the same file. No row speculates.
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
from typing import NamedTuple

import llama_cpp
import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from qbackend import load
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.nn.tree import linear_layers, replace_modules
from qbackend.tools.speed import time_generation

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


def dense_model(name: str, device: torch.device) -> PreTrainedModel:
    """The stock bfloat16 model. A config file gives random weights."""
    if not Path(name).is_file():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    with device:
        config = transformers.AutoConfig.from_pretrained(name)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def with_bitsandbytes(model: PreTrainedModel) -> PreTrainedModel:
    """The layers that `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")` gives."""
    import bitsandbytes as bnb

    def convert(layer: nn.Linear) -> nn.Module:
        packed = bnb.nn.Linear4bit(
            layer.in_features,
            layer.out_features,
            bias=False,
            compute_dtype=torch.bfloat16,
            compress_statistics=False,
            quant_type="nf4",
            device="meta",
        )
        packed.weight = bnb.nn.Params4bit(
            layer.weight.data, requires_grad=False, compress_statistics=False, quant_type="nf4"
        )
        packed.bias = layer.bias
        return packed.to(layer.weight.device).eval()

    replace_modules(model, {layer: convert(layer) for layer in linear_layers(model.model).values()})
    return model


def with_torchao(model: PreTrainedModel) -> PreTrainedModel:
    """torchao's int8 weight-only layers."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model.model, Int8WeightOnlyConfig())
    return model


PEERS: dict[str, Callable[[PreTrainedModel], PreTrainedModel]] = {
    "bf16": lambda model: model,
    "bitsandbytes": with_bitsandbytes,
    "torchao": with_torchao,
}


class Row(NamedTuple):
    """One line of the table, not yet measured."""

    name: str
    batch: int
    prompt: int
    new: int
    rates: Callable[[], Sequence[float]]  # measures tokens a second: prefill, decode, and perhaps overall


def beside_a_busy_process(row: Row) -> Row:
    """The same row, measured while another process keeps one core busy."""

    def rates() -> Sequence[float]:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                return row.rates()
            finally:
                neighbour.kill()

    return row._replace(name=f"{row.name}, busy", rates=rates)


def model_row(
    name: str,
    model: PreTrainedModel,
    batch: int,
    prompt: int,
    new: int,
    repeats: int,
    threads: int | None = None,
    **settings: object,
) -> Row:
    """A row that times a transformers model. `settings` go to `generate()`."""

    def rates() -> Sequence[float]:
        usual_threads = torch.get_num_threads()
        torch.set_num_threads(threads or usual_threads)
        speed = time_generation(model, batch, prompt, new, repeats, **settings)
        torch.set_num_threads(usual_threads)
        return astuple(speed)

    return Row(name, batch, prompt, new, rates)


def qbackend_rows(quant: str, options: argparse.Namespace) -> Iterator[Row]:
    """The model, quantized to one format."""
    source = options.model
    if Path(source).is_file():
        source = RandomWeights(Path(source), options.device)
    yield from loaded_rows(f"qbackend {quant}", options, source, quant=quant, calibration=False)


def loaded_rows(name: str, options: argparse.Namespace, source: object, **settings: object) -> Iterator[Row]:
    """Load a model, and give a row for each variation that the options ask for."""
    model = load(
        source,
        device=options.device,
        dtype=options.dtype,
        batch_invariant=options.batch_invariant,
        speculate=False,
        **settings,
    )
    row = partial(model_row, model=model, batch=1, prompt=options.prompt, new=options.new, repeats=options.repeats)
    for batch in (1, *options.batches):
        yield row(name, batch=batch)
    for length in options.contexts:
        yield row(name, prompt=length)
    if options.sampling:
        yield row(f"{name}, sampling", **SAMPLING)
        yield row(f"{name}, stop token", eos_token_id=2**30)  # which never comes
    if options.busy:
        yield beside_a_busy_process(row(name))
    for threads in options.threads:
        yield row(f"{name}, {threads} threads", threads=threads)


def llama_cpp_rows(options: argparse.Namespace) -> Iterator[Row]:
    """llama.cpp in its nearest formats to ours, and then both on each of the GGUF types."""
    peer_in = partial(llama_cpp.Model, options.llama_cpp, Path(options.model), folder=options.gguf_folder)

    def rows_of(peer: llama_cpp.Model, kind: str) -> Iterator[Row]:
        for length in (options.prompt, *options.contexts):
            rates = partial(peer.rates, length, options.new, options.repeats)
            yield Row(f"llama.cpp {kind}", batch=1, prompt=length, new=options.new, rates=rates)

    for kind in dict.fromkeys("IQ4_NL" if quant == "nf4" else "Q8_0" for quant in options.quants):
        yield from rows_of(peer_in(kind), kind)
    for kind in options.gguf_types:
        peer = peer_in(kind, bf16_head=False)
        yield from loaded_rows(f"qbackend {kind} file", options, peer.file)
        yield from rows_of(peer, f"{kind} file")


def peer_rows(name: str, options: argparse.Namespace) -> Iterator[Row]:
    """One of `PEERS`, through transformers' own `generate()`."""
    model = PEERS[name](dense_model(options.model, options.device))
    row = partial(model_row, model=model, batch=1, prompt=options.prompt, repeats=options.repeats)
    yield row(name, new=options.peer_new)
    if options.compile_peers:
        yield row(f"{name}, compiled", new=options.new, cache_implementation="static")


def rows(options: argparse.Namespace) -> Iterator[Row]:
    """Every row of the table. Each model is loaded only when its first row is asked for."""
    for quant in options.quants:
        yield from qbackend_rows(quant, options)
    if options.llama_cpp:
        yield from llama_cpp_rows(options)
    for name in options.peers:
        yield from peer_rows(name, options)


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
    parser.add_argument("--gguf-types", nargs="*", default=[], help="such as Q4_K_M; needs --llama-cpp")
    parser.add_argument("--gguf-folder", type=Path, help="where to keep llama.cpp's files for later runs")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3, help="timed calls in each round, after a warm-up")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    print(f"{'tokens/s':28} batch prompt   new    prefill     decode    overall")
    # A single round loads the models as it goes; more rounds hold them all.
    turns = list(rows(options)) if options.rounds > 1 else rows(options)
    earlier = [[row.rates() for row in turns] for _ in range(options.rounds - 1)]
    for index, row in enumerate(turns):
        rounds = [row.rates(), *(rates[index] for rates in earlier)]
        medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
        print(f"{row.name:28} {row.batch:5} {row.prompt:6} {row.new:5}", *(f"{x:10.1f}" for x in medians), flush=True)


if __name__ == "__main__":
    main()
