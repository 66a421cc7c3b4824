"""Finds a checkpoint's weight files and maps their tensors into memory, without reading them."""

import json
import pickle
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from qbackend.errors import CheckpointError, first_line

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class Files:
    """The files of a folder or of a hub repository."""

    def __init__(self, name: str, hub_options: dict[str, Any]) -> None:
        self.name, self.hub_options = name, hub_options
        self.origins: dict[str, str] = {}  # tensor name to file name

    def find(self, filename: str) -> Path | None:
        # Of a hub model's config, so that the reason for a failed download is not swallowed.
        is_required = filename == "config.json" and not Path(self.name).is_dir()
        try:
            path = cached_file(
                self.name, filename, _raise_exceptions_for_missing_entries=is_required, **self.hub_options
            )
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"Cannot open {self.name!r}: it is neither a folder nor a hub model that can be reached. Check the "
                f"spelling, and pass token= if the model is private. ({first_line(error)})"
            ) from error
        return None if path is None else Path(path)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {first_line(error)}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object.")
        return content

    def tensors(self, stems: list[str], variant: str | None = None) -> dict[str, Tensor]:
        """Every tensor of the first set of weight files found. `stems` are safetensors names to try."""
        tag = f".{variant}" if variant else ""
        for stem, extension in [*((stem, "safetensors") for stem in stems), ("pytorch_model", "bin")]:
            if path := self.find(f"{stem}{tag}.{extension}"):
                return self._read(path)
            if (index := self.read_json(index_name := f"{stem}.{extension}.index{tag}.json")) is not None:
                return self._read_shards(index_name, index.get("weight_map"))
        raise CheckpointError(f"{self.name!r} has no model{tag}.safetensors, pytorch_model{tag}.bin or shard index.")

    def _read_shards(self, index_name: str, weight_map: object) -> dict[str, Tensor]:
        if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
            raise CheckpointError(f"{index_name} has no weight_map from tensor names to file names.")
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(weight_map.values())):
            if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts or set(shard) & set("\\:\0"):
                raise CheckpointError(f"{index_name} names the shard {shard!r}, which is outside the checkpoint.")
            if (path := self.find(shard)) is None:
                raise CheckpointError(f"{index_name} names the shard {shard!r}, which is missing.")
            found = self._read(path)
            if twice := found.keys() & tensors.keys():
                raise CheckpointError(f"{shard} holds tensor {min(twice)!r}, and so does another shard.")
            tensors |= found
        if absent := weight_map.keys() - tensors.keys():
            raise CheckpointError(f"{weight_map[min(absent)]} lacks tensor {min(absent)!r}, which {index_name} lists.")
        return tensors

    def _read(self, path: Path) -> dict[str, Tensor]:
        try:
            if path.suffix == ".bin":
                tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            else:
                with safe_open(path, framework="pt") as file:
                    tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{path} holds more than tensors, and qbackend runs no pickled code.") from error
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            raise CheckpointError(f"{path} is damaged or cut short: {first_line(error)}") from error
        if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise CheckpointError(f"{path} does not map names to tensors.")
        self.origins |= dict.fromkeys(tensors, path.name)
        return tensors
