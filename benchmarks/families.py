"""Times `generate()` at batch 1 on the shapes of several model families, beside a peer.

    python benchmarks/families.py --device cuda:0 llama-3.1-8b qwen3.5-9b gemma3-12b gemma4-e2b olmo3-7b phi-4-mini
    python benchmarks/families.py --new 32 --long 512 --rounds 5 llama-3.2-1b qwen3.5-0.8b gemma3-1b

The shapes take turns and each shows its median, so that a shared machine's drift falls on all alike.
"""

import argparse
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from generate import PEERS, dense_model
from transformers import PreTrainedModel

import qbackend
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.tools.speed import step_bytes, time_generation

SHAPES = Path(__file__).parent / "shapes"
PROMPT = 128
PEER_NEW_TOKENS = 16  # a peer is bound by Python, so its rate does not depend on the length


@dataclass
class Entry:
    """One shape, and its tokens a second in each round."""

    name: str
    model: PreTrainedModel
    decode: list[float] = field(default_factory=list)
    overall: list[float] = field(default_factory=list)
    long_prefill: list[float] = field(default_factory=list)


def load(name: str, options: argparse.Namespace) -> Entry:
    source = RandomWeights(SHAPES / f"{name}.json", options.device)
    model = qbackend.load(
        source, options.quant, options.device, calibration=False, dtype=options.dtype, speculate=False
    )
    print(f"{name}: checked in {qbackend.report(model).to_dict()['check']['seconds']:.1f} s", flush=True)
    return Entry(name, model)


def measure(entry: Entry, options: argparse.Namespace) -> None:
    speed = time_generation(entry.model, 1, PROMPT, options.new, options.repeats)
    entry.decode.append(speed.decode)
    entry.overall.append(speed.overall)
    entry.long_prefill.append(time_generation(entry.model, 1, options.long, 2, options.repeats).prefill)
    calls = qbackend.report(entry.model).to_dict()["calls"]
    if calls["static"] or calls["stock"]:
        raise SystemExit(f"{entry.name} left the fused step: {calls}")


def row(entry: Entry, options: argparse.Namespace) -> str:
    decode = statistics.median(entry.decode)
    overall = statistics.median(entry.overall)
    long_prefill = statistics.median(entry.long_prefill)
    gigabytes = step_bytes(entry.model, 1, 8, 3) / 1e9
    cells = [entry.name, f"{decode:,.1f}", f"{overall:,.1f}", f"{long_prefill:,.0f}", f"{gigabytes * decode:,.1f}"]
    for name in options.peers:
        peer = PEERS[name](dense_model(str(SHAPES / f"{entry.name}.json"), options.device))
        cells.append(f"{time_generation(peer, 1, PROMPT, PEER_NEW_TOKENS, repeats=1).decode:,.1f}")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=sorted(path.stem for path in SHAPES.glob("*.json")))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quant", default="nf4")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--peers", nargs="*", default=["bitsandbytes"], choices=PEERS)
    parser.add_argument("--new", type=int, default=256)
    parser.add_argument("--long", type=int, default=2048, help="the prompt whose prefill is timed")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3, help="timed calls in each round, after a warm-up")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    entries = [load(name, options) for name in options.shapes]
    for _ in range(options.rounds):
        for entry in entries:
            measure(entry, options)
    peers = [f"{name}, decode" for name in options.peers]
    print(" | ".join(["shape", "decode", "overall", f"prefill of {options.long}", "weights read, GB/s", *peers]))
    for entry in entries:
        print(row(entry, options), flush=True)


if __name__ == "__main__":
    main()
