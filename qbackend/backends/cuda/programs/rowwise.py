"""Programs that treat each row by itself."""

import triton
import triton.language as tl

from qbackend.backends.cuda.programs import threads


@triton.jit
def norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    threads.start_next_launch(OVERLAP)
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    gains = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    threads.await_inputs(OVERLAP)
    values = tl.load(x + at, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, column < WIDTH)


@triton.jit
def gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate_up + row * (2 * WIDTH) + column, column < WIDTH, 0.0).to(tl.float32)
    ups = tl.load(gate_up + row * (2 * WIDTH) + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gates * tl.sigmoid(gates) * ups, column < WIDTH)
