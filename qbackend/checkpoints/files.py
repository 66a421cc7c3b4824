"""Finds a checkpoint's weight files and maps their tensors into memory, without reading them."""

import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qbackend.checkpoints.zero_fill import unwritten_tensor
from qbackend.errors import CheckpointError, first_line
from qbackend.utils import compat

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
ADAPTER_CONFIG = "adapter_config.json"
GGUF_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
GGUF_SIDE_FILE = re.compile(r"mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)  # vision towers, statistics and drafters
LFS_POINTER = b"version https://git-lfs."
PARALLEL_DOWNLOADS = 8


class GGUFChoiceError(CheckpointError):
    """A folder or a repository holds its model as GGUF files, and none of them was named."""

    filenames: Sequence[str] = ()


class LoneAdapterError(CheckpointError):
    """A folder or a repository holds an adapter, and no model."""


def is_gguf_path(name: str) -> bool:
    """Whether a model's name is that of a GGUF file, which need not exist."""
    if os.path.isfile(name) and not name.lower().endswith(".gguf"):  # such as a blob in Ollama's store
        with open(name, "rb") as file:
            return file.read(4) == b"GGUF"
    return name.lower().endswith(".gguf") and not os.path.isdir(name)


def _gguf_models(filenames: Iterable[str]) -> list[str]:
    """Those of the files that hold a GGUF model, or the first part of one."""
    names = {name for name in filenames if name.endswith(".gguf") and not GGUF_SIDE_FILE.search(name)}
    later_parts = {part[0] for part in map(GGUF_PART.fullmatch, names) if part and int(part["number"]) > 1}
    return sorted(names - later_parts)


def refuse_lfs_pointer(path: Path) -> None:
    """Raise if a file is the small text file that a clone without Git LFS leaves in place of the real one."""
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

    @property
    def _subfolder(self) -> str:
        return self.hub_options.get("subfolder") or ""

    def find(self, filename: str) -> Path | None:
        """The local path of a file, which is downloaded if need be, or None if there is no such file."""
        # A hub model's config is required, so that the reason for a failed download is not swallowed.
        is_required = filename == "config.json" and not self.is_local
        try:
            path = compat.cached_file(self.name, filename, is_required, self.hub_options)
        except Exception as error:  # the HTTP client's errors come through as they are
            if not is_required:
                raise CheckpointError(f"Cannot fetch {filename} of {self.name!r}: {first_line(error)}") from error
            with suppress(ValueError):  # a name that no repository can have
                if not self._may_be_on_hub(filename):  # the repository exists, and lacks the file
                    return None
            raise CheckpointError(
                f"Cannot open {self.name!r}: it is neither a folder nor a hub model that can be reached. Check the "
                f"spelling, and pass token= if the model is private. ({first_line(error)})"
            ) from error
        return None if path is None else Path(path)

    def find_first(self, filenames: Iterable[str]) -> Path | None:
        """The local path of the first of these files that exists. The later ones are not downloaded."""
        for filename in filenames:
            path = self.find(filename)
            if path is not None:
                return path
        return None

    def read_config(self) -> dict[str, Any]:
        """Read config.json. A hub model's other files then come from the same commit, even if its branch moves."""
        if os.path.isfile(self.name):
            raise CheckpointError(f"{self.name!r} is a file. Pass the folder that holds config.json and the weights.")
        path = self.find("config.json")
        if path is None:
            self._refuse_other_kinds()
            raise CheckpointError(f"{self.name!r} has no config.json, so it is not a transformers model.")
        self._keep_to_commit("config.json", path)
        # Many repositories of GGUF files have a config too. Only those that say so in their name are worth a request.
        if self.is_local or "gguf" in self.name.lower():
            names = self._list_files()
            if not any(name.endswith((".safetensors", ".bin")) for name in names):
                self._ask_for_gguf_file(names)
        return _parse_json(path)

    def _keep_to_commit(self, filename: str, path: Path) -> None:
        if not self.is_local:
            # The cache keeps a file at snapshots/COMMIT/SUBFOLDER/NAME.
            depth = len(PurePosixPath(self._subfolder, filename).parent.parts)
            self.hub_options = self.hub_options | {"revision": path.parents[depth].name}

    def require_gguf(self, filename: str) -> Path:
        """The local path of a GGUF file. A hub model's other files then come from the same commit."""
        path = self.find(filename)
        if path is None:
            others = _gguf_models(self._list_files())
            choices = f" There are: {', '.join(others)}." if others else ""
            raise CheckpointError(f"The file {filename!r} of {self.name!r} {self.absence(filename)}.{choices}")
        self._keep_to_commit(filename, path)
        return path

    def _list_files(self) -> list[str]:
        """The names at the top level and one folder down. Without the hub, they are those in its cache."""
        root = self.name
        if not self.is_local:
            options: dict[str, Any] = {name: self.hub_options.get(name) for name in ("revision", "token")}
            if not self.hub_options.get("local_files_only"):
                with suppress(Exception):  # its types depend on the HTTP library
                    listed = map(PurePosixPath, huggingface_hub.list_repo_files(self.name, **options))
                    inside = [
                        path.relative_to(self._subfolder) for path in listed if path.is_relative_to(self._subfolder)
                    ]
                    return [str(path) for path in inside if len(path.parts) <= 2]
            options["cache_dir"] = self.hub_options.get("cache_dir")
            try:
                root = huggingface_hub.snapshot_download(self.name, local_files_only=True, **options)
            except (OSError, ValueError):
                return []
        folder = Path(root, self._subfolder)
        return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*"))]

    def _ask_for_gguf_file(self, names: list[str]) -> None:
        """Raise if any of these files is a GGUF model."""
        filenames = _gguf_models(names)
        if filenames:
            error = GGUFChoiceError(
                f"{self.name!r} holds GGUF files. Which one? Name it with gguf_file=, or as in "
                f"{Path(self.name, filenames[0]).as_posix()!r}. There are: {', '.join(filenames)}."
            )
            error.filenames = filenames
            raise error

    def _refuse_other_kinds(self) -> None:
        """Raise if the folder or repository is known to hold something else: a lone adapter, or GGUF files."""
        adapter = self.read_json(ADAPTER_CONFIG)
        if adapter is not None:
            base = adapter.get("base_model_name_or_path")
            what_to_load = repr(base) if base else "that"
            raise LoneAdapterError(
                f"{self.name!r} holds a PEFT adapter without its base model. Load {what_to_load} "
                f"with adapter={self.name!r}."
            )
        self._ask_for_gguf_file(self._list_files())

    def sibling(self, name: str, revision: str | None = None) -> "Files":
        """The files of another folder or repository, which are fetched with the same cache and token."""
        shared = {key: value for key, value in self.hub_options.items() if key not in ("revision", "subfolder")}
        return Files(os.path.expanduser(name), shared | ({"revision": revision} if revision else {}))

    def base_model(self) -> "Files | None":
        """The files of the model that the adapter in these was made for, if it names one."""
        settings = self.read_json(ADAPTER_CONFIG) or {}
        base = settings.get("base_model_name_or_path")
        return self.sibling(base, settings.get("revision")) if base and isinstance(base, str) else None

    def config_of_model_or_base(self) -> dict[str, Any]:
        """The content of config.json, or of the base model's if these are a lone adapter's files."""
        config = self.read_json("config.json")
        base = self.base_model() if config is None else None
        return (base.read_json("config.json") if base else config) or {}

    def _may_be_on_hub(self, filename: str) -> bool:
        """Whether a file that was not found may exist all the same, on a hub that could not be reached.

        The cache records each file that the hub has said it lacks, and only such a record proves its absence.
        """
        if self.is_local:
            return False
        path = PurePosixPath(self._subfolder, filename)
        record = huggingface_hub.try_to_load_from_cache(
            self.name, str(path), cache_dir=self.hub_options.get("cache_dir"), revision=self.hub_options.get("revision")
        )
        return record is None

    def absence(self, filename: str) -> str:
        """The end of a sentence about a file that was not found."""
        if self._may_be_on_hub(filename):
            return "is not cached, and could not be downloaded"
        return "is missing"

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if there is no such file."""
        path = self.find(filename)
        return None if path is None else _parse_json(path)

    def tensors(
        self, stems: list[str], variant: str | None = None, use_safetensors: bool | None = None
    ) -> dict[str, Tensor]:
        """Every tensor of the first set of weight files found. `stems` are safetensors names to try."""
        tag = f".{variant}" if variant else ""
        filenames = []
        for stem in stems:
            filenames += [f"{stem}{tag}.safetensors", f"{stem}.safetensors.index{tag}.json"]
        filenames += [f"pytorch_model{tag}.bin", f"pytorch_model.bin.index{tag}.json"]
        if use_safetensors is not None:
            filenames = [name for name in filenames if (".safetensors" in name) == use_safetensors]
        path = self.find_first(filenames)
        if path is not None:
            return self._read_file_or_shards(path)
        self._refuse_other_kinds()
        if any(self._may_be_on_hub(filename) for filename in filenames):
            raise CheckpointError(f"The weights of {self.name!r} are not cached, and could not be downloaded.")
        if use_safetensors is not None:
            raise CheckpointError(
                f"{self.name!r} has no {filenames[0]}, which use_safetensors={use_safetensors} asks for."
            )
        raise CheckpointError(f"{self.name!r} has no model{tag}.safetensors, pytorch_model{tag}.bin or shard index.")

    def named_tensors(self, filename: str) -> dict[str, Tensor]:
        """Every tensor of the weight file or shard index that config.json names."""
        return self._read_file_or_shards(self._find_listed(filename, "config.json"))

    def _read_file_or_shards(self, path: Path) -> dict[str, Tensor]:
        if path.suffix == ".json":
            return self._read_shards(path.name, _parse_json(path).get("weight_map"))
        return self.read_tensors(path)

    def _find_listed(self, filename: str, listed_in: str) -> Path:
        """Find a file that another file names. The name must not lead out of the checkpoint."""
        listed = PurePosixPath(filename)
        if listed.is_absolute() or ".." in listed.parts or set(filename) & set("\\:\0"):
            raise CheckpointError(f"{listed_in} names the file {filename!r}, which is outside the checkpoint.")
        path = self.find(filename)
        if path is None:
            raise CheckpointError(f"{listed_in} names the file {filename!r}, which {self.absence(filename)}.")
        return path

    def find_all_listed(self, filenames: Sequence[str], listed_in: str) -> list[Path]:
        """The local paths of the files that another file names, which are downloaded side by side."""
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(lambda name: self._find_listed(name, listed_in), filenames))

    def _read_shards(self, index_name: str, weight_map: object) -> dict[str, Tensor]:
        if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
            raise CheckpointError(f"{index_name} has no weight_map from tensor names to file names.")
        shard_names = sorted(set(weight_map.values()))
        tensors: dict[str, Tensor] = {}
        for path in self.find_all_listed(shard_names, index_name):
            shard = self.read_tensors(path)
            duplicates = shard.keys() & tensors.keys()
            if duplicates:
                raise CheckpointError(f"{path.name} holds tensor {min(duplicates)!r}, and so does another shard.")
            tensors |= shard
        missing = weight_map.keys() - tensors.keys()
        if missing:
            key = min(missing)
            raise CheckpointError(f"{weight_map[key]} lacks tensor {key!r}, which {index_name} lists.")
        return tensors

    def read_tensors(self, path: Path) -> dict[str, Tensor]:
        """Map the tensors of one safetensors or PyTorch file into memory, and note them in `origins`."""
        try:
            refuse_lfs_pointer(path)
            if path.suffix == ".bin":
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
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
        damaged_key = unwritten_tensor(tensors)
        if damaged_key:
            raise CheckpointError(
                f"{path} is damaged: tensor {damaged_key!r} holds a run of zeros, as a download that stopped leaves. "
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
