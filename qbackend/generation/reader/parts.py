"""Reads the smallest parts of a model: tensors, linear layers, norms and activations."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.model_spec import (
    Activation,
    Adapter,
    DenseLinear,
    Linear,
    Norm,
    PackedLinear,
)
from qbackend.generation.families import family_of
from qbackend.generation.reader.adapters import is_wrapper, require_adapter_shapes, unwrap
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.narrow import NarrowTensor, stored
from qbackend.nn.shard_hooks import collective_of
from qbackend.nn.state import ranks_of

Module = Any  # a transformers module, whose attributes differ from class to class

ACTIVATIONS: dict[str, Activation] = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}


def child(module: nn.Module, *names: str) -> Module:
    """The first of these children that the module has, or None."""
    children = (module._modules.get(name) for name in names)
    return next((child for child in children if child is not None and not isinstance(child, nn.Identity)), None)


def text_model(model: nn.Module) -> Module:
    """The module that holds the embedding and the decoder's blocks, or None."""
    body = child(model, "model", "transformer", "gpt_neox")
    if body is None:
        return None
    inner = child(body, "language_model", "text_model")
    return body if inner is None else inner


def whole_shape(layer: Module) -> tuple[int, int]:
    """The widths of a linear layer's output and input, outside any collective of its own."""
    out_features = layer.out_features  # first, so that a missing layer is refused as any missing attribute is
    collective = collective_of(layer)
    if collective is None:
        return out_features, layer.in_features
    return out_features * collective.output_parts, layer.in_features * collective.input_parts


class PartReader:
    """Checks each part's shape, and remembers the modules that it has seen, so that none is left out unnoticed."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.family = family_of(model)
        self.body = text_model(model)
        self.ranks = ranks_of(model)
        self.names = {module: name for name, module in model.named_modules()}
        self.limits: list[int] = []  # lengths past which the description does not hold
        self.visited: set[nn.Module] = set()
        self.embedding, self.embedding_adapters = self.unwrapped(child(self.body, "embed_tokens", "wte", "embed_in"))
        self.visited.add(self.embedding)
        self.dtype: torch.dtype = self.embedding.weight.dtype  # the compute dtype
        self.hidden: int = self.embedding.weight.shape[1]
        require_adapter_shapes("the embedding", self.embedding_adapters, (self.hidden, len(self.embedding.weight)))

    def require_all_read(self) -> None:
        for module in self.body.modules():
            is_inert = isinstance(module, nn.Dropout | nn.Identity) or type(module).__name__.endswith("RotaryEmbedding")
            if not is_inert and not module._modules and module not in self.visited:
                raise NotCoveredError(f"the fused step does not support {self.names[module]}")

    def tensor(self, module: Module, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """It must have this shape, and the compute dtype unless another is given."""
        tensor = self._checked(module, name, shape, dtype)
        if isinstance(tensor, NarrowTensor):
            raise NotCoveredError(f"the fused step needs {self.names[module]}.{name} to be held in the compute dtype")
        return tensor

    def matrix(self, module: Module, shape: tuple[int, ...]) -> Tensor:
        """The weight of an embedding or a linear layer as it is held, which may be narrower than the compute dtype."""
        return stored(self._checked(module, "weight", shape))

    def _checked(self, module: Module, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        if is_wrapper(module):
            raise NotCoveredError(f"the fused step does not support an adapter on {self.names[module]}")
        tensor = getattr(module, name)
        where = f"{self.names[module]}.{name}"
        if tensor.shape != shape:
            raise NotCoveredError(f"{where} has the shape {list(tensor.shape)}, and the fused step needs {list(shape)}")
        if tensor.dtype != (dtype or self.dtype) or not tensor.is_contiguous():
            raise NotCoveredError(f"{where} is not contiguous, or has another dtype than the embedding")
        self.visited.add(module)
        return tensor.detach()  # keeps the memory that a recorded step reads, even if `tensor.data` is replaced

    def bias(self, module: Module, width: int) -> Tensor | None:
        return None if getattr(module, "bias", None) is None else self.tensor(module, "bias", (width,))

    def unwrapped(self, module: Module) -> tuple[Module, tuple[Adapter, ...]]:
        """What runs in the place of one of PEFT's wrappers, and its adapters. Any other module stands for itself."""
        if is_wrapper(module):
            if self.ranks is not None:
                raise NotCoveredError("a tensor-parallel model takes no adapters")
            self.visited.update(module.modules())
        return unwrap(module, self.names[module])

    def linear(self, wrapped: Module, in_features: int, out_features: int | None = None) -> Linear:
        name = self.names[wrapped]
        module, adapters = self.unwrapped(wrapped)
        if type(module) not in (nn.Linear, QuantizedLinear):
            raise NotCoveredError(f"{name} is a {type(module).__name__}, which the fused step does not support")
        shape = (out_features or whole_shape(module)[0], in_features)
        collective = collective_of(module)
        if collective is not None:
            shape = (shape[0] // collective.output_parts, shape[1] // collective.input_parts)
        require_adapter_shapes(name, adapters, shape)
        bias = self.bias(module, shape[0])
        if type(module) is nn.Linear:
            weight = self.matrix(module, shape)
            is_narrow = weight.dtype != self.dtype
            return DenseLinear(name, weight, bias, adapters, collective=collective, is_narrow=is_narrow)
        if (module.spec.rows, module.spec.columns) != shape:
            raise NotCoveredError(f"{name} does not have the shape {list(shape)} that the fused step needs")
        if module.dtype != self.dtype:
            raise NotCoveredError(f"{name} has another dtype than the embedding")
        self.visited.add(module)
        packed = {key: tensor.detach() for key, tensor in module.packed.items()}
        return PackedLinear(name, module.choice.kernel, packed, module.spec, bias, adapters, collective=collective)

    def norm(self, module: Module, width: int | None = None) -> Norm | None:
        if module is None:
            return None
        module, _ = self.unwrapped(module)
        width = width or self.hidden
        kind = type(module).__name__
        if "Norm" not in kind:
            raise NotCoveredError(f"{self.names[module]} is a {kind}, and the fused step expects a norm")
        self.visited.add(module)
        has_weight = getattr(module, "weight", None) is not None
        return Norm(
            eps=getattr(module, "variance_epsilon", getattr(module, "eps", 1e-5)),
            weight=self.tensor(module, "weight", (width,)) if has_weight else None,
            bias=self.bias(module, width),
            centered="LayerNorm" in kind,
            weight_offset=self.family.norm_offset,
        )

    def activation(self, module: Module) -> Activation:
        kind = type(module).__name__
        if kind not in ACTIVATIONS:
            raise NotCoveredError(f"the fused step does not support the activation {kind}")
        self.visited.add(module)
        return ACTIVATIONS[kind]
