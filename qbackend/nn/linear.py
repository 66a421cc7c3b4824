"""`QuantizedLinear`, the module that takes the place of `nn.Linear` in a loaded model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qbackend.core.dequantizing import DequantizingKernel
from qbackend.core.kernel import Packed
from qbackend.core.weights import QuantizedWeight
from qbackend.core.widening import extras_for_narrowing, narrow, spec_of_scales, widen
from qbackend.errors import OptionError
from qbackend.nn import custom_op, functional
from qbackend.nn.layer import QuantizedLayer
from qbackend.nn.lazy import LazyWeight
from qbackend.nn.selection import KernelSelector


class QuantizedLinear(QuantizedLayer, nn.Linear):
    """A linear layer whose weight is quantized. `QuantizedLayer` describes its attributes."""

    replaces_conv1d = False  # GPT-2's layer, whose dense weight is transposed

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
        self.spec = self.choice.spec
        self.stored_spec = weight.spec
        self.extras = extras_for_narrowing(weight, self.spec)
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
        held = functional.restore(self.choice.kernel, self.packed, self.spec)
        return narrow(replace(held, extras=self.extras), self.stored_spec)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A read-only dense weight. Its shape, dtype and device cost nothing, and any other use dequantizes it."""
        return self._lazy_weight()

    def _lazy_weight(self) -> LazyWeight:
        return LazyWeight(self, (self.out_features, self.in_features), self.dtype, self.device)

    def dequantize(self) -> Tensor:
        """The dense weight in the layer's dtype, on its device or on the backend's work device."""
        return functional.to_dense(self.choice.kernel, self.packed, self.spec, self.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._lazy_weight().refuse_write()
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        """`x @ weight.T + bias`, computed in the layer's dtype and returned in that of `x`, or of autocast."""
        output_dtype = self._output_dtype(x)
        if x.dtype == self.dtype == output_dtype:
            return self._matmul(x)
        return self._matmul(x.to(self.dtype)).to(output_dtype)

    def _matmul(self, x: Tensor) -> Tensor:
        """Call the kernel by the cheapest route that works: under `torch.compile`, under autograd, or directly."""
        bias = self._checked_bias()
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
        if torch.compiler.is_compiling() and (needs_gradient or not self._is_traceable):
            return custom_op.operator(x, bias, list(self.buffers(recurse=False)), self._op_key)
        if needs_gradient:
            return custom_op.EagerMatmul.apply(x, bias, list(self.packed.values()), self._op_key)
        return functional.multiply(self.choice.kernel, self.packed, self.spec, x, bias)

    @property
    def _is_traceable(self) -> bool:
        """Whether a compiler should see the kernel's own operations. On a CPU they come in too many slices."""
        return isinstance(self.choice.kernel, DequantizingKernel) and self.device.type != "cpu"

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
        spec = spec_of_scales(self.stored_spec, state_dict.get(prefix + "scales"))
        names = [*spec.layouts(), "order"] if "order" in self.packed else list(spec.layouts())
        loaded = {name: state_dict[prefix + name].clone() for name in names if prefix + name in state_dict}
        missing_keys.extend(prefix + name for name in names if name not in loaded)
        others = {key: tensor for key, tensor in state_dict.items() if key.removeprefix(prefix) not in names}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        if not loaded:
            return
        try:
            current = widen(self.quantized_weight().to("cpu"), spec)
            weight = replace(current, extras={}, **loaded).to("cpu")
            self._set_weight(weight, self.bias, self.device, self.dtype)
        except ValueError as error:
            error_msgs.append(f"{self.name}: {error}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.spec.bits}, kernel={self.choice.kernel.name}"


def linear_from_weight(weight: Tensor) -> nn.Linear:
    """A frozen linear layer with no bias, whose weight shares this tensor's memory."""
    out_features, in_features = weight.shape
    with torch.device("meta"):
        layer = nn.Linear(in_features, out_features, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
