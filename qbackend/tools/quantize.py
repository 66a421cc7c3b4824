"""`qbackend quantize`: load, write the result as a checkpoint, and say what was lost."""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from qbackend.calibration import automatic
from qbackend.calibration.data import token_sequences
from qbackend.checkpoints.files import ADAPTER_CONFIG
from qbackend.checkpoints.pretrained import Checkpoint
from qbackend.checkpoints.save import keeps_original_names, require_format, stored_dtypes
from qbackend.checkpoints.side_files import SideFiles
from qbackend.checkpoints.staging import Moves, replace_files, require_writable
from qbackend.errors import CheckpointError, CompatibilityWarning, OptionError
from qbackend.loading.load import load, plan
from qbackend.loading.report import report
from qbackend.nn.tree import quantized_layers
from qbackend.tools.quality import measure_loss
from qbackend.utils.progress import working
from qbackend.utils.tables import Result, size_text, table

DEFAULT_SEQUENCES = 4


@dataclass(repr=False)
class Export(Result):
    data: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.data

    def tables(self) -> Iterator[Table]:
        data = self.data
        loss = data["loss"]
        facts = [
            ("written", f"{data['output']}: {data['report']['quant'] or 'dense'}"),
            ("size", f"{size_text(data['bytes_before'])} to {size_text(data['bytes_after'])}"),
            *(("caveat", caveat) for caveat in data["caveats"]),
            *(("note", note) for note in [*data["report"]["notes"], *data["notes"]]),
        ]
        if not loss:
            yield table(["", ""], [*facts, ("loss", "is measured for dense causal models with a tokenizer")])
            return
        facts += [
            ("measured on", f"{loss['tokens']} tokens of {loss['text']}"),
            ("perplexity", f"{loss['perplexity_before']:.5g} to {loss['perplexity_after']:.5g}"),
            ("KL divergence", f"{loss['kl_divergence']:.3g}"),
            ("top token", f"{loss['top_token_agreement']:.1%} agree"),
        ]
        yield table(["", ""], facts)
        yield table(["worst layers", "output error"], ((name, f"{x:.1%}") for name, x in loss["worst_layers"].items()))


def export(source: Checkpoint, output: str, evaluation: str | None, **options: Any) -> Export:
    # All that can be refused is refused first, since quantizing can take hours.
    folder = _output_folder(output, source)
    _refuse_adapter(source)
    text = _evaluation_text(source, evaluation)
    _require_saveable(source, options)
    side_files = SideFiles.fetch(source.files, folder)

    model = load(source, **options)
    caveats: list[str] = []

    def write(staging: Path) -> Moves:
        caveats.extend(_save(model, source, staging))
        return side_files.copy_to(staging, folder)

    replace_files(folder, write)
    loss = None
    if text is not None:
        tokens, origin = text
        with working("Measuring the loss"):
            loss = measure_loss(source, model, tokens) | {"text": origin}
    return Export(
        {
            "output": output,
            "bytes_before": sum(tensor.numel() for tensor in source.skeleton.parameters()) * source.dtype.itemsize,
            "bytes_after": sum(path.stat().st_size for path in folder.glob("model*.safetensors")),
            "caveats": caveats,
            "notes": side_files.notes,
            "loss": loss,
            "report": report(model).to_dict(),
        }
    )


def _output_folder(output: str, source: Checkpoint) -> Path:
    if not output:
        raise OptionError("The output has no name. Name a folder.")
    folder = Path(os.path.expanduser(output))
    if str(folder).startswith("~") and output.startswith("~"):
        raise OptionError(f"The output {output!r} is in the home of a user who does not exist.")
    if os.path.isfile(folder):
        raise OptionError(f"The output {output!r} is a file. Name a folder.")
    config = source.files.find("config.json")
    if config is not None and os.path.isdir(folder) and folder.samefile(config.parent):
        raise OptionError("The output is the model's own folder, whose weights would be lost. Name another.")
    require_writable(folder)
    return folder


def _refuse_adapter(source: Checkpoint) -> None:
    if source.files.find(ADAPTER_CONFIG) is not None:
        raise OptionError(
            f"{source.name} has an adapter, which a quantized checkpoint cannot hold. Merge it into the dense model "
            "with PEFT and quantize that, or quantize the base model alone and add the adapter after loading."
        )


def _evaluation_text(source: Checkpoint, evaluation: str | None) -> tuple[Tensor, str] | None:
    """The tokens to measure the loss on and where they come from, or None if it cannot be measured."""
    is_measurable = automatic.writes_text(source.skeleton) and not source.stored_specs
    if evaluation is not None:
        if not is_measurable:
            raise OptionError("--eval needs a dense causal language model with a tokenizer.")
        return token_sequences(evaluation, source), evaluation
    if not is_measurable:
        return None
    try:
        source.tokenizer  # noqa: B018 (loads it)
    except CheckpointError as error:
        source.notes.append(f"the loss was not measured. {error}")
        return None
    tokens, origin = automatic.built_in_text(source)
    return tokens[:DEFAULT_SEQUENCES], origin


def _require_saveable(source: Checkpoint, options: dict[str, Any]) -> None:
    if options.get("parallel"):
        raise OptionError("A tensor-parallel model cannot be saved. Leave parallel out of the preset.")
    placement = plan(source, **options).placement
    if not placement.layers:
        return
    try:
        require_format(placement.layers)
    except CheckpointError as error:
        remedy = " Without quantize_head, the layers would all be of one kind." if placement.head else ""
        raise CheckpointError(f"{error}{remedy}") from error
    # How layers are named on disk is known only once transformers has seen the source's keys.
    keeps_original_names(source.open(placement.dtype, placement.layers).model, placement.layers)


def _save(model: PreTrainedModel, source: Checkpoint, folder: Path) -> list[str]:
    """Write the checkpoint, and return its format's caveats."""
    with warnings.catch_warnings(record=True) as caught, _generation_config_as_it_is(model, folder):
        warnings.simplefilter("always", CompatibilityWarning)
        model.save_pretrained(folder, state_dict=_unrounded_state(model, source))
    caveats = [str(warning.message) for warning in caught if warning.category is CompatibilityWarning]
    for warning in caught:
        if warning.category is not CompatibilityWarning:
            warnings.warn(warning.message, stacklevel=2)
    return caveats


@contextmanager
def _generation_config_as_it_is(model: PreTrainedModel, folder: Path) -> Iterator[None]:
    """transformers loads settings that it refuses to save, such as a temperature without sampling."""
    if not model.can_generate():
        yield
        return
    own = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
    own.to_json_file(folder / "generation_config.json")


def _unrounded_state(model: PreTrainedModel, source: Checkpoint) -> dict[str, Tensor] | None:
    """The state dict with the source's own values where the compute dtype rounded them, or None if it did not."""
    dtypes = stored_dtypes(model)
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    rounded = {
        name: dtypes[name]
        for name, tensor in tensors
        if name in dtypes and torch.promote_types(dtypes[name], tensor.dtype) != tensor.dtype
    }
    if not rounded:
        return None
    widest = functools.reduce(torch.promote_types, rounded.values())
    originals = source.open(widest, quantized_layers(model)).model.state_dict()
    return model.state_dict() | {name: originals[name] for name in rounded}
