"""Loads real models in every format and dtype, and prints how near the check comes to its limits.

python benchmarks/check.py HuggingFaceTB/SmolLM2-360M-Instruct openai-community/gpt2 [--full]

A false alarm stops it with an error. Errors are fractions of their limits, the worst of the three formats.
"""

import argparse
import warnings

import torch
import transformers

import qbackend
from qbackend.checks.tolerances import tolerance


def measure(name: str, dtype: torch.dtype, check: bool | str) -> str:
    """Load a model in each format, and return its row of the table."""
    reports = []
    for quant in ("nf4", "int8", "fp8"):
        model = qbackend.load(name, quant, dtype=dtype, calibration=False, check=check)
        reports.append(qbackend.report(model).to_dict())
        del model
    checks = [report["check"] for report in reports]
    kernels = max(result["worst_error"] for result in checks) / tolerance("kernel", dtype)
    blocks = max(max(result["blocks"].values(), default=0) for result in checks) / tolerance("block", dtype)
    check_seconds = max(result["seconds"] for result in checks)
    load_seconds = max(report["seconds"] for report in reports)
    label = f"{name[-40:]:40} {reports[0]['dtype']:9}"
    return f"{label} {kernels:7.2f} {blocks:7.2f} {check_seconds:9.2f} {load_seconds:8.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--full", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("error", RuntimeWarning)
    print(f"{'':40} dtype     kernels  blocks  check, s  load, s")
    for name in options.models:
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            print(measure(name, dtype, check="full" if options.full else True), flush=True)


if __name__ == "__main__":
    main()
