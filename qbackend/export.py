"""`qbackend quantize`: load, write the result as a checkpoint, and say what was lost."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.table import Table

from qbackend.calibration import automatic
from qbackend.calibration.data import token_windows
from qbackend.errors import CheckpointError, OptionError
from qbackend.loader import load
from qbackend.loss import measure_loss
from qbackend.progress import working
from qbackend.reports import report
from qbackend.saving import replace_files
from qbackend.sources import Source
from qbackend.tables import Result, size_text, table

DEFAULT_SEQUENCES = 4


@dataclass(repr=False)
class Export(Result):
    data: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.data

    def tables(self) -> Iterator[Table]:
        data, loss = self.data, self.data["loss"]
        facts = [
            ("written", f"{data['output']}: {data['report']['quant']}"),
            ("size", f"{size_text(data['bytes_before'])} to {size_text(data['bytes_after'])}"),
            *(("note", note) for note in data["report"]["notes"]),
        ]
        if loss:
            facts += [
                ("measured on", f"{loss['tokens']} tokens of {loss['text']}"),
                ("perplexity", f"{loss['perplexity_before']:.3f} to {loss['perplexity_after']:.3f}"),
                ("KL divergence", f"{loss['kl_divergence']:.3g}"),
                ("top token", f"{loss['top_token_agreement']:.1%} agree"),
            ]
        yield table(
            ["", ""], facts if loss else [*facts, ("loss", "is measured for dense causal models with a tokenizer")]
        )
        if loss:
            yield table(
                ["worst layers", "output error"], ((name, f"{x:.1%}") for name, x in loss["worst_layers"].items())
            )


def export(source: Source, output: str, evaluation: str | None, **options: Any) -> Export:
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
    tokens = None
    if tokenizer is not None and automatic.writes_text(source.skeleton) and not source.stored_specs:
        tokens = (
            token_windows(evaluation, source) if evaluation else automatic.built_in_text(source)[0][:DEFAULT_SEQUENCES]
        )
    elif evaluation:
        raise OptionError("--eval needs a dense causal language model with a tokenizer.")
    model = load(source, **options)

    def write(staging: Path) -> None:
        model.save_pretrained(staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)

    replace_files(folder, write)
    loss = None
    if tokens is not None:
        with working("Measuring the loss"):
            loss = measure_loss(source, model, tokens) | {"text": evaluation or automatic.BUILT_IN_TEXT}
    sizes = {
        "bytes_before": sum(tensor.numel() for tensor in source.skeleton.parameters()) * source.dtype.itemsize,
        "bytes_after": sum(path.stat().st_size for path in folder.glob("model*.safetensors")),
    }
    return Export({"output": output, **sizes, "loss": loss, "report": report(model).to_dict()})
