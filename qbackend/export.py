"""`qbackend quantize`: load, and write the result as a checkpoint."""

from pathlib import Path
from typing import Any

from qbackend.errors import CheckpointError, OptionError
from qbackend.loader import load
from qbackend.reports import Report, report
from qbackend.saving import replace_files
from qbackend.sources import Source


def export(source: Source, output: str, quant: Any, device: Any, **options: Any) -> Report:
    folder = Path(output).expanduser()
    if folder.is_file():
        raise OptionError(f"The output {output!r} is a file. Name a folder.")
    if folder.resolve() == Path(source.name).resolve():
        raise OptionError("The output is the model's own folder, whose weights would be lost. Name another.")
    try:
        tokenizer = source.tokenizer
    except CheckpointError as error:
        tokenizer = None
        source.notes.append(f"no tokenizer was written. {error}")
    model = load(source, quant, device, **options)

    def write(staging: Path) -> None:
        model.save_pretrained(staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)

    replace_files(folder, write)
    return report(model)
