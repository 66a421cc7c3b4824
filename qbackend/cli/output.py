"""What the commands print."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from qbackend.utils.tables import Result


def show(result: "Result", as_json: bool) -> None:
    """Print a result as tables or as JSON."""
    from qbackend.utils.tables import json_text

    # Flushed, so that a closed pipe or a full disk is met here and not while Python exits.
    print(json_text(result.to_dict()) if as_json else result, flush=True)


def note(message: object, end: str = "\n") -> None:
    """Print one line on stderr, with its control characters escaped."""
    from qbackend.utils.tables import printable

    print(printable(message), end=end, file=sys.stderr)


def complain(kind: str, message: object) -> None:
    """Print an error or a warning."""
    note(f"{kind}: {message}")


def one_line_summary(model: "nn.Module") -> str:
    """The model's name, format, compute dtype and devices, and whether it was checked."""
    from qbackend.loading.report import report

    facts = report(model).to_dict()
    summary = f"{facts['model']}: {facts['quant'] or 'dense'}, {facts['dtype']} on {', '.join(facts['devices'])}"
    return f"{summary}, checked" if facts["check"]["passed"] else summary
