"""`qbackend exec`."""

import json
import os
import sys
from typing import Annotated

import typer

from qbackend.errors import OptionError

# All that follows the program's name is the program's own.
EXEC_SETTINGS = {"allow_interspersed_args": False}


def execute(
    program: Annotated[str, typer.Argument(help="A Python script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    quant: Annotated[
        str | None, typer.Option(help="Use this in place of the type that bitsandbytes is asked for.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Use this in place of the program's device_map.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Use this in place of the program's dtypes.")] = None,
    preset: Annotated[str | None, typer.Option(help="A preset's name, or a YAML file of other options.")] = None,
) -> None:
    """Run a Python program, with its quantized from_pretrained calls on qbackend."""
    if not is_module and not os.path.isfile(program):
        raise OptionError(f"There is no script {program!r}. To run a module, write `qbackend exec -m MODULE`.")
    devices = [name.strip() for name in device.split(",")] if device and "," in device else device
    options = {"quant": quant, "device": devices, "dtype": dtype, "preset": preset}
    given = json.dumps({name: value for name, value in options.items() if value is not None})
    kind = "module" if is_module else "script"
    # A fresh interpreter, so that the program has its own warnings, tracebacks and exit status.
    os.execv(sys.executable, [sys.executable, "-m", "qbackend.tools.launch", given, kind, program, *(arguments or ())])
