"""Holds a float32 model's dense weights in the 16 bits that they were saved in.

Widening is exact, so this changes only memory and speed. Model code, PEFT and users all take a weight's dtype for the
compute dtype, so a `NarrowTensor` says that it is float32, and gives the results that a float32 tensor would:

    lookups and linear layers       widen a few rows at a time
    indexing, `detach`, moves       stay narrow
    any other read                  is given a widened copy
    writes, gradients, raw memory   turn it into an ordinary float32 tensor, in place and for good
"""

import copy
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._guards import CompileContext
from torch.utils._pytree import tree_leaves, tree_map_only

from qbackend.nn.narrow_matmul import narrow_operations, operator
from qbackend.utils.dtypes import autocast_dtype_on

NARROW_DTYPES = (torch.bfloat16, torch.float16)
COMPARED_AT_ONCE = 2**20  # elements
IN_PLACE = re.compile(r"[a-z]\w*_")  # the names of functions that write to their first argument

Function = Callable[..., Any]


class NarrowTensor(Tensor):
    """A float32 tensor whose memory is bfloat16 or float16. It is a parameter if `nn.Parameter` has been given it."""

    _memory: Tensor  # an ordinary 16-bit tensor over the same memory, which is what a compiled graph is given
    # The live tensors over its memory, itself included. They are widened together, so that they stay views.
    _views: "weakref.WeakValueDictionary[int, NarrowTensor]"

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _call_traced(func, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            # The compiler itself must see the true dtype, to make its stand-in for the tensor.
            if _is_description(func) or CompileContext.try_get():
                return func(*args, **kwargs)
            result = _HANDLERS[func](func, *args, **kwargs) if func in _HANDLERS else NotImplemented
        return _call_widened(func, args, kwargs) if result is NotImplemented else result

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return narrow, (stored(self), isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return narrow(copy.deepcopy(stored(self), memo), isinstance(self, nn.Parameter))


def narrow(memory: Tensor, is_parameter: bool = False) -> Tensor:
    """A frozen float32 tensor over this 16-bit one."""
    tensor = _join(Tensor._make_subclass(NarrowTensor, memory), weakref.WeakValueDictionary())
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def stored(tensor: Tensor) -> Tensor:
    """The 16-bit tensor behind a narrow one. Any other stands for itself."""
    return tensor._memory if isinstance(tensor, NarrowTensor) else tensor


def fits_exactly(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast to `dtype` would round no element."""
    parts = tensor.flatten().split(COMPARED_AT_ONCE)
    return tensor.dtype == dtype or all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts)


def save_as_stored(model: nn.Module) -> None:
    """Have the modules with a narrow weight put its 16-bit tensor in their state dicts."""
    for module in model.modules():
        is_narrow = isinstance(module._parameters.get("weight"), NarrowTensor)
        if is_narrow and _give_stored not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_give_stored)


def narrow_dtype(module: nn.Module | None) -> torch.dtype | None:
    """The dtype in which a module's weight is held, if that weight is narrow."""
    weight = None if module is None else module._parameters.get("weight")
    return stored(weight).dtype if isinstance(weight, NarrowTensor) else None


@torch.inference_mode(False)
def narrow_in_place(parameter: Tensor, dtype: torch.dtype) -> None:
    """Round a frozen parameter to 16 bits and make it narrow. It stays the same object, so it stays tied."""
    parameter.data = stored(parameter).to(dtype)
    parameter.__class__ = NarrowTensor
    vars(parameter)["_is_param"] = True
    _join(parameter, weakref.WeakValueDictionary())


def _give_stored(module: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: object) -> None:
    """A state dict holds ordinary tensors, in their stored dtype, unless it is asked for the parameters themselves."""
    weight = state.get(f"{prefix}weight")
    if isinstance(weight, NarrowTensor) and not isinstance(weight, nn.Parameter):
        state[f"{prefix}weight"] = stored(weight).detach()


def _join(tensor: Any, views: "weakref.WeakValueDictionary[int, NarrowTensor]") -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        tensor._memory = tensor.detach()
    tensor._views = views
    views[id(tensor)] = tensor
    return tensor


def _make_plain(tensor: Any, data: Tensor) -> None:
    """Turn a narrow tensor into an ordinary one. It is the same object, so ties and optimizers still hold it."""
    del vars(tensor).pop("_views")[id(tensor)]
    del tensor._memory
    tensor.__class__ = nn.Parameter if vars(tensor).pop("_is_param", False) else Tensor
    tensor.data = data


@torch.inference_mode(False)
def _widen_for_good(tensor: Tensor) -> Tensor:
    if isinstance(tensor, NarrowTensor):  # it is no longer, if it came with another view of its memory
        memory = stored(tensor)
        whole = memory.as_strided((memory.untyped_storage().nbytes() // memory.itemsize,), (1,), 0).float()
        for view in list(tensor._views.values()):
            part = stored(view)
            _make_plain(view, whole.as_strided(part.shape, part.stride(), part.storage_offset()))
    return tensor


def _is_description(func: Function) -> bool:
    """Whether the 16-bit tensor can answer for the narrow one. So sizes in bytes are those of the memory."""
    is_attribute = getattr(func, "__name__", "") == "__get__"
    return func in _DESCRIPTIONS or (is_attribute and func not in _HANDLERS and func not in _NEED_OWN_MEMORY)


def _call_widened(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call any function. Whether it writes to a tensor or returns a view of it is learned by trying it on a copy."""
    if func in _NEED_OWN_MEMORY:
        args, kwargs = tree_map_only(NarrowTensor, _widen_for_good, (args, kwargs))
        return func(*args, **kwargs)
    target = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by name
    if isinstance(target, NarrowTensor) and IN_PLACE.fullmatch(getattr(func, "__name__", "")):
        _widen_for_good(target)  # without a trial, which would use up random numbers
        return func(*args, **kwargs)
    copies: list[tuple[Tensor, Tensor]] = []

    def widened_copy(tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):  # inference tensors do not count writes
            copies.append((tensor, stored(tensor).float()))
        return copies[-1][1]

    wide_args, wide_kwargs = tree_map_only(NarrowTensor, widened_copy, (args, kwargs))
    if not copies:  # it is in a container that torch does not look into
        raise TypeError(f"{func} was given a weight that is held in 16 bits, in an unknown way. Pass weight.clone().")
    result = func(*wide_args, **wide_kwargs)
    returned = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    escaped = [tensor for tensor, wide in copies if wide._version or any(_is_view(leaf, wide) for leaf in returned)]
    if not escaped:
        return result
    for tensor in escaped:
        _widen_for_good(tensor)
    return func(*args, **kwargs)


def _call_traced(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under `torch.compile`, which cannot follow the rest of this file. What may write is left out of the graph."""
    result = NotImplemented
    name = func.__name__
    if func is F.embedding:
        result = _embedding(func, *args, **kwargs)
    elif func is F.linear:
        result = _linear(func, *args, **kwargs)
    elif name in ("__get__", "__getitem__", "__len__", "__rmatmul__") or not name.endswith("_"):
        wide_args, wide_kwargs = tree_map_only(NarrowTensor, lambda tensor: stored(tensor).float(), (args, kwargs))
        result = func(*wide_args, **wide_kwargs)
    return torch.compiler.disable(func)(*args, **kwargs) if result is NotImplemented else result


def _is_view(tensor: Tensor, base: Tensor) -> bool:
    return torch._C._is_alias_of(tensor, base)  # type: ignore[attr-defined]


# The handlers. Each is given a torch function and its arguments, and may return `NotImplemented`.


def _view(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, NarrowTensor):
        return NotImplemented
    result = func(stored(tensor), *args, **kwargs)
    if not _is_view(result, tensor):
        return result.float()
    return _join(Tensor._make_subclass(NarrowTensor, result), tensor._views)


def _detach(func: Function, tensor: Tensor) -> Any:
    view = _view(func, tensor)
    view._was_parameter = isinstance(tensor, nn.Parameter)
    return view


def _embedding(
    func: Function,
    indices: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_args: object,
    **_kwargs: object,
) -> Any:
    """The other options bear only on `max_norm`, which rescales rows in place, and on the weight's gradient."""
    return func(indices, stored(weight)).float() if max_norm is None else NotImplemented


def _linear(func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if isinstance(input, NarrowTensor) or isinstance(bias, NarrowTensor) or stored(weight).ndim != 2:
        return NotImplemented
    memory = stored(weight)
    if autocast_dtype_on(input.device.type):  # it casts the weight, to the same values from either dtype
        return func(input, memory, bias)
    if input.dtype != torch.float32 or input.device != memory.device or input.shape[-1] != memory.shape[1]:
        return NotImplemented  # for torch's own error
    output = operator(input, memory)
    return output if bias is None else output + bias


def _convert(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`to` and its like. What they ask for is learned from an empty tensor."""
    if any(isinstance(leaf, NarrowTensor) for leaf in tree_leaves((args, kwargs))):
        args, kwargs = tree_map_only(NarrowTensor, _empty_like, (args, kwargs))
        return func(tensor, *args, **kwargs) if not isinstance(tensor, NarrowTensor) else NotImplemented
    empty = _empty_like(tensor)
    wanted = func(empty, *args, **kwargs)
    if wanted is empty:
        return tensor
    if wanted.dtype == torch.float32 and wanted.device != tensor.device and narrow_operations(wanted.device):
        return narrow(stored(tensor).to(wanted.device))
    return stored(tensor).to(wanted.device, wanted.dtype, copy=True)


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty((0,) * tensor.ndim, dtype=torch.float32, device=tensor.device)


def _copy(func: Function, target: Tensor, source: Any, *args: Any, **kwargs: Any) -> Any:
    """As `load_state_dict` does. Values that need no more bits leave the target narrow."""
    memory = stored(target)
    if not isinstance(source, Tensor):
        return NotImplemented
    if isinstance(target, NarrowTensor) and (source.requires_grad or not fits_exactly(stored(source), memory.dtype)):
        return NotImplemented
    func(memory, stored(source), *args, **kwargs)
    return target


def _set_data(func: Function, tensor: NarrowTensor, data: Tensor) -> None:
    if isinstance(data, NarrowTensor):
        views = data._views
        func(tensor, stored(data))
        del tensor._views[id(tensor)]
        _join(tensor, views)
    else:
        _make_plain(tensor, data)


def _set_requires_grad(func: Function, tensor: Tensor, requires_grad: bool = True) -> Any:
    if requires_grad:
        if vars(tensor).pop("_was_parameter", False):  # `nn.Parameter(weight)` needs both to end up of one class
            vars(tensor)["_is_param"] = True
        _widen_for_good(tensor)
    return func(tensor, requires_grad)


def _getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


def _methods(names: str) -> list[Function]:
    return [getattr(Tensor, name) for name in names.split()]


_DESCRIPTIONS = {
    *_methods("__len__ size dim numel nelement stride storage_offset is_contiguous element_size get_device"),
    *_methods("is_floating_point is_complex is_inference"),
    torch.is_floating_point,
    torch.is_complex,
    torch._has_compatible_shallow_copy_type,
    Tensor.grad.__set__,  # type: ignore[union-attr]
}
# A kernel that is given an address would read float32 there.
_NEED_OWN_MEMORY = {
    *_getters("data __cuda_array_interface__"),
    *_methods("data_ptr untyped_storage storage numpy __array__ __dlpack__ share_memory_ register_hook"),
}
_HANDLERS: dict[Function, Function] = {
    **dict.fromkeys(_getters("T mT H mH real"), _view),
    **dict.fromkeys(_methods("__getitem__ contiguous flatten reshape t transpose unsqueeze"), _view),
    Tensor.detach: _detach,
    **dict.fromkeys(_methods("to cpu cuda float half bfloat16"), _convert),
    Tensor.dtype.__get__: lambda *_: torch.float32,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.copy_: _copy,
    F.embedding: _embedding,
    F.linear: _linear,
}
