"""`QuantizedStack`, the module that holds one projection (gate, up or down) of all a layer's experts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qbackend.core.kernel import Kernel, Packed, Stack
from qbackend.core.registry import registry
from qbackend.core.stacks import ExpertWeights, WeightStack, group_alike, likeness, on_host
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.core.widening import extras_for_narrowing, narrow, spec_of_scales, widen
from qbackend.nn import functional, stack_op, stack_parts
from qbackend.nn.layer import QuantizedLayer
from qbackend.nn.selection import Choice, KernelSelector, Measurement
from qbackend.nn.stack_parts import DensePart, Part, QuantizedPart


class QuantizedStack(QuantizedLayer):
    """The weights of one projection of all a layer's experts, with a first axis over the experts.

    `spec` is that of one expert, and `out_features` counts the outputs of all that are quantized. Where the experts
    differ, `spec` and `choice` are those of the first that is quantized, and a stack with none has neither.

    Attributes:
        shape: The number of experts, and each one's `out_features` and `in_features`.
        num_cached: None if the experts are on `device`. Otherwise they are in host memory, in the layout of the
            device's kernel, and the fused step caches so many there. `forward` copies over the ones that it needs.
    """

    def __init__(
        self,
        name: str,
        weights: ExpertWeights,
        device: torch.device,
        dtype: torch.dtype,
        checker: KernelSelector,
        num_cached: int | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.checker = checker
        self._set_weights(weights, device, dtype, num_cached)

    @torch.inference_mode(False)
    def _set_weights(
        self, weights: ExpertWeights, device: torch.device, dtype: torch.dtype, num_cached: int | None
    ) -> None:
        """Select kernels for the weights, and keep those kernels' tensors as the stack's only buffers."""
        parts: list[Part] = []
        choices = []
        extras: list[Mapping[str, Tensor]] = []
        stored_specs: list[WeightSpec] = []
        for experts, alike in group_alike(weights).items():
            if isinstance(alike, Tensor):
                parts.append(DensePart(experts, alike.detach().to(device, dtype)))
                extras.append({})
                continue
            alike.validate()
            choice, packed_parts = self.checker.select_stack_kernel(self.name, alike, device, dtype)
            choices.append(choice)
            kept = extras_for_narrowing(alike, choice.spec)
            for part in packed_parts:
                indices = list(part.experts)
                orders = {} if alike.order is None else {"order": alike.order[indices].to(device)}
                stack = replace(part.stack, packed={**part.stack.packed, **orders})
                parts.append(replace(part, experts=tuple(experts[index] for index in indices), stack=stack))
                extras.append({name: tensor[indices] for name, tensor in kept.items()})
                stored_specs.append(alike.spec)
        self.device = device
        self.dtype = dtype
        self._extras = extras
        self._stored_specs = stored_specs  # of the quantized parts
        self.num_cached = num_cached
        self._hold(parts, choices)
        self._pin()

    @torch.inference_mode(False)
    def _pin(self) -> None:
        if self.num_cached is not None:
            backend = registry().backend(self.device.type)
            self._buffers.update({name: backend.pin(x.contiguous(), self.device) for name, x in self.packed.items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pin()  # a copy's tensors are in ordinary memory

    def _hold(self, parts: list[Part], choices: list[Choice]) -> None:
        self._op_key = stack_op.encode_op_key(parts)
        self._buffers.clear()
        for number, part in enumerate(parts):
            suffix = f"_{number}" if number else ""
            for name, tensor in stack_op.part_tensors(part).items():
                self.register_buffer(name + suffix, tensor, persistent=False)

        rows, self.in_features = stack_parts.weight_shape(parts[0])
        self.shape = (sum(len(part.experts) for part in parts), rows, self.in_features)
        quantized = [part for part in parts if isinstance(part, QuantizedPart)]
        self.out_features = rows * sum(len(part.experts) for part in quantized)
        if quantized:
            self.spec = quantized[0].stack.spec
            self.stored_spec = self._stored_specs[0]
            measurement = Measurement.overall([choice.measurement for choice in choices])
            self.choice = replace(choices[0], measurement=measurement)

    @property
    def packed(self) -> Packed:
        """The tensors of all the parts."""
        return self._buffers  # type: ignore[return-value]  # none is None

    @property
    def parts(self) -> list[Part]:
        """The experts, in groups that are held alike."""
        return stack_op.decode_parts(list(self.packed.values()), self._op_key)

    def as_kernel_stack(self) -> Stack | None:
        """The weights for a kernel's grouped matmul, or None if the experts run one after another."""
        part, *others = self.parts
        if others or isinstance(part, DensePart) or not part.is_grouped:
            return None
        is_packed_on_host = registry().backend(self.device.type).work_device(self.device) != self.device
        waits_for_host = type(part.stack.kernel).multiply_groups is Kernel.multiply_groups
        return None if is_packed_on_host and waits_for_host else part.stack

    def weights(self) -> ExpertWeights:
        """Every expert's weight, unpacked from the kernels' layouts. Those in host memory stay there."""
        weights = self._unpacked([stack_parts.on_device(part, self.device) for part in self.parts])
        return weights if self.num_cached is None else on_host(weights)

    def _unpacked(self, parts: list[Part]) -> ExpertWeights:
        by_expert: dict[int, QuantizedWeight | Tensor] = {}
        stored_specs = iter(self._stored_specs)
        for part, extras in zip(parts, self._extras, strict=True):
            if isinstance(part, DensePart):
                by_expert.update(zip(part.experts, part.weight, strict=True))
                continue
            alike = narrow(replace(stack_parts.unpack(part), extras=extras), next(stored_specs))
            if len(parts) == 1:
                return alike
            by_expert.update(zip(part.experts, alike, strict=True))
        return [by_expert[expert] for expert in sorted(by_expert)]

    def expert_weight(self, expert: int) -> QuantizedWeight | Tensor:
        """One expert's weight as its kernel holds it, without `extras`."""
        part = next(part for part in self.parts if expert in part.experts)
        index = part.experts.index(expert)
        alone = stack_parts.with_tensors(part, lambda tensor: tensor[index : index + 1].to(self.device))
        if isinstance(alone, DensePart):
            return alone.weight[0]
        return functional.restore(*stack_parts.single(alone.stack, 0))

    def dequantize(self) -> Tensor:
        """All the weights, as `[experts, out_features, in_features]` in the stack's dtype."""
        dense = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for part in self.parts:
            for experts, weights in stack_parts.dense_runs(stack_parts.on_device(part, self.device), self.dtype):
                dense[list(experts)] = weights.to(self.device)
        return dense

    def forward(self, x: Tensor, groups: Tensor) -> Tensor:
        """Multiply each row of a `[num_tokens, in_features]` input by the weight of the expert that `groups` gives.

        The indices must be in range. The result has the dtype of `x`, or of autocast.
        """
        output_dtype = self._output_dtype(x)
        needs_operator = torch.compiler.is_compiling() or (torch.is_grad_enabled() and x.requires_grad)
        matmul = stack_op.operator if needs_operator else stack_op.multiply
        return matmul(x.to(self.dtype), groups, list(self.packed.values()), self._op_key).to(output_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedStack":
        """What `.to()`, `.cuda()` and `.half()` call. Another device or dtype may need another kernel."""
        device, dtype = self.destination(fn)
        if (device, dtype) != (self.device, self.dtype):
            self._set_weights(self.weights(), device, dtype, self.num_cached if device == self.device else None)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Write the weights' own tensors, so that a state dict does not depend on the kernel.

        They are stacked, as `codes`, unless the experts differ. Then each has its own, as `3.codes`.
        """
        weights = _stacked_if_alike(self.weights())
        tensors = weights.tensors() if isinstance(weights, WeightStack) else _tensors_by_expert(weights)
        destination.update({prefix + name: tensor for name, tensor in tensors.items()})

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
        """Take tensors in either form that `_save_to_state_dict` writes."""
        given = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        weights = _in_given_forms(_stacked_if_alike(self.weights()), given)
        is_stacked = isinstance(weights, WeightStack) and not any("." in name for name in given)
        current = weights.tensors() if isinstance(weights, WeightStack) and is_stacked else _tensors_by_expert(weights)
        missing_keys.extend(prefix + name for name in current if name not in given)
        unexpected_keys.extend(prefix + name for name in given if name not in current)
        if any(name.endswith("weight") and name not in current for name in given):
            error_msgs.append(f"{self.name} is quantized, and cannot take a dense weight")
        if not given.keys() & current.keys():
            return
        tensors = {name: given.get(name, tensor).to("cpu", copy=True) for name, tensor in current.items()}
        try:
            for name, tensor in tensors.items():
                if tensor.shape != current[name].shape:
                    raise ValueError(f"{name} must be {list(current[name].shape)}, not {list(tensor.shape)}")
            self._set_weights(_with_tensors(weights, tensors, is_stacked), self.device, self.dtype, self.num_cached)
        except ValueError as error:
            error_msgs.append(f"{self.name}: {error}")

    def extra_repr(self) -> str:
        count, rows, columns = self.shape
        encoding = f", bits={self.spec.bits}, kernel={self.choice.kernel.name}" if self.out_features else ""
        return f"experts={count}, in_features={columns}, out_features={rows}{encoding}"


def _stacked_if_alike(weights: ExpertWeights) -> ExpertWeights:
    if isinstance(weights, WeightStack):
        return weights
    quantized = [replace(weight, extras={}) for weight in weights if isinstance(weight, QuantizedWeight)]
    is_alike = len(quantized) == len(weights) and len(set(map(likeness, quantized))) == 1
    return WeightStack.of(quantized) if is_alike else weights


def _in_given_forms(weights: ExpertWeights, given: Mapping[str, Tensor]) -> ExpertWeights:
    """The weights in the forms in which a state dict holds them."""
    if isinstance(weights, WeightStack):
        return widen(weights, spec_of_scales(weights.spec, given.get("scales", given.get("0.scales"))))
    return [
        weight
        if isinstance(weight, Tensor)
        else widen(weight, spec_of_scales(weight.spec, given.get(f"{expert}.scales")))
        for expert, weight in enumerate(weights)
    ]


def _tensors_by_expert(weights: ExpertWeights) -> dict[str, Tensor]:
    tensors = {}
    for expert, weight in enumerate(weights):
        own = {"weight": weight} if isinstance(weight, Tensor) else weight.tensors()
        tensors.update({f"{expert}.{name}": tensor for name, tensor in own.items()})
    return tensors


def _with_tensors(weights: ExpertWeights, tensors: dict[str, Tensor], is_stacked: bool) -> ExpertWeights:
    """Weights of the same specs, made of a state dict's tensors."""
    if isinstance(weights, WeightStack) and is_stacked:
        return WeightStack(weights.spec, extras={}, **tensors)
    replaced: list[QuantizedWeight | Tensor] = []
    for expert, weight in enumerate(weights):
        if isinstance(weight, Tensor):
            replaced.append(tensors[f"{expert}.weight"])
        else:
            own = {name: tensors[f"{expert}.{name}"] for name in weight.tensors()}
            replaced.append(QuantizedWeight(weight.spec, extras={}, **own))
    return replaced
