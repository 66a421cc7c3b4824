"""The CPU's quantized matmul kernels: which weights they accept, and how one matmul becomes a task."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.backends.cpu import integers, layout
from qbackend.backends.cpu.arguments import count_small_items
from qbackend.backends.cpu.isa import instruction_set
from qbackend.backends.cpu.program import Program, get_task
from qbackend.plugin import WEIGHT_FEATURES, Kernel, Packed, QuantizedWeight, WeightSpec, ceil_div

# The three buffers of `tasks/quantized.py`: the totals, the panel, and the inputs as float32.
MATMUL_SCRATCH_BYTES = (
    layout.TOKEN_BLOCK * layout.N_TILE_BYTES
    + layout.MAX_K_TILE * layout.N_TILE_BYTES
    + layout.REGISTER_TOKENS * layout.MAX_K_TILE * 4
)
MIN_ITEM_WORK = 2**20  # multiplications; smaller items cost more to hand out than they gain in balance
MAX_ITEMS_PER_THREAD = 16


class VectorKernel(Kernel):
    """Multiplies by quantized weights with SIMD code that is compiled for this processor."""

    name = "cpu-vector"
    device_type = "cpu"
    features = WEIGHT_FEATURES
    batch_invariant = True

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.bits == 8 and isinstance(spec.values, tuple):
            return "has no lookup for 8-bit tables"
        if layout.k_tile_width(spec) < layout.K_STEP:
            return f"needs groups of a multiple of {layout.K_STEP} columns, not {spec.block[1]}"
        if spec.wraps and spec.scales.flat:
            return "needs float32 scales for blocks that wrap"
        return None

    def constants(self, spec: WeightSpec, dtype: torch.dtype) -> layout.WeightConstants:
        """What is compiled into the matmul of such a weight with activations of this dtype."""
        return layout.weight_constants(spec, dtype)

    def prepare(self, weight: QuantizedWeight) -> Packed:
        return layout.pack(weight)

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return layout.unpack(packed, spec)

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        return self._matmul(x, packed, spec, bias, groups=None)

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        return self._matmul(x, stacked, spec, bias=None, groups=groups)

    def _matmul(
        self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None, groups: Tensor | None
    ) -> Tensor:
        if x.dtype == torch.float16:  # the tasks read only bfloat16 and float32
            float_bias = None if bias is None else bias.float()
            return self._matmul(x.float(), packed, spec, float_bias, groups).half()
        if spec.columns % layout.K_STEP:
            x = F.pad(x, (0, -spec.columns % layout.K_STEP))
        program = Program()
        out = x.new_empty((x.shape[0], spec.rows))
        grouping = None if groups is None else add_sort_by_expert(program, groups, len(packed["codes"]))
        add_matmul(program, add_inputs(program, x, self, spec), packed, spec, out, bias=bias, grouping=grouping)
        program.run()
        return out

    def to_dense(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        if dtype == torch.float16:
            return self.to_dense(packed, spec, torch.float32).half()
        program = Program()
        n_tiles = len(packed["codes"])
        transposed = torch.empty((layout.padded_in_features(spec), n_tiles * layout.N_TILE), dtype=dtype, device="cpu")
        # The table stays float32, so that each weight is rounded once, as in the reference.
        task = get_task("k_tiles.to_dense", dtype, layout.weight_constants(spec, torch.float32))
        num_items = count_items(program, n_tiles, work=transposed.numel())
        program.add(task, num_items, *_weight_arguments(program, packed, spec), program.address(transposed))
        program.run()
        return transposed[: spec.columns, : spec.rows].T

    def look_up(self, indices: Tensor, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        if dtype == torch.float16:
            return self.look_up(indices, packed, spec, torch.float32).half()
        program = Program()
        rows = add_look_up(program, indices.contiguous(), packed, spec, dtype)
        program.run()
        return rows.contiguous()

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        return 2, layout.DIRECT_TOKENS, layout.REGISTER_TOKENS, layout.TOKEN_BLOCK


class IntegerKernel(VectorKernel):
    """Rounds activations and tables to 16-bit integers, which is about twice as fast on x86 without AVX-512."""

    name = "cpu-integer"
    priority = VectorKernel.priority + 1
    precision = torch.float16

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if instruction_set().int16_dot is None:
            return f"is not for {instruction_set().name}"
        if spec.values == "e4m3":
            return "has too little range for FP8"
        if spec.wraps:
            return "needs blocks that stay within a row"
        return super().refusal(spec, device, dtype) or integers.table_refusal(self.constants(spec, dtype))

    def constants(self, spec: WeightSpec, dtype: torch.dtype) -> layout.WeightConstants:
        return integers.weight_constants(spec, dtype)

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        return *sorted(integers.DIRECT_VECTORS), layout.TOKEN_BLOCK


def count_items(program: Program, units: int, work: int) -> int:
    """How many items to cut a task into, given its indivisible `units` and its `work` in multiplications.

    Unless the units are too few, this is a multiple of the threads.
    """
    items_per_thread = work // (MIN_ITEM_WORK * program.threads)
    items_per_thread = max(1, min(MAX_ITEMS_PER_THREAD, items_per_thread))
    return min(units, program.threads * items_per_thread)


def _weight_arguments(program: Program, packed: Packed, spec: WeightSpec) -> tuple[int, ...]:
    """The task arguments that `tasks.k_tiles.PackedWeight` reads, in its order."""
    sizes = (spec.rows, layout.padded_in_features(spec), layout.group_size(spec), packed["scales"].shape[-2])
    return *sizes, *map(program.address, map(packed.get, layout.TENSORS))


def add_look_up(program: Program, indices: Tensor, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """Append the task that dequantizes the rows at some indices, and return the tensor that it fills."""
    rows = torch.empty((len(indices), layout.padded_in_features(spec)), dtype=dtype, device="cpu")
    program.add(
        get_task("k_tiles.look_up", dtype, layout.weight_constants(spec, torch.float32)),
        min(len(indices), program.threads),
        *_weight_arguments(program, packed, spec), len(indices), program.address(indices), program.address(rows),
    )  # fmt: skip
    return rows[:, : spec.columns]


class Grouping(NamedTuple):
    """Rows sorted by expert and cut into blocks. `tasks/experts.py` describes both tensors."""

    order: Tensor
    blocks: Tensor


def add_sort_by_expert(program: Program, expert_ids: Tensor, num_experts: int) -> Grouping:
    """Append the task that sorts rows by their expert. The result is filled in when the program runs."""
    num_rows = expert_ids.numel()
    # Each expert has at most one block that is not full.
    max_blocks = min(num_rows, num_experts + num_rows // layout.TOKEN_BLOCK)
    order = expert_ids.new_empty(num_rows)
    blocks = expert_ids.new_empty(1 + 3 * max_blocks)
    address = program.address
    program.add(
        get_task("experts.sort_by_expert", torch.float32), 1,
        num_rows, address(expert_ids), num_experts, address(order), address(blocks),
        scratch_bytes=8 * num_experts,
    )  # fmt: skip
    return Grouping(order, blocks)


class Inputs(NamedTuple):
    """Activations, made ready for the matmul that has these constants."""

    x: Tensor
    constants: layout.WeightConstants
    rounded: Tensor | None = None  # the records of `tasks/integer_products.py`


def add_inputs(program: Program, x: Tensor, kernel: Kernel, spec: WeightSpec, others: Iterable[Inputs] = ()) -> Inputs:
    """Append the task that rounds `x`, if the kernel needs one and none of `others` has the result."""
    assert isinstance(kernel, VectorKernel)
    constants = kernel.constants(spec, x.dtype)
    if not constants.in_integers:
        return Inputs(x, constants)
    width = constants.k_tile_width
    for other in others:
        if other.x is x and other.rounded is not None and other.constants.k_tile_width == width:
            return Inputs(x, constants, other.rounded)
    num_tokens, in_features = x.shape
    rounded = x.new_empty((ceil_div(in_features, width), num_tokens, integers.record_bytes(width)), dtype=torch.uint8)
    program.add(
        get_task("integer_products.round_inputs", x.dtype, width),
        min(num_tokens, count_small_items(program, x.numel())),
        num_tokens, in_features, program.address(rounded), program.address(x),
    )  # fmt: skip
    return Inputs(x, constants, rounded)


def add_matmul(
    program: Program,
    inputs: Inputs,
    packed: Packed,
    spec: WeightSpec,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    concurrent: bool = False,
    grouping: Grouping | None = None,
) -> None:
    """Append `out = x @ weight.T + bias + residual`.

    `out` and `residual` may be columns of wider matrices, with the same stride. With a grouping, `packed`
    holds every expert's weight, and `out` may have several consecutive rows for each row of `x`.
    """
    address = program.address
    x = inputs.x
    codes = packed["codes"]
    num_rows = len(out)
    if grouping is None:
        num_blocks = ceil_div(num_rows, layout.TOKEN_BLOCK)
        grouping_arguments: tuple[int, ...] = ()
        prefetch = codes
    else:
        num_blocks = len(grouping.blocks) // 3  # at most
        top_k = num_rows // len(x)
        grouping_arguments = (address(grouping.order), address(grouping.blocks), top_k)
        prefetch = None  # which experts are needed is not known yet

    task = get_task("quantized.matmul", x.dtype, grouping is not None, inputs.constants)
    n_tiles = codes.shape[-3]
    num_items = count_items(program, n_tiles * num_blocks, work=num_rows * spec.rows * spec.columns)
    program.add(
        task, num_items,
        *_weight_arguments(program, packed, spec),
        address(x if inputs.rounded is None else inputs.rounded), len(x),
        num_rows, address(bias), address(residual), address(out), out.stride(0),
        *grouping_arguments,
        scratch_bytes=MATMUL_SCRATCH_BYTES, concurrent=concurrent, prefetch=prefetch,
    )  # fmt: skip
