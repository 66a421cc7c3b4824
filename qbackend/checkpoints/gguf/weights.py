"""One of a model's weights in a GGUF file, and how to read it as the model holds it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qbackend.checkpoints.gguf.blocks import BLOCK_TYPES, read_weight
from qbackend.checkpoints.gguf.file import DENSE_TYPES, StoredTensor
from qbackend.core.stacks import ExpertWeights, LayerSpec, WeightStack
from qbackend.core.weights import QuantizedWeight


@dataclass(frozen=True, eq=False)
class Weight:
    """A stored tensor, and what undoes the changes that llama.cpp's converter made to it."""

    stored: StoredTensor
    shape: tuple[int, ...]  # in the model, where it may have more axes of size 1
    rows: Tensor | None = None  # the model's row `i` is stored row `rows[i]`
    order: Tensor | None = None  # stored column `j` belongs to input feature `order[j]`
    restore: Callable[[Tensor], Tensor] | None = None  # gives the model's values, from the stored ones in float32

    @property
    def spec(self) -> LayerSpec | None:
        """The spec of a quantized matrix or of a stack of them, and None for anything that is read as dense."""
        if self.stored.type in DENSE_TYPES or self.stored.shape != self.shape or len(self.shape) == 1:
            return None
        spec = BLOCK_TYPES[self.stored.type].spec(*self.shape[-2:])
        return spec if len(self.shape) == 2 else (spec,) * self.shape[0]

    def read_quantized(self) -> QuantizedWeight | ExpertWeights:
        """A validated copy of a weight that has a `spec`."""
        weight = self._unpack(self._data())
        if len(self.shape) == 3:
            return WeightStack.from_joined(replace(weight.spec, rows=self.shape[1]), [weight], self.shape[0])
        return weight if self.order is None else replace(weight, order=self.order.int())

    def read_dense(self) -> Tensor:
        """The values in their stored dtype, or in float32 if they are quantized. They may still lie in the file."""
        values = self._data()
        if self.stored.type not in DENSE_TYPES:
            values = self._unpack(values).decode()
        if self.order is not None:
            values = values[:, self.order.argsort()]
        if self.restore is not None:
            values = self.restore(values.float())
        if not torch.stack(values.aminmax()).isfinite().all():
            raise self.stored.fault("is damaged: it gives NaN or infinite values")
        return values.reshape(self.shape)

    def _data(self) -> Tensor:
        data = self.stored.data
        return data if self.rows is None else data.index_select(0, self.rows)

    def _unpack(self, data: Tensor) -> QuantizedWeight:
        weight = read_weight(self.stored.type, data.reshape(-1, data.shape[-1]))
        try:
            weight.validate()
        except ValueError as error:
            raise self.stored.fault(f"is damaged: {error}") from error
        return weight
