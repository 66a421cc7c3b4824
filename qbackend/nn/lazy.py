"""Read-only tensors that stand for quantized weights, for code that expects dense ones."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qbackend.errors import QBackendError

aten = torch.ops.aten


class WeightSource(Protocol):
    """What holds the quantized weight."""

    @property
    def name(self) -> str: ...

    def dequantize(self) -> Tensor: ...


class LazyWeight(Tensor):
    """A dense weight that is dequantized only when an operation reads it. A write would be lost, so it raises."""

    source: WeightSource

    def __new__(cls, source: WeightSource, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy.source = source
        return lazy

    def refuse_write(self, _value: object = None) -> NoReturn:
        raise QBackendError(
            f"The weight of {self.source.name!r} is quantized, and cannot be changed in place. To merge an adapter, "
            "save it and run `qbackend quantize MODEL --adapter FOLDER -o OUTPUT`, or call model.dequantize() first."
        )

    def __setitem__(self, index: object, value: object) -> NoReturn:
        self.refuse_write()

    def is_alias_of(self, other: object) -> bool:
        """Whether both stand for the same weight."""
        return isinstance(other, LazyWeight) and other.source is self.source

    def _set_data(self, value: object) -> None:
        if not self.is_alias_of(value):
            self.refuse_write()

    data = property(fget=lambda self: self, fset=_set_data)
    # Sends every operation straight to `__torch_dispatch__`, whose results then stay plain tensors.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _dense(self) -> Tensor:
        return self.source.dequantize().to(self.device, self.dtype).contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _changes_nothing(func, args):
            return args[0]
        for position, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                written = args[position] if position < len(args) else kwargs.get(parameter.name)
                tree_map_only(LazyWeight, cls.refuse_write, written)
        if func in (aten.detach.default, aten.alias.default):
            return cls(args[0].source, args[0].shape, args[0].dtype, args[0].device)
        dense_args, dense_kwargs = tree_map_only(LazyWeight, cls._dense, (args, kwargs))
        return func(*dense_args, **dense_kwargs)


def _changes_nothing(func: torch._ops.OpOverload, args: tuple[Any, ...]) -> bool:
    """Whether an operation gives a lazy weight the value that it has, as parametrizations and DDP's broadcast do."""
    if func not in (aten.set_.source_Tensor, aten.copy_.default) or not isinstance(args[0], LazyWeight):
        return False
    target, value = args[:2]
    return target.is_alias_of(value) or torch.equal(target._dense(), value.to(target.device))


class LowRankUpdate(NamedTuple):
    """`scale * left @ right`, for each expert."""

    left: Tensor
    right: Tensor
    scale: float


class LazyParameter(LazyWeight):
    """Takes the place of a parameter of experts, which is where PEFT looks for them.

    For each forward, PEFT adds its adapter to the parameter with `torch.baddbmm`. That gives another lazy tensor,
    with the adapter's factors in `update`, so the experts can stay quantized while they run.
    """

    update: LowRankUpdate | None = None

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Zero, since a sum over a model's parameters and buffers finds the weight among the buffers."""
        return 0

    def element_size(self) -> int:
        """Zero, as `nbytes` is."""
        return 0

    def is_alias_of(self, other: object) -> bool:
        return super().is_alias_of(other) and getattr(other, "update", None) is self.update

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return lazy_parameter, (self.source, tuple(self.shape), self.dtype, self.device)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return lazy_parameter(copy.deepcopy(self.source, memo), self.shape, self.dtype, self.device)

    def _with_update_applied(self) -> Tensor:
        if self.update is None:
            return self
        left, right, scale = self.update
        return torch.baddbmm(self._dense(), left, right, alpha=scale)

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _DESCRIPTIONS:
                return func(*args, **kwargs)
            if args and isinstance(args[0], cls) and args[0].update is None:
                lazy, *operands = args
                if func is torch.baddbmm and len(operands) == 2 and kwargs.keys() <= {"alpha"}:
                    updated = cls(lazy.source, lazy.shape, lazy.dtype, lazy.device)
                    updated.update = LowRankUpdate(operands[0], operands[1], kwargs.get("alpha", 1))
                    return updated
                # PEFT's prepare_model_for_kbit_training sets each parameter's `data` to this.
                if func is Tensor.to and not kwargs and len(operands) == 1 and operands[0] is torch.float32:
                    return cls(lazy.source, lazy.shape, torch.float32, lazy.device)
            args, kwargs = tree_map_only(cls, cls._with_update_applied, (args, kwargs))
            return func(*args, **kwargs)


_DESCRIPTIONS = tuple(getattr(Tensor, name).__get__ for name in ("device", "dtype", "ndim", "shape"))


@torch.inference_mode(False)
def lazy_parameter(source: WeightSource, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    """A frozen parameter that stands for the weight of `source`."""
    return nn.Parameter(LazyParameter(source, shape, dtype, device), requires_grad=False)
