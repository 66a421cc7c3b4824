"""`qbackend quantize`."""

from typing import Annotated

import typer

from qbackend.cli.flags import Json, Model, with_flag_groups
from qbackend.cli.load_flags import GENERATION_FLAGS, LoadFlags, open_model
from qbackend.cli.output import show


@with_flag_groups(without=GENERATION_FLAGS)
def quantize(
    model: Model,
    *,
    output: Annotated[str, typer.Option("--output", "-o", help="The folder to write.")],
    evaluation: Annotated[str | None, typer.Option("--eval", help="A data file to measure the loss on.")] = None,
    flags: LoadFlags,
    as_json: Json = False,
) -> None:
    """Quantize a model, write it with its side files as a standard checkpoint, and measure what was lost.

    With --kv-cache fp8, it also measures the loss with an FP8 KV cache.
    """
    from qbackend.calibration.files import DataFile
    from qbackend.tools.quantize import export

    source, options = open_model(model, flags)
    evaluation_file = None if evaluation is None else DataFile(evaluation, flags.column)
    show(export(source, output, evaluation_file, **options), as_json)
