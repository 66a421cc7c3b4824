"""The fused step, written once over the operations that a backend supplies."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import Block, Decoder, NotCoveredError, Operations, Routed, Rows
from qbackend.core.registry import registry
from qbackend.core.weights import ceil_div

CAPACITY_STEP = 128
ROTARY_STEP = 1024
INDEX_DTYPES = (torch.int64, torch.int32)
MOST_POSITIONS = 2**20  # the rotary table has a row for each

Reroute = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from a router's input and logits to choices and weights


class FusedStep:
    """A model's weights and a backend's operations. It keeps nothing of any one sequence."""

    def __init__(self, decoder: Decoder, operations: Operations) -> None:
        self.decoder, self.operations = decoder, operations
        self.device, self.dtype = decoder.embedding.device, decoder.embedding.dtype
        self.longest = min(decoder.longest or MOST_POSITIONS, MOST_POSITIONS)
        self._has_windows = any(block.attention.window for block in decoder.blocks)
        self._rotary = torch.empty(0)

    def guard(self) -> AbstractContextManager[object]:
        return registry().backend(self.device.type).guard(self.device)

    def rotary_rows(self, positions: Tensor) -> Tensor:
        """The rotary table's rows for some positions, which are given on the host."""
        # Float32 angles as in the modules; float64 functions, so that the table's length cannot show in its bits.
        angles = (positions[:, None].float() * self.decoder.frequencies.float().cpu()).double()
        rows = torch.cat([angles.cos(), angles.sin()], dim=1) * self.decoder.rotary_gain
        return rows.to(self.device, torch.float32)

    def rotary(self, positions: int) -> Tensor:
        """A table of at least so many positions."""
        table = self._rotary
        if len(table) < positions:
            indices = torch.arange(ceil_div(positions, ROTARY_STEP) * ROTARY_STEP, device="cpu")
            shape = (len(indices), 2 * len(self.decoder.frequencies))
            with torch.inference_mode(False):
                table = torch.empty(shape, dtype=torch.float32, device=self.device)
            # A part at a time, since the float64 temporaries are seven times as large as the table.
            for rows, part in zip(table.split(8 * ROTARY_STEP), indices.split(8 * ROTARY_STEP), strict=True):
                rows.copy_(self.rotary_rows(part))
            self._rotary = table
        return table

    def new_cache(self, sequences: int, tokens: int) -> Tensor:
        """Room for one block's keys and values."""
        attention, capacity = self.decoder.blocks[0].attention, ceil_div(tokens, CAPACITY_STEP) * CAPACITY_STEP
        shape = 2, sequences, attention.kv_heads, capacity, attention.head_size
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def embed(self, rows: Rows) -> Tensor:
        x, positions = self.operations.take(self.decoder.embedding, rows.tokens), self.decoder.position_embedding
        return x if positions is None else self.operations.take(positions, rows.positions, add=x)

    def block(
        self, x: Tensor, block: Block, cache: Tensor, rotary: Tensor, rows: Rows, reroute: Reroute | None = None
    ) -> Tensor:
        ops = self.operations
        qkv = ops.linear(ops.norm(x, block.attention_norm), block.qkv)
        x = ops.linear(ops.attend(qkv, block.attention, cache, rotary, rows), [block.out], add=x)
        normed = ops.norm(x, block.mlp_norm)
        if isinstance(block.down, Routed):
            logits = ops.linear(normed, block.up)
            route = reroute(normed, logits) if reroute else ops.route(logits, block.down)
            return ops.mix(normed, block.down, *route, add=x)
        return ops.linear(ops.activated(normed, block.up, block.activation), [block.down], add=x)

    def hidden(self, rows: Rows, caches: Iterable[Tensor], rotary: Tensor) -> Tensor:
        x = self.embed(rows)
        for block, cache in zip(self.decoder.blocks, caches, strict=True):
            x = self.block(x, block, cache, rotary, rows)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.operations.linear(self.operations.norm(hidden, self.decoder.norm), [self.decoder.head])

    def last_logits(self, hidden: Tensor, sequences: int, count: int) -> Tensor:
        """`[sequences, count, vocabulary]` logits for each sequence's last tokens."""
        kept = hidden.view(sequences, -1, hidden.shape[1])[:, -count:].flatten(0, 1).contiguous()
        return self.logits(kept).view(sequences, -1, self.decoder.head.out_features)

    def require_length(self, tokens: int) -> None:
        """Raise `NotCoveredError` if a sequence of so many tokens is past what the step computes."""
        if tokens > self.longest:
            raise NotCoveredError(
                f"the sequence may pass {self.longest} tokens, where a sliding window starts or positions are rescaled"
            )

    def rows(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> tuple[Rows, int]:
        """Rows for tokens that follow `past` others, and the number of positions that they span.

        Raises `NotCoveredError` for inputs that only the modules can judge.
        """
        self._require_usual_inputs(tokens, mask, positions, past)
        sequences, count = tokens.shape
        device = self.device
        real = torch.ones(sequences, past + count, device=device) if mask is None else mask.to(device)
        visible = (real != 0).cumsum(1)[:, past:]
        slots = (visible - 1).masked_fill(real[:, past:] == 0, -1)
        if positions is None:
            positions = torch.arange(past, past + count, device=device)
        stacked = torch.stack([tokens.to(visible), positions.to(visible).expand_as(visible), slots, visible])
        lowest, (highest_token, highest_position) = torch.stack(stacked[:2].flatten(1).aminmax(dim=1)).tolist()
        if min(lowest) < 0 or highest_token >= len(self.decoder.embedding):
            raise NotCoveredError("a token id or a position is out of range")
        self.require_length(max(highest_position + 1, past + count))
        return Rows(*stacked), highest_position + 1

    def _require_usual_inputs(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> None:
        if tokens.ndim != 2 or tokens.numel() == 0 or tokens.dtype not in INDEX_DTYPES:
            raise NotCoveredError("input_ids is not a [batch, tokens] tensor of integers")
        sequences, count = tokens.shape
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (sequences, past + count)):
            raise NotCoveredError("attention_mask is not one number for each token")
        if positions is not None:
            if positions.shape not in ((1, count), (sequences, count)) or positions.dtype not in INDEX_DTYPES:
                raise NotCoveredError("position_ids is not one integer for each token")
            # Without a mask, transformers reads a jump in the positions as the start of another sequence.
            if mask is None and count > 1 and (positions.diff() != 1).any():
                raise NotCoveredError("position_ids packs several sequences into one")
        # transformers' windows count padding too, which comes to the same unless it lies between tokens.
        if self._has_windows and mask is not None:
            run_starts = F.pad((mask != 0).long(), (1, 0)).diff() == 1
            if run_starts.sum(1).max() > 1:
                raise NotCoveredError("padding lies between tokens, inside an attention window")


class CacheBridge:
    """Copies blocks' caches from and to transformers' layout, which has a place for each padding token."""

    def __init__(self, slots: Tensor, mask: Tensor | None, past: int) -> None:
        """`slots` are those of the tokens to be given back, which follow `past` others. `mask` covers both."""
        self._past, self._new, self._sources, self._slots = past, slice(past, past + slots.shape[1]), None, None
        if mask is not None and not mask.all():
            real_first = (mask[:, :past] == 0).to(slots.device, torch.uint8).argsort(dim=1, stable=True)
            self._sources, self._slots = real_first[:, None, :, None], slots[None, :, None, :, None]

    def fill(self, cache: Tensor, keys: Tensor, values: Tensor) -> None:
        for target, source in zip(cache[:, :, :, : self._past], (keys, values), strict=True):
            target.copy_(source if self._sources is None else source.take_along_dim(self._sources, dim=2))

    def new_entries(self, cache: Tensor) -> tuple[Tensor, ...]:
        """Keys and values, with zeros for padding."""
        if self._slots is None:
            return cache[:, :, :, self._new].clone().unbind()
        return cache.take_along_dim(self._slots.clamp(min=0), dim=3).masked_fill_(self._slots < 0, 0).unbind()
