"""`qbackend run`."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, cast

import typer

from qbackend.cli.flags import DEFAULT_MODEL, Json, Model, with_flag_groups
from qbackend.cli.load_flags import LoadFlags, open_model
from qbackend.cli.output import note, one_line_summary

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEFAULT_PROMPT = "In three sentences, why is the sky blue?"


@with_flag_groups()
def run(
    model: Model = DEFAULT_MODEL,
    *,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="What to ask.")] = DEFAULT_PROMPT,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    flags: LoadFlags,
    show_report: Annotated[bool, typer.Option("--report", help="Also print what was chosen and checked.")] = False,
    as_json: Json = False,
) -> None:
    """Load a model and stream its answer to a prompt."""
    from qbackend.loading.load import load
    from qbackend.loading.report import report
    from qbackend.tools.chat import answer, encode_prompt, sampling_settings
    from qbackend.utils.tables import json_text

    sampling = sampling_settings(temperature)
    source, options = open_model(model, flags)
    tokenizer = source.tokenizer
    ids = encode_prompt(cast("PreTrainedModel", source.skeleton), tokenizer, prompt)
    loaded = load(source, **options)
    if not as_json and not show_report:
        note(one_line_summary(loaded), end="\n\n")

    started = time.perf_counter()
    tokens = answer(loaded, tokenizer, ids, max_new_tokens, sampling, stream=not as_json)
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
