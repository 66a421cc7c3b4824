"""`qbackend conformance`."""

from typing import Annotated

import typer

from qbackend.cli.flags import Json
from qbackend.cli.output import show


def conformance(
    device: Annotated[str | None, typer.Option(help="[default: every device]")] = None,
    quant: Annotated[str | None, typer.Option(help="[default: every quantizer and encoding]")] = None,
    kernel: Annotated[str | None, typer.Option(help="Only this kernel's cases.")] = None,
    only: Annotated[str, typer.Option(help="A shell-style pattern over the cases' names.")] = "*",
    list_only: Annotated[bool, typer.Option("--list", help="Print the cases' names, and run none.")] = False,
    seed: int = 0,
    junit: Annotated[typer.FileBinaryWrite | None, typer.Option(help="Also write JUnit XML here.", lazy=False)] = None,
    as_json: Json = False,
) -> None:
    """Hold every backend, kernel, quantizer and format to the suite. Exits with 1 unless it passes."""
    from qbackend.conformance.runner import Selection, run_suite
    from qbackend.utils.tables import json_text, printable

    if list_only:
        from qbackend.conformance.suite import cases

        names = [case.name for case in cases(device, quant, only, kernel)]
        print(json_text(names) if as_json else "\n".join(map(printable, names)), flush=True)
        raise typer.Exit(0 if names else 1)

    verdict = run_suite(Selection(device, quant, only, seed, kernel))
    if junit:
        junit.write(verdict.junit())
        junit.flush()
    show(verdict, as_json)
    raise typer.Exit(0 if verdict.passed else 1)
