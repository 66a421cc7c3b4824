"""`qbackend conformance`."""

from typing import Annotated

import typer

from qbackend.cli.flags import Json
from qbackend.cli.output import show


def conformance(
    device: Annotated[str | None, typer.Option(help="[default: every device]")] = None,
    quant: Annotated[str | None, typer.Option(help="[default: every quantizer and encoding]")] = None,
    only: Annotated[str, typer.Option(help="A shell-style pattern over the cases' names.")] = "*",
    seed: int = 0,
    junit: Annotated[typer.FileBinaryWrite | None, typer.Option(help="Also write JUnit XML here.", lazy=False)] = None,
    as_json: Json = False,
) -> None:
    """Hold every backend, kernel, quantizer and format to the suite. Exits with 1 unless it passes."""
    from qbackend.conformance.runner import Selection, run_suite

    verdict = run_suite(Selection(device, quant, only, seed))
    if junit:
        junit.write(verdict.junit())
        junit.flush()
    show(verdict, as_json)
    raise typer.Exit(0 if verdict.passed else 1)
