"""Times loading beside bitsandbytes, each in a process of its own, and measures its memory.

    python benchmarks/loading.py benchmarks/shapes/llama-3.2-1b.json [--device cuda:0] [--together 4]

A config file is first written out as a checkpoint of random weights. "Cold" starts from empty kernel caches.
Imports are left out of the times, and mapped pages of files out of the host's memory.
With --together, it times that many processes loading at once against one alone.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers
from generate import dense_model

from qbackend import load


def private_bytes() -> int:
    """This process's resident memory, less the pages of mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(name: str, device: torch.device, who: str) -> None:
    """Load the model in this process, and print its row. `who` is "bitsandbytes", or a label for qbackend."""
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock_class = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    if who == "bitsandbytes":
        import bitsandbytes  # noqa: F401
    ids = torch.ones(1, 128, dtype=torch.long, device=device)
    samples = [private_bytes()]
    loading = True

    def sample_memory() -> None:
        while loading:
            samples.append(private_bytes())
            time.sleep(0.01)

    threading.Thread(target=sample_memory, daemon=True).start()
    started = time.perf_counter()
    if who == "bitsandbytes":
        model = stock_class.from_pretrained(name, quantization_config=settings, device_map=device)
    else:
        model = load(name, "nf4", device)
    loaded = time.perf_counter()
    loading = False
    model.generate(ids, attention_mask=ids, max_new_tokens=1).cpu()
    first_token_seconds = time.perf_counter() - loaded
    load_seconds = loaded - started
    model_gb = model.get_memory_footprint() / 1e9
    growth_gb = (max(samples) - samples[0]) / 1e9
    print(f"{who:14}", *(f"{x:12.2f}" for x in (load_seconds, first_token_seconds, model_gb, growth_gb)), flush=True)


def time_load(name: str, device: torch.device, start: threading.Barrier) -> float:
    """The seconds of one load, which begins when every process has reached `start`."""
    transformers.logging.disable_progress_bar()
    start.wait()
    started = time.perf_counter()
    load(name, "nf4", device)
    return time.perf_counter() - started


def measure_together(name: str, device: torch.device, count: int) -> None:
    """Print how long `count` processes take to load at once, beside one alone."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:

        def slowest(loads: int) -> float:
            start = manager.Barrier(loads)
            runs = [pool.submit(time_load, name, device, start) for _ in range(loads)]
            return max(run.result() for run in runs)

        slowest(count)  # each process finishes its imports and loads its kernels
        alone = slowest(1)
        together = slowest(count)
    print(f"one alone: {alone:.1f} s; {count} in turn: {count * alone:.1f} s; {count} together: {together:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", help="one row, in this process")
    parser.add_argument("--together", type=int, metavar="N", help="time N loads at once against one alone")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.only:
        measure(options.model, options.device, options.only)
        return
    with tempfile.TemporaryDirectory() as folder:
        if Path(options.model).is_file():
            dense_model(options.model, options.device).save_pretrained(folder)
            options.model = folder
        if options.together:
            measure_together(options.model, options.device, options.together)
            return
        print(f"{'':14}", *(f"{x:>12}" for x in ("load, s", "1st token, s", "model, GB", "growth, GB")), flush=True)
        caches = dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), f"{folder}/kernels")
        for who in ("cold", "warm", "bitsandbytes"):
            command = [sys.executable, __file__, options.model, "--device", str(options.device), "--only", who]
            subprocess.run(command, env={**os.environ, **caches}, check=True)


if __name__ == "__main__":
    main()
