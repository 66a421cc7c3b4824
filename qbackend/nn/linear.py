"""`QuantizedLinear`, the module that takes the place of `nn.Linear` in a loaded model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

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
    """A linear layer whose weight is quantized, and is held only in the layout of the kernel that runs it.

    It selects and checks a kernel when it is made, and again when it is moved, cast or given a state dict.

    Attributes:
        name: The layer's name in the model, for messages.
        spec: The weight's shape and encoding.
        choice: The selected kernel, with its check's result and the reasons why others were passed over.
        device: Where it computes.
        dtype: The dtype in which it computes.
    """

    def __init__(
        self,
        name: str,
        weight: QuantizedWeight,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        checker: KernelSelector,
    ) -> None:
        nn.Module.__init__(self)  # not nn.Linear's, which would allocate a dense weight
        self.name = name
        self.spec = weight.spec
        self.checker = checker
        self.out_features = weight.spec.rows
        self.in_features = weight.spec.columns
        frozen_bias = None
        if bias is not None:
            frozen_bias = nn.Parameter(bias.detach().to(device, dtype, copy=True), requires_grad=False)
        self.register_parameter("bias", frozen_bias)
        self._set_weight(weight, frozen_bias, device, dtype)

    def _set_weight(
        self, weight: QuantizedWeight, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        """Select a kernel for the weight, and keep that kernel's tensors as the layer's only buffers."""
        weight.validate()
        self.choice, packed = self.checker.select_kernel(self.name, weight, bias, device, dtype)
        self.device = device
        self.dtype = dtype
        self.extras = weight.extras
        self._buffers.clear()
        for name, tensor in packed.items():
            self.register_buffer(name, tensor, persistent=False)
        if weight.order is not None:
            self.register_buffer("order", weight.order.to(device), persistent=False)
        self._op_key = custom_op.encode_op_key(self.choice.kernel, self.packed, self.spec)

    @property
    def packed(self) -> Packed:
        """The kernel's tensors, and under "order" the order in which it needs the input's features, if any."""
        return self._buffers  # type: ignore[return-value]  # none is None, and `cast` would cost a call

    def quantized_weight(self) -> QuantizedWeight:
        """The weight as a `QuantizedWeight`, unpacked from the kernel's layout."""
        return replace(functional.restore(self.choice.kernel, self.packed, self.spec), extras=self.extras)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A read-only dense weight. Its shape, dtype and device cost nothing, and any other use dequantizes it."""
        return _LazyWeight(self)

    def __getstate__(self) -> dict[str, Any]:
        buffers = {}
        for name, tensor in self.packed.items():
            # An expert's tensors are views of all the experts' storage, which pickle would write whole for each.
            is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
            buffers[name] = tensor.clone() if is_view else tensor
        return super().__getstate__() | {"_buffers": buffers}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            _LazyWeight(self)._refuse_write()
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        """`x @ weight.T + bias`, computed in the layer's dtype and returned in that of `x`, or of autocast."""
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
        """Call the kernel by the cheapest route that works: under `torch.compile`, under autograd, or directly."""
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
        registry().backend(converted.device.type)  # raises if there is none
        return converted.device, converted.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        """What `.to()`, `.cuda()` and `.half()` call. Another device or dtype may need another kernel."""
        device, dtype = self.destination(fn)
        if (device, dtype) != (self.device, self.dtype):
            bias = None if self.bias is None else fn(self.bias.data).to(dtype)
            self._set_weight(self.quantized_weight(), bias, device, dtype)
            if bias is not None:
                self.bias = nn.Parameter(bias, self.bias.requires_grad)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Write the `QuantizedWeight`'s tensors, so that a state dict does not depend on the kernel."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self.quantized_weight().tensors().items():
            destination[prefix + name] = tensor

    def _weight_keys(self) -> list[str]:
        """The names of the weight's tensors in a state dict."""
        names = ["codes", "scales"]
        if self.spec.has_zeros:
            names.append("zeros")
        if "order" in self.packed:
            names.append("order")
        return names

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if prefix + "weight" in state_dict:  # with `strict=False`, as PEFT loads, it would be silently dropped
            error_msgs.append(f"{self.name} is quantized, and cannot take a dense weight")
        names = self._weight_keys()
        loaded = {name: state_dict[prefix + name].clone() for name in names if prefix + name in state_dict}
        missing_keys.extend(prefix + name for name in names if name not in loaded)
        others = {key: tensor for key, tensor in state_dict.items() if key.removeprefix(prefix) not in names}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        if not loaded:
            return
        try:
            current = self.quantized_weight().to("cpu")
            weight = replace(current, extras={}, **loaded).to("cpu")
            self._set_weight(weight, self.bias, self.device, self.dtype)
        except ValueError as error:
            error_msgs.append(f"{self.name}: {error}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.spec.bits}, kernel={self.choice.kernel.name}"


class _LazyWeight(Tensor):
    """A layer's dense weight, dequantized only when an operation reads it. A write would be lost, so it raises."""

    layer: QuantizedLinear

    def __new__(cls, layer: QuantizedLinear) -> "_LazyWeight":
        shape = (layer.out_features, layer.in_features)
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.dtype, device=layer.device)
        lazy.layer = layer
        return lazy

    def _refuse_write(self, _value: object = None) -> NoReturn:
        raise QBackendError(f"The weight of {self.layer.name!r} is quantized, and cannot be changed in place.")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        self._refuse_write()

    data = property(fget=lambda self: self, fset=_refuse_write)
    # Sends every operation straight to `__torch_dispatch__`, whose results then stay plain tensors.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _dequantize(self) -> Tensor:
        layer = self.layer
        dense = functional.to_dense(layer.choice.kernel, layer.packed, layer.spec, self.dtype)
        return dense.to(self.device).contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        for position, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                written = args[position] if position < len(args) else kwargs.get(parameter.name)
                tree_map_only(cls, cls._refuse_write, written)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].layer)
        dense_args, dense_kwargs = tree_map_only(cls, cls._dequantize, (args, kwargs))
        return func(*dense_args, **dense_kwargs)
