"""An architecture's settings in a GGUF file, with the checks that keep a false one from allocating much."""

from typing import TypeVar

from qbackend.checkpoints.gguf.file import GGUFFile
from qbackend.errors import CheckpointError

Number = TypeVar("Number", int, float)

EMBEDDING = "token_embd.weight"


class Settings:
    """The settings whose keys begin with the architecture's name. Methods take the rest of the key."""

    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.file = file
        self.metadata = file.metadata
        self.architecture = architecture
        embedding = file.require(EMBEDDING)
        if len(embedding.shape) != 2:
            raise embedding.fault("must be a matrix")
        self.vocab_size = embedding.shape[0]
        self._largest_size = max(max(tensor.shape) for tensor in file.tensors.values())

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self.metadata

    def count(self, name: str, default: int | None = None) -> int:
        """A positive whole number, which is required unless it has a default. It may be 0 if that is the default."""
        return self._positive(name, int, default)

    def size(self, name: str, default: int | None = None) -> int:
        """A `count` that the shape of some tensor depends on."""
        value = self.count(name, default)
        if value > self._largest_size and name in self:
            raise self.fault(name, "is more than any tensor's shape allows")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """As `count`, for a float."""
        return self._positive(name, float, default)

    def _positive(self, name: str, kind: type[Number], default: Number | None) -> Number:
        if default is not None and name not in self:
            return default
        value = self.metadata.require(self.key(name), kind)
        if value < 0 or (value == 0 and default != 0):
            raise self.fault(name, "must be positive")
        return value

    def flags_by_layer(self, name: str, num_layers: int) -> list[bool] | None:
        """A flag for each layer, or None if the setting is not a list."""
        if not self.metadata.is_list(self.key(name)):
            return None
        flags = self.metadata.get_list(self.key(name), bool) or []
        if len(flags) < num_layers:
            raise self.fault(name, f"must cover {num_layers} layers")
        return flags[:num_layers]

    def expect(self, name: str, value: object) -> None:
        """Raise if a setting is there and has any other value."""
        if self.metadata.get(self.key(name), type(value)) not in (None, value):
            raise self.fault(name, f"must be {value!r}")

    def ignore(self, name: str, kind: type) -> None:
        """Accept a setting that does not affect the model."""
        self.metadata.get(self.key(name), kind)

    def fault(self, name: str, problem: str) -> CheckpointError:
        return self.metadata.fault(self.key(name), problem)
