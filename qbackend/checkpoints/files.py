"""Finds a checkpoint's weight files and maps their tensors into memory, without reading them."""

import json
import os
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qbackend.checkpoints.zero_fill import unwritten_tensor
from qbackend.errors import CheckpointError, first_line
from qbackend.utils import compat

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
ADAPTER_CONFIG = "adapter_config.json"
NO_GGUF = "qbackend does not read GGUF, the format of llama.cpp. Load the model that it was converted from."
LFS_POINTER = b"version https://git-lfs."
PARALLEL_DOWNLOADS = 8


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise CheckpointError(f"{path} is a Git LFS pointer, and not the file. Run `git lfs pull` in its folder.")


class Files:
    """The files of a folder, or of one commit of a hub repository."""

    def __init__(self, name: str, hub_options: dict[str, Any]) -> None:
        self.name = name
        self.hub_options = hub_options
        self.is_local = os.path.isdir(name)
        self.origins: dict[str, str] = {}  # tensor name to file name

    def find(self, filename: str) -> Path | None:
        # Of a hub model's config, so that the reason for a failed download is not swallowed.
        is_required = filename == "config.json" and not self.is_local
        try:
            path = compat.cached_file(self.name, filename, is_required, self.hub_options)
        except Exception as error:  # the HTTP client's errors come through as they are
            if not is_required:
                raise CheckpointError(f"Cannot fetch {filename} of {self.name!r}: {first_line(error)}") from error
            raise CheckpointError(
                f"Cannot open {self.name!r}: it is neither a folder nor a hub model that can be reached. Check the "
                f"spelling, and pass token= if the model is private. ({first_line(error)})"
            ) from error
        return None if path is None else Path(path)

    def read_config(self) -> dict[str, Any]:
        """Read config.json. A hub model's other files then come from the same commit, even if its branch moves."""
        if self.name.lower().endswith(".gguf") and not self.is_local:
            raise CheckpointError(f"{self.name!r} is a GGUF file. {NO_GGUF}")
        if os.path.isfile(self.name):
            raise CheckpointError(f"{self.name!r} is a file. Pass the folder that holds config.json and the weights.")
        path = self.find("config.json")
        if path is None:
            self._refuse_other_kinds()
            raise CheckpointError(f"{self.name!r} has no config.json, so it is not a transformers model.")
        if not self.is_local:
            # The cache keeps a file at snapshots/COMMIT/SUBFOLDER/NAME.
            depth = len(PurePosixPath(self.hub_options.get("subfolder") or "").parts)
            self.hub_options = self.hub_options | {"revision": path.parents[depth].name}
        return _parse_json(path)

    def _refuse_other_kinds(self) -> None:
        """Say what a folder or repository holds, if that is known and is not a model's weights."""
        if (adapter := self.read_json(ADAPTER_CONFIG)) is not None:
            base = adapter.get("base_model_name_or_path")
            raise CheckpointError(
                f"{self.name!r} holds a PEFT adapter without its base model. Load {repr(base) if base else 'that'}, "
                f"then call model.load_adapter({self.name!r})."
            )
        if self.is_local:
            holds_gguf = any(Path(self.name, self.hub_options.get("subfolder") or "").glob("*.gguf"))
        else:
            holds_gguf = "gguf" in self.name.lower()
        if holds_gguf:
            raise CheckpointError(f"{self.name!r} holds GGUF files. {NO_GGUF}")

    def _may_be_on_hub(self, filename: str) -> bool:
        """The cache records each file that the hub has said it lacks, so only such a record proves that."""
        if self.is_local:
            return False
        path = PurePosixPath(self.hub_options.get("subfolder") or "", filename)
        where = {name: self.hub_options.get(name) for name in ("cache_dir", "revision")}
        return try_to_load_from_cache(self.name, str(path), **where) is None

    def absence(self, filename: str) -> str:
        """The end of a sentence about a file that was not found."""
        if self._may_be_on_hub(filename):
            return "is not cached, and could not be downloaded"
        return "is missing"

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        return None if path is None else _parse_json(path)

    def tensors(self, stems: list[str], variant: str | None = None) -> dict[str, Tensor]:
        """Every tensor of the first set of weight files found. `stems` are safetensors names to try."""
        tag = f".{variant}" if variant else ""
        kinds = [*((stem, "safetensors") for stem in stems), ("pytorch_model", "bin")]
        names = [name for stem, kind in kinds for name in (f"{stem}{tag}.{kind}", f"{stem}.{kind}.index{tag}.json")]
        for path in filter(None, map(self.find, names)):
            return self._read_whole_or_index(path)
        self._refuse_other_kinds()
        if any(map(self._may_be_on_hub, names)):
            raise CheckpointError(f"The weights of {self.name!r} are not cached, and could not be downloaded.")
        raise CheckpointError(f"{self.name!r} has no model{tag}.safetensors, pytorch_model{tag}.bin or shard index.")

    def named_tensors(self, filename: str) -> dict[str, Tensor]:
        """Every tensor of the weight file or shard index that config.json names."""
        return self._read_whole_or_index(self._find_listed(filename, "config.json"))

    def _read_whole_or_index(self, path: Path) -> dict[str, Tensor]:
        if path.suffix == ".json":
            return self._read_shards(path.name, _parse_json(path).get("weight_map"))
        return self.read_tensors(path)

    def _find_listed(self, filename: str, lister: str) -> Path:
        listed = PurePosixPath(filename)
        if listed.is_absolute() or ".." in listed.parts or set(filename) & set("\\:\0"):
            raise CheckpointError(f"{lister} names the file {filename!r}, which is outside the checkpoint.")
        path = self.find(filename)
        if path is None:
            raise CheckpointError(f"{lister} names the file {filename!r}, which {self.absence(filename)}.")
        return path

    def _read_shards(self, index_name: str, weight_map: object) -> dict[str, Tensor]:
        if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
            raise CheckpointError(f"{index_name} has no weight_map from tensor names to file names.")
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            paths = list(pool.map(lambda shard: self._find_listed(shard, index_name), sorted(set(weight_map.values()))))
        tensors: dict[str, Tensor] = {}
        for path in paths:
            found = self.read_tensors(path)
            if twice := found.keys() & tensors.keys():
                raise CheckpointError(f"{path.name} holds tensor {min(twice)!r}, and so does another shard.")
            tensors |= found
        if absent := weight_map.keys() - tensors.keys():
            raise CheckpointError(f"{weight_map[min(absent)]} lacks tensor {min(absent)!r}, which {index_name} lists.")
        return tensors

    def read_tensors(self, path: Path) -> dict[str, Tensor]:
        try:
            refuse_lfs_pointer(path)
            if path.suffix == ".bin":
                tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            else:
                with safe_open(path, framework="pt") as file:
                    tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{path} is damaged or holds more than tensors, and qbackend runs no pickled code."
            ) from error
        except (OSError, EOFError, LookupError, RuntimeError, SafetensorError, ValueError) as error:
            raise CheckpointError(f"{path} is damaged or cut short: {first_line(error)}") from error
        if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise CheckpointError(f"{path} does not map names to tensors.")
        if key := unwritten_tensor(tensors):
            raise CheckpointError(
                f"{path} is damaged: tensor {key!r} holds a run of zeros, as a download that stopped leaves. "
                "Download the file again."
            )
        self.origins |= dict.fromkeys(tensors, path.name)
        return tensors


def _parse_json(path: Path) -> dict[str, Any]:
    try:
        refuse_lfs_pointer(path)
        content = json.loads(path.read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return content
