"""The operations that the fused step is made of, which a backend supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from qbackend.core.kv_cache import KVCache
from qbackend.core.model_spec import (
    Activation,
    Attention,
    Convolution,
    DenseLinear,
    GatedDeltaNet,
    Linear,
    MoE,
    Norm,
    PackedEmbedding,
    Sublayer,
    features_of,
)


class NotCoveredError(Exception):
    """A fast path does not compute what a model or a call asks for. The message is the reason, as a clause."""


class TokenBatch(NamedTuple):
    """The tokens of one step, as a flat list. Every tensor is contiguous int64. No state ever holds padding.

    Each sequence's tokens lie together and in order, and there may be none. Any past `starts[-1]` are padding that
    fills up a recorded step, and their results may be anything.
    """

    tokens: Tensor
    positions: Tensor  # rows of the rotary table
    slots: Tensor  # how many real tokens of its sequence come before it; -1 for padding
    context_lens: Tensor  # how many real tokens of its sequence there are up to it, itself included
    sequences: Tensor  # the index of its sequence in the states
    starts: Tensor  # `[num_sequences + 1]`: sequence i has the tokens from `starts[i]` up to `starts[i + 1]`
    longest: int  # no sequence has more tokens here. Unlike the tensors' values, it is fixed in a recording

    @property
    def num_sequences(self) -> int:
        return len(self.starts) - 1

    def tensors(self) -> tuple[Tensor, ...]:
        return self.tokens, self.positions, self.slots, self.context_lens, self.sequences, self.starts


class Projections(NamedTuple):
    """Attention's inputs, as `[tokens, heads, features]` views of which only the last axis is sure to be contiguous."""

    query: Tensor
    key: Tensor | None  # None, like `value`, if the layer reads another's KV cache
    value: Tensor | None  # it may be the very memory of `key`
    gate: Tensor | None  # with one feature for a per-head gate


class SharedOutput(NamedTuple):
    """A shared expert's output, which is still to be multiplied by the sigmoid of its gate."""

    values: Tensor
    gate: Tensor  # `[tokens, 1]`, with strided rows


class Operations(ABC):
    """A backend's part of the fused step. `PortableOperations` defines what each method must compute.

    Activations are `[tokens, features]` in the compute dtype, in the order of the `TokenBatch`. They are
    contiguous, except where a method says that rows may be strided. Results are new contiguous tensors, and only
    caches and states are written to. A method without a body here is needed only by the features that use it.
    """

    features: frozenset[str] = frozenset()  # all that it computes, as `features_of` names them
    batch_invariant = False  # whether a token's bits are the same whatever else is in the step
    recorded_prompt_rows = 0  # up to so many, launches take longer than the work, so prompts are padded and recorded

    def refusal(self, sublayer: Sublayer) -> str | None:
        """Why these operations cannot run a sublayer, or None if they can. The portable ones then run it.

        An override adds limits of its own, such as on sizes, and must call this.
        """
        return self.feature_refusal(features_of(sublayer))

    def feature_refusal(self, needed: Collection[str]) -> str | None:
        """Why these operations cannot run what needs these features, or None if they have them all."""
        if unknown := set(needed) - self.features:
            return f"the backend's operations do not support {min(unknown)}"
        return None

    @abstractmethod
    def linear_refusal(self, layer: Linear) -> str | None:
        """Why `linear` cannot take a layer, or None if it can. It is asked of every layer, as `refusal` is not."""

    @abstractmethod
    def embedding(self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        """`table[indices.flatten()] * scale + add`. The indices are in range."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalize each row. Rows may be strided."""

    @abstractmethod
    def linear(self, x: Tensor, layers: Sequence[Linear], add: Tensor | None = None) -> Tensor:
        """The layers' outputs side by side, each with its adapters', plus `add`."""

    @abstractmethod
    def activated(self, x: Tensor, layers: Sequence[Linear], activation: Activation, gated: bool) -> Tensor:
        """The activation of `linear(x, layers)`, or if gated, that of its first half times its second."""

    @abstractmethod
    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that repeats `step` on the same tensors, and gives its result in the same tensor.

        `step` calls only these operations and `run_torch`. Recording may run it, and so may spoil recurrent states.
        """

    def run_torch(self, work: Callable[[], Tensor]) -> Tensor:
        """Run plain torch code as part of a step. It reads earlier results, and must be repeated by a recording."""
        return work()

    def residual(
        self, stream: Tensor, branch: Tensor, norm: Norm | None, branch_scale: float, output_scale: Tensor | None
    ) -> Tensor:
        """`(stream + branch_scale * norm(branch)) * output_scale`."""
        raise NotImplementedError

    def packed_embedding(
        self, table: PackedEmbedding, indices: Tensor, scale: float = 1.0, add: Tensor | None = None
    ) -> Tensor:
        """As `embedding`, for a quantized table. This runs on any backend, which may override it with a faster one."""

        def look_up() -> Tensor:
            rows = table.kernel.look_up(indices.flatten(), table.packed, table.spec, table.dtype)
            if scale != 1:
                rows = rows * scale
            return (rows if add is None else rows + add).contiguous()

        return self.run_torch(look_up)

    def float32_embedding(
        self, table: Tensor, indices: Tensor, scale: float = 1.0, add: Tensor | None = None
    ) -> Tensor:
        """As `embedding`, for a 16-bit table where the compute dtype is float32. Feature: "narrow_weights"."""
        raise NotImplementedError

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        """`x * activation(gate)`. The rows of both may be strided."""
        raise NotImplementedError

    def scale_logits(self, logits: Tensor, scale: float, softcap: float | None) -> Tensor:
        """`softcap * tanh(logits * scale / softcap)`, or with no cap, `logits * scale`. Feature: "scale_logits"."""
        raise NotImplementedError

    def attend(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor | None, batch: TokenBatch
    ) -> Tensor:
        """Normalize and rotate, store the keys and values, attend, and gate. It may overwrite `inputs`.

        Padding stores nothing, and a token that sees nothing gives zeros. Every token reads keys and values as the
        cache holds them, its own included. The cache's capacity and pages must not show in a result's bits.
        `Rotary` describes the table `rotary`.
        """
        raise NotImplementedError

    def attend_latent(
        self, inputs: Projections, attention: Attention, cache: KVCache, rotary: Tensor, batch: TokenBatch
    ) -> Tensor:
        """As `attend`, for attention with a `Latent`. The result is `[tokens, heads * value_size]`.

        `inputs.key` is the rotary key, and `inputs.value` the latent. Only `cache.keys` is used, which is never FP8.
        """
        raise NotImplementedError

    def convolve(self, x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch) -> Tensor:
        """Convolve each sequence's tokens, which follow those in `state`, and leave the latest ones there.

        Rows of `x` may be strided. `state` is `[sequences, taps - 1, channels]`, oldest first. Padding comes only
        before a sequence's first token, where the state is zero. It leaves the state so, and gives any finite numbers.
        """
        raise NotImplementedError

    def delta_rule(self, qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch) -> Tensor:
        """Run the recurrence over each sequence's tokens, and return its normalized, gated outputs.

        `qkv` has been convolved. `gates` holds z, b and a side by side, in rows that may be strided. `state` is
        float32 `[sequences, value_heads, key_size, value_size]`. Padding is as for `convolve`.
        """
        raise NotImplementedError

    def float32_linear(self, x: Tensor, layer: DenseLinear) -> Tensor:
        """`x @ layer.weight.T` in float32, for the router that `MoE.float32_logits` describes."""
        raise NotImplementedError

    def route(self, logits: Tensor, moe: MoE) -> tuple[Tensor, Tensor]:
        """`[tokens, top_k]` of int64 experts, the best first and in range even for NaN, and of float32 weights.

        With a `shared_gate`, the rows of `logits` may be strided.
        """
        raise NotImplementedError

    def experts(
        self, x: Tensor, moe: MoE, chosen: Tensor, weights: Tensor, add: Tensor | None, shared: SharedOutput | None
    ) -> Tensor:
        """The weighted sum of each token's chosen experts, plus `add`, and with a `shared_gate`, plus `shared`."""
        raise NotImplementedError
