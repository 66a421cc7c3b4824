"""The fused step's operations on the CPU. Each appends tasks, so a recorded step is one program."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qbackend.backends.cpu.kernel import VectorKernel, add_grouping, add_product, count_items
from qbackend.backends.cpu.layout import STEP
from qbackend.backends.cpu.program import Program, compiled
from qbackend.plugin import Activation, Attention, Decoder, Norm, Operations, QuantizedLinear, Routed, Rows, ceil_div

SHARED_ELEMENTS = 2**14  # below this, a row-wise task is quicker on one thread

_recording = threading.local()


@contextmanager
def _program() -> Iterator[Program]:
    """The program being recorded, or else one that runs at once."""
    recorded = getattr(_recording, "program", None)
    program = recorded or Program()
    yield program
    if recorded is None:
        program.run()


def _row_items(program: Program, x: Tensor) -> int:
    return 1 if x.numel() < SHARED_ELEMENTS else min(x.shape[0], program.threads)


class CpuOperations(Operations):
    batch_invariant = mixes_experts = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def refusal(self, decoder: Decoder) -> str | None:
        if self.dtype == torch.float16:
            return "on the CPU it computes in bfloat16 or float32"
        for layer in decoder.layers():
            if isinstance(layer, QuantizedLinear) and not isinstance(layer.choice.kernel, VectorKernel):
                return f"layer {layer.name!r} is served by the {layer.choice.kernel.name!r} kernel"
            if layer.in_features % STEP:
                return f"it needs widths that {STEP} divides, not {layer.in_features}"
        if any(not isinstance(stack.kernel, VectorKernel) or stack.spec.columns % STEP for stack in decoder.stacks()):
            return f"it needs experts on the {VectorKernel.name!r} kernel, with widths that {STEP} divides"
        return None

    def _rowwise(self, name: str, form: tuple[object, ...], out: Tensor, *inputs: Tensor | None) -> Tensor:
        with _program() as program:
            task = compiled(name, self.dtype, out.shape[1], *form)
            program.add(task, _row_items(program, out), out.shape[0], *map(program.address, (*inputs, out)))
        return out

    def take(self, table: Tensor, indices: Tensor, add: Tensor | None = None) -> Tensor:
        out = table.new_empty((indices.numel(), table.shape[1]))
        return self._rowwise("rowwise.take", (add is not None,), out, table, indices, add)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._rowwise(
            "rowwise.norm", (norm.eps, norm.bias is not None), torch.empty_like(x), x, norm.weight, norm.bias
        )

    def linear(self, x: Tensor, layers: Sequence[nn.Linear], add: Tensor | None = None) -> Tensor:
        widths = [layer.out_features for layer in layers]
        out = x.new_empty((x.shape[0], sum(widths)))
        orders = [layer.packed.get("order") if isinstance(layer, QuantizedLinear) else None for layer in layers]
        inputs = [
            x if order is None else self._rowwise("rowwise.reorder", (), torch.empty_like(x), x, order)
            for order in orders
        ]
        outputs = out.split_with_sizes(widths, 1)
        adds = [None] * len(layers) if add is None else add.split_with_sizes(widths, 1)
        with _program() as program:
            for index, (layer, source, more, target) in enumerate(zip(layers, inputs, adds, outputs, strict=True)):
                if isinstance(layer, QuantizedLinear):
                    add_product(program, source, layer.packed, layer.spec, layer.bias, more, target, index > 0)
                    continue
                at, rows, weight = program.address, x.shape[0], layer.weight
                program.add(
                    compiled("dense.product", self.dtype, layer.in_features),
                    count_items(program, ceil_div(layer.out_features, 16), rows * weight.numel()),
                    at(x), rows, at(weight), layer.out_features, at(layer.bias), at(more), at(target), out.shape[1],
                    scratch=64, alongside=index > 0, warm=weight,
                )  # fmt: skip
        return out

    def activated(self, x: Tensor, layers: Sequence[nn.Linear], activation: Activation) -> Tensor:
        return self._activate(self.linear(x, layers), activation)

    def _activate(self, up: Tensor, activation: Activation) -> Tensor:
        out = up.new_empty((len(up), up.shape[1] // (2 if activation == "swiglu" else 1)))
        return self._rowwise(f"rowwise.{activation}", (), out, up)

    def route(self, logits: Tensor, routed: Routed) -> tuple[Tensor, Tensor]:
        (rows, experts), shape = logits.shape, (len(logits), routed.choices)
        chosen, weights = logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)
        with _program() as program:
            task = compiled("experts.route", self.dtype, experts, routed.choices, routed.normalizes)
            addresses = map(program.address, (logits, chosen, weights))
            program.add(task, _row_items(program, logits), rows, *addresses, scratch=4 * experts)
        return chosen, weights

    def mix(self, x: Tensor, routed: Routed, chosen: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        gate_up, outputs = (x.new_empty((chosen.numel(), n)) for n in (2 * routed.up.spec.rows, x.shape[1]))
        with _program() as program:
            grouping = add_grouping(program, chosen, routed.up.count)
            for stack, half in zip(routed.stacks[:2], gate_up.chunk(2, 1), strict=True):
                add_product(program, x, stack.packed, stack.spec, None, None, half, stack is routed.up, grouping)
        inner = self._activate(gate_up, "swiglu")
        with _program() as program:
            add_product(program, inner, routed.down.packed, routed.down.spec, None, None, outputs, grouping=grouping)
        return self._rowwise("experts.mix", (routed.choices,), torch.empty_like(x), outputs, weights, add)

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, rotary: Tensor, rows: Rows) -> Tensor:
        shape = attention.heads, attention.kv_heads, attention.head_size
        count, capacity = qkv.shape[0], cache.shape[3]
        out = qkv.new_empty((count, attention.heads * attention.head_size))
        together = max(size for size in range(1, 5) if attention.heads // attention.kv_heads % size == 0)
        norms = [norm and norm.weight for norm in (attention.query_norm, attention.key_norm)]
        with _program() as program:
            at = program.address
            shared = count, rows.tokens.shape[1], at(qkv), at(cache[0]), at(cache[1]), capacity
            program.add(
                compiled("attention.rotate", self.dtype, *shape, attention.key_norm and attention.key_norm.eps),
                _row_items(program, qkv),
                *shared, at(rotary), at(rows.positions), at(rows.slots), *map(at, norms),
            )  # fmt: skip
            program.add(
                compiled("attention.attend", self.dtype, *shape, together, attention.scale),
                min(count * attention.heads // together, 4 * program.threads),
                *shared, at(rows.visible), attention.window or capacity, at(out),
                scratch=4 * together * capacity,
            )  # fmt: skip
        return out

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        program = _recording.program = Program()
        try:
            result = step()
        finally:
            _recording.program = None

        def replay() -> Tensor:
            program.run()
            return result

        return replay
