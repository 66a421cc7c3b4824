"""Checks a whole model: tokens pass through it, and its blocks compute what the reference does."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qbackend.checks.tolerances import limits, tolerance
from qbackend.core.weights import QuantizedWeight, round_inputs
from qbackend.errors import ConsistencyError, OptionError, first_line
from qbackend.nn.experts import outside_experts
from qbackend.nn.inputs import run_inputs
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.private_copy import fp8_input_layers, map_tensors, private_copy
from qbackend.nn.tree import block_lists, convert_tensors, linear_layers, quantized_layers, routers, shallow_copy
from qbackend.utils.dtypes import dtype_name

PROBE_SHAPE = (2, 12)  # sequences and tokens


class NeedsOtherInputsError(OptionError):
    """A model cannot be traced, because it turns token ids down before its first block: it also wants an image, say."""


def first_tensor(values: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_floating_point())


def token_errors(actual: Tensor, expected: Tensor, given: Tensor | None = None) -> Tensor:
    """Each token's error, as a share of the larger of its expected length and its length as `given`."""
    actual, expected = actual.cpu().double().reshape(expected.shape), expected.cpu().double()
    size = expected.norm(dim=-1)
    if given is not None and given.shape == expected.shape:
        size = size.maximum(given.cpu().double().norm(dim=-1))
    return ((actual - expected).norm(dim=-1) / size.clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)


def worst_token_error(actual: Tensor, expected: Tensor, given: Tensor | None = None) -> float:
    """The worst token's error, as a share of the larger of its expected length and its length as `given`."""
    return token_errors(actual, expected, given).max().item()


def follow_input(theirs: Tensor, limit: float, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    """A pre-hook that gives a layer another run's input, for each token at which the two agree within `limit`.

    Rounding can tip an activation to the next FP8 value, which is no fault, but moves it far more than rounding.
    """
    (ours,) = args
    if ours.shape != theirs.shape:
        return ours
    follows = token_errors(theirs, ours) <= limit
    return theirs.to(ours).where(follows[..., None].to(ours.device), ours)


class _ReferenceLinear(nn.Module):
    """A quantized layer as a plain matmul with its dequantized weight, on the CPU."""

    def __init__(self, layer: QuantizedLinear, dtype: torch.dtype) -> None:
        super().__init__()
        self._layer = (layer,)  # in a tuple, so that it is no child
        self.bias = layer.bias
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.dtype = dtype

    @cached_property
    def quantized(self) -> QuantizedWeight:
        return self._layer[0].quantized_weight().to("cpu")  # only on use, since most experts have none

    @property
    def weight(self) -> Tensor:
        return self.quantized.decode().to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_empty((*x.shape[:-1], self.out_features))
        spec = self.quantized.spec
        if spec.fp8_inputs:
            x = round_inputs(x).to(x.dtype)
        parts = []
        for run in spec.row_runs(x.device):
            # Rounded to the dtype, but summed in float32: most CPUs multiply 16-bit matrices very slowly.
            weight = self.quantized.decode(run).to(x.dtype).float()
            parts.append(F.linear(x.float(), weight))
        output = torch.cat(parts, dim=-1)
        return (output if self.bias is None else output + self.bias).to(x.dtype)


@dataclass
class BlockCall:
    name: str
    block: nn.Module  # the copy that ran, over the model's own tensors
    arguments: tuple[Any, Any]
    output: Tensor
    dtype: torch.dtype  # the compute dtype; a model may keep the stream between its blocks wider
    routes: dict[str, Any]  # what each router gave
    layer_inputs: dict[str, Tensor] = field(default_factory=dict)  # of the layers that round theirs to FP8

    @property
    def given(self) -> Tensor:
        return first_tensor(self.arguments)

    def reference(self, dtype: torch.dtype) -> Tensor:
        """The block's output on the CPU, from dequantized weights, where `dtype` replaces the compute dtype."""

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", dtype if tensor.dtype == self.dtype else None, copy=True)

        clone = shallow_copy(
            self.block, lambda x: _ReferenceLinear(x, dtype) if isinstance(x, QuantizedLinear) else None
        )
        convert_tensors(clone, lambda _, tensor: convert(tensor), set())
        # Rounding can tip a router to another expert, which is no fault, but moves a token far more than rounding.
        for name, route in map_tensors(convert, self.routes).items():
            clone.get_submodule(name).register_forward_hook(lambda *_, route=route: route)
        for name, x in self.layer_inputs.items():
            clone.get_submodule(name).register_forward_pre_hook(
                partial(follow_input, x, tolerance("block", self.dtype))
            )
        args, kwargs = map_tensors(convert, self.arguments)
        return first_tensor(clone(*args, **kwargs))

    def judge(self, output: Tensor, who: str) -> float:
        exact, dtype = self.reference(torch.float32), self.dtype
        error, limit = worst_token_error(output, exact, self.given), tolerance("block", dtype)
        if error > limit:
            # Some blocks magnify rounding. The reference in the same dtype shows by how much.
            limit = max(
                limit, limits()["rounding_multiple"] * worst_token_error(self.reference(dtype), exact, self.given)
            )
        if error > limit:
            raise ConsistencyError(
                f"{who} {self.name!r} on {output.device} is off by {error:.3g} from the CPU reference, "
                f"and the limit is {limit:.3g}."
            )
        return error


@dataclass
class BlockTrace:
    tokens: Tensor
    stacks: list[list[BlockCall]]
    output: Tensor

    def calls(self) -> list[BlockCall]:
        return [call for stack in self.stacks for call in stack]


def token_embedding(model: Any) -> Tensor:
    """The table that the model looks token ids up in."""
    weight = getattr(model.get_input_embeddings(), "weight", None)
    if weight is None:
        raise NeedsOtherInputsError(f"{type(model).__name__} has no single table of token embeddings.")
    return weight


def compute_dtype(model: Any) -> torch.dtype:
    """The dtype of the quantized layers, or else of the first linear one. Some models keep their embeddings wider."""
    layers = quantized_layers(model) or linear_layers(model)
    return next(iter(layers.values())).weight.dtype if layers else token_embedding(model).dtype


def probe_tokens(model: Any) -> Tensor:
    """Seeded random tokens, between the special ones that start and end a text."""
    vocabulary = len(token_embedding(model))
    tokens = torch.randint(vocabulary, PROBE_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
    # A classifier looks for the end of each text, and the first token draws the largest activations.
    for place, name in ((0, "bos_token_id"), (-1, "eos_token_id")):
        special = getattr(model.config, name, None)
        if isinstance(special, int) and 0 <= special < vocabulary:
            tokens[:, place] = special
    if getattr(model.config, "pad_token_id", None) is None and not hasattr(model, "generate"):
        return tokens[:1]  # a decoder's classifier refuses a batch then
    return tokens


def _record(name: str, block: nn.Module, dtype: torch.dtype, calls: list[BlockCall], hooks: ExitStack) -> None:
    """Add each call of the block to `calls`, until `hooks` closes."""
    given: list[Any] = []
    routes: dict[str, Any] = {}
    layer_inputs: dict[str, Tensor] = {}

    def note_route(path: str, _: nn.Module, __: Any, output: Any) -> None:
        routes[path] = map_tensors(Tensor.clone, output)

    def note_input(path: str, _: nn.Module, args: tuple[Tensor]) -> None:
        layer_inputs[path] = args[0].clone()

    def before(_: nn.Module, *arguments: Any) -> None:
        given.append(map_tensors(Tensor.clone, arguments))  # blocks write into their inputs, and into caches

    def after(_: nn.Module, __: Any, output: Any) -> None:
        result = first_tensor(output).clone()
        calls.append(BlockCall(name, block, given.pop(), result, dtype, dict(routes), dict(layer_inputs)))

    hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
    hooks.enter_context(block.register_forward_hook(after, prepend=True))
    for path, router in routers(block).items():
        hooks.enter_context(router.register_forward_hook(partial(note_route, path)))
    for path, layer in fp8_input_layers(block).items():
        hooks.enter_context(layer.register_forward_pre_hook(partial(note_input, path)))


def trace_blocks(
    model: Any, tokens: Tensor | None = None, prepare: Callable[[nn.Module], None] | None = None
) -> BlockTrace:
    """Run tokens through a private copy of the modules, and keep what each block was given and gave.

    `prepare` may add hooks to the copy. Other threads can go on calling the model meanwhile.
    """
    device = token_embedding(model).device
    tokens = (probe_tokens(model) if tokens is None else tokens).to(device)
    dtype = compute_dtype(model)
    clone = private_copy(model)
    if prepare:
        prepare(clone)
    stacks: list[list[BlockCall]] = []
    entered: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad():
        for stack in block_lists(clone):
            stacks.append([])
            for name, block in stack.items():
                hooks.enter_context(block.register_forward_pre_hook(lambda module, _: entered.append(module)))
                _record(name, block, dtype, stacks[-1], hooks)
        try:
            output = run_inputs(clone, {"input_ids": tokens})
        except (AttributeError, TypeError, ValueError) as error:
            if entered or not stacks:
                raise
            raise NeedsOtherInputsError(
                f"{type(model).__name__} does not run on token ids alone: {first_line(error)}"
            ) from error
    return BlockTrace(tokens, stacks, first_tensor(output))


def _is_constant(trace: BlockTrace) -> bool:
    """Whether the model gives every token the same output, or every entry of its vocabulary the same score."""
    if trace.output.ndim != 3:  # one result for each text, from a head that may be untrained
        return False
    rows = trace.output.flatten(0, 1)
    ignores_tokens = len(rows) > 1 and bool((rows == rows[:1]).all())
    is_flat = rows.shape[1] > 1 and bool((rows == rows[:, :1]).all())
    return ignores_tokens or is_flat


def check_range(trace: BlockTrace) -> float:
    """The largest activation that passed between blocks. Raises unless all are finite and the output varies."""
    outputs = [*((f"block {call.name!r}", call.output) for call in trace.calls()), ("the model", trace.output)]
    for name, output in outputs:
        if not output.isfinite().all():
            hint = " The model overflows float16: use bfloat16 or float32." if output.dtype == torch.float16 else ""
            raise ConsistencyError(
                f"The output of {name} on {output.device} is not finite in {dtype_name(output.dtype)}.{hint}"
            )
    if _is_constant(trace):
        raise ConsistencyError(
            f"The model's output on {trace.output.device} is constant, whatever its input. "
            "Its weights may be damaged, as by a download that stopped part way."
        )
    return max(output.abs().max().item() for _, output in outputs)


def _chosen_calls(stack: list[BlockCall]) -> list[BlockCall]:
    """A stack's first and last block on each device, and the first there of each other kind."""
    devices = [None, *(call.output.device for call in stack), None]
    kinds = set()
    chosen = []
    for before, device, after, call in zip(devices, devices[1:], devices[2:], stack, strict=False):
        kind = (device, *map(type, outside_experts(call.block)))
        if before != device or after != device or kind not in kinds:
            chosen.append(call)
        kinds.add(kind)
    return chosen


def check_blocks(
    trace: BlockTrace, every_block: bool, whole: Callable[[str, nn.Module], nn.Module] | None = None
) -> dict[str, float]:
    """Each stack's first and last block on each device and one of each kind, or all, against the CPU reference.

    `whole` gives the block of which this process holds a share.
    """
    errors = {}
    for stack in trace.stacks:
        for call in stack if every_block else _chosen_calls(stack):
            judged = replace(call, block=whole(call.name, call.block)) if whole else call
            errors[call.name] = judged.judge(call.output, "Block")
    return errors
