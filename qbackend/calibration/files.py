"""Reads the texts and conversations in a file of calibration or evaluation data."""

import glob
import gzip
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from qbackend.calibration.records import Text, is_empty, text_of
from qbackend.errors import OptionError, first_line

MOST_CHARACTERS = 2**26  # that are read of a file
MOST_RECORDS = 2**18
MOST_JSON_CHARACTERS = 2**28  # of a .json file or a JSONL record, which can only be parsed whole
SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_LINES = (".jsonl", ".ndjson")

Numbered = Iterator[tuple[str, object]]  # records, each after its place, such as "Line 3"


@dataclass(frozen=True)
class DataFile:
    """A file for `calibration=`, with the column or key that holds its texts or its lists of messages."""

    path: str | os.PathLike[str]
    column: str | None = None

    def __str__(self) -> str:
        return os.fspath(self.path)


class Contents(NamedTuple):
    texts: list[Text]
    num_empty: int  # records that were skipped
    is_whole: bool  # False if the file goes on past what was read


def read_file(file: DataFile) -> Contents:
    """The file's name says what it is. One of any other kind is a single text."""
    path = Path(os.path.expanduser(file.path))
    try:
        return _collect(path, file.column)
    except OptionError:
        raise
    except (EOFError, OSError, ValueError, zlib.error) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else first_line(error)
        raise OptionError(f"Cannot read {str(path)[:200]!r}: {cause.rstrip('.')}.") from error


def _collect(path: Path, column: str | None) -> Contents:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in (".parquet", *SEPARATORS):
        records = _rows(path, kind)
    elif kind == ".json" and _is_array(path):
        records = _json_array(path)
    elif kind in (".json", *JSON_LINES):
        records = _json_lines(path)
    elif column is None:
        return _plain_text(path)
    else:
        raise OptionError(f"{path} is read as plain text, which has no columns. Name it .jsonl, .json or .csv.")

    texts: list[Text] = []
    num_empty = 0
    characters = 0
    for place, record in records:
        if characters >= MOST_CHARACTERS or len(texts) + num_empty >= MOST_RECORDS:
            return Contents(texts, num_empty, is_whole=False)
        try:
            text = text_of(record, column)
        except OptionError as error:
            raise OptionError(f"{place} of {path}: {error}.") from error
        if is_empty(text):
            num_empty += 1
        else:
            texts.append(text)
            characters += len(str(text))
    return Contents(texts, num_empty, is_whole=True)


def _open_text(path: Path) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def _plain_text(path: Path) -> Contents:
    with _open_text(path) as file:
        text = file.read(MOST_CHARACTERS + 1)
    if "\0" in text:
        raise OptionError(f"{path} is not UTF-8 text: it holds null bytes.")
    return Contents([text[:MOST_CHARACTERS]], num_empty=0, is_whole=len(text) <= MOST_CHARACTERS)


# JSON does not go through `datasets`, whose tables garble messages of mixed shapes, and refuse lines of bare strings.


def _is_array(path: Path) -> bool:
    """Files of JSON lines are often named .json too."""
    with _open_text(path) as file:
        return file.read(1024).lstrip().startswith("[")


def _json_array(path: Path) -> Numbered:
    with _open_text(path) as file:
        records = _parse(file.read(MOST_JSON_CHARACTERS + 1), str(path))
    for number, record in enumerate(records, 1):
        yield f"Record {number}", record


def _json_lines(path: Path) -> Numbered:
    with _open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MOST_JSON_CHARACTERS + 1), ""), 1):
            if line.strip():
                yield f"Line {number}", _parse(line, f"Line {number} of {path}")


def _parse(text: str, subject: str) -> Any:
    if len(text) > MOST_JSON_CHARACTERS:
        raise OptionError(f"{subject} is over {MOST_JSON_CHARACTERS >> 20} MiB of JSON. Give one record to a line.")
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise OptionError(f"{subject} is not valid JSON: {first_line(error)}") from error


def _rows(path: Path, kind: str) -> Numbered:
    """Streamed, so that no copy of the data is left in a cache. `load_dataset` would also report to a server."""
    try:
        from datasets import IterableDataset
    except ImportError as error:
        raise OptionError(f"Reading {path} needs the datasets library: pip install datasets") from error

    path.open("rb").close()  # for the system's own word on a file that is not there
    pattern = glob.escape(str(path.resolve()))
    if kind == ".parquet":
        for number, row in enumerate(IterableDataset.from_parquet(pattern), 1):
            yield f"Row {number}", row
        return
    # Given a header, pandas would take the first field of rows that are too long for an index, and not refuse them.
    table = IterableDataset.from_csv(pattern, sep=SEPARATORS[kind], header=None, keep_default_na=False)
    rows = ([None if cell is None else str(cell) for cell in row.values()] for row in table)
    names = next(rows)
    for number, cells in enumerate(rows, 2):
        yield f"Row {number}", dict(zip(names, cells, strict=True))
