"""Checks a whole model: tokens pass through it, and its blocks and fused step compute what the reference does."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qbackend.errors import ConsistencyError
from qbackend.layer import QuantizedLinear
from qbackend.portable import PortableKernel
from qbackend.structure import block_lists, convert_tensors, routers, shallow_copy
from qbackend.taps import run_inputs
from qbackend.tolerances import dtype_name, limits, tolerance
from qbackend.traced import multiply
from qbackend.weights import QuantizedWeight

PROBE_SHAPE = (2, 12)  # sequences and tokens
NOT_INVARIANT = "This call needs the model's own modules, so batch_invariant does not hold for it"


def first_tensor(values: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_floating_point())


def distance(actual: Tensor, expected: Tensor, given: Tensor | None = None) -> float:
    """The worst token's error, as a share of the larger of its expected length and its length as `given`."""
    actual, expected = actual.cpu().double().reshape(expected.shape), expected.cpu().double()
    size = expected.norm(dim=-1)
    if given is not None and given.shape == expected.shape:
        size = size.maximum(given.cpu().double().norm(dim=-1))
    return ((actual - expected).norm(dim=-1) / size.clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf).max().item()


class _ReferenceLinear(nn.Module):
    def __init__(self, layer: QuantizedLinear, dtype: torch.dtype) -> None:
        super().__init__()
        self._layer, self.bias = (layer,), layer.bias
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.dtype = dtype

    @cached_property
    def quantized(self) -> QuantizedWeight:
        return self._layer[0].quantized_weight().to("cpu")  # only on use, since most experts have none

    @property
    def weight(self) -> Tensor:
        return self.quantized.decode().to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return multiply(PortableKernel(), self.quantized.tensors(), self.quantized.spec, x, self.bias)


@dataclass
class BlockCall:
    name: str
    block: nn.Module
    arguments: tuple[Any, Any]
    output: Tensor
    dtype: torch.dtype  # the compute dtype; a model may keep the stream between its blocks wider
    routes: dict[str, Any]  # what each router gave

    @property
    def given(self) -> Tensor:
        return first_tensor(self.arguments)

    def reference(self, dtype: torch.dtype) -> Tensor:
        """The block's output on the CPU, from decoded weights, where `dtype` replaces the compute dtype."""

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", dtype if tensor.dtype == self.dtype else None, copy=True)

        twin = shallow_copy(
            self.block, lambda x: _ReferenceLinear(x, dtype) if isinstance(x, QuantizedLinear) else None
        )
        convert_tensors(twin, lambda _, tensor: convert(tensor), set())
        # Rounding can tip a router to another expert, which is no fault, but moves a token far more than rounding.
        for name, route in tree_map_only(Tensor, convert, self.routes).items():
            twin.get_submodule(name).register_forward_hook(lambda *_, route=route: route)
        args, kwargs = tree_map_only(Tensor, convert, self.arguments)
        return first_tensor(twin(*args, **kwargs))

    def judge(self, output: Tensor, who: str) -> float:
        exact, dtype = self.reference(torch.float32), self.dtype
        error, limit = distance(output, exact, self.given), tolerance("block", dtype)
        if error > limit:
            # Some blocks magnify rounding. The reference in the same dtype shows by how much.
            limit = max(limit, limits()["rounding_multiple"] * distance(self.reference(dtype), exact, self.given))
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


def trace_blocks(model: Any, tokens: Tensor | None = None) -> BlockTrace:
    """Run tokens through the modules, and keep what each block was given and gave."""
    embedding = model.get_input_embeddings().weight
    if tokens is None:
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(len(embedding), PROBE_SHAPE, generator=generator, device="cpu")
        # A classifier looks for the end of each text, and the first token draws the largest activations.
        for place, name in ((0, "bos_token_id"), (-1, "eos_token_id")):
            special = getattr(model.config, name, None)
            if isinstance(special, int) and 0 <= special < len(embedding):
                tokens[:, place] = special
        if getattr(model.config, "pad_token_id", None) is None and not hasattr(model, "generate"):
            tokens = tokens[:1]  # a decoder's classifier refuses a batch then
    tokens = tokens.to(embedding.device)
    stacks: list[list[BlockCall]] = []
    handles = []

    def record(name: str, block: nn.Module, calls: list[BlockCall]) -> None:
        given: list[Any] = []
        routes: dict[str, Any] = {}

        def note_route(path: str, _: nn.Module, __: Any, output: Any) -> None:
            routes[path] = tree_map_only(Tensor, Tensor.clone, output)

        def before(_: nn.Module, *arguments: Any) -> None:
            given.append(tree_map_only(Tensor, Tensor.clone, arguments))  # some blocks write into their input

        def after(_: nn.Module, __: Any, output: Any) -> None:
            calls.append(
                BlockCall(name, block, given.pop(), first_tensor(output).clone(), embedding.dtype, dict(routes))
            )

        handles.append(block.register_forward_pre_hook(before, with_kwargs=True))
        handles.append(block.register_forward_hook(after, prepend=True))
        handles.extend(x.register_forward_hook(partial(note_route, path)) for path, x in routers(block).items())

    for stack in block_lists(model):
        stacks.append([])
        for name, block in stack.items():
            record(name, block, stacks[-1])
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", NOT_INVARIANT)  # the modules are what is wanted here
            return BlockTrace(tokens, stacks, first_tensor(run_inputs(model, {"input_ids": tokens})))
    finally:
        for handle in handles:
            handle.remove()


def check_range(trace: BlockTrace) -> float:
    """The largest activation that passed between blocks."""
    outputs = [*((f"block {call.name!r}", call.output) for call in trace.calls()), ("the model", trace.output)]
    for name, output in outputs:
        if not output.isfinite().all():
            hint = " The model overflows float16: use bfloat16 or float32." if output.dtype == torch.float16 else ""
            raise ConsistencyError(
                f"The output of {name} on {output.device} is not finite in {dtype_name(output.dtype)}.{hint}"
            )
    return max(output.abs().max().item() for _, output in outputs)


def check_blocks(
    trace: BlockTrace, every_block: bool, whole: Callable[[str, nn.Module], nn.Module] | None = None
) -> dict[str, float]:
    """Each stack's first and last block on each device, or all, against the CPU reference.

    `whole` gives the block of which this process holds a share.
    """
    errors = {}
    for stack in trace.stacks:
        devices = [None, *(call.output.device for call in stack), None]
        for before, device, after, call in zip(devices, devices[1:], devices[2:], stack, strict=False):
            if every_block or before != device or after != device:
                judged = replace(call, block=whole(call.name, call.block)) if whole else call
                errors[call.name] = judged.judge(call.output, "Block")
    return errors
