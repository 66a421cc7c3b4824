"""The fused step: a whole model's forward, from its description and its backends' operations."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import NotCoveredError, Operations, TokenBatch
from qbackend.core.model_spec import (
    NARROW_WEIGHTS,
    Attention,
    Layer,
    ModelSpec,
    PackedEmbedding,
    Rotary,
    Sublayer,
    features_of,
    parts_of,
)
from qbackend.core.registry import registry
from qbackend.core.weights import ceil_div
from qbackend.generation.segments import OperationsOn, Segment, split_into_segments
from qbackend.generation.sharding import linear
from qbackend.generation.states import CacheSpec, LayerState, new_state
from qbackend.generation.sublayers import RotaryTables, StepInputs, rotary_rows, run_sublayer, sublayer_refusal
from qbackend.nn.portable_ops import PortableOperations

ROTARY_STEP = 1024  # rotary tables grow by so many positions
ROTARY_PART = 8192  # positions worked out at once, since the float64 temporaries are far larger than the table
MOST_POSITIONS = 2**20  # a rotary table has a row for each

PORTABLE = PortableOperations()

TablesByDevice = Mapping[torch.device, RotaryTables]


class FusedStep:
    """A model's description, cut into segments. It keeps nothing of any one sequence.

    A sublayer that its backend refuses runs on the portable operations, and `portable` has the reason for each.
    """

    def __init__(
        self,
        spec: ModelSpec,
        operations_on: OperationsOn,
        has_fp8_cache: bool = False,
        portable_operations: Operations = PORTABLE,
    ) -> None:
        self.spec = spec
        self.ranks = spec.ranks
        self.has_fp8_cache = has_fp8_cache
        self._portable_operations = portable_operations
        self.segments = split_into_segments(spec, operations_on)
        self.expert_caches = [cache for segment in self.segments for cache in segment.expert_caches]
        self._segment_of = {spec.layers[index]: segment for segment in self.segments for index in segment.layers}
        # Those of the model's two ends.
        self.operations = self.segments[0].operations
        self.device = self.segments[0].device
        self.dtype = spec.dtype
        backends = [registry().backend(segment.device.type) for segment in self.segments]
        self._buckets = [backend.prompt_bucket for backend in backends if backend.static_shapes]
        self.max_seq_len = min(spec.max_seq_len or MOST_POSITIONS, MOST_POSITIONS)
        self._require_ends()
        self.portable = self._refusals()

        mixers = [layer.token_mixer for layer in spec.layers]
        attentions = [mixer for mixer in mixers if isinstance(mixer, Attention)]
        if has_fp8_cache and any(attention.latent for attention in attentions):
            raise NotCoveredError("the fused step has no FP8 cache for latent attention")
        self.windows = {attention.sliding_window for attention in attentions if attention.sliding_window}
        self.is_recurrent = len(attentions) < len(mixers)
        self._rotaries = list(dict.fromkeys(part for part in parts_of(spec) if isinstance(part, Rotary)))
        self._tables: dict[bool, tuple[int, TablesByDevice]] = {}  # by whether they are LongRoPE's long ones

    def _require_ends(self) -> None:
        """The backend must run the embedding and the head itself."""
        spec = self.spec
        layers = [spec.lm_head]
        tables = [spec.embedding, spec.position_embedding]
        needed = features_of((spec.final_norm, spec.embedding_norm, spec.lm_head))
        if spec.logit_scale != 1 or spec.logit_softcap is not None:
            needed.add("scale_logits")
        if (per_layer := spec.per_layer_embedding) is not None:
            tables.append(per_layer.table)
            layers.append(per_layer.projection)
            needed |= features_of((per_layer.norm, per_layer.projection))
            needed |= {"Sublayer.post_norm", "Sublayer.output_scale"}
        if any(map(self._is_narrow, tables)):
            needed.add(NARROW_WEIGHTS)
        if self.has_fp8_cache and isinstance(self.operations, PortableOperations):  # nothing could fill in for them
            needed.add("KVCache.scales")
        for reason in (*map(self.operations.linear_refusal, layers), self.operations.feature_refusal(needed)):
            if reason:
                raise NotCoveredError(reason)

    def _refusals(self) -> dict[Sublayer, str]:
        """Raises `NotCoveredError` if the backends refuse every sublayer."""
        cache_features = ["KVCache.scales"] if self.has_fp8_cache else []
        reasons = {
            sublayer: sublayer_refusal(segment.operations, sublayer, cache_features)
            for layer, segment in self._segment_of.items()
            for sublayer in layer.sublayers
        }
        if all(reasons.values()):
            raise NotCoveredError(next(iter(reasons.values())))
        return {sublayer: reason for sublayer, reason in reasons.items() if reason}

    @property
    def has_collectives(self) -> bool:
        """If so, every rank must run the same steps, and record them at the same time."""
        return self.ranks is not None

    @property
    def batch_invariant(self) -> bool:
        if self.has_collectives:  # the order of a sum over the ranks depends on the tensor's size
            return False
        return not self.portable and all(segment.operations.batch_invariant for segment in self.segments)

    @property
    def static_shapes(self) -> bool:
        """Whether one of its devices compiles a program for each new shape."""
        return bool(self._buckets)

    def bucket(self, tokens: int) -> int:
        """What so many tokens or places are padded to, so that such a device sees few shapes."""
        return max((bucket(tokens) or tokens for bucket in self._buckets), default=tokens)

    def without_fp8_cache(self) -> "FusedStep":
        """The same step, whose new states are in the compute dtype."""
        step = copy.copy(self)
        step.has_fp8_cache = False
        return step

    def guard(self) -> AbstractContextManager[object]:
        return self.segments[0].guard()

    def segment_of(self, layer: Layer) -> Segment:
        return self._segment_of[layer]

    def require_length(self, tokens: int) -> None:
        """Raise `NotCoveredError` if a sequence of so many tokens is past what the step computes."""
        if tokens > self.max_seq_len:
            raise NotCoveredError(f"the sequence may pass the {self.max_seq_len} tokens that the fused step covers")

    # State

    def is_long(self, span: int) -> bool:
        """Whether a call that spans so many positions uses LongRoPE's long frequencies."""
        return self.spec.rope_switch is not None and span > self.spec.rope_switch

    def rotary_tables(self, positions: int, is_long: bool) -> TablesByDevice:
        """A table of at least so many positions for each of the model's rotary embeddings, on each device."""
        length, tables = self._tables.get(is_long, (0, {}))
        if length < positions:
            length = ceil_div(positions, ROTARY_STEP) * ROTARY_STEP
            with torch.inference_mode(False):
                on_host = {rotary: _rotary_table(rotary, length, is_long) for rotary in self._rotaries}
                tables = {
                    device: {rotary: table.to(device) for rotary, table in on_host.items()}
                    for device in {segment.device for segment in self.segments}
                }
            self._tables[is_long] = (length, tables)
        return tables

    def cache_spec(self, layer: Layer) -> CacheSpec:
        """That of an attention layer."""
        assert isinstance(layer.token_mixer, Attention)
        return CacheSpec.of(layer.token_mixer, self.segment_of(layer).device, self.dtype, self.has_fp8_cache)

    def new_state(self, layer: Layer, num_sequences: int, length: int, chunk: int) -> LayerState:
        """Room for sequences of up to `length` tokens, that come at most `chunk` at a time."""
        like = torch.empty(0, dtype=self.dtype, device=self.segment_of(layer).device)
        return new_state(layer.token_mixer, num_sequences, length, chunk, like, self.has_fp8_cache)

    # Computation

    def _is_narrow(self, table: object) -> bool:
        return isinstance(table, Tensor) and table.dtype != self.dtype

    def _look_up(
        self, table: Tensor | PackedEmbedding, indices: Tensor, scale: float = 1.0, add: Tensor | None = None
    ) -> Tensor:
        if isinstance(table, PackedEmbedding):
            return self.operations.packed_embedding(table, indices, scale, add)
        embedding = self.operations.float32_embedding if self._is_narrow(table) else self.operations.embedding
        return embedding(table, indices, scale, add)

    def embed(self, batch: TokenBatch) -> Tensor:
        spec = self.spec
        ops = self.operations
        adapted = ops.run_torch(partial(self._embedding_adapters, batch)) if spec.embedding_adapters else None
        x = self._look_up(spec.embedding, batch.tokens, spec.embedding_scale, adapted)
        if spec.position_embedding is not None:
            x = self._look_up(spec.position_embedding, batch.positions, add=x)
        return x if spec.embedding_norm is None else ops.norm(x, spec.embedding_norm)

    def _embedding_adapters(self, batch: TokenBatch) -> Tensor:
        """What the adapters add to the tokens' embeddings. A product and a sum keep the batch out of the bits."""
        updates = [
            adapter.scale * (F.embedding(batch.tokens, adapter.down.T)[:, None].float() * adapter.up).sum(-1)
            for adapter in self.spec.embedding_adapters
        ]
        return (torch.stack(updates).sum(0) * self.spec.embedding_scale).to(self.dtype)

    def per_layer_inputs(self, batch: TokenBatch, embedded: Tensor) -> Sequence[Tensor | None]:
        """Each layer's part of the per-layer embedding, if the model has one."""
        ops = self.operations
        embedding = self.spec.per_layer_embedding
        if embedding is None:
            return [None] * len(self.spec.layers)
        looked_up = self._look_up(embedding.table, batch.tokens, embedding.table_scale).view(-1, embedding.size)
        projected = linear(ops, embedded, [embedding.projection]).view(-1, embedding.size)
        combined = ops.residual(looked_up, projected, embedding.norm, 1.0, embedding.output_scale)
        return list(combined.view(len(embedded), -1, embedding.size).unbind(1))[: len(self.spec.layers)]

    def run_layer(self, layer: Layer, x: Tensor, inputs: StepInputs) -> Tensor:
        """Its inputs must be on the layer's device."""
        ops = self.segment_of(layer).operations
        source = x
        for sublayer in layer.sublayers:
            if not sublayer.parallel:
                source = x
            if sublayer in self.portable:
                x = ops.run_torch(partial(run_sublayer, self._portable_operations, sublayer, source, x, inputs))
            else:
                x = run_sublayer(ops, sublayer, source, x, inputs)
        return x

    def _run_segment(
        self, segment: Segment, x: Tensor | None, batch: TokenBatch, states: Iterable[LayerState], rotary: RotaryTables
    ) -> Tensor:
        """`x` is None for the first segment, and `states` starts at the segment's first layer."""
        x = self.embed(batch) if x is None else x
        per_layer_inputs = self.per_layer_inputs(batch, x)
        for index, state in zip(segment.layers, states, strict=False):
            x = self.run_layer(self.spec.layers[index], x, StepInputs(batch, rotary, state, per_layer_inputs[index]))
        return x

    def hidden(self, batch: TokenBatch, states: Iterable[LayerState], rotary: TablesByDevice) -> Tensor:
        """The last layer's output. Each state is asked for just before its layer runs."""
        remaining = iter(states)
        x = None
        for segment in self.segments:
            with segment.guard():
                x = None if x is None else segment.receive(x)
                x = self._run_segment(segment, x, segment.receive_batch(batch), remaining, rotary[segment.device])
        next(remaining, None)  # tells a generator that the last layer has run
        assert x is not None
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        spec = self.spec
        logits = linear(self.operations, self.operations.norm(hidden, spec.final_norm), [spec.lm_head])
        return self.scale_logits(logits)

    def scale_logits(self, logits: Tensor) -> Tensor:
        spec = self.spec
        if spec.logit_scale == 1 and spec.logit_softcap is None:
            return logits
        return self.operations.scale_logits(logits, spec.logit_scale, spec.logit_softcap)

    def last_logits(self, hidden: Tensor, num_sequences: int, count: int) -> Tensor:
        """`[sequences, count, vocabulary]` logits for each sequence's last tokens, or for all if `count` is 0."""
        kept = hidden.view(num_sequences, -1, hidden.shape[-1])[:, -count:].flatten(0, 1).contiguous()
        return self.logits(kept).unflatten(0, (num_sequences, -1))

    # Recording

    def record(
        self, batch: TokenBatch, states: Sequence[LayerState], rotary: TablesByDevice, with_logits: bool
    ) -> Callable[[], Tensor]:
        """A function that repeats `hidden` on these tensors, and maybe `logits`. Recording spoils recurrent states."""
        replay = None
        for segment in self.segments:
            is_last = segment is self.segments[-1]
            own_states = list(states[segment.layers.start : segment.layers.stop])
            with segment.guard():
                replay = self._record_segment(segment, replay, batch, own_states, rotary, with_logits and is_last)
        assert replay is not None
        return replay

    def _record_segment(
        self,
        segment: Segment,
        replay_earlier: Callable[[], Tensor] | None,
        batch: TokenBatch,
        states: list[LayerState],
        rotary: TablesByDevice,
        with_logits: bool,
    ) -> Callable[[], Tensor]:
        """A function that replays the earlier segments, copies what this one reads, and replays it."""
        with torch.inference_mode(False):
            own_batch = segment.receive_batch(batch)
            shape = (len(batch.tokens), self.spec.embedding.shape[1])
            x = None if replay_earlier is None else torch.zeros(shape, dtype=self.dtype, device=segment.device)

        def work() -> Tensor:
            hidden = self._run_segment(segment, x, own_batch, states, rotary[segment.device])
            return self.logits(hidden) if with_logits else hidden

        # A device that compiles its steps traces them, and a trace cannot hold a process group.
        replay_own = work if self.has_collectives and self.static_shapes else segment.record(work)
        if replay_earlier is None or x is None:
            return replay_own

        def replay() -> Tensor:
            x.copy_(replay_earlier().cpu())
            if own_batch is not batch:
                for target, source in zip(own_batch.tensors(), batch.tensors(), strict=True):
                    target.copy_(source.cpu())
            with segment.guard():
                return replay_own()

        return replay


def _rotary_table(rotary: Rotary, length: int, is_long: bool) -> Tensor:
    positions = torch.arange(length, device="cpu")
    width = rotary_rows(rotary, positions[:1]).shape[1]
    table = torch.empty((length, width), dtype=torch.float32, device="cpu")
    for rows, part in zip(table.split(ROTARY_PART), positions.split(ROTARY_PART), strict=True):
        rows.copy_(rotary_rows(rotary, part, is_long))
    return table
