"""Loads real models in every format and dtype, and prints how near the check comes to its limits.

python benchmarks/check.py HuggingFaceTB/SmolLM2-360M-Instruct openai-community/gpt2 [--full]

A false alarm stops it with an error. Errors are shares of their limits, the worst of the three formats.
"""

import argparse
import warnings

import torch
import transformers

import qbackend
from qbackend.checks.tolerances import tolerance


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
            settings = {"dtype": dtype, "calibration": False, "check": "full" if options.full else True}
            reports = [
                qbackend.report(qbackend.load(name, quant, **settings)).to_dict() for quant in ("nf4", "int8", "fp8")
            ]
            checks = [report["check"] for report in reports]
            kernels = max(check["worst_error"] for check in checks) / tolerance("kernel", dtype)
            blocks = max(max(check["blocks"].values(), default=0) for check in checks) / tolerance("block", dtype)
            times = max(check["seconds"] for check in checks), max(report["seconds"] for report in reports)
            print(
                f"{name[-40:]:40} {reports[0]['dtype']:9} {kernels:7.2f} {blocks:7.2f} {times[0]:9.2f} {times[1]:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
