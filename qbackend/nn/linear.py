"""The module that takes a linear layer's place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qbackend.core.kernel import Packed
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight
from qbackend.errors import OptionError, QBackendError
from qbackend.nn import custom_op, functional
from qbackend.nn.changes import ChangeCounter
from qbackend.nn.selection import KernelSelector
from qbackend.utils.dtypes import COMPUTE_DTYPES, autocast_dtype_on


class QuantizedLinear(ChangeCounter, nn.Linear):
    """A linear layer that holds its weight only in the layout of the kernel that serves it."""

    def __init__(
        self,
        name: str,
        weight: QuantizedWeight,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        checker: KernelSelector,
    ) -> None:
        nn.Module.__init__(self)
        self.name, self.spec, self.checker = name, weight.spec, checker
        self.out_features, self.in_features = weight.spec.rows, weight.spec.columns
        shard_bias = None if bias is None else nn.Parameter(bias.detach().to(device, dtype, copy=True), False)
        self.register_parameter("bias", shard_bias)
        self._hold(weight, shard_bias, device, dtype)

    def _hold(self, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        weight.validate()
        self.choice, packed = self.checker.select_kernel(self.name, weight, bias, device, dtype)
        self.device, self.dtype, self.extras = device, dtype, weight.extras
        self._buffers.clear()
        for part, tensor in {**packed, **({} if weight.order is None else {"order": weight.order.to(device)})}.items():
            self.register_buffer(part, tensor, persistent=False)
        self._op_key = custom_op.encode_op_key(self.choice.kernel, self.packed, self.spec)

    @property
    def packed(self) -> Packed:
        """The kernel's tensors, and under "order" the order in which it needs the input's features, if any."""
        return self._buffers  # type: ignore[return-value]

    def quantized_weight(self) -> QuantizedWeight:
        """The weight in its canonical form, whatever the kernel made of it."""
        return replace(functional.restore(self.choice.kernel, self.packed, self.spec), extras=self.extras)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads `.weight`: shape, dtype and device cost nothing, and any use decodes it."""
        return _LazyWeight(self)

    def __getstate__(self) -> dict[str, Any]:
        # An expert's tensors are views of its stack, all of which pickle would write for each.
        parts = {name: x.clone() if x.untyped_storage().nbytes() > x.nbytes else x for name, x in self.packed.items()}
        return super().__getstate__() | {"_buffers": parts}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            _LazyWeight(self)._refuse_write()
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        autocast_dtype = autocast_dtype_on(self.device.type)
        # PEFT's prepare_model_for_kbit_training widens every other tensor to float32.
        is_castable = x.dtype in (self.dtype, torch.float32) or (autocast_dtype and x.is_floating_point())
        if not is_castable or x.device != self.device or x.shape[-1:] != (self.in_features,):
            raise OptionError(
                f"Layer {self.name!r} takes {self.dtype} [..., {self.in_features}] on {self.device}, "
                f"but got {x.dtype} {list(x.shape)} on {x.device}."
            )
        if x.dtype == self.dtype and autocast_dtype is None:
            return self._matmul(x)
        return self._matmul(x.to(self.dtype)).to(autocast_dtype or x.dtype)

    def _matmul(self, x: Tensor) -> Tensor:
        bias = self._checked_bias()
        if torch.compiler.is_compiling():
            return custom_op.operator(x, bias, list(self.buffers(recurse=False)), self._op_key)
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return custom_op.EagerMatmul.apply(x, bias, list(self.packed.values()), self._op_key)
        return functional.multiply(self.choice.kernel, self.packed, self.spec, x, bias)

    def _checked_bias(self) -> Tensor | None:
        """The bias, which users can replace, once it is known to be safe for a kernel to index."""
        bias: Tensor | None = self._parameters["bias"]
        if bias is None:
            return None
        if bias.dtype == torch.float32:
            bias = bias.to(self.dtype)
        if (bias.dtype, bias.device, bias.shape, bias.stride()) != (self.dtype, self.device, (self.spec.rows,), (1,)):
            raise OptionError(f"Layer {self.name!r} needs a {self.dtype} [{self.spec.rows}] bias on {self.device}.")
        return bias

    def destination(self, convert: Callable[[Tensor], Tensor]) -> tuple[torch.device, torch.dtype]:
        """The device and dtype that `.to()` or a cast asks for. Raises if the layer cannot compute there."""
        # The packed tensors must not be converted, so ask an empty one.
        converted = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        if converted.dtype not in COMPUTE_DTYPES:
            raise OptionError(f"Quantized layers compute in bfloat16, float16 or float32, not {converted.dtype}.")
        registry().backend(converted.device.type)
        return converted.device, converted.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        device, dtype = self.destination(fn)
        if (device, dtype) != (self.device, self.dtype):
            bias = None if self.bias is None else fn(self.bias.data).to(dtype)
            self._hold(self.quantized_weight(), bias, device, dtype)
            if bias is not None:
                self.bias = nn.Parameter(bias, self.bias.requires_grad)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + part: tensor for part, tensor in self.quantized_weight().tensors().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, error_messages = args
        if prefix + "weight" in state:  # `strict=False`, as PEFT loads, would drop it without a word
            error_messages.append(f"{self.name} is quantized, and cannot take a dense weight")
        wanted = ["codes", "scales", *["zeros"] * self.spec.has_zeros, *["order"] * ("order" in self.packed)]
        parts = {part: state[prefix + part].clone() for part in wanted if prefix + part in state}
        missing_keys += [prefix + part for part in wanted if part not in parts]
        others = {key: tensor for key, tensor in state.items() if key.removeprefix(prefix) not in wanted}
        super()._load_from_state_dict(others, prefix, *args)
        if parts:
            try:
                weight = replace(self.quantized_weight().to("cpu"), extras={}, **parts).to("cpu")
                self._hold(weight, self.bias, self.device, self.dtype)
            except ValueError as error:
                error_messages.append(f"{self.name}: {error}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.spec.bits}, kernel={self.choice.kernel.name}"


class _LazyWeight(Tensor):
    """A layer's dense weight, decoded only when an operation reads it. Writing to it is refused, not lost."""

    layer: QuantizedLinear

    def __new__(cls, layer: QuantizedLinear) -> "_LazyWeight":
        shape = layer.out_features, layer.in_features
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.dtype, device=layer.device)
        lazy.layer = layer
        return lazy

    def _refuse_write(self, _: object = None) -> None:
        raise QBackendError(f"The weight of {self.layer.name!r} is quantized, and cannot be changed in place.")

    data = property(lambda self: self, _refuse_write)
    __setitem__ = lambda self, *_: self._refuse_write()  # noqa: E731
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _decoded(self) -> Tensor:
        layer = self.layer
        return (
            functional.to_dense(layer.choice.kernel, layer.packed, layer.spec, self.dtype).to(self.device).contiguous()
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        named = dict(zip((parameter.name for parameter in func._schema.arguments), args, strict=False)) | (kwargs or {})
        for parameter in func._schema.arguments:
            if parameter.alias_info and parameter.alias_info.is_write:
                tree_map_only(cls, cls._refuse_write, named.get(parameter.name))
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].layer)
        args, kwargs = tree_map_only(cls, cls._decoded, (args, kwargs or {}))
        return func(*args, **kwargs)
