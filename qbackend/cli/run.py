"""`qbackend run`."""

import os
import stat
import sys
import time
from typing import Annotated

import typer

from qbackend.cli.flags import DEFAULT_MODEL, Json, Model, with_flag_groups
from qbackend.cli.load_flags import LoadFlags, open_model
from qbackend.cli.output import note, one_line_summary
from qbackend.cli.sampling_flags import SamplingFlags, System

DEFAULT_PROMPT = "In three sentences, why is the sky blue?"
DEFAULT_IMAGE_PROMPT = "Describe the image."
STANDARD_INPUT = "-"


@with_flag_groups()
def run(
    model: Model = DEFAULT_MODEL,
    *,
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            "--prompt", "-p", help="What to ask, or - for standard input. May be repeated. [default: what is piped in]"
        ),
    ] = None,
    system: System = None,
    image: Annotated[list[str] | None, typer.Option(help="A file or a URL. May be repeated.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    sampling: SamplingFlags,
    flags: LoadFlags,
    show_report: Annotated[bool, typer.Option("--report", help="Also print what was chosen and checked.")] = False,
    as_json: Json = False,
) -> None:
    """Load a model and stream its answer to a prompt."""
    from qbackend.loading.load import load
    from qbackend.loading.report import report
    from qbackend.tools.chat import answer
    from qbackend.tools.prompts import encode_prompt, encode_with_images
    from qbackend.utils.tables import json_text

    settings = sampling.settings()
    question = _question(prompt, DEFAULT_IMAGE_PROMPT if image else DEFAULT_PROMPT)
    source, options = open_model(model, flags)
    tokenizer = source.tokenizer
    if image:
        inputs = encode_with_images(source, question, image, system)
    else:
        inputs = encode_prompt(source.skeleton, tokenizer, question, system)
    loaded = load(source, **options)
    if not as_json and not show_report:
        note(one_line_summary(loaded), end="\n\n")

    sampling.set_seed()
    started = time.perf_counter()
    tokens = answer(loaded, tokenizer, inputs, max_new_tokens, settings, stream=not as_json)
    rate = len(tokens) / (time.perf_counter() - started)
    final_report = report(loaded)  # which counts the call
    if as_json:
        facts = final_report.to_dict()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        print(json_text({"text": text, "tokens": len(tokens), "tokens_per_second": rate, "report": facts}), flush=True)
    else:
        print(f"\n{len(tokens)} tokens, {rate:.1f} tokens/s", file=sys.stderr)
        if show_report:
            print(f"\n{final_report}", file=sys.stderr)


def _question(parts: list[str] | None, default: str) -> str:
    """The parts of --prompt as paragraphs, or else what is piped in, or else the default."""
    if parts:
        # It is not read unasked, since it may be that of a script's loop, or never end.
        if _is_piped() and STANDARD_INPUT not in parts:
            note("Standard input is not read. To add it to the prompt, also pass -p -.")
        return "\n\n".join(_read_input() if part == STANDARD_INPUT else part for part in parts)
    if _is_piped() and (piped := _read_input()):
        return piped
    note(f"Prompt: {default}")
    return default


def _is_piped() -> bool:
    """Whether standard input is a pipe, a socket or a file, and not a terminal or the null device."""
    return sys.stdin is not None and not stat.S_ISCHR(os.fstat(0).st_mode)


def _read_input() -> str:
    """No more than it takes to see that it is too long. Bytes that are not UTF-8 are kept, for the error to show."""
    from qbackend.tools.prompts import LONGEST_PROMPT, require_usable_text

    with open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as stream:
        text = stream.read(LONGEST_PROMPT + 1)
    require_usable_text(text)
    return text.rstrip("\n")
