"""Checks a whole model: tokens pass through it, and its blocks compute what the reference does."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qbackend.checks.near_ties import follow_input, pin_routes
from qbackend.checks.tolerances import coarsest, limits, tolerance, worst_token_error
from qbackend.core.kernel import by_group
from qbackend.core.weights import QuantizedWeight, round_inputs
from qbackend.errors import ConsistencyError, OptionError, first_line
from qbackend.nn.inputs import run_inputs
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.private_copy import fp8_input_layers, map_tensors, private_copy
from qbackend.nn.stack import QuantizedStack
from qbackend.nn.state import state_of
from qbackend.nn.tree import block_lists, convert_tensors, linear_layers, quantized_layers, routers, shallow_copy
from qbackend.utils.dtypes import dtype_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PROBE_SHAPE = (2, 12)  # sequences and tokens


class NeedsOtherInputsError(OptionError):
    """A model cannot be traced, because it turns token ids down before its first block: it also wants an image, say."""


def first_tensor(values: object) -> Tensor:
    """The first floating-point tensor in nested arguments or outputs: the hidden states, or the logits."""
    return next(leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_floating_point())


def _reference_matmul(weight: QuantizedWeight | Tensor, x: Tensor) -> Tensor:
    """`x @ weight.T` in float32, with the weight rounded to the dtype of `x`: most CPUs are very slow in 16 bits."""
    if isinstance(weight, Tensor):
        return F.linear(x.float(), weight.float())
    if weight.spec.fp8_inputs:
        x = round_inputs(x).to(x.dtype)
    chunks = [F.linear(x.float(), weight.decode(rows).to(x.dtype).float()) for rows in weight.spec.row_runs(x.device)]
    return torch.cat(chunks, dim=-1)


class _ReferenceStack(nn.Module):
    """A stack of experts as plain matmuls on the CPU. Only the experts that get a token are dequantized."""

    def __init__(self, stack: QuantizedStack) -> None:
        super().__init__()
        self._stack = (stack,)  # in a tuple, so that it is no child
        self.shape = stack.shape

    def forward(self, x: Tensor, groups: Tensor) -> Tensor:
        def multiply(expert: int, rows: Tensor) -> Tensor:
            return _reference_matmul(self._stack[0].expert_weight(expert).to("cpu"), rows)

        return by_group(multiply, x, groups, self.shape[1])


class _ReferenceLinear(nn.Module):
    """A quantized layer as a plain matmul with its dequantized weight, on the CPU, in a block on any device."""

    def __init__(self, layer: QuantizedLinear, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._layer = (layer,)  # in a tuple, so that it is no child
        self.bias = layer.bias
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.device = device
        self.dtype = dtype

    @cached_property
    def quantized(self) -> QuantizedWeight:
        return self._layer[0].quantized_weight().to("cpu")  # lazily, since most experts get no token

    @property
    def weight(self) -> Tensor:
        return self.quantized.decode().to(self.device, self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_empty((*x.shape[:-1], self.out_features))
        output = _reference_matmul(self.quantized, x.cpu()).to(x.device)
        if self.bias is not None:
            output = output + self.bias
        return output.to(x.dtype)


@dataclass
class BlockCall:
    """What one block was given and returned in a traced run."""

    name: str
    block: nn.Module  # the copy that ran, over the model's own tensors
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs
    output: Tensor
    dtype: torch.dtype  # the compute dtype; a model may keep the stream between its blocks wider
    routes: dict[str, Any]  # each router's output, by its name within the block
    layer_inputs: dict[str, Tensor] = field(default_factory=dict)  # of the layers that round theirs to FP8
    # Under tensor parallelism, it gathers the block of which this process holds a shard.
    gather: Callable[[str, nn.Module], nn.Module] | None = None

    @property
    def given(self) -> Tensor:
        """The hidden states that went into the block."""
        return first_tensor(self.arguments)

    def reference(self, dtype: torch.dtype) -> Tensor:
        """The block's output on the CPU, from dequantized weights, where `dtype` replaces the compute dtype.

        Some of optimum-habana's blocks run only on the card. Then only their linear layers leave it.
        """
        try:
            return self._reference_on(torch.device("cpu"), dtype)
        except RuntimeError:
            if not type(self.block).__module__.startswith("optimum.habana."):
                raise
        return self._reference_on(self.output.device, dtype)

    def _reference_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.dtype == self.dtype else None, copy=True)

        def reference_layer(module: nn.Module) -> nn.Module | None:
            if isinstance(module, QuantizedStack):
                return _ReferenceStack(module)
            return _ReferenceLinear(module, device, dtype) if isinstance(module, QuantizedLinear) else None

        clone = shallow_copy(self.block, reference_layer)
        convert_tensors(clone, lambda _, tensor: convert(tensor), set())
        pin_routes(clone, self.routes)
        limit = tolerance("block", self.dtype)
        for name, x in self.layer_inputs.items():
            clone.get_submodule(name).register_forward_pre_hook(partial(follow_input, x, limit))
        args, kwargs = map_tensors(convert, self.arguments)
        return first_tensor(clone(*args, **kwargs))

    def judge(self, output: Tensor, who: str) -> float:
        """The error of `output` against the reference. Over the limit, it raises a message that starts with `who`."""
        whole = self if self.gather is None else replace(self, block=self.gather(self.name, self.block))
        exact = whole.reference(torch.float32)
        error = worst_token_error(output, exact, self.given)
        limit = tolerance("block", precision_of(self.block, self.dtype))
        if error > limit:
            # Some blocks magnify rounding. The reference in the same dtype shows by how much.
            rounding_error = worst_token_error(whole.reference(self.dtype), exact, self.given)
            limit = max(limit, limits()["rounding_multiple"] * rounding_error)
        if error > limit:
            raise ConsistencyError(
                f"{who} {self.name!r} on {output.device} is off by {error:.3g} from the CPU reference, "
                f"and the limit is {limit:.3g}."
            )
        return error


@dataclass
class BlockTrace:
    """One run of a model: its tokens, each block's call, and its output."""

    tokens: Tensor
    block_lists: list[list[BlockCall]]  # one for each list of blocks, such as an encoder's and a decoder's
    output: Tensor

    def calls(self) -> list[BlockCall]:
        """Every block's call, in order."""
        return [call for calls in self.block_lists for call in calls]


def token_embedding(model: nn.Module) -> Tensor:
    """The table that the model looks token ids up in."""
    weight = getattr(cast("PreTrainedModel", model).get_input_embeddings(), "weight", None)
    if weight is None:
        raise NeedsOtherInputsError(f"{type(model).__name__} has no single table of token embeddings.")
    return weight


def compute_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of the quantized layers, or else of the first linear one. Some models keep their embeddings wider."""
    if quantized := quantized_layers(model):
        return next(iter(quantized.values())).dtype
    weights = (layer.weight for layer in linear_layers(model).values())
    return next((weight.dtype for weight in weights), None) or token_embedding(model).dtype


def precision_of(module: nn.Module, dtype: torch.dtype) -> torch.dtype:
    """The dtype whose tolerance applies to a module that computes in `dtype`: that, or a coarser one of its kernels."""
    return coarsest(dtype, *(layer.choice.kernel.precision for layer in quantized_layers(module).values()))


def probe_tokens(model: nn.Module) -> Tensor:
    """Seeded random tokens, between the special ones that start and end a text."""
    vocabulary = len(token_embedding(model))
    tokens = torch.randint(vocabulary, PROBE_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
    # A classifier looks for the end of each text, and the first token draws the largest activations.
    for position, name in ((0, "bos_token_id"), (-1, "eos_token_id")):
        special = getattr(model.config, name, None)
        if isinstance(special, int) and 0 <= special < vocabulary:
            tokens[:, position] = special
    if getattr(model.config, "pad_token_id", None) is None and not hasattr(model, "generate"):
        return tokens[:1]  # without a pad token, a decoder's classifier refuses a batch
    return tokens


def _record(name: str, block: nn.Module, dtype: torch.dtype, calls: list[BlockCall], hooks: ExitStack) -> None:
    """Add each call of the block to `calls`, until `hooks` closes."""
    pending_arguments = []
    routes: dict[str, object] = {}
    layer_inputs: dict[str, Tensor] = {}

    def note_route(path: str, _router: nn.Module, _args: object, output: object) -> None:
        routes[path] = map_tensors(Tensor.clone, output)

    def note_input(path: str, _layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        layer_inputs[path] = args[0].clone()

    def before(_block: nn.Module, args: object, kwargs: object) -> None:
        # Cloned, since blocks write into their inputs and into caches.
        pending_arguments.append(map_tensors(Tensor.clone, (args, kwargs)))

    def after(_block: nn.Module, _args: object, output: object) -> None:
        call = BlockCall(
            name=name,
            block=block,
            arguments=pending_arguments.pop(),
            output=first_tensor(output).clone(),
            dtype=dtype,
            routes=dict(routes),
            layer_inputs=dict(layer_inputs),
        )
        calls.append(call)

    hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
    hooks.enter_context(block.register_forward_hook(after, prepend=True))
    for path, router in routers(block).items():
        hooks.enter_context(router.register_forward_hook(partial(note_route, path)))
    for path, layer in fp8_input_layers(block).items():
        hooks.enter_context(layer.register_forward_pre_hook(partial(note_input, path)))


def trace_blocks(
    model: nn.Module, tokens: Tensor | None = None, prepare: Callable[[nn.Module], None] | None = None
) -> BlockTrace:
    """Run tokens through a private copy of the modules, and keep what each block was given and gave.

    `prepare` may add hooks to the copy. Other threads can go on calling the model meanwhile.
    """
    device = token_embedding(model).device
    if tokens is None:
        tokens = probe_tokens(model)
    tokens = tokens.to(device)
    dtype = compute_dtype(model)
    clone = private_copy(model)
    if prepare:
        prepare(clone)
    recorded: list[list[BlockCall]] = []
    entered: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad():
        for blocks in block_lists(clone):
            recorded.append([])
            for name, block in blocks.items():
                hooks.enter_context(block.register_forward_pre_hook(lambda module, _: entered.append(module)))
                _record(name, block, dtype, recorded[-1], hooks)
        try:
            output = run_inputs(clone, {"input_ids": tokens})
        except (AttributeError, TypeError, ValueError) as error:
            if entered or not recorded:
                raise
            raise NeedsOtherInputsError(
                f"{type(model).__name__} does not run on token ids alone: {first_line(error)}"
            ) from error
    if tensor_parallel := state_of(model).tensor_parallel:
        recorded = [[replace(call, gather=tensor_parallel.gather_block) for call in calls] for calls in recorded]
    return BlockTrace(tokens, recorded, first_tensor(output))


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
    outputs = [(f"block {call.name!r}", call.output) for call in trace.calls()]
    outputs.append(("the model", trace.output))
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


def _chosen_calls(calls: list[BlockCall]) -> list[BlockCall]:
    """The first and last block on each device, and the first there of each other kind."""
    devices = [call.output.device for call in calls]
    seen_kinds = set()
    chosen = []
    for index, call in enumerate(calls):
        device = devices[index]
        is_first = index == 0 or devices[index - 1] != device
        is_last = index == len(calls) - 1 or devices[index + 1] != device
        kind = (device, *map(type, call.block.modules()))
        if is_first or is_last or kind not in seen_kinds:
            chosen.append(call)
        seen_kinds.add(kind)
    return chosen


def check_blocks(trace: BlockTrace, every_block: bool) -> dict[str, float]:
    """Compare blocks with the CPU reference, and return each one's error. Raises if one is over its limit."""
    errors = {}
    for calls in trace.block_lists:
        checked = calls if every_block else _chosen_calls(calls)
        for call in checked:
            errors[call.name] = call.judge(call.output, "Block")
    return errors
