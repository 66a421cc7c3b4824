"""The fused step: a whole model's forward, from its description and a backend's operations."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import NotCoveredError, Operations, TokenBatch
from qbackend.core.model_spec import Attention, Layer, ModelSpec, Rotary, Sublayer, features_of, parts_of
from qbackend.core.registry import registry
from qbackend.core.weights import ceil_div
from qbackend.generation.states import LayerState, new_state
from qbackend.generation.sublayers import (
    Reroute,
    RotaryTables,
    StepInputs,
    rotary_rows,
    run_sublayer,
    sublayer_refusal,
)
from qbackend.nn.portable_ops import PortableOperations

ROTARY_STEP = 1024  # rotary tables grow by so many positions
ROTARY_PART = 8192  # positions worked out at once, since the float64 temporaries are far larger than the table
MOST_POSITIONS = 2**20  # a rotary table has a row for each
INDEX_DTYPES = (torch.int64, torch.int32)

PORTABLE = PortableOperations()


def backend_operations(device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> Operations:
    """Raises `NotCoveredError` if the device's backend has none."""
    backend = registry().backend(device.type)
    try:
        operations = backend.operations(device, dtype, batch_invariant)
    except TypeError as error:
        if "abstract" not in str(error):
            raise
        raise NotCoveredError(
            f"the {backend.name} backend's operations were written for qbackend 0.1, and must be ported to sublayers"
        ) from error
    if operations is None:
        raise NotCoveredError(f"the {backend.name} backend has no fused decode step")
    return operations


class FusedStep:
    """A model's description and a backend's operations. It keeps nothing of any one sequence.

    A sublayer that the backend refuses runs on the portable operations, and `portable` has the reason for each.
    """

    def __init__(self, spec: ModelSpec, operations: Operations) -> None:
        self.spec = spec
        self.operations = operations
        self.device = spec.embedding.device
        self.dtype = spec.embedding.dtype
        self.max_seq_len = min(spec.max_seq_len or MOST_POSITIONS, MOST_POSITIONS)
        self._require_ends()
        sublayers = [sublayer for layer in spec.layers for sublayer in layer.sublayers]
        refusals = {sublayer: sublayer_refusal(operations, sublayer) for sublayer in sublayers}
        self.portable: dict[Sublayer, str] = {sublayer: reason for sublayer, reason in refusals.items() if reason}
        if len(self.portable) == len(sublayers):
            raise NotCoveredError(self.portable[sublayers[0]])

        mixers = [layer.token_mixer for layer in spec.layers]
        attentions = [mixer for mixer in mixers if isinstance(mixer, Attention)]
        self._windows = {attention.sliding_window for attention in attentions if attention.sliding_window}
        self.has_windows = bool(self._windows)
        self.is_recurrent = len(attentions) < len(mixers)
        self._rotaries = list(dict.fromkeys(part for part in parts_of(spec) if isinstance(part, Rotary)))
        self._tables: dict[bool, tuple[int, RotaryTables]] = {}  # by whether they are LongRoPE's long ones

    def _require_ends(self) -> None:
        """The backend must run the embedding and the head itself."""
        spec = self.spec
        layers = [spec.lm_head]
        needed = features_of((spec.final_norm, spec.embedding_norm))
        if spec.logit_scale != 1 or spec.logit_softcap is not None:
            needed.add("scale_logits")
        if spec.per_layer_embedding is not None:
            layers.append(spec.per_layer_embedding.projection)
            needed |= {"Sublayer.post_norm", "Sublayer.output_scale", *features_of(spec.per_layer_embedding.norm)}
        for layer in layers:
            if reason := self.operations.linear_refusal(layer):
                raise NotCoveredError(reason)
        missing = needed - self.operations.features
        if missing and not isinstance(self.operations, PortableOperations):
            raise NotCoveredError(f"the backend's operations do not support {min(missing)}")

    @property
    def batch_invariant(self) -> bool:
        return self.operations.batch_invariant and not self.portable

    def guard(self) -> AbstractContextManager[object]:
        return registry().backend(self.device.type).guard(self.device)

    # State

    def is_long(self, span: int) -> bool:
        """Whether a call that spans so many positions uses LongRoPE's long frequencies."""
        return self.spec.rope_switch is not None and span > self.spec.rope_switch

    def rotary_tables(self, positions: int, is_long: bool) -> RotaryTables:
        """A table of at least so many positions for each of the model's rotary embeddings."""
        length, tables = self._tables.get(is_long, (0, {}))
        if length < positions:
            length = ceil_div(positions, ROTARY_STEP) * ROTARY_STEP
            tables = {rotary: self._rotary_table(rotary, length, is_long) for rotary in self._rotaries}
            self._tables[is_long] = (length, tables)
        return tables

    def _rotary_table(self, rotary: Rotary, length: int, is_long: bool) -> Tensor:
        positions = torch.arange(length, device="cpu")
        width = rotary_rows(rotary, positions[:1]).shape[1]
        with torch.inference_mode(False):
            table = torch.empty((length, width), dtype=torch.float32, device=self.device)
        for rows, part in zip(table.split(ROTARY_PART), positions.split(ROTARY_PART), strict=True):
            rows.copy_(rotary_rows(rotary, part, is_long))
        return table

    def new_state(self, layer: Layer, sequences: int, length: int, chunk: int) -> LayerState:
        """Room for sequences of up to `length` tokens, that come at most `chunk` at a time."""
        return new_state(layer.token_mixer, sequences, length, chunk, self.spec.embedding)

    def new_states(self, sequences: int, length: int, chunk: int) -> list[LayerState]:
        """One for each layer. A layer that shares a KV cache has its source's."""
        states: list[LayerState] = []
        for layer in self.spec.layers:
            source = kv_source(layer)
            states.append(self.new_state(layer, sequences, length, chunk) if source is None else states[source])
        return states

    # Computation

    def embed(self, batch: TokenBatch) -> Tensor:
        spec = self.spec
        x = self.operations.embedding(spec.embedding, batch.tokens, spec.embedding_scale)
        if spec.position_embedding is not None:
            x = self.operations.embedding(spec.position_embedding, batch.positions, add=x)
        return x if spec.embedding_norm is None else self.operations.norm(x, spec.embedding_norm)

    def per_layer_inputs(self, batch: TokenBatch, embedded: Tensor) -> Sequence[Tensor | None]:
        """Each layer's part of the per-layer embedding, if the model has one."""
        ops = self.operations
        embedding = self.spec.per_layer_embedding
        if embedding is None:
            return [None] * len(self.spec.layers)
        looked_up = ops.embedding(embedding.table, batch.tokens, embedding.table_scale).view(-1, embedding.size)
        projected = ops.linear(embedded, [embedding.projection]).view(-1, embedding.size)
        combined = ops.residual(looked_up, projected, embedding.norm, 1.0, embedding.output_scale)
        return list(combined.view(len(embedded), -1, embedding.size).unbind(1))[: len(self.spec.layers)]

    def run_layer(self, layer: Layer, x: Tensor, inputs: StepInputs) -> Tensor:
        source = x
        for sublayer in layer.sublayers:
            if not sublayer.parallel:
                source = x
            x = self._run_sublayer(sublayer, source, x, inputs)
        return x

    def _run_sublayer(self, sublayer: Sublayer, source: Tensor, stream: Tensor, inputs: StepInputs) -> Tensor:
        if sublayer in self.portable:
            return self.operations.run_torch(lambda: run_sublayer(PORTABLE, sublayer, source, stream, inputs))
        return run_sublayer(self.operations, sublayer, source, stream, inputs)

    def hidden(
        self, batch: TokenBatch, states: Iterable[LayerState], rotary: RotaryTables, reroute: Reroute | None = None
    ) -> Tensor:
        """The last layer's output. Each state is asked for just before its layer runs."""
        x = self.embed(batch)
        per_layer_inputs = self.per_layer_inputs(batch, x)
        for layer, state, per_layer_input in zip(self.spec.layers, states, per_layer_inputs, strict=True):
            x = self.run_layer(layer, x, StepInputs(batch, rotary, state, per_layer_input, reroute))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        spec = self.spec
        logits = self.operations.linear(self.operations.norm(hidden, spec.final_norm), [spec.lm_head])
        if spec.logit_scale == 1 and spec.logit_softcap is None:
            return logits
        return self.operations.scale_logits(logits, spec.logit_scale, spec.logit_softcap)

    def last_logits(self, hidden: Tensor, sequences: int, count: int) -> Tensor:
        """`[sequences, count, vocabulary]` logits for each sequence's last tokens, or for all if `count` is 0."""
        kept = hidden.view(sequences, -1, hidden.shape[1])[:, -count:].flatten(0, 1).contiguous()
        return self.logits(kept).view(sequences, -1, self.spec.lm_head.out_features)

    # Inputs

    def require_length(self, tokens: int) -> None:
        """Raise `NotCoveredError` if a sequence of so many tokens is past what the step computes."""
        if tokens > self.max_seq_len:
            raise NotCoveredError(f"the sequence may pass the {self.max_seq_len} tokens that the fused step covers")

    def token_batch(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int
    ) -> tuple[TokenBatch, int]:
        """The batch for tokens that follow `past` others, and the number of positions that they span.

        Raises `NotCoveredError` for inputs that only the modules can judge.
        """
        self._require_usual_inputs(tokens, mask, positions, past)
        sequences, count = tokens.shape
        device = self.device
        is_real = torch.ones(sequences, past + count, device=device) if mask is None else mask.to(device)
        context_lens = (is_real != 0).cumsum(1)[:, past:]
        slots = (context_lens - 1).masked_fill(is_real[:, past:] == 0, -1)
        if positions is None:
            positions = torch.arange(past, past + count, device=device)
        stacked = torch.stack([tokens.to(slots), positions.to(slots).expand_as(slots), slots, context_lens])
        lowest, (highest_token, highest_position) = torch.stack(stacked[:2].flatten(1).aminmax(dim=1)).tolist()
        if min(lowest) < 0 or highest_token >= len(self.spec.embedding):
            raise NotCoveredError("a token id or a position is out of range")
        self.require_length(max(highest_position + 1, past + count))
        return TokenBatch(*stacked), highest_position + 1

    def _require_usual_inputs(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> None:
        if tokens.ndim != 2 or tokens.numel() == 0 or tokens.dtype not in INDEX_DTYPES:
            raise NotCoveredError("input_ids is not a [batch, tokens] tensor of integers")
        sequences, count = tokens.shape
        if positions is not None:
            if positions.shape not in ((1, count), (sequences, count)) or positions.dtype not in INDEX_DTYPES:
                raise NotCoveredError("position_ids is not one integer for each token")
            # Without a mask, transformers reads a jump in the positions as the start of another sequence.
            if mask is None and count > 1 and (positions.diff() != 1).any():
                raise NotCoveredError("position_ids packs several sequences into one")
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.shape != (sequences, past + count):
                raise NotCoveredError("attention_mask is not one number for each token")
            self._require_usual_padding(mask)

    def _require_usual_padding(self, mask: Tensor) -> None:
        """transformers' windows count padding, and its recurrent states decay over it. The step's do neither."""
        if not self.has_windows and not self.is_recurrent:
            return
        changes = F.pad((mask != 0).long(), (1, 0)).diff()
        if self.is_recurrent and (changes < 0).any():
            raise NotCoveredError("padding follows a token, in a model with recurrent layers")
        if (changes > 0).sum(1).max() > 1:
            raise NotCoveredError("padding lies between tokens, inside an attention window")
        if any(window < mask.shape[1] for window in self._windows) and (changes < 0).any():
            raise NotCoveredError("padding follows a token, in a sequence longer than an attention window")


def kv_source(layer: Layer) -> int | None:
    """The index of the layer whose KV cache this one reads, if not its own."""
    mixer = layer.token_mixer
    return mixer.shares_kv_of if isinstance(mixer, Attention) else None
