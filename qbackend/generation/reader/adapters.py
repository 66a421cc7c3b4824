"""Reads PEFT's wrappers: the layer that each stands for now, and the LoRA adapters that are active on it."""

from typing import Any

import torch
from torch import Tensor, nn

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.model_spec import Adapter

LORA_LINEAR = "peft.tuners.lora.layer.Linear"
LORA_EMBEDDING = "peft.tuners.lora.layer.Embedding"
SAVED_COPIES = "peft.utils.other.ModulesToSaveWrapper"
ADAPTER_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _class_path(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def is_wrapper(module: nn.Module) -> bool:
    """Whether `unwrap` knows the module's class. By name, since PEFT need not be installed."""
    return _class_path(module) in (LORA_LINEAR, LORA_EMBEDDING, SAVED_COPIES)


def has_scales(module: nn.Module) -> bool:
    """Whether the module is a LoRA layer, whose `scaling` has a number for each adapter."""
    return _class_path(module) in (LORA_LINEAR, LORA_EMBEDDING)


def unwrap(module: Any, name: str) -> tuple[Any, tuple[Adapter, ...]]:
    """The module that runs in this one's place, and the adapters that add to its output."""
    kind = _class_path(module)
    if kind == SAVED_COPIES:
        active = [] if module.disable_adapters else module.active_adapters
        has_copies = active and all(adapter in module.modules_to_save for adapter in active)
        return unwrap(module.modules_to_save[active[0]] if has_copies else module.original_module, name)
    if kind not in (LORA_LINEAR, LORA_EMBEDDING):
        return module, ()
    if module.merged and module.disable_adapters:
        raise NotCoveredError(f"the adapter of {name} is merged and disabled, and its module must unmerge it")
    base, inner_adapters = unwrap(module.base_layer, name)
    if module.merged or module.disable_adapters:
        return base, inner_adapters
    known = module.lora_A if kind == LORA_LINEAR else module.lora_embedding_A
    adapters = (_adapter(module, key, name) for key in module.active_adapters if key in known)
    return base, (*inner_adapters, *adapters)


def require_adapter_shapes(name: str, adapters: tuple[Adapter, ...], shape: tuple[int, int]) -> None:
    """`shape` is the layer's `[out_features, in_features]`."""
    if any((len(adapter.up), adapter.down.shape[1]) != shape for adapter in adapters):
        raise NotCoveredError(f"an adapter of {name} does not have its layer's shape")


def _adapter(module: Any, key: str, name: str) -> Adapter:
    if key in getattr(module, "lora_variant", ()) or module.use_dora.get(key):
        raise NotCoveredError(f"the fused step supports only plain LoRA, and {name} has a variant such as DoRA")
    if _class_path(module) == LORA_EMBEDDING:
        down = module.lora_embedding_A[key]
        up = module.lora_embedding_B[key]
    else:
        down, up = (_weight(layers[key], name) for layers in (module.lora_A, module.lora_B))
        if type(module.lora_dropout[key]) not in (nn.Dropout, nn.Identity):
            raise NotCoveredError(f"the adapter of {name} has a dropout of its own kind")
    is_usual = down.dtype == up.dtype and down.dtype in ADAPTER_DTYPES and down.is_contiguous() and up.is_contiguous()
    if not is_usual or down.ndim != 2 or up.shape[1:] != down.shape[:1]:
        raise NotCoveredError(f"the adapter of {name} is not two contiguous matrices of one rank and dtype")
    return Adapter(down.detach(), up.detach(), float(module.scaling[key]))


def _weight(layer: nn.Module, name: str) -> Tensor:
    if type(layer) is not nn.Linear or layer.bias is not None:
        raise NotCoveredError(f"the fused step supports only adapters of plain layers with no bias, unlike {name}'s")
    return layer.weight
