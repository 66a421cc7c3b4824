"""The fused step: a decoder's forward pass, written once over the operations that a backend supplies."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.core.fused_ops import Block, Decoder, NotCoveredError, Operations, Routed, Rows
from qbackend.core.registry import registry
from qbackend.core.weights import ceil_div

CAPACITY_STEP = 128  # a KV cache has a multiple of so many slots
ROTARY_STEP = 1024  # the rotary table has a multiple of so many rows
ROTARY_CHUNK = 8192  # rows computed at once, since the float64 temporaries are seven times as large as the result
MAX_POSITIONS = 2**20  # the rotary table has a row for each
INDEX_DTYPES = (torch.int64, torch.int32)

Reroute = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from a router's input and logits to experts and weights


def slice_rows(rows: Rows, tokens: slice) -> Rows:
    """Some of each sequence's tokens."""
    return Rows._make(torch.stack(rows)[:, :, tokens].contiguous())


class FusedStep:
    """A model's weights and a backend's operations. It keeps nothing of any one sequence.

    Hidden states are `[num_tokens, hidden_size]`, with one sequence's tokens after another's.
    """

    def __init__(self, decoder: Decoder, operations: Operations) -> None:
        self.decoder = decoder
        self.operations = operations
        self.device = decoder.embedding.device
        self.dtype = decoder.embedding.dtype
        self.max_seq_len = min(decoder.longest or MAX_POSITIONS, MAX_POSITIONS)
        self._has_sliding_window = any(block.attention.window for block in decoder.blocks)
        self._rotary = torch.empty(0)

    def guard(self) -> AbstractContextManager[object]:
        """The backend's context for running on the step's device."""
        return registry().backend(self.device.type).guard(self.device)

    def rotary_rows(self, positions: Tensor) -> Tensor:
        """The rotary table's rows for some positions, which are given on the host."""
        # Float32 angles as in the modules; float64 functions, so that the table's length cannot show in its bits.
        angles = (positions[:, None].float() * self.decoder.frequencies.float().cpu()).double()
        rows = torch.cat([angles.cos(), angles.sin()], dim=1) * self.decoder.rotary_gain
        return rows.to(self.device, torch.float32)

    def rotary(self, num_positions: int) -> Tensor:
        """The table of cosines and sines, for at least so many positions."""
        table = self._rotary  # read once, since another thread may replace it
        if len(table) >= num_positions:
            return table
        positions = torch.arange(ceil_div(num_positions, ROTARY_STEP) * ROTARY_STEP, device="cpu")
        shape = (len(positions), 2 * len(self.decoder.frequencies))
        with torch.inference_mode(False):
            table = torch.empty(shape, dtype=torch.float32, device=self.device)
        for rows, chunk in zip(table.split(ROTARY_CHUNK), positions.split(ROTARY_CHUNK), strict=True):
            rows.copy_(self.rotary_rows(chunk))
        self._rotary = table
        return table

    def new_cache(self, batch_size: int, seq_len: int) -> Tensor:
        """An uninitialized KV cache for one block: `[2, batch_size, kv_heads, capacity, head_size]`, keys first."""
        attention = self.decoder.blocks[0].attention
        capacity = ceil_div(seq_len, CAPACITY_STEP) * CAPACITY_STEP
        shape = (2, batch_size, attention.kv_heads, capacity, attention.head_size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def embed(self, rows: Rows) -> Tensor:
        """The tokens' embeddings, plus their positions' if the model has learned those."""
        x = self.operations.take(self.decoder.embedding, rows.tokens)
        if self.decoder.position_embedding is None:
            return x
        return self.operations.take(self.decoder.position_embedding, rows.positions, add=x)

    def block(
        self, x: Tensor, block: Block, cache: Tensor, rotary: Tensor, rows: Rows, reroute: Reroute | None = None
    ) -> Tensor:
        """Run one transformer block. The check passes `reroute`, to choose the experts in the router's place."""
        ops = self.operations
        qkv = ops.linear(ops.norm(x, block.attention_norm), block.qkv)
        x = ops.linear(ops.attend(qkv, block.attention, cache, rotary, rows), [block.out], add=x)
        normed = ops.norm(x, block.mlp_norm)
        if isinstance(block.down, Routed):
            logits = ops.linear(normed, block.up)
            experts, weights = reroute(normed, logits) if reroute else ops.route(logits, block.down)
            return ops.mix(normed, block.down, experts, weights, add=x)
        return ops.linear(ops.activated(normed, block.up, block.activation), [block.down], add=x)

    def hidden(self, rows: Rows, caches: Iterable[Tensor], rotary: Tensor) -> Tensor:
        """The hidden states after the last block. `caches` gives each block's KV cache, and is run to its end."""
        x = self.embed(rows)
        for block, cache in zip(self.decoder.blocks, caches, strict=True):
            x = self.block(x, block, cache, rotary, rows)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the final norm and the output head."""
        normed = self.operations.norm(hidden, self.decoder.norm)
        return self.operations.linear(normed, [self.decoder.head])

    def last_logits(self, hidden: Tensor, batch_size: int, count: int) -> Tensor:
        """`[batch_size, count, vocab_size]` logits for each sequence's last tokens. A count of 0 means all of them."""
        kept = hidden.view(batch_size, -1, hidden.shape[1])[:, -count:]
        logits = self.logits(kept.flatten(0, 1).contiguous())
        return logits.view(batch_size, -1, self.decoder.head.out_features)

    def require_length(self, seq_len: int) -> None:
        """Raise `NotCoveredError` if a sequence of so many tokens is past what the step computes."""
        if seq_len > self.max_seq_len:
            raise NotCoveredError(
                f"the sequence may pass {self.max_seq_len} tokens, "
                "where a sliding window starts or positions are rescaled"
            )

    def rows(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> tuple[Rows, int]:
        """The step's inputs for tokens that follow `past` others, and one more than the highest of their positions.

        Raises `NotCoveredError` for inputs that only the modules can judge.
        """
        self._require_usual_inputs(tokens, mask, positions, past)
        batch_size, count = tokens.shape
        if mask is None:
            mask = torch.ones(batch_size, past + count, device=self.device)
        if positions is None:
            positions = torch.arange(past, past + count, device=self.device)
        mask = mask.to(self.device)
        visible = (mask != 0).cumsum(1)[:, past:]
        slots = (visible - 1).masked_fill(mask[:, past:] == 0, -1)
        stacked = torch.stack([tokens.to(visible), positions.to(visible).expand_as(visible), slots, visible])

        # The ranges of the tokens and of the positions, in one copy to the host.
        lowest, highest = torch.stack(stacked[:2].flatten(1).aminmax(dim=1)).tolist()
        highest_token, highest_position = highest
        if min(lowest) < 0 or highest_token >= len(self.decoder.embedding):
            raise NotCoveredError("a token id or a position is out of range")
        self.require_length(max(highest_position + 1, past + count))
        return Rows._make(stacked), highest_position + 1

    def _require_usual_inputs(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> None:
        if tokens.ndim != 2 or tokens.numel() == 0 or tokens.dtype not in INDEX_DTYPES:
            raise NotCoveredError("input_ids is not a [batch, tokens] tensor of integers")
        batch_size, count = tokens.shape
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (batch_size, past + count)):
            raise NotCoveredError("attention_mask is not one number for each token")
        if positions is not None:
            if positions.shape not in ((1, count), (batch_size, count)) or positions.dtype not in INDEX_DTYPES:
                raise NotCoveredError("position_ids is not one integer for each token")
            # Without a mask, transformers reads a jump in the positions as the start of another sequence.
            if mask is None and count > 1 and (positions.diff() != 1).any():
                raise NotCoveredError("position_ids packs several sequences into one")
        # transformers' sliding windows count padding too, which comes to the same unless it lies between tokens.
        if self._has_sliding_window and mask is not None:
            run_starts = F.pad((mask != 0).long(), (1, 0)).diff() == 1
            if run_starts.sum(1).max() > 1:
                raise NotCoveredError("padding lies between tokens, inside an attention window")
