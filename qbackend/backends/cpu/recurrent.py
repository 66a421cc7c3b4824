"""How the recurrent layers become the tasks of `tasks/convolution.py` and `tasks/delta_rule.py`."""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from qbackend.backends.cpu.arguments import count_small_items, norm_arguments
from qbackend.backends.cpu.isa import MAX_LANES
from qbackend.backends.cpu.kernel import count_items
from qbackend.backends.cpu.program import Program, get_task
from qbackend.plugin import Convolution, GatedDeltaNet, TokenBatch

CHUNK = 16  # tokens that pass over one strip of a state before the next strip
MAX_STRIP_VECTORS = 4


class ScratchOffsets(NamedTuple):
    """Where the float32 buffers of `tasks/delta_rule.py` start."""

    strip: int  # [key_size, a strip's columns]
    queries: int  # [CHUNK, key_size]
    keys: int  # [CHUNK + 1, key_size]
    outputs: int  # [CHUNK, value_size]
    recalled: int  # [value_size]
    decays: int  # [CHUNK], like the next
    strengths: int
    end: int


@cache
def scratch_offsets(key_size: int, value_size: int) -> ScratchOffsets:
    strip = key_size * MAX_STRIP_VECTORS * MAX_LANES
    counts = (strip, CHUNK * key_size, (CHUNK + 1) * key_size, CHUNK * value_size, value_size, CHUNK, CHUNK)
    return ScratchOffsets(*accumulate((4 * count for count in counts), initial=0))


def add_convolution(program: Program, x: Tensor, conv: Convolution, state: Tensor, batch: TokenBatch) -> Tensor:
    """Append `Operations.convolve`, and return the tensor that it fills."""
    address = program.address
    channels, taps = conv.weight.shape
    out = x.new_empty(x.shape)
    program.add(
        get_task("convolution.convolve", x.dtype, taps, conv.activation),
        count_small_items(program, x.numel() * taps),
        batch.num_sequences, address(batch.starts), channels, address(x), x.stride(0),
        address(conv.weight), address(conv.bias), address(state), address(batch.slots), address(out),
    )  # fmt: skip
    return out


def add_delta_rule(
    program: Program, qkv: Tensor, gates: Tensor, mixer: GatedDeltaNet, state: Tensor, batch: TokenBatch
) -> Tensor:
    """Append `Operations.delta_rule`, and return the tensor that it fills."""
    address = program.address
    out = qkv.new_empty((len(qkv), mixer.value_heads * mixer.value_size))
    program.add(
        get_task("delta_rule.recur", qkv.dtype, mixer.key_size, mixer.value_size),
        count_items(program, batch.num_sequences * mixer.value_heads, work=out.numel() * mixer.key_size),
        batch.num_sequences, address(batch.starts), mixer.key_heads, mixer.value_heads,
        address(qkv), address(gates), gates.stride(0), address(mixer.log_decay), address(mixer.decay_bias),
        address(state), address(batch.slots), address(out), *norm_arguments(program, mixer.norm),
        scratch_bytes=scratch_offsets(mixer.key_size, mixer.value_size).end, prefetch=state,
    )  # fmt: skip
    return out
