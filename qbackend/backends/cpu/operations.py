"""The fused decode step's operations on the CPU.

Each operation allocates its output and appends tasks to a program. Ordinarily that program runs at once.
Under `record`, all operations append to the same program, so replaying a whole step is one native call.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from qbackend.backends.cpu.kernel import VectorKernel, add_matmul, add_sort_by_expert, count_items
from qbackend.backends.cpu.layout import K_STEP
from qbackend.backends.cpu.program import Program, get_task
from qbackend.plugin import Activation, Attention, Decoder, Norm, Operations, QuantizedLinear, Routed, Rows, ceil_div

MIN_PARALLEL_ELEMENTS = 2**14  # below this, a row-wise task is quicker on one thread
MAX_LANES = 16  # float32 numbers in the widest vector of any instruction set
MAX_HEADS_PER_PASS = 4  # query heads that attend together, reading their keys and values once

_recording = threading.local()


@contextmanager
def _current_program() -> Iterator[Program]:
    """The program being recorded, or else a new one that runs when the block ends."""
    recorded = getattr(_recording, "program", None)
    if recorded is not None:
        yield recorded
        return
    program = Program()
    yield program
    program.run()


def _count_row_items(program: Program, x: Tensor) -> int:
    """How many items to cut a task over the rows of `x` into."""
    if x.numel() < MIN_PARALLEL_ELEMENTS:
        return 1
    return min(x.shape[0], program.threads)


class CpuOperations(Operations):
    """Runs the fused step with the tasks in `tasks/`."""

    batch_invariant = True
    mixes_experts = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def refusal(self, decoder: Decoder) -> str | None:
        subject = "the cpu backend's fused step"
        if self.dtype == torch.float16:
            return f"{subject} needs bfloat16 or float32, not float16"
        for layer in decoder.layers():
            if isinstance(layer, QuantizedLinear) and not isinstance(layer.choice.kernel, VectorKernel):
                return (
                    f"{subject} needs the {VectorKernel.name!r} kernel, "
                    f"but layer {layer.name!r} runs on the {layer.choice.kernel.name!r} kernel"
                )
            if layer.in_features % K_STEP:
                return f"{subject} needs in_features to be a multiple of {K_STEP}, not {layer.in_features}"
        for experts in decoder.stacks():
            if not isinstance(experts.kernel, VectorKernel) or experts.spec.columns % K_STEP:
                return (
                    f"{subject} needs experts on the {VectorKernel.name!r} kernel, "
                    f"with in_features a multiple of {K_STEP}"
                )
        return None

    def _rowwise(
        self, name: str, inputs: Sequence[Tensor | None], out: Tensor, constants: Sequence[Hashable] = ()
    ) -> Tensor:
        """Append a task that is compiled for `(width, *constants)` and takes `(num_tokens, *inputs, out)`."""
        num_tokens, width = out.shape
        with _current_program() as program:
            task = get_task(name, self.dtype, width, *constants)
            addresses = map(program.address, (*inputs, out))
            program.add(task, _count_row_items(program, out), num_tokens, *addresses)
        return out

    def take(self, table: Tensor, indices: Tensor, add: Tensor | None = None) -> Tensor:
        out = table.new_empty((indices.numel(), table.shape[1]))
        return self._rowwise("rowwise.embedding", (table, indices, add), out, constants=(add is not None,))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        is_layer_norm = norm.bias is not None
        out = torch.empty_like(x)
        return self._rowwise("rowwise.norm", (x, norm.weight, norm.bias), out, constants=(norm.eps, is_layer_norm))

    def linear(self, x: Tensor, layers: Sequence[nn.Linear], add: Tensor | None = None) -> Tensor:
        widths = [layer.out_features for layer in layers]
        out = x.new_empty((x.shape[0], sum(widths)))
        inputs = [self._in_stored_order(x, layer) for layer in layers]
        outputs = out.split_with_sizes(widths, 1)
        residuals = [None] * len(layers) if add is None else add.split_with_sizes(widths, 1)
        with _current_program() as program:
            for index, layer in enumerate(layers):
                concurrent = index > 0  # the layers write different columns, so none waits for another
                if isinstance(layer, QuantizedLinear):
                    add_matmul(
                        program,
                        inputs[index],
                        layer.packed,
                        layer.spec,
                        outputs[index],
                        bias=layer.bias,
                        residual=residuals[index],
                        concurrent=concurrent,
                    )
                else:
                    self._add_dense_matmul(program, x, layer, outputs[index], residuals[index], concurrent)
        return out

    def _in_stored_order(self, x: Tensor, layer: nn.Linear) -> Tensor:
        """`x`, permuted if the layer's columns are, as by GPTQ's `desc_act`."""
        order = layer.packed.get("order") if isinstance(layer, QuantizedLinear) else None
        if order is None:
            return x
        return self._rowwise("rowwise.reorder", (x, order), torch.empty_like(x))

    def _add_dense_matmul(
        self, program: Program, x: Tensor, layer: nn.Linear, out: Tensor, residual: Tensor | None, concurrent: bool
    ) -> None:
        address = program.address
        num_tokens = x.shape[0]
        weight = layer.weight
        num_items = count_items(program, ceil_div(layer.out_features, MAX_LANES), work=num_tokens * weight.numel())
        program.add(
            get_task("dense.matmul", self.dtype, layer.in_features), num_items,
            address(x), num_tokens, address(weight), layer.out_features,
            address(layer.bias), address(residual), address(out), out.stride(0),
            scratch_bytes=4 * MAX_LANES, concurrent=concurrent, prefetch=weight,
        )  # fmt: skip

    def activated(self, x: Tensor, layers: Sequence[nn.Linear], activation: Activation) -> Tensor:
        return self._activate(self.linear(x, layers), activation)

    def _activate(self, x: Tensor, activation: Activation) -> Tensor:
        num_tokens, width = x.shape
        if activation == "swiglu":
            width //= 2
        return self._rowwise(f"rowwise.{activation}", (x,), x.new_empty((num_tokens, width)))

    def route(self, logits: Tensor, routed: Routed) -> tuple[Tensor, Tensor]:
        num_tokens, num_experts = logits.shape
        top_k = routed.choices
        expert_ids = logits.new_empty((num_tokens, top_k), dtype=torch.int64)
        weights = logits.new_empty((num_tokens, top_k), dtype=torch.float32)
        with _current_program() as program:
            address = program.address
            task = get_task("experts.route", self.dtype, num_experts, top_k, routed.normalizes)
            program.add(
                task, _count_row_items(program, logits),
                num_tokens, address(logits), address(expert_ids), address(weights),
                scratch_bytes=4 * num_experts,
            )  # fmt: skip
        return expert_ids, weights

    def mix(self, x: Tensor, routed: Routed, chosen: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        gate, up, down = routed.stacks
        num_rows = chosen.numel()  # one for each expert of each token
        gate_up = x.new_empty((num_rows, 2 * up.spec.rows))
        expert_outputs = x.new_empty((num_rows, x.shape[1]))
        gate_out, up_out = gate_up.chunk(2, 1)
        with _current_program() as program:
            grouping = add_sort_by_expert(program, chosen, up.count)
            add_matmul(program, x, gate.packed, gate.spec, gate_out, grouping=grouping)
            add_matmul(program, x, up.packed, up.spec, up_out, grouping=grouping, concurrent=True)
        hidden = self._activate(gate_up, "swiglu")
        with _current_program() as program:
            add_matmul(program, hidden, down.packed, down.spec, expert_outputs, grouping=grouping)
        out = torch.empty_like(x)
        return self._rowwise("experts.combine", (expert_outputs, weights, add), out, constants=(routed.choices,))

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, rotary: Tensor, rows: Rows) -> Tensor:
        heads = attention.heads
        kv_heads = attention.kv_heads
        head_size = attention.head_size
        num_tokens = qkv.shape[0]
        query_len = rows.tokens.shape[1]
        capacity = cache.shape[3]
        sliding_window = attention.window or capacity
        heads_per_pass = max(count for count in range(1, MAX_HEADS_PER_PASS + 1) if heads // kv_heads % count == 0)
        query_norm = None if attention.query_norm is None else attention.query_norm.weight
        key_norm = None if attention.key_norm is None else attention.key_norm.weight
        norm_eps = None if attention.key_norm is None else attention.key_norm.eps

        out = qkv.new_empty((num_tokens, heads * head_size))
        with _current_program() as program:
            address = program.address
            keys = address(cache[0])
            values = address(cache[1])
            program.add(
                get_task("attention.rope_and_cache", self.dtype, heads, kv_heads, head_size, norm_eps),
                _count_row_items(program, qkv),
                num_tokens, query_len, address(qkv), keys, values, capacity,
                address(rotary), address(rows.positions), address(rows.slots), address(query_norm), address(key_norm),
            )  # fmt: skip
            program.add(
                get_task("attention.attend", self.dtype, heads, kv_heads, head_size, heads_per_pass, attention.scale),
                min(num_tokens * heads // heads_per_pass, 4 * program.threads),
                num_tokens, query_len, address(qkv), keys, values, capacity,
                address(rows.visible), sliding_window, address(out),
                scratch_bytes=4 * heads_per_pass * capacity,
            )  # fmt: skip
        return out

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        program = Program()
        _recording.program = program
        try:
            result = step()
        finally:
            _recording.program = None

        def replay() -> Tensor:
            program.run()
            return result

        return replay
