"""What the fused step asks of a backend, and how it describes a model to one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor, nn

from qbackend.core.kernel import Stack

# `silu` of a vector's first half times its second, or the tanh form of GELU.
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
    window: int | None = None  # how many of the latest slots a token sees, if not all


@dataclass(frozen=True)
class Routed:
    """SwiGLU experts. Each token goes to those with the highest logits, weighted by a softmax."""

    gate: Stack
    up: Stack
    down: Stack
    choices: int
    normalizes: bool  # whether the softmax is over the chosen experts, and not over all

    @property
    def stacks(self) -> tuple[Stack, Stack, Stack]:
        return self.gate, self.up, self.down


@dataclass(frozen=True)
class Block:
    """One transformer block. A tuple of layers reads one input, and its outputs lie side by side.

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
    norm: Norm
    head: nn.Linear
    frequencies: Tensor  # of the rotary embedding, in radians a position
    rotary_gain: float
    longest: int | None  # the most tokens for which this description holds
    position_embedding: Tensor | None = None

    def layers(self) -> Iterator[nn.Linear]:
        for block in self.blocks:
            yield from (x for x in (*block.qkv, block.out, *block.up, block.down) if not isinstance(x, Routed))
        yield self.head

    def stacks(self) -> Iterator[Stack]:
        return (stack for block in self.blocks if isinstance(block.down, Routed) for stack in block.down.stacks)


class Rows(NamedTuple):
    """The tokens of one step: contiguous int64 `[sequences, tokens]` tensors. The cache holds no padding."""

    tokens: Tensor
    positions: Tensor  # rows of the rotary table
    slots: Tensor  # where the token's key and value go in its sequence's cache; -1 for padding
    visible: Tensor  # how many slots the token attends to; with 0 its attention gives zeros


class Operations(ABC):
    """A backend's share of the fused step. Activations are contiguous `[rows, features]`, in the compute dtype."""

    batch_invariant = False  # whether a row's bits are the same whatever else is in the step
    mixes_experts = False  # whether it has `route` and `mix`
    recorded_prompt_rows = 0  # up to so many, launches take longer than the work, so prompts are padded and recorded

    @abstractmethod
    def refusal(self, decoder: Decoder) -> str | None:
        """Why these operations cannot run such a model, or None if they can."""

    @abstractmethod
    def take(self, table: Tensor, indices: Tensor, add: Tensor | None = None) -> Tensor:
        """The rows `table[indices.flatten()]`, plus `add`. The indices are in range."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, layers: Sequence[nn.Linear], add: Tensor | None = None) -> Tensor:
        """The layers' outputs side by side, plus `add`."""

    @abstractmethod
    def activated(self, x: Tensor, layers: Sequence[nn.Linear], activation: Activation) -> Tensor:
        """The activation of `linear(x, layers)`."""

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, rotary: Tensor, rows: Rows) -> Tensor:
        """Rotate queries and keys, store keys and values, and attend. May overwrite `qkv`.

        `cache` is `[2, sequences, kv_heads, capacity, head_size]`, keys first, with a capacity that 128
        divides. Slots not yet written hold anything, NaN included. `rotary` is float32
        `[positions, head_size]`: a position's cosines, then its sines.
        """

    def route(self, logits: Tensor, routed: Routed) -> tuple[Tensor, Tensor]:
        """`[rows, choices]` of int64 experts, the best first and in range even for NaN, and of float32 weights."""
        raise NotImplementedError

    def mix(self, x: Tensor, routed: Routed, chosen: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        """The weighted sum of each row's chosen experts, plus `add`."""
        raise NotImplementedError

    @abstractmethod
    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that repeats `step`, which calls only these operations, on the same tensors."""
