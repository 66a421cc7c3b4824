"""A GGUF file's settings and tensors, which are checked against the file and mapped into memory, but not read."""

import math
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import gguf
import torch
from torch import Tensor

from qbackend.checkpoints.files import GGUF_PART, Files, refuse_lfs_pointer
from qbackend.checkpoints.zero_fill import unwritten_tensor
from qbackend.core.format import tensor_fault
from qbackend.errors import CheckpointError, first_line
from qbackend.utils.gguf_compat import Reader

Value = TypeVar("Value")

DENSE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
KINDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "a text"}


class Metadata:
    """A file's settings. Each is checked as it is read, and those that never are can be listed."""

    def __init__(self, values: dict[str, Any], filename: str) -> None:
        self.filename = filename
        self._values = values
        self._unread = set(values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[Value]) -> Value | None:
        """A setting of this kind, or None if the file has none."""
        value = self._take(key)
        if value is not None and not _is_kind(value, kind):
            raise self.fault(key, f"must be {KINDS[kind]}")
        return value

    def require(self, key: str, kind: type[Value]) -> Value:
        """A setting that the file must have."""
        value = self.get(key, kind)
        if value is None:
            raise self.missing(key)
        return value

    def get_list(self, key: str, kind: type[Value]) -> list[Value] | None:
        """A list whose items are of this kind, or None if the file has none."""
        items = self._take(key)
        # The format gives all the items of a list one type.
        if items is not None and not (isinstance(items, list) and all(type(item) is kind for item in items[:1])):
            raise self.fault(key, f"must be a list in which each item is {KINDS[kind]}")
        return items

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def unread(self, prefixes: tuple[str, ...]) -> list[str]:
        """The keys with one of these prefixes that nothing has asked for."""
        return sorted(key for key in self._unread if key.startswith(prefixes))

    def fault(self, key: str, problem: str) -> CheckpointError:
        """An error about a setting's value. `problem` follows the word "which"."""
        return CheckpointError(f"{self.filename} has {key!r} = {reprlib.repr(self._values[key])}, which {problem}.")

    def missing(self, key: str) -> CheckpointError:
        return CheckpointError(f"{self.filename} lacks the setting {key!r}.")

    def _take(self, key: str) -> Any:
        self._unread.discard(key)
        return self._values.get(key)


def _is_kind(value: object, kind: type) -> bool:
    return type(value) is kind and (not isinstance(value, float) or math.isfinite(value))


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor that is still in its file."""

    name: str
    filename: str
    type: str  # such as "Q4_K"
    columns: int  # the size of the last axis
    data: Tensor  # the values of a dense type. For any other, the last axis is a row's bytes.

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.columns

    def with_data(self, data: Tensor) -> "StoredTensor":
        """A part of the tensor, given that part of its `data`."""
        return replace(self, data=data, columns=data.shape[-1] if self.type in DENSE_TYPES else self.columns)

    def fault(self, problem: str) -> CheckpointError:
        """An error that names the tensor and its file. `problem` is the rest of the sentence."""
        return tensor_fault(self.name, self.filename, problem)


class GGUFFile:
    """One model's file, or all the parts of a split one. `filename` is that of any part, among `files`."""

    def __init__(self, files: Files, filename: str) -> None:
        first_name, *later_names = _part_names(filename)
        self.metadata, first_tensors = _read_part(files.require_gguf(first_name))
        _check_part_number(self.metadata, 0, 1 + len(later_names))
        self._parts = [first_tensors]
        for number, path in enumerate(files.find_all_listed(later_names, first_name), start=1):
            metadata, tensors = _read_part(path)
            _check_part_number(metadata, number, 1 + len(later_names))
            self._parts.append(tensors)

        self.tensors: dict[str, StoredTensor] = {}
        for part in self._parts:
            for tensor in part:
                if tensor.name in self.tensors:
                    raise tensor.fault("is stored twice")
                self.tensors[tensor.name] = tensor

    def require(self, name: str) -> StoredTensor:
        """A tensor that the file must have."""
        if name not in self.tensors:
            raise tensor_fault(name, self.metadata.filename, "is missing")
        return self.tensors[name]

    def refuse_unwritten(self) -> None:
        """Raise if a download stopped before it had filled the file."""
        for part in self._parts:
            name = unwritten_tensor({tensor.name: tensor.data for tensor in part})
            if name:
                raise self.tensors[name].fault("holds a run of zeros, as a stopped download leaves. Download it again")


def _part_names(filename: str) -> list[str]:
    part = GGUF_PART.fullmatch(filename)
    if part is None:
        return [filename]
    count = part["count"]
    return [f"{part['stem']}-{number:05}-of-{count}.gguf" for number in range(1, max(int(count), 1) + 1)]


def _check_part_number(metadata: Metadata, number: int, count: int) -> None:
    stored_number = metadata.get("split.no", int) or 0
    stored_count = metadata.get("split.count", int) or 1
    if (stored_number, stored_count) != (number, count):
        raise CheckpointError(
            f"{metadata.filename} holds part {stored_number + 1} of {stored_count} of a model, so its name must end "
            f"with -{stored_number + 1:05}-of-{stored_count:05}.gguf, and the other parts must lie beside it."
        )


def _read_part(path: Path) -> tuple[Metadata, list[StoredTensor]]:
    try:
        refuse_lfs_pointer(path)
        reader = Reader(path)
        metadata = Metadata(reader.metadata(), str(path))
    except (KeyError, OSError, ValueError) as error:  # a KeyError is a repeated key
        raise CheckpointError(f"{path} is damaged, cut short, or not a GGUF file: {first_line(error)}") from error
    tensors = [_stored_tensor(tensor, str(path)) for tensor in reader.tensors]
    _check_offsets(reader, tensors)
    return metadata, tensors


def _stored_tensor(tensor: gguf.ReaderTensor, filename: str) -> StoredTensor:
    type_name = tensor.tensor_type.name
    if tensor.data_offset % torch.float32.itemsize:
        raise tensor_fault(tensor.name, filename, "is misaligned")
    data = torch.from_numpy(tensor.data).view(DENSE_TYPES.get(type_name, torch.uint8))
    return StoredTensor(tensor.name, filename, type_name, int(tensor.shape[0]), data)


def _check_offsets(reader: Reader, tensors: list[StoredTensor]) -> None:
    """Raise unless the tensors follow each other and fill the file. A false shape or type would leave a gap."""
    alignment = int(reader.alignment)
    end = int(reader.data_offset)
    for index, tensor in enumerate(tensors):
        start = reader.tensors[index].data_offset
        if start != end:
            after = repr(tensors[index - 1].name) if index else "the header"
            raise tensor.fault(f"is misaligned: it starts at byte {start}, and {after} ends at {end}")
        end += tensor.data.nbytes + -tensor.data.nbytes % alignment
    if tensors and len(reader.data) > end:
        raise tensors[-1].fault(f"is followed by {len(reader.data) - end} bytes that belong to no tensor")
