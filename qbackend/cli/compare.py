"""`qbackend compare`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, cast

import typer

from qbackend.cli.flags import Json, Model, with_flag_groups
from qbackend.cli.load_flags import GENERATION_FLAGS, LoadFlags, open_model
from qbackend.cli.output import show
from qbackend.errors import OptionError

if TYPE_CHECKING:
    import torch


@with_flag_groups(without=["device", *GENERATION_FLAGS])
def compare(
    model: Model,
    *,
    devices: Annotated[str, typer.Option(help="Two with a comma, or one to go with a trace.")] = "cpu,auto",
    trace: Annotated[str | None, typer.Option(help="Compare with this trace from another machine.")] = None,
    save_trace: Annotated[str | None, typer.Option(help="Write a trace here, and compare nothing.")] = None,
    plot: Annotated[bool, typer.Option("--plot", help="Draw the error by block.")] = False,
    flags: LoadFlags,
    as_json: Json = False,
) -> None:
    """Compare one set of codes on two devices, block by block. Exits with 1 if they disagree."""
    from qbackend.loading.load import load
    from qbackend.tools import trace_file
    from qbackend.tools.compare import Comparison
    from qbackend.tools.trace_file import Trace
    from qbackend.utils.tables import json_text

    if "" in (trace, save_trace):
        raise OptionError("The trace has no name. Name a file.")
    if trace and save_trace:
        raise OptionError("--save-trace compares nothing, so it cannot go with --trace.")
    sides = _devices_to_compare(devices, with_trace=bool(trace or save_trace), fallback=flags.fallback)
    reference = Trace.read(trace) if trace else None
    source, options = open_model(model, replace(flags, device=str(sides[-1])))
    loaded = load(source, **options)
    if save_trace:
        trace_file.save_trace(loaded, save_trace)
        if as_json:
            print(json_text({"trace": save_trace}), flush=True)
        return

    candidate = Trace.of(loaded, None, reference)
    if reference is None:
        # The same model moves, since calibrating twice could give other codes.
        moved = cast("torch.nn.Module", loaded).to(sides[0])
        reference = Trace.of(moved, None, candidate)
    comparison = Comparison(reference, candidate)
    comparison.plots = plot
    show(comparison, as_json)
    raise typer.Exit(0 if comparison.to_dict()["agree"] else 1)


def _devices_to_compare(text: str, with_trace: bool, fallback: str | None) -> list["torch.device"]:
    """The two devices that `--devices` names, or only the last if a trace file is the other side."""
    from qbackend.core.devices import find_devices

    names = text.split(",")
    if with_trace:
        names = names[-1:]
    elif len(names) != 2:
        raise OptionError(f"--devices needs two devices with a comma between them, not {text!r}.")
    return [find_devices(name.strip(), fallback).devices[0] for name in names]
