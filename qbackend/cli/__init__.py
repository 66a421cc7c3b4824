"""The `qbackend` command. Each command imports what it needs, so that `--help` answers at once."""

import io
import sys
import warnings
from typing import Annotated

import typer

from qbackend.cli.bench import bench
from qbackend.cli.chat import chat
from qbackend.cli.compare import compare
from qbackend.cli.conformance import conformance
from qbackend.cli.devices import devices
from qbackend.cli.exec import EXEC_SETTINGS, execute
from qbackend.cli.output import complain
from qbackend.cli.plan import plan
from qbackend.cli.quantize import quantize
from qbackend.cli.run import run
from qbackend.cli.serve import serve
from qbackend.errors import QBackendError, first_line

app = typer.Typer(
    help="Quantized inference for transformers models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, chat, serve, quantize, plan, devices, bench, compare, conformance):
    app.command()(command)
app.command("exec", context_settings=EXEC_SETTINGS)(execute)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        try:
            print(f"qbackend {metadata.version('qbackend')}", flush=True)
        except metadata.PackageNotFoundError as error:
            raise QBackendError("This copy of qbackend was not installed, so it has no version.") from error
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. Warnings and expected errors print as one line, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        try:
            app()
        except QBackendError as error:
            complain("error", error)
            sys.exit(1)
        except (MemoryError, OSError) as error:
            complain("error", f"The system refused a request: {first_line(error)}")
            sys.exit(1)
