"""`save_pretrained` for a loaded model: a standard checkpoint, which replaces what was there only once it is whole."""

import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from qbackend import compat
from qbackend.contract import Written
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.registry import registry
from qbackend.structure import linear_layers, quantized_layers, routers

# What an earlier save may have left, and a reader would prefer to the new files or mix with them.
STALE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|quant(ize)?_config\.json")


def save(model: Any, stock_save: Callable[..., None], directory: str | os.PathLike[str], **options: Any) -> None:
    if hasattr(model, "_qbackend_sharing"):
        raise CheckpointError("A tensor-parallel model is one rank's share. Save from a single process.")
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves the adapter alone
        return stock_save(model, directory, **options)
    for name in ("push_to_hub", "state_dict", "variant"):
        if options.get(name):
            raise OptionError(f"save_pretrained does not take {name}= here. Save to a folder, and work from that.")
    if not options.get("is_main_process", True):
        return None
    layers, tensors = quantized_layers(model), model.state_dict()
    written = _write_layers(model) if layers else Written({}, {})
    tensors = {
        key: tensor for key, tensor in tensors.items() if key.rpartition(".")[0] not in layers or key.endswith(".bias")
    }
    tensors |= {key: tensor.contiguous() for key, tensor in written.tensors.items()}

    def write(folder: Path) -> None:
        with compat.quiet():
            stock_save(model, folder, state_dict=tensors, **options)
        config = json.loads((folder / "config.json").read_bytes())
        described = {"config.json": {**config, "quantization_config": written.config}} if layers else {}
        for name, content in {**described, **written.files}.items():
            (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    return replace_files(Path(directory), write)


def _write_layers(model: Any) -> Written:
    layers = quantized_layers(model)
    dense = [name for name in linear_layers(model) | routers(model) if name not in layers]
    if any(name.endswith(".base_layer") for name in layers):
        raise CheckpointError("This model has adapters. Save them with the PEFT model, or unload them first.")
    on_disk = compat.names_on_disk(model, [*layers, *dense])
    if None in (on_disk[name] for name in layers):
        raise CheckpointError(
            "This architecture's checkpoints split or merge its layers, which quantized ones cannot be."
        )
    weights = {on_disk[name] or name: layer.quantized_weight().to("cpu") for name, layer in layers.items()}
    refusals, in_memory = [], dict(zip(weights, layers, strict=True))

    def renamed(key: str) -> str:
        layer = key
        while layer not in in_memory:
            layer = layer[: layer.rindex(".")]
        return in_memory[layer] + key[len(layer) :]

    for writer in sorted(registry().formats.values(), key=lambda writer: -writer.priority):
        if reason := writer.refusal(weights):
            refusals.append(f"{writer.name} {reason}")
            continue
        # Some tools match skipped layers by their names in memory, and some by their names on disk.
        written = writer.write(weights, sorted({*dense, *(on_disk[name] or name for name in dense)}), model.dtype)
        # transformers renames tensors for the disk itself.
        return replace(written, tensors={renamed(key): tensor for key, tensor in written.tensors.items()})
    raise CheckpointError(f"No standard format holds these weights exactly: {'; '.join(refusals)}.")


def replace_files(directory: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill a new folder, then move its files into `directory`. A failure leaves that as it was."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=directory) as staging:
            new, old = Path(staging, "new"), Path(staging, "old")
            new.mkdir()
            old.mkdir()
            write(new)
            names = sorted(path.name for path in new.iterdir())
            for path in filter(Path.is_file, new.iterdir()):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            replaced = [path for path in directory.iterdir() if path.name in names or STALE.fullmatch(path.name)]
            _move_all(
                [*((path, old / path.name) for path in replaced), *((new / name, directory / name) for name in names)]
            )
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot save to {str(directory)!r}, which is unchanged: {first_line(error)}") from error


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        raise
