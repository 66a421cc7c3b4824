"""`QuantizedEmbedding`, the module that takes the place of `nn.Embedding` where a checkpoint holds that quantized."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qbackend.nn import custom_op, functional
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.selection import LookUpSelector


class QuantizedEmbedding(nn.Embedding):
    """An embedding that dequantizes only the rows that it looks up.

    Its weight is that of a `QuantizedLinear`, the `owner`. That is the output head if the two are tied, and then
    they share one packed copy, unless the head's kernel cannot look rows up.

    Attributes:
        embed_scale: What the rows are multiplied by, as in Gemma.
    """

    def __init__(self, name: str, dense: nn.Embedding, owner: QuantizedLinear, checker: LookUpSelector) -> None:
        """`dense` is the module to replace, and `checker` selects among the kernels that look rows up."""
        nn.Module.__init__(self)  # not nn.Embedding's, which would allocate a dense weight
        vars(self).update({setting: getattr(dense, setting) for setting in nn.Embedding.__constants__})
        self.name = name
        self.embed_scale = float(getattr(dense, "embed_scale", 1.0))
        self.checker = checker
        # In tuples, so that they are no children.
        self._owner = (owner,)
        self._dense = (copy.deepcopy(dense, {id(dense.weight): None}),)  # without its weight
        self._follow_owner()

    @property
    def owner(self) -> QuantizedLinear:
        return self._owner[0]

    @property
    def table(self) -> QuantizedLinear:
        """The layer whose kernel looks the rows up: the owner, or else a copy of it."""
        if self._followed is not self.owner.choice:  # a tied head can be moved or loaded on its own
            self._follow_owner()
        return self._table[0]

    @torch.inference_mode(False)
    def _follow_owner(self) -> None:
        table = owner = self.owner
        if owner.checker is not self.checker and not self.checker.can_look_up(owner.choice, owner.packed, owner.dtype):
            table = QuantizedLinear(self.name, owner.quantized_weight(), None, owner.device, owner.dtype, self.checker)
        self._table = (table,)
        self._followed = owner.choice
        self._buffers.clear()
        for name, tensor in table.packed.items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A read-only dense weight, as `QuantizedLinear` has."""
        return self.owner.weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.owner.weight = value  # type: ignore[misc]  # it refuses
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        table = self.table
        # Indexing refuses an id that is out of range, as `nn.Embedding` does, before a kernel could read there.
        indices = torch.arange(self.num_embeddings, device=table.device).index_select(0, input.flatten())
        if torch.compiler.is_compiling():
            rows = custom_op.look_up_operator(indices, list(table.packed.values()), table._op_key, table.dtype)
        else:
            rows = functional.look_up(table.choice.kernel, table.packed, table.spec, indices, table.dtype)
        rows = rows.view(*input.shape, self.embedding_dim)
        if self.embed_scale == 1:
            return rows
        return rows * torch.tensor(self.embed_scale, dtype=table.dtype, device="cpu")

    def dense_copy(self) -> nn.Embedding:
        """The module that this one replaced, with the dequantized weight."""
        dense = copy.deepcopy(self._dense[0])
        dense.weight = nn.Parameter(self.weight.clone(), requires_grad=False)
        return dense.to(self.owner.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedEmbedding":
        self.owner._apply(fn)
        if self._followed is not self.owner.choice:
            self._follow_owner()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self.owner.quantized_weight().tensors().items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        own_bias = {} if self.owner.bias is None else {prefix + "bias": self.owner.bias}
        self.owner._load_from_state_dict(state_dict | own_bias, prefix, *arguments)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.owner.stored_spec.bits}"


def quantized_embeddings(model: nn.Module) -> dict[str, QuantizedEmbedding]:
    """The quantized embeddings, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedEmbedding)}
