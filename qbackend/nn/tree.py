"""Reading and editing a module tree: its linear layers, its repeated blocks, and which layers stay dense."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qbackend.errors import OptionError
from qbackend.nn.expert_layout import Projection, layer_names, projections
from qbackend.nn.functional import to_dense
from qbackend.nn.layer import QuantizedLayer
from qbackend.nn.lazy import LazyParameter
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.stack import QuantizedStack
from qbackend.utils import compat

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
GAUDI_HOOK_STATE = ("custom_name", "names_hook")  # what the hooks that Gaudi's bridge sets in lazy mode read
SKIPPED = "matches skip"  # one of the reasons to stay dense


def linear_layers(model: nn.Module) -> dict[str, nn.Linear | Conv1D]:
    """The linear layers by name, whether dense or quantized. GPT-2's `Conv1D` is one, with a transposed weight."""
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    """The quantized linear layers and stacks of experts, by name."""
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, QuantizedLayer) and module.out_features}


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The model's parameters, less those that only stand for quantized experts."""
    return [parameter for parameter in model.parameters() if not isinstance(parameter, LazyParameter)]


def dequantized_weight(model: nn.Module, name: str) -> Tensor:
    """The float32 weight of a quantized layer, or of one expert, whose name is its stack's and its index."""
    stack_name, _, expert = name.rpartition(".")
    stack = model.get_submodule(stack_name)
    if isinstance(stack, QuantizedStack):
        weight = stack.expert_weight(int(expert))
        return weight.float() if isinstance(weight, Tensor) else weight.decode()
    layer = cast(QuantizedLinear, model.get_submodule(name))
    return to_dense(layer.choice.kernel, layer.packed, layer.spec, torch.float32)


def routers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that choose among experts, or weigh a shared one."""
    return {
        f"{name}.{leaf}".lstrip("."): child
        for name, module in model.named_modules()
        if "experts" in module._modules
        for leaf, child in module.named_children()
        if leaf in ROUTER_NAMES
    }


def tied_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that more than one module holds, such as an embedding shared with the output head."""
    holders = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    return {parameter for parameter, count in holders.items() if count > 1}


def narrowable_weights(model: nn.Module) -> set[Tensor]:
    """The weights that may be held in fewer bits than the compute dtype: those of embeddings and linear layers.

    Routers, adapters and latent attention's expansion are small, and the fused step reads them in other ways.
    """
    in_routers = {module for router in routers(model).values() for module in router.modules()}
    weights: set[Tensor] = set()
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        is_special = module in in_routers or matches(name, "lora_*") or matches(name, "kv_b_proj")
        if isinstance(module, nn.Embedding | nn.Linear) and weight is not None and not is_special:
            weights.add(weight)
    return weights


def dense_weight(layer: nn.Module) -> Tensor:
    """A linear layer's weight as `[out_features, in_features]`."""
    weight = cast(Tensor, layer.weight).detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches whole dotted parts of a name, as "mlp" does "layers.0.mlp.up_proj"."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _require_matches(skip: Sequence[str], layer_names: Collection[str]) -> None:
    for pattern in skip:
        if not any(matches(name, pattern) for name in layer_names):
            endings = dict.fromkeys(name.rpartition(".")[2] for name in layer_names)
            examples = ", ".join(list(endings)[:8])
            raise OptionError(f"The skip pattern {pattern!r} matches no linear layer. Layer names end in: {examples}.")


def _has_plain_forward(layer: nn.Module) -> bool:
    # Falcon's subclass computes the ordinary matmul and bias, in two steps.
    return type(layer).forward in (nn.Linear.forward, Conv1D.forward) or type(layer).__name__ == "FalconLinear"


def reasons_to_stay_dense(model: nn.Module, skip: Sequence[str], keep_float32: Sequence[str]) -> dict[str, str]:
    """The layers that will not be quantized, each with the reason. Both arguments are patterns for `matches`.

    Where only some experts of a stack stay dense, each goes by the stack's name and its index.
    """
    layers = linear_layers(model)
    experts = _names_of_experts(model) if skip else {}
    _require_matches(skip, [*layers, *(name for names in experts.values() for name in names)])
    tied = tied_parameters(model)
    in_base_model = set(getattr(model, "base_model", model).modules())
    in_routers = {module for router in routers(model).values() for module in router.modules()}
    get_head = getattr(model, "get_output_embeddings", None)
    head = get_head() if get_head else None

    def reason_for(name: str, layer: nn.Linear | Conv1D) -> str | None:
        if any(matches(name, pattern) for pattern in skip):
            return SKIPPED
        if layer is head or layer not in in_base_model:
            return "output head"
        if layer.weight in tied:
            return "tied to another weight"
        if layer in in_routers:
            return "router"
        if matches(name, "lora_*"):
            return "adapter"
        if any(matches(name, pattern) for pattern in keep_float32):
            return "the model needs it in float32"
        if not _has_plain_forward(layer):
            return f"{type(layer).__name__} has its own forward"
        if layer.weight.numel() == 0:
            return "empty"
        return None

    reasons = {name: reason_for(name, layer) for name, layer in layers.items()}
    for name, projection in projections(model).items():
        if any(matches(projection.parameter_name, pattern) for pattern in keep_float32):
            reasons[name] = "the model needs it in float32"
        elif skip:
            reasons |= dict.fromkeys(_skipped_experts(projection, experts[name], skip), SKIPPED)
    return {name: reason for name, reason in reasons.items() if reason is not None}


def _names_of_experts(model: nn.Module) -> dict[str, list[str]]:
    """What a pattern may call each stack: by its parameter, by its own name, and then by each expert's layer."""
    stacks = projections(model)
    leaves = layer_names(model) if stacks else {}
    return {name: [stack.parameter_name, name, *stack.expert_names(leaves)] for name, stack in stacks.items()}


def _skipped_experts(projection: Projection, names: list[str], skip: Sequence[str]) -> list[str]:
    by_parameter, by_stack, *by_expert = (any(matches(name, pattern) for pattern in skip) for name in names)
    if by_parameter or by_stack or all(by_expert):
        return [projection.name]
    return [f"{projection.name}.{expert}" for expert, is_skipped in enumerate(by_expert) if is_skipped]


def _is_block(module: nn.Module) -> bool:
    """Whether a module contains linear layers, and is not one itself."""
    return not isinstance(module, nn.Linear | Conv1D) and bool(linear_layers(module))


def block_lists(model: nn.Module, prefix: str = "") -> list[dict[str, nn.Module]]:
    """The model's lists of repeated blocks, such as `model.layers`, each as its blocks by full name.

    They are the outermost `ModuleList`s in which every item contains linear layers.
    """
    if isinstance(model, nn.ModuleList):
        if len(model) == 0 or not all(_is_block(module) for module in model):
            return []
        return [{prefix + name: block for name, block in model.named_children()}]
    lists = []
    for name, child in model.named_children():
        lists += block_lists(child, f"{prefix}{name}.")
    return lists


def replace_modules(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Swap modules wherever they are registered, keeping their forward hooks."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                replacement = replacements[child]
                parent._modules[name] = replacement
                hooks = {key: copy.copy(table) for key, table in vars(child).items() if key.startswith("_forward_")}
                vars(replacement).update(hooks)
                vars(replacement).update({key: vars(child)[key] for key in GAUDI_HOOK_STATE if key in vars(child)})


def copy_module(module: nn.Module) -> nn.Module:
    """A copy of one module, without forward hooks. It shares the tensors and children, but can replace them freely."""
    clone = object.__new__(type(module))
    state = vars(module).copy()  # at once, since another thread may be setting attributes
    state.pop("_compiled_call_impl", None)  # it is bound to the original
    for key, table in state.items():
        if key.startswith("_forward_") and isinstance(table, dict):
            state[key] = OrderedDict()
        elif key in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            state[key] = table.copy()
    vars(clone).update(state)
    return clone


def copy_tree(model: nn.Module, copy_one: Callable[[nn.Module], tuple[nn.Module, bool]]) -> nn.Module:
    """Copy a tree of modules. `copy_one` returns a module's copy, and whether to copy its children too.

    A module that appears twice in the tree is copied once.
    """
    return _copy_subtree(model, copy_one, clones={})


def _copy_subtree(
    module: nn.Module, copy_one: Callable[[nn.Module], tuple[nn.Module, bool]], clones: dict[nn.Module, nn.Module]
) -> nn.Module:
    if module in clones:
        return clones[module]
    clone, copy_children = copy_one(module)
    clones[module] = clone
    if copy_children:
        for name, child in clone._modules.items():
            if child is not None:
                clone._modules[name] = _copy_subtree(child, copy_one, clones)
    return clone


def shallow_copy(model: nn.Module, substitute: Callable[[nn.Module], nn.Module | None] = lambda _: None) -> nn.Module:
    """A new tree of modules over the same tensors, without hooks. A module that `substitute` returns is used as is."""

    def copy_one(module: nn.Module) -> tuple[nn.Module, bool]:
        replacement = substitute(module)
        if replacement is not None:
            return replacement, False
        clone = copy_module(module)
        vars(clone).pop("forward", None)  # one set on the instance is bound to the original
        return clone, True

    return copy_tree(model, copy_one)


def stop_weight_rescaling(model: nn.Module) -> None:
    """Keep the model from rescaling its weights in place as it runs, which quantized weights do not allow."""
    for module in model.modules():
        compat.stop_rwkv_rescaling(module)


def convert_tensors(model: nn.Module, convert: Callable[[str, Tensor], Tensor], leave: set[nn.Module]) -> None:
    """Replace each parameter and buffer by a frozen `convert(name, tensor)`, except in the modules of `leave`.

    Tied tensors stay tied, and the old tensors are unchanged.
    """
    converted: dict[Tensor, Tensor] = {}

    def convert_once(name: str, tensor: Tensor) -> Tensor:
        if tensor not in converted:
            result = convert(name, tensor.detach())
            if isinstance(tensor, nn.Parameter):
                result = nn.Parameter(result, requires_grad=False)
            converted[tensor] = result
        return converted[tensor]

    for prefix, module in model.named_modules():
        if module in leave:
            continue
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and not isinstance(tensor, LazyParameter):
                    table[name] = convert_once(f"{prefix}.{name}".lstrip("."), tensor)


def undo_point(model: nn.Module) -> Callable[[], None]:
    """Return a function that undoes any later replacing of modules, tensors, hooks, attributes and classes."""
    saved = [(module, type(module), _saved_attributes(module)) for module in model.modules()]

    def undo() -> None:
        for module, module_class, attributes in saved:
            module.__class__ = module_class
            _restore_attributes(module, attributes)

    return undo


def _saved_attributes(module: nn.Module) -> dict[str, object]:
    return {key: copy.copy(value) if isinstance(value, dict) else value for key, value in vars(module).items()}


def _restore_attributes(module: nn.Module, attributes: dict[str, object]) -> None:
    for key, saved in attributes.items():
        current = vars(module).get(key)
        # Refill the same dicts, since the handles of hooks point to them.
        if isinstance(saved, dict) and isinstance(current, dict):
            current.clear()
            current.update(saved)
            attributes[key] = current
    module.__dict__ = attributes
