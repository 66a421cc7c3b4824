"""The cases that hold a backend's fused operations to the portable ones, sublayer by sublayer."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from operator import methodcaller

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.checks.blocks import worst_token_error
from qbackend.checks.fp8_cache import Fp8CacheReference
from qbackend.checks.fp8_inputs import following_inputs, noting_inputs
from qbackend.checks.tolerances import tolerance
from qbackend.conformance.case import NotRunError, require
from qbackend.conformance.kernels import same_bits
from qbackend.conformance.sample_sublayers import HIDDEN, PER_LAYER_SIZE, SUBLAYERS, Parts
from qbackend.core.devices import backend_operations
from qbackend.core.fused_ops import NotCoveredError, Operations, TokenBatch
from qbackend.core.kv_cache import KVCache
from qbackend.core.model_spec import (
    NARROW_WEIGHTS,
    DenseLinear,
    PackedEmbedding,
    PackedLinear,
    Sublayer,
)
from qbackend.core.registry import registry
from qbackend.generation.states import LayerState, new_state, poison
from qbackend.generation.sublayers import (
    StepInputs,
    rotary_rows,
    run_sublayer,
    sublayer_refusal,
)
from qbackend.nn.portable_ops import PortableOperations

PADDING = (0, 75, 3)  # at the start of each sequence
# Each step's tokens for each sequence, and then its filler. They pass a window, wrap its ring and cross tile edges.
STEPS = (
    (70, 70, 70, 0),
    (1, 1, 1, 0),
    (61, 0, 5, 9),
    (70, 66, 1, 0),
    (1, 0, 1, 2),
    (3, 70, 60, 0),
    (66, 64, 69, 0),
    (0, 1, 65, 0),
    (2, 2, 2, 0),
    (1, 1, 1, 0),
)
LENGTH = 275
PAGE_SIZE = 32
PAGED = "KVCache.block_table"
FP8 = "KVCache.scales"


# Cases that run one of the sample sublayers on another kind of KV cache.
OTHER_CACHES: dict[str, tuple[str, set[str]]] = {
    "attention_paged": ("attention", {PAGED}),
    "attention_sliding_paged": ("attention_sliding", {PAGED}),
    "attention_latent_paged": ("attention_latent_odd_sizes", {PAGED}),
    "attention_fp8": ("attention", {FP8}),
    "attention_odd_sizes_fp8": ("attention_odd_sizes", {FP8}),
    "attention_head_256_fp8": ("attention_head_256", {FP8}),
    "attention_sliding_paged_fp8": ("attention_sliding", {PAGED, FP8}),
}
# Cases in which rounding can tip an input to the next FP8 value, so that the reference must follow the backend.
FP8_INPUTS: dict[str, Callable[[Parts], Sublayer]] = {
    "mlp_fp8_inputs": lambda p: p.fp8_mlp(),
    "mlp_fp8_inputs_and_adapters": lambda p: p.fp8_mlp(8),
}
NAMES = (*SUBLAYERS, *OTHER_CACHES, *FP8_INPUTS)


class _Run:
    """Some padded sequences going through one sublayer, a step at a time."""

    def __init__(self, sublayer: Sublayer, parts: Parts, cache_features: Collection[str]) -> None:
        self.sublayer = sublayer
        self.is_paged = PAGED in cache_features
        self.is_fp8 = FP8 in cache_features
        self.device = parts.device
        self.x = parts.normal(len(PADDING), LENGTH, HIDDEN)
        # Strided, as the step's own is.
        self.per_layer_input = parts.normal(len(PADDING), LENGTH, 2 * PER_LAYER_SIZE)
        self.context_lens = (torch.arange(1, LENGTH + 1) - torch.tensor(PADDING)[:, None]).clamp(min=0)
        rotary = getattr(sublayer.mixer, "rotary", None)
        self.rotary = {rotary: rotary_rows(rotary, torch.arange(LENGTH)).to(parts.device)} if rotary else {}
        self._shared_entries = parts.normal(2, 1, 1, 2, 64) + parts.normal(2, 1, LENGTH, 2, 64)

    def state(self, sequences: int, chunk: int, is_paged: bool) -> LayerState:
        mixer = self.sublayer.mixer
        is_shared = getattr(mixer, "shares_kv_of", None) is not None
        state = new_state(mixer, sequences, LENGTH, LENGTH if is_shared else chunk, self.x, self.is_fp8)
        if state.kv_cache is not None and is_paged:
            state = replace(state, kv_cache=_paged(state.kv_cache))
        poison(state)
        if state.kv_cache is not None and is_shared:
            every_sequence = torch.arange(sequences, device=self.device)[:, None]
            slots = torch.arange(LENGTH, device=self.device)[None]
            state.kv_cache.write(every_sequence, slots, self._shared_entries)
        return state

    def step(self, state: LayerState, spans: dict[int, range], filler: int = 0) -> Callable[[Operations], Tensor]:
        """A step on these tokens of these sequences, and then on `filler` tokens that belong to none."""
        counts = torch.tensor([len(span) for span in spans.values()])
        rows = torch.tensor([row for row, span in spans.items() for _ in span] + [0] * filler)
        columns = torch.tensor([column for span in spans.values() for column in span] + [0] * filler)
        context_lens = self.context_lens[rows, columns]
        context_lens[counts.sum() :] = 0
        slots = context_lens - 1
        sequences = F.pad(torch.arange(len(spans)).repeat_interleave(counts), (0, filler))
        starts = F.pad(counts.cumsum(0), (1, 0))
        fields = (torch.zeros_like(slots), slots.clamp(min=0), slots, context_lens, sequences, starts)
        batch = TokenBatch._make([*(field.to(self.device) for field in fields), int(counts.max()) + filler])
        x = self.x[rows, columns]
        inputs = StepInputs(batch, self.rotary, state, self.per_layer_input[rows, columns][:, PER_LAYER_SIZE:])
        return lambda ops: run_sublayer(ops, self.sublayer, x, x, inputs)

    def outputs(self, ops: Operations, rerun: Operations | None = None) -> Tensor:
        """`[sequences, tokens, hidden]`. The last step is recorded, and its recording is what runs.

        With `rerun`, they are the outputs of those operations, on the state that `ops` leaves after each step.
        """
        # A window of 59 then gets the smallest ring that `KVCache` allows.
        state = self.state(len(PADDING), max(map(max, STEPS)) - 1, self.is_paged)
        outputs = torch.empty_like(self.x)
        done = [0] * len(PADDING)
        for *counts, filler in STEPS:
            spans = {row: range(done[row], done[row] + count) for row, count in enumerate(counts)}
            done = [span.stop for span in spans.values()]
            step = self.step(state, spans, filler)
            work: Callable[[], Tensor] = partial(step, ops)
            if min(done) == LENGTH:
                before = [tensor.clone() for tensor in state.running_tensors()]
                work = ops.record(work)
                for tensor, saved in zip(state.running_tensors(), before, strict=True):
                    tensor.copy_(saved)
            output = work()
            if rerun is not None:
                output = step(rerun)
            for (row, span), part in zip(spans.items(), output[: sum(counts)].split(counts), strict=True):
                outputs[row, span.start : span.stop] = part
        return outputs


def _paged(cache: KVCache) -> KVCache:
    """As much room in shuffled pages, laid out as transformers' continuous batching has them."""
    sequences, heads, capacity, size = cache.keys.shape
    pages = sequences * capacity // PAGE_SIZE
    keys, values = cache.keys.new_empty((pages, PAGE_SIZE, 2, heads, size)).permute(2, 0, 3, 1, 4)
    block_table = torch.randperm(pages, dtype=torch.int32).view(sequences, -1).to(keys.device)
    scales = None if cache.scales is None else cache.scales.new_empty((2, pages, heads, PAGE_SIZE))
    return KVCache(keys, values, block_table, scales)


def _operations(device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
    try:
        return backend_operations(device, dtype, batch_invariant)
    except NotCoveredError as reason:
        raise NotRunError(str(reason)) from reason


def _prepare(name: str, ops: Operations, parts: Parts) -> _Run:
    name, cache_features = OTHER_CACHES.get(name, (name, set()))
    sublayer = (SUBLAYERS | FP8_INPUTS)[name](parts)
    if reason := sublayer_refusal(ops, sublayer, cache_features):
        raise NotRunError(reason)
    return _Run(sublayer, parts, cache_features)


def matches_portable(name: str, device: torch.device, dtype: torch.dtype) -> None:
    ops = _operations(device, dtype, batch_invariant=False)
    with registry().backend(device.type).guard(device):
        run = _prepare(name, ops, Parts(device, dtype))
        actual = run.outputs(ops).cpu()
        if run.is_fp8:
            expected = run.outputs(ops, Fp8CacheReference())
        elif name in FP8_INPUTS:
            inputs: dict[PackedLinear, Tensor] = {}
            reference = following_inputs(PortableOperations(), inputs.__getitem__)
            expected = run.outputs(noting_inputs(ops, inputs), reference)
        else:
            expected = run.outputs(PortableOperations())
    require(actual.isfinite().all(), "an output is not finite")
    is_real = run.context_lens > 0
    error = worst_token_error(actual[is_real], expected.cpu()[is_real])
    limit = tolerance("block", dtype)
    require(error <= limit, f"the error is {error:.3g}, and the limit is {limit:g}")


def batch_invariance(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """One sequence alone, unpadded, in one step and with a plain cache that never wraps, against the batch."""
    ops = _operations(device, dtype, batch_invariant=True)
    if not ops.batch_invariant:
        raise NotRunError("the operations do not claim it")
    with registry().backend(device.type).guard(device):
        run = _prepare(name, ops, Parts(device, dtype))
        last = len(PADDING) - 1
        alone = run.step(run.state(1, LENGTH, is_paged=False), {last: range(PADDING[last], LENGTH)})(ops)
        require(same_bits(alone, run.outputs(ops)[last, PADDING[last] :]), "a token's bits differ in a batch")


def embedding_and_logits(device: torch.device, dtype: torch.dtype) -> None:
    ops = _operations(device, dtype, batch_invariant=False)
    parts = Parts(device, dtype)
    if reason := ops.linear_refusal(parts.linear(HIDDEN)):
        raise NotRunError(reason)
    table = parts.normal(50, HIDDEN)
    indices = torch.randint(50, (3, 5)).to(device)
    add = parts.normal(15, HIDDEN)
    logits = 10 * parts.normal(3, 1003)
    calls: list[Callable[[Operations], Tensor]] = [
        lambda one: one.embedding(table, indices),
        lambda one: one.embedding(table, indices, 2.5, add),
    ]
    if (owner := parts.compact_linear("q6_k", 50)).kernel.looks_up:
        packed = PackedEmbedding(owner.kernel, owner.packed, owner.spec, dtype)
        calls += [methodcaller("packed_embedding", packed, indices, *more) for more in ((), (2.5, add))]
    if "scale_logits" in ops.features or isinstance(ops, PortableOperations):
        calls += [lambda one: one.scale_logits(logits, 0.3, None), lambda one: one.scale_logits(logits, 1.0, 7.0)]
    if NARROW_WEIGHTS in ops.features and dtype == torch.float32:
        for narrow_table in (table.bfloat16(), table.half()):
            head = DenseLinear("layer", narrow_table, parts.normal(50), is_narrow=True)
            calls.append(methodcaller("float32_embedding", narrow_table, indices, 2.5, add))
            calls += [methodcaller("linear", add[:count], [head]) for count in (1, 3, 15)]
    with registry().backend(device.type).guard(device):
        error = max(worst_token_error(call(ops), call(PortableOperations())) for call in calls)
    limit = tolerance("kernel", dtype)
    require(error <= limit, f"the error is {error:.3g}, and the limit is {limit:g}")
