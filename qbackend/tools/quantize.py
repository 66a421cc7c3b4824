"""`qbackend quantize`: load, write the result as a checkpoint, and say what was lost."""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import torch
from rich.table import Table
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from qbackend.calibration import automatic
from qbackend.calibration.data import token_sequences
from qbackend.calibration.files import DataFile
from qbackend.checkpoints.merging import MergedSource
from qbackend.checkpoints.pretrained import Checkpoint
from qbackend.checkpoints.save import keeps_original_names, require_format, stored_dtypes
from qbackend.checkpoints.side_files import SideFiles
from qbackend.checkpoints.source import Source
from qbackend.checkpoints.staging import Moves, replace_files, require_writable
from qbackend.errors import CheckpointError, CompatibilityWarning, OptionError, PlacementError
from qbackend.loading.load import load, plan
from qbackend.loading.report import report
from qbackend.nn.tree import quantized_layers
from qbackend.tools.quality import HiddenStates, Loss, Predictions, compare_models, is_encoder, measure_loss
from qbackend.utils.progress import working
from qbackend.utils.tables import Result, size_text, table

DEFAULT_SEQUENCES = 4


@dataclass(repr=False)
class Export(Result):
    """What `export` wrote, and what quantization cost."""

    output: str
    bytes_before: int
    bytes_after: int
    caveats: list[str]  # what other tools cannot do with the checkpoint
    notes: list[str]  # about the side files
    loss: Loss | None
    report: dict[str, Any]  # the loaded model's, as plain data
    adapter: str | None = None  # the one that was merged
    against_unmerged: Predictions | HiddenStates | None = None  # against the quantized base model with that adapter

    def to_dict(self) -> dict[str, Any]:
        return {
            "output": self.output,
            "bytes_before": self.bytes_before,
            "bytes_after": self.bytes_after,
            "caveats": self.caveats,
            "notes": self.notes,
            "loss": self.loss.to_dict() if self.loss else None,
            "adapter": self.adapter,
            "against_unmerged": asdict(self.against_unmerged) if self.against_unmerged else None,
            "report": self.report,
        }

    def tables(self) -> Iterator[Table]:
        facts = [
            ("written", f"{self.output}: {self.report['quant'] or 'dense'}"),
            ("size", f"{size_text(self.bytes_before)} to {size_text(self.bytes_after)}"),
        ]
        if self.adapter is not None:
            facts.append(("merged", self.adapter))
        facts += [("caveat", caveat) for caveat in self.caveats]
        facts += [("note", note) for note in (*self.report["notes"], *self.notes)]
        if self.loss is None:
            facts.append(("loss", "is measured for dense causal models and encoders with a tokenizer"))
            yield table(["", ""], facts)
            return
        facts.append(("measured on", f"{self.loss.tokens} tokens of {self.loss.text}"))
        facts += _loss_facts(self.loss.predictions)
        if (fp8 := self.loss.with_fp8_cache) is not None:
            figures = f"perplexity {fp8.perplexity_after:.5g}, KL divergence {fp8.kl_divergence:.3g}"
            facts.append(("with an FP8 KV cache", f"{figures}, {fp8.top_token_agreement:.1%} of top tokens agree"))
        if self.against_unmerged is not None:
            figures = "; ".join(f"{name} {value}" for name, value in _loss_facts(self.against_unmerged))
            facts.append(("against the quantized base with its adapter", figures))
        yield table(["", ""], facts)
        worst_layers = [(name, f"{error:.1%}") for name, error in self.loss.worst_layers.items()]
        yield table(["worst layers", "output error"], worst_layers)


def _loss_facts(found: Predictions | HiddenStates) -> Iterator[tuple[str, str]]:
    if isinstance(found, HiddenStates):
        yield "hidden states", f"{found.relative_error:.2%} error, cosine similarity {found.cosine_similarity:.5f}"
        return
    yield "perplexity", f"{found.perplexity_before:.5g} to {found.perplexity_after:.5g}"
    yield "KL divergence", f"{found.kl_divergence:.3g}"
    yield "top token", f"{found.top_token_agreement:.1%} agree"


def export(source: Source, output: str, evaluation: DataFile | None, **options: Any) -> Export:
    """Load `source` with `load`'s options, write it to `output`, and measure the loss on the `evaluation` file.

    If the source has an adapter, that is merged into the dense weights before they are quantized.
    """
    # All that can be refused is refused first, since quantizing can take hours.
    folder = _output_folder(output, source)
    side_files = SideFiles.fetch(source.files, folder) if isinstance(source, Checkpoint) else SideFiles.of(source)
    if source.adapter_tokenizer is not None:
        side_files.replace_tokenizer(source.tokenizer)
    unmerged = source
    if unmerged.adapter is not None:
        source = MergedSource(unmerged, unmerged.adapter)
    text = _evaluation_text(source, evaluation)
    _require_saveable(source, options)

    model = load(source, **options)
    caveats: list[str] = []

    def write(staging: Path) -> Moves:
        caveats.extend(_save(model, source, staging))
        return side_files.copy_to(staging, folder)

    replace_files(folder, write)
    loss = None
    against_unmerged = None
    if text is not None:
        tokens, origin = text
        with working("Measuring the loss"):
            loss = measure_loss(source, model, tokens, origin)
        if unmerged.adapter is not None:
            options["calibration"] = False  # as for training
            try:
                against_unmerged = compare_models(load(unmerged, **options), model, tokens)
            except PlacementError:
                side_files.notes.append("there was no room to compare it with the quantized base and its adapter")
    return Export(
        output=output,
        bytes_before=sum(tensor.numel() for tensor in source.skeleton.parameters()) * source.dtype.itemsize,
        bytes_after=sum(path.stat().st_size for path in folder.glob("model*.safetensors")),
        caveats=caveats,
        notes=side_files.notes,
        loss=loss,
        report=report(model).to_dict(),
        adapter=unmerged.adapter.files.name if unmerged.adapter else None,
        against_unmerged=against_unmerged,
    )


def _output_folder(output: str, source: Source) -> Path:
    if not output:
        raise OptionError("The output has no name. Name a folder.")
    folder = Path(os.path.expanduser(output))
    if str(folder).startswith("~") and output.startswith("~"):
        raise OptionError(f"The output {output!r} is in the home of a user who does not exist.")
    if os.path.isfile(folder):
        raise OptionError(f"The output {output!r} is a file. Name a folder.")
    config = source.files.find("config.json") if isinstance(source, Checkpoint) else None
    if config is not None and os.path.isdir(folder) and folder.samefile(config.parent):
        raise OptionError("The output is the model's own folder, whose weights would be lost. Name another.")
    adapter = source.named_adapter
    if adapter is not None and adapter.is_local and os.path.isdir(folder) and folder.samefile(adapter.name):
        raise OptionError("The output is the adapter's own folder. Name another.")
    require_writable(folder)
    return folder


def _evaluation_text(source: Source, evaluation: DataFile | None) -> tuple[Tensor, str] | None:
    """The tokens to measure the loss on and where they come from, or None if it cannot be measured."""
    model = cast(PreTrainedModel, source.skeleton)
    is_measurable = (automatic.writes_text(model) or is_encoder(model)) and not source.quantized_specs
    if evaluation is not None:
        if not is_measurable:
            raise OptionError("--eval needs a dense causal language model or encoder, with a tokenizer.")
        return token_sequences(evaluation, source), str(evaluation)
    if not is_measurable:
        return None
    try:
        source.tokenizer  # noqa: B018 (loads it)
    except CheckpointError as error:
        source.notes.append(f"the loss was not measured. {error}")
        return None
    tokens, origin = automatic.built_in_text(source)
    return tokens[:DEFAULT_SEQUENCES], origin


def _require_saveable(source: Source, options: dict[str, Any]) -> None:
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


def _save(model: PreTrainedModel, source: Source, folder: Path) -> list[str]:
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
    """Write the generation config unvalidated: transformers loads some settings that it refuses to save."""
    if not model.can_generate():
        yield
        return
    original = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = original
    original.to_json_file(folder / "generation_config.json")


def _unrounded_state(model: PreTrainedModel, source: Source) -> dict[str, Tensor] | None:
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
