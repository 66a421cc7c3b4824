"""Results that print as tables."""

import io
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: object, keep: str = "") -> str:
    """Escape the control characters that are not in `keep`, so that a name or an answer cannot drive the terminal."""
    return "".join(char if char in keep else _escaped(char) for char in str(text))


def _escaped(char: str) -> str:
    is_control = char < " " or "\x7f" <= char < "\xa0"
    return ascii(char)[1:-1] if is_control else char


def json_text(data: object) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(_finite(data), indent=2, allow_nan=False)


def _finite(data: object) -> object:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    if isinstance(data, float) and not math.isfinite(data):
        return None
    return data


def size_text(size: float | None) -> str:
    """A number of bytes in decimal units, such as "4.20 GB"."""
    if size is None:
        return "unknown"
    if size > 10**18:  # and perhaps too large for a float
        return "over a billion GB"
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    if size >= 1e6:
        return f"{size / 1e6:.1f} MB"
    return f"{size / 1e3:.1f} kB"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table of plain text. If all the headers are empty, it prints as a list of labelled values."""
    has_headers = any(headers)
    result = Table(box=box.SIMPLE_HEAD if has_headers else None, show_header=has_headers, show_edge=False)
    for header in headers:
        result.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


class Result(ABC):
    """The base of what `report`, `plan` and the like return: tables when printed, and data through `to_dict`."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` accepts."""

    @abstractmethod
    def tables(self) -> Iterable[Table]:
        """The tables to print."""

    def __repr__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=max(Console().width, 100), force_jupyter=False, color_system=None)
        for section in self.tables():
            console.print(section, "")
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()
