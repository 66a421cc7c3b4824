"""Puts quantized embeddings, and the output heads that are tied to them, in a model."""

from collections.abc import Collection

import torch
from torch import nn

from qbackend.checks.embeddings import LookUpChecker
from qbackend.checks.kernels import KernelChecker
from qbackend.core.weights import QuantizedWeight
from qbackend.errors import CheckpointError
from qbackend.nn.embedding import QuantizedEmbedding
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.tree import linear_layers


def tied_heads(model: nn.Module, layers: Collection[str]) -> dict[str, str]:
    """For each embedding among `layers` whose weight a linear layer shares, that layer's name."""
    modules = model.named_modules()
    embeddings = {
        module.weight: name for name, module in modules if isinstance(module, nn.Embedding) and name in layers
    }
    if not embeddings:
        return {}
    holders = {name: layer.weight for name, layer in linear_layers(model).items() if name not in layers}
    return {embeddings[weight]: name for name, weight in holders.items() if weight in embeddings}


def embedding_replacements(
    model: nn.Module,
    name: str,
    weight: QuantizedWeight,
    device: torch.device,
    dtype: torch.dtype,
    checker: KernelChecker,
) -> dict[nn.Module, nn.Module]:
    """The modules to take the place of an embedding, and of a head that is tied to it."""
    dense = model.get_submodule(name)
    assert isinstance(dense, nn.Embedding)
    is_plain = type(dense).forward is nn.Embedding.forward or type(dense).__name__.endswith("ScaledWordEmbedding")
    if not is_plain or dense.max_norm is not None or weight.order is not None:
        raise CheckpointError(f"{name!r} is a {type(dense).__name__} of a kind that cannot be kept quantized.")
    look_up_checker = LookUpChecker(checker.stride)
    replacements: dict[nn.Module, nn.Module] = {}
    if head_name := tied_heads(model, [name]).get(name):
        head = model.get_submodule(head_name)
        assert isinstance(head, nn.Linear)
        owner = QuantizedLinear(head_name, weight, head.bias, device, dtype, checker).eval()
        replacements[head] = owner
    else:
        owner = QuantizedLinear(name, weight, None, device, dtype, look_up_checker)
    return replacements | {dense: QuantizedEmbedding(name, dense, owner, look_up_checker).eval()}
