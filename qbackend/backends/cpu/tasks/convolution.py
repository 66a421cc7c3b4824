"""The causal depthwise convolution over tokens.

    x        [num_tokens, channels]                 rows may be strided
    weight   [channels, taps]                       the last tap meets the current token
    state    [sequences, taps - 1, channels]        the latest inputs, oldest first
    out      [num_tokens, channels]

A vector of channels goes through all of a sequence's tokens, with its weights and its latest inputs in registers.
The items divide the sequences and the channels, so none reads a state that another writes.
"""

from qbackend.backends.cpu.tasks.activations import ACTIVATIONS
from qbackend.backends.cpu.tasks.scheduler import Item, tokens_of
from qbackend.backends.cpu.vectors import I64, Emitter, Value, Variable
from qbackend.plugin import Activation


def convolve(e: Emitter, frame: Value, taps: int, activation: Activation) -> None:
    """`out = activation(conv(x) + bias)`, which also brings the state up to date. `bias` may be null."""
    item = Item(e, frame)
    sequences, starts, channels, x, x_stride, weight, bias, state, slots, out = item.next_arguments(10)
    for sequence, channel, lanes in item.vectors_of(sequences, channels):
        all_taps = e.read(weight, channel * taps, lanes * taps)
        weights = [all_taps.shuffle(range(tap, lanes * taps, taps)) for tap in range(taps)]
        biases = e.read_optional(bias, channel, 0.0, lanes)
        state_indices = [(sequence * (taps - 1) + tap) * channels + channel for tap in range(taps - 1)]
        history = [Variable(e.read(state, index, lanes)) for index in state_indices]

        with e.loop(*tokens_of(e, starts, sequence)) as token:
            is_real = e.load(slots + token * 8, I64).compare(">=", 0)
            current = e.read(x, token * x_stride + channel, lanes).where(is_real, 0.0)
            window = [*(earlier.value for earlier in history), current]
            total = biases
            for inputs, tap_weights in zip(window, weights, strict=True):
                total = inputs.fma(tap_weights, total)
            e.write(out, token * channels + channel, ACTIVATIONS[activation](total))
            for earlier, later in zip(history, window[1:], strict=True):
                earlier.value = later

        for index, latest in zip(state_indices, history, strict=True):
            e.write(state, index, latest.value)
