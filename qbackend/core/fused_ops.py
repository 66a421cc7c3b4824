"""What the fused step asks of a backend, and how it describes a model to one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor, nn

from qbackend.core.kernel import Stack

# "swiglu" is the SiLU of a vector's first half times its second half. "gelu" is the tanh form of GELU.
Activation = Literal["swiglu", "gelu"]


class NotCoveredError(Exception):
    """A fast path does not compute what a model or a call asks for. The message is the reason, as a clause."""


class Norm(NamedTuple):
    """RMS normalization, or with a bias, layer normalization."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention, with rotary positions that pair feature `i` with `i + head_size / 2`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int | None = None  # the sliding window: how many of the latest slots a token sees, if not all


@dataclass(frozen=True)
class Routed:
    """A mixture of SwiGLU experts. Each token goes to those with the highest logits, weighted by a softmax."""

    gate: Stack
    up: Stack
    down: Stack
    choices: int  # experts for each token (top-k)
    normalizes: bool  # whether the softmax is over the chosen experts, and not over all

    @property
    def stacks(self) -> tuple[Stack, Stack, Stack]:
        """The experts' gate, up and down weights."""
        return self.gate, self.up, self.down


@dataclass(frozen=True)
class Block:
    """One transformer block. The layers in a tuple read one input, and their outputs are concatenated.

    In a mixture of experts, `up` is the router and `down` the experts.
    """

    attention_norm: Norm
    qkv: tuple[nn.Linear, ...]
    attention: Attention
    out: nn.Linear
    mlp_norm: Norm
    up: tuple[nn.Linear, ...]
    down: nn.Linear | Routed
    activation: Activation = "swiglu"


@dataclass(frozen=True)
class Decoder:
    """A whole model, by reference to its modules' own weights. A layer is a `QuantizedLinear` or a dense one."""

    embedding: Tensor
    blocks: tuple[Block, ...]
    norm: Norm  # after the last block
    head: nn.Linear  # lm_head
    frequencies: Tensor  # of the rotary embedding, in radians for each position (inv_freq)
    rotary_gain: float  # a factor on its cosines and sines (attention_scaling)
    longest: int | None  # the most tokens for which this description holds
    position_embedding: Tensor | None = None  # learned, as in GPT-2

    def layers(self) -> Iterator[nn.Linear]:
        """Every linear layer but the experts'."""
        for block in self.blocks:
            yield from (x for x in (*block.qkv, block.out, *block.up, block.down) if not isinstance(x, Routed))
        yield self.head

    def stacks(self) -> Iterator[Stack]:
        """The experts' weights, in every block that has them."""
        return (stack for block in self.blocks if isinstance(block.down, Routed) for stack in block.down.stacks)


class Rows(NamedTuple):
    """The inputs of one step, as contiguous int64 `[batch_size, seq_len]` tensors. The KV cache holds no padding."""

    tokens: Tensor
    positions: Tensor  # rows of the rotary table
    slots: Tensor  # where the token's key and value go in its sequence's cache; -1 for padding
    visible: Tensor  # the context length: how many slots the token attends to; with 0 its attention gives zeros


class Operations(ABC):
    """The kernels that a backend supplies to the fused step.

    Activations are contiguous `[num_tokens, features]`, in the compute dtype. `add` is a residual.
    """

    batch_invariant = False  # whether a token's bits are the same whatever else is in the batch
    mixes_experts = False  # whether it has `route` and `mix`
    recorded_prompt_rows = 0  # a prefill of up to so many tokens is bound by launches, so it is padded and recorded

    @abstractmethod
    def refusal(self, decoder: Decoder) -> str | None:
        """Why these operations cannot run such a model, as a clause that can follow "because". None if they can."""

    @abstractmethod
    def take(self, table: Tensor, indices: Tensor, add: Tensor | None = None) -> Tensor:
        """An embedding lookup: `table[indices.flatten()]`, plus `add`. The indices are in range."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalize each token's features."""

    @abstractmethod
    def linear(self, x: Tensor, layers: Sequence[nn.Linear], add: Tensor | None = None) -> Tensor:
        """The layers' outputs, concatenated, plus `add`."""

    @abstractmethod
    def activated(self, x: Tensor, layers: Sequence[nn.Linear], activation: Activation) -> Tensor:
        """The activation of `linear(x, layers)`."""

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, rotary: Tensor, rows: Rows) -> Tensor:
        """Rotate queries and keys, store keys and values, and attend. May overwrite `qkv`.

        `cache` is `[2, batch_size, kv_heads, capacity, head_size]`, keys first, with a capacity that 128
        divides. Slots not yet written hold anything, NaN included. `rotary` is float32
        `[positions, head_size]`: a position's cosines, then its sines.
        """

    def route(self, logits: Tensor, routed: Routed) -> tuple[Tensor, Tensor]:
        """Choose each token's experts from the router's logits.

        Returns int64 experts, the best first and in range even for NaN, and float32 weights, both
        `[num_tokens, choices]`.
        """
        raise NotImplementedError

    def mix(self, x: Tensor, routed: Routed, chosen: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        """The weighted sum of each token's chosen experts, plus `add`."""
        raise NotImplementedError

    @abstractmethod
    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that repeats `step`, which calls only these operations, on the same tensors.

        On CUDA this captures a CUDA graph.
        """
