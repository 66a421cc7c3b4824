"""A stack of experts in a kernel's layout: packing it, unpacking it, and multiplying by it.

A stack usually has one part. It has more where its experts are not all quantized alike, or a kernel packs them to
different shapes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.kernel import Kernel, Packed, Stack, by_group
from qbackend.core.stacks import (
    WeightStack,
    can_join,
    concatenate_runs,
    expert_runs,
    joined_spec,
    layout_of,
    stack_tensors,
)
from qbackend.core.weights import WeightSpec
from qbackend.nn import functional


@dataclass(frozen=True)
class QuantizedPart:
    """Experts that one kernel holds in the same tensors."""

    experts: tuple[int, ...]  # their indices in the layer
    stack: Stack
    is_joined: bool  # whether the tensors, with their first two axes flattened, are those of one tall weight
    is_grouped: bool = True  # false if the kernel's own grouped matmul failed its check


@dataclass(frozen=True)
class DensePart:
    """Experts that are not quantized, in a stack where others are."""

    experts: tuple[int, ...]
    weight: Tensor  # [experts, out_features, in_features]


Part = QuantizedPart | DensePart
AnyPart = TypeVar("AnyPart", bound=Part)


def pack(kernel: Kernel, weights: WeightStack, device: torch.device, dtype: torch.dtype) -> list[QuantizedPart]:
    """Have a kernel repack weights that have no column order, and move the result to the device."""

    def part(experts: Sequence[int], packed: Packed, is_joined: bool) -> QuantizedPart:
        moved = {name: tensor.to(device) for name, tensor in packed.items()}
        return QuantizedPart(tuple(experts), Stack(kernel, moved, weights.spec), is_joined)

    try:
        runs = (_pack_joined(kernel, weights, run, device, dtype) for run in expert_runs(weights.spec, len(weights)))
        return [part(range(len(weights)), concatenate_runs(runs, len(weights)), is_joined=True)]
    except _NotJoinableError:
        pass
    by_layout: dict[object, dict[int, Packed]] = defaultdict(dict)
    for expert, weight in enumerate(weights):
        packed = kernel.prepare(weight)
        by_layout[layout_of(packed)][expert] = packed
    return [part(list(alike), stack_tensors(list(alike.values())), is_joined=False) for alike in by_layout.values()]


class _NotJoinableError(Exception):
    """A kernel must pack these weights one at a time."""


def _pack_joined(kernel: Kernel, weights: WeightStack, run: slice, device: torch.device, dtype: torch.dtype) -> Packed:
    """Pack a run of weights as one tall weight, which most layouts allow: they go down the rows a tile at a time.

    Kernels do not say whether theirs does, so the first and last weights are also packed alone, and must be the same.
    """
    spec = weights.spec
    count = run.stop - run.start
    # Where blocks wrap, a layout may keep the next block's scale beside a row.
    if spec.wraps or not can_join(spec) or kernel.refusal(joined_spec(spec, count), device, dtype):
        raise _NotJoinableError
    joined = kernel.prepare(weights.joined(run))
    if any(tensor.ndim == 0 or len(tensor) % count for tensor in joined.values()):
        raise _NotJoinableError
    packed = {name: tensor.unflatten(0, (count, -1)) for name, tensor in joined.items()}
    for index in {0, count - 1}:
        alone = kernel.prepare(weights[run.start + index])
        together = {name: tensor[index] for name, tensor in packed.items()}
        if layout_of(alone) != layout_of(together):
            raise _NotJoinableError
        if not all(torch.equal(_as_bytes(alone[name]), _as_bytes(together[name])) for name in alone):
            raise _NotJoinableError
    return packed


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


def _joined_run(stack: Stack, run: slice) -> tuple[Kernel, Packed, WeightSpec]:
    """A run of a joined part's experts as one packed weight, without their column orders."""
    packed = {name: tensor[run].flatten(0, 1) for name, tensor in stack.packed.items() if name != "order"}
    return stack.kernel, packed, joined_spec(stack.spec, run.stop - run.start)


def single(stack: Stack, index: int) -> tuple[Kernel, Packed, WeightSpec]:
    """One expert of a stack as a packed weight."""
    return stack.kernel, {name: tensor[index] for name, tensor in stack.packed.items()}, stack.spec


def with_tensors(part: AnyPart, convert: Callable[[Tensor], Tensor]) -> AnyPart:
    """The same part, over `convert` of each of its tensors."""
    if isinstance(part, DensePart):
        return replace(part, weight=convert(part.weight))
    packed = {name: convert(tensor) for name, tensor in part.stack.packed.items()}
    return replace(part, stack=replace(part.stack, packed=packed))


def on_device(part: AnyPart, device: torch.device, indices: Tensor | None = None) -> AnyPart:
    """A part that may be in host memory, on the device that runs it. Given `indices`, only those experts are copied."""
    if indices is None:
        return with_tensors(part, lambda tensor: tensor.to(device))
    chosen = indices.cpu().unique().tolist()

    def copy_chosen(tensor: Tensor) -> Tensor:
        moved = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        for index in chosen:
            moved[index].copy_(tensor[index], non_blocking=True)
        return moved

    return with_tensors(part, copy_chosen)


def _device_of(part: Part) -> torch.device:
    return part.weight.device if isinstance(part, DensePart) else next(iter(part.stack.packed.values())).device


def unpack(part: QuantizedPart) -> WeightStack:
    """Undo `pack`. The weights are on the backend's work device, with their column orders."""
    stack = replace(part.stack, packed=functional.on_work_device(part.stack.packed))
    if not part.is_joined:
        return WeightStack.of([functional.restore(*single(stack, index)) for index in range(stack.count)])
    runs = (functional.restore(*_joined_run(stack, run)) for run in expert_runs(stack.spec, stack.count))
    return replace(WeightStack.from_joined(stack.spec, runs, stack.count), order=stack.packed.get("order"))


def dense_runs(part: Part, dtype: torch.dtype) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """A few experts at a time: their indices, and their `[experts, out_features, in_features]` dense weights."""
    if isinstance(part, DensePart):
        yield part.experts, part.weight.to(dtype)
        return
    stack = part.stack
    if part.is_joined and "order" not in stack.packed:
        for run in expert_runs(stack.spec, stack.count):
            dense = functional.to_dense(*_joined_run(stack, run), dtype)
            yield part.experts[run], dense.unflatten(0, (-1, stack.spec.rows))
        return
    for index, expert in enumerate(part.experts):
        yield (expert,), functional.to_dense(*single(stack, index), dtype)[None]


def weight_shape(part: Part) -> tuple[int, int]:
    """One expert's `out_features` and `in_features`."""
    if isinstance(part, DensePart):
        return part.weight.shape[1], part.weight.shape[2]
    return part.stack.spec.rows, part.stack.spec.columns


def multiply(parts: Sequence[Part], x: Tensor, groups: Tensor) -> Tensor:
    """Multiply each row of a `[num_tokens, in_features]` input by the weight of the expert that `groups` gives."""
    if len(parts) == 1:
        return multiply_part(parts[0], x, groups)
    out = x.new_empty((len(x), weight_shape(parts[0])[0]))
    experts = groups.cpu()
    for part in parts:
        rows, indices = (experts[:, None] == experts.new_tensor(part.experts)).nonzero().to(x.device).unbind(1)
        out[rows] = multiply_part(part, x[rows], indices)
    return out


def multiply_part(part: Part, x: Tensor, indices: Tensor) -> Tensor:
    """As `multiply`, where `indices` count the part's own experts."""
    if _device_of(part) != x.device:
        part = on_device(part, x.device, indices)
    if isinstance(part, DensePart):
        return multiply_dense(part.weight, x, indices)
    return functional.multiply_groups(part.stack, x, indices, one_by_one=not part.is_grouped)


def multiply_dense(weight: Tensor, x: Tensor, groups: Tensor) -> Tensor:
    """As `multiply`, for a dense `[experts, out_features, in_features]` weight."""
    if torch.compiler.is_compiling():  # a loop over the chosen experts would break the graph
        return torch.bmm(weight[groups], x[:, :, None])[:, :, 0]
    weights = weight.unbind()  # at once, since each index would get a gradient as large as the stack
    return by_group(lambda expert, rows: F.linear(rows, weights[expert]), x, groups, weight.shape[1])


def input_gradient(parts: Sequence[Part], gradient: Tensor, groups: Tensor) -> Tensor:
    """The gradient of `multiply`'s input, given that of its output."""
    num_experts = sum(len(part.experts) for part in parts)
    order = groups.argsort(stable=True)
    by_expert = list(gradient[order].split(groups.bincount(minlength=num_experts).tolist()))
    for part in parts:
        for experts, weights in dense_runs(on_device(part, gradient.device), gradient.dtype):
            for expert, weight in zip(experts, weights.to(gradient.device), strict=True):
                by_expert[expert] = by_expert[expert] @ weight
    return torch.cat(by_expert)[order.argsort()].to(gradient.dtype)
