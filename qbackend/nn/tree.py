"""Reading and editing a module tree: its linear layers, its repeated blocks, and which layers stay dense."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qbackend.errors import OptionError
from qbackend.nn.linear import QuantizedLinear

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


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


def dense_weight(layer: nn.Module) -> Tensor:
    """A layer's weight as `[outputs, inputs]`."""
    weight = layer.weight.detach()  # type: ignore[operator]
    return weight.T if isinstance(layer, Conv1D) else weight


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches some run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def reasons_to_stay_dense(model: nn.Module, skip: Sequence[str], keep_float32: Iterable[str]) -> dict[str, str]:
    """The linear layers that will not be quantized, each with the reason."""
    layers = linear_layers(model)
    for pattern in skip:
        if not any(matches(name, pattern) for name in layers):
            examples = ", ".join(list(dict.fromkeys(name.rpartition(".")[2] for name in layers))[:8])
            raise OptionError(f"The skip pattern {pattern!r} matches no linear layer. Layer names end in: {examples}.")
    owners = Counter(id(tensor) for module in model.modules() for tensor in module.parameters(recurse=False))
    body = set(getattr(model, "base_model", model).modules())
    routing = {part for router in routers(model).values() for part in router.modules()}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]

    def reason(name: str, layer: nn.Linear) -> str | None:
        if any(matches(name, pattern) for pattern in skip):
            return "matches skip"
        if layer is head or layer not in body:
            return "output head"
        if owners[id(layer.weight)] > 1:
            return "tied to another weight"
        if layer in routing:
            return "router"
        if matches(name, "lora_*"):
            return "adapter"
        if any(matches(name, pattern) for pattern in keep_float32):
            return "the model needs it in float32"
        # Falcon's subclass computes the plain product, in two steps.
        if type(layer).forward not in (nn.Linear.forward, Conv1D.forward) and type(layer).__name__ != "FalconLinear":
            return f"{type(layer).__name__} has its own forward"
        return None if layer.weight.numel() else "empty"

    return {name: why for name, layer in layers.items() if (why := reason(name, layer))}


def block_lists(model: nn.Module, prefix: str = "") -> list[dict[str, nn.Module]]:
    """The model's stacks of repeated blocks: its outermost lists of modules that hold linear layers."""
    if isinstance(model, nn.ModuleList):
        is_stack = len(model) and all(linear_layers(block) and not linear_layers(block).get("") for block in model)
        return [{prefix + name: block for name, block in model.named_children()}] if is_stack else []
    return [found for name, child in model.named_children() for found in block_lists(child, f"{prefix}{name}.")]


def replace_modules(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Swap modules wherever they are registered, keeping their forward hooks."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                new = parent._modules[name] = replacements[child]
                vars(new).update({key: copy.copy(x) for key, x in vars(child).items() if key.startswith("_forward_")})


def copy_module(module: nn.Module) -> nn.Module:
    """A module of the same class over the same tensors and children, with tables of its own and no hooks."""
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


def copy_tree(
    model: nn.Module,
    copy_one: Callable[[nn.Module], tuple[nn.Module, bool]],
    twins: dict[nn.Module, nn.Module] | None = None,
) -> nn.Module:
    """A new tree of what `copy_one` makes of each module. It also says whether to go on to that one's children.

    `twins` holds the copies made so far, so that a module which appears twice is copied once.
    """
    twins = {} if twins is None else twins
    if model not in twins:
        clone, descends = copy_one(model)
        twins[model] = clone
        if descends:
            for name, child in clone._modules.items():
                clone._modules[name] = None if child is None else copy_tree(child, copy_one, twins)
    return twins[model]


def shallow_copy(model: nn.Module, substitute: Callable[[nn.Module], nn.Module | None] = lambda _: None) -> nn.Module:
    """A new tree of modules over the same tensors, without hooks."""

    def copy_one(module: nn.Module) -> tuple[nn.Module, bool]:
        if (other := substitute(module)) is not None:
            return other, False
        clone = copy_module(module)
        vars(clone).pop("forward", None)  # one set on the instance is bound to the original
        return clone, True

    return copy_tree(model, copy_one)


def stop_weight_rescaling(model: nn.Module) -> None:
    """Keep RWKV from dividing some weights in place on its first call, which quantized ones do not allow.

    It halves its stream to match, for float16's range alone: the norms undo both.
    """
    for module in model.modules():
        if getattr(module, "layers_are_rescaled", None) is False:
            module.config.rescale_every = 0  # type: ignore[union-attr]


def convert_tensors(model: nn.Module, convert: Callable[[str, Tensor], Tensor], leave: set[nn.Module]) -> None:
    """Put frozen, converted tensors in place of the model's own. Ties hold, and the old tensors are unchanged."""
    done: dict[Tensor, Tensor] = {}
    for prefix, module in model.named_modules():
        for table in () if module in leave else (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor not in done:
                    new = convert(f"{prefix}.{name}".lstrip("."), tensor.detach())
                    done[tensor] = nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new
                table[name] = None if tensor is None else done[tensor]


def undo_point(model: nn.Module) -> Callable[[], None]:
    """Return a function that undoes any later replacing of modules, tensors, hooks, attributes and classes."""
    states = [
        (module, type(module), {key: copy.copy(value) if isinstance(value, dict) else value for key, value in state})
        for module in model.modules()
        for state in [vars(module).items()]
    ]

    def undo() -> None:
        for module, kind, state in states:
            module.__class__ = kind
            # Through the same dictionaries, which the handles of hooks point to.
            for key, value in state.items():
                current = vars(module).get(key)
                if isinstance(value, dict) and isinstance(current, dict):
                    current.clear()
                    current.update(value)
                    state[key] = current
            module.__dict__ = state

    return undo
