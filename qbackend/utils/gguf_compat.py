"""The private names of the `gguf` package and of transformers' GGUF support that qbackend uses.

tests/test_gguf.py holds the reader here to the stock one.
"""

from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from gguf import GGUFValueType
from numpy.typing import DTypeLike, NDArray
from transformers.integrations import ggml

# What transformers' configs call the settings that all decoders have, by their keys in a file.
CONFIG_NAMES: dict[str, str] = ggml.GGUF_CONFIG_MAPPING["llama"]  # type: ignore[assignment]
MAX_DIMENSIONS = 4
MAX_ENTRIES = 2**16  # of settings, and of tensors
MAX_ARRAY_LENGTH = 2**22
MAX_HEADER_BYTES = 2**26  # the largest vocabularies take a quarter of this
LENGTH_BYTES = 8  # before each string


class Reader(gguf.GGUFReader):
    """The stock reader, made quick on a vocabulary and safe on a damaged file, for which it raises `ValueError`.

    The stock one makes several arrays for each token, and reads on past the file's end for as long as a count says.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, mode="c")  # copy on write, since torch has no read-only tensors

    def metadata(self) -> dict[str, Any]:
        """Every key's value."""
        return {
            key: field.parts[-1].tolist() if field.types == [GGUFValueType.ARRAY] else field.contents()
            for key, field in self.fields.items()
        }

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Literal["I", "S", "<"] | None = None
    ) -> NDArray[Any]:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError(f"it reaches past the file's {len(self.data)} bytes")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        length, text = super()._get_str(offset)
        _require_at_most(offset + len(text), MAX_HEADER_BYTES, "bytes of header")
        return length, text

    def _build_fields(self, offs: int, count: int) -> int:
        _require_at_most(count, MAX_ENTRIES, "settings")
        return super()._build_fields(offs, count)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """Read an array as a single part."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        element_type = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        _require_at_most(count, MAX_ARRAY_LENGTH, "items in a list")
        start = orig_offs + 12
        if element_type == GGUFValueType.ARRAY:
            raise ValueError("it has a list of lists")
        if element_type == GGUFValueType.STRING:
            elements, end = self._get_strings(start, count)
        else:
            elements = self._get(start, self.gguf_scalar_to_np[element_type], count)
            end = start + elements.nbytes
        _require_at_most(end, MAX_HEADER_BYTES, "bytes of header")
        return end - orig_offs, [elements], [0], [GGUFValueType.ARRAY]

    def _get_strings(self, offset: int, count: int) -> tuple[NDArray[Any], int]:
        """Some strings, and the offset after them."""
        content = self.data.data[:MAX_HEADER_BYTES]
        strings = np.empty(count, dtype=object)
        for index in range(count):
            start = offset + LENGTH_BYTES
            offset = start + int.from_bytes(content[offset:start], "little")
            if offset > len(content):
                raise ValueError("a list of texts has no end")
            strings[index] = str(content[start:offset], "utf-8")
        return strings, offset

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        _require_at_most(count, MAX_ENTRIES, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Map one tensor at a time, so that an error can name it."""
        tensors = []
        for field in fields:
            try:
                self._check_tensor(field)
                super()._build_tensors(int(start_offs), [field])
            except ValueError as error:
                raise ValueError(f"tensor {field.name!r}: {error}") from error
            tensors += self.tensors
        self.tensors = tensors

    def _check_tensor(self, field: gguf.ReaderField) -> None:
        *_, sizes, raw_type, offset = field.parts
        if raw_type[0] not in set(gguf.GGML_QUANT_SIZES):
            raise ValueError(f"its type, number {raw_type[0]}, is unknown")
        # The stock reader's 64-bit products and sums would wrap around.
        is_possible = 1 <= len(sizes) <= MAX_DIMENSIONS and 0 < np.prod(sizes, dtype=np.float64) < 2**48
        if not is_possible or offset[0] > 2**48:
            raise ValueError("its shape or its offset is impossible")


def _require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it claims {count} {what}, and the limit is {limit}")
