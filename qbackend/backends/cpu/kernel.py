"""The CPU kernel: what it accepts, and how one product becomes a task."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qbackend.backends.cpu import layout
from qbackend.backends.cpu.program import Program, compiled
from qbackend.plugin import Kernel, Packed, QuantizedWeight, WeightSpec, ceil_div, code_values

SCRATCH_BYTES = ((layout.ROW_BLOCK + layout.PANEL) * layout.TILE + layout.SWEEP_ROWS * layout.PANEL) * 4
ITEM_WORK = 2**20  # multiplications; smaller items cost more to hand out than they gain in balance


class VectorKernel(Kernel):
    name = "cpu-vector"
    device_type = "cpu"
    batch_invariant = True

    def refusal(self, spec: WeightSpec, device: torch.device, dtype: torch.dtype) -> str | None:
        if spec.bits == 8 and isinstance(spec.values, tuple):
            return "has no lookup for 8-bit tables"
        if layout.window_columns(spec) < layout.STEP:
            return f"needs groups of a multiple of {layout.STEP} columns, not {spec.block[1]}"
        return None

    def prepare(self, weight: QuantizedWeight) -> Packed:
        return layout.pack(weight)

    def restore(self, packed: Packed, spec: WeightSpec) -> QuantizedWeight:
        return layout.unpack(packed, spec)

    def multiply(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None) -> Tensor:
        return self._run(x, packed, spec, bias, None)

    def multiply_groups(self, x: Tensor, stacked: Packed, spec: WeightSpec, groups: Tensor) -> Tensor:
        return self._run(x, stacked, spec, None, groups)

    def _run(self, x: Tensor, packed: Packed, spec: WeightSpec, bias: Tensor | None, groups: Tensor | None) -> Tensor:
        if x.dtype == torch.float16:
            return self._run(x.float(), packed, spec, None if bias is None else bias.float(), groups).half()
        if spec.columns % layout.STEP:
            x = F.pad(x, (0, -spec.columns % layout.STEP))
        program, out = Program(), x.new_empty((x.shape[0], spec.rows))
        grouping = None if groups is None else add_grouping(program, groups, len(packed["codes"]))
        add_product(program, x, packed, spec, bias, None, out, grouping=grouping)
        program.run()
        return out

    def to_dense(self, packed: Packed, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        if dtype == torch.float16:
            return self.to_dense(packed, spec, torch.float32).half()
        program, tiles = Program(), len(packed["codes"])
        out = torch.empty((layout.padded_columns(spec), tiles * layout.TILE), dtype=dtype, device="cpu")
        task = compiled("windows.decode", dtype, *_form(spec, torch.float32))
        program.add(
            task, count_items(program, tiles, out.numel()), *_arguments(program, packed, spec), program.address(out)
        )
        program.run()
        return out[: spec.columns, : spec.rows].T

    def row_thresholds(self, spec: WeightSpec) -> tuple[int, ...]:
        return 2, layout.DIRECT_ROWS, layout.SWEEP_ROWS, layout.ROW_BLOCK


def count_items(program: Program, units: int, work: int) -> int:
    """How many items to cut `units` pieces into: a multiple of the threads, each worth handing out."""
    return min(units, program.threads * max(1, min(16, work // (ITEM_WORK * program.threads))))


@cache
def _form(spec: WeightSpec, table_dtype: torch.dtype) -> tuple[object, ...]:
    """The constants of a `PackedWeight`."""
    values: object = spec.values
    if spec.bits == 4:
        values = tuple(torch.tensor(code_values(spec.values, 4), dtype=table_dtype, device="cpu").tolist())
    return spec.bits, values, layout.window_columns(spec), spec.has_zeros, spec.wraps


def _arguments(program: Program, packed: Packed, spec: WeightSpec) -> tuple[int, ...]:
    """The arguments of a `PackedWeight`."""
    tensors = packed["codes"], packed["scales"], packed.get("splits" if spec.wraps else "zeros")
    group, scale_rows = layout.group_columns(spec), packed["scales"].shape[-2]
    return spec.rows, layout.padded_columns(spec), *map(program.address, tensors), group, scale_rows


class Grouping(NamedTuple):
    order: Tensor
    blocks: Tensor


def add_grouping(program: Program, groups: Tensor, count: int) -> Grouping:
    rows, at = groups.numel(), program.address
    grouping = Grouping(groups.new_empty(rows), groups.new_empty(1 + 3 * min(rows, count + rows // layout.ROW_BLOCK)))
    task = compiled("experts.group", torch.float32)
    program.add(task, 1, rows, at(groups), count, *map(at, grouping), scratch=8 * count)
    return grouping


def add_product(
    program: Program,
    x: Tensor,
    packed: Packed,
    spec: WeightSpec,
    bias: Tensor | None,
    add: Tensor | None,
    out: Tensor,
    alongside: bool = False,
    grouping: Grouping | None = None,
) -> None:
    """Append `out = x @ weight.T + bias + add`. `out` and `add` may be columns of wider matrices.

    With a grouping, `packed` is a stack, and `out` may have several rows for each of `x`.
    """
    task = compiled("quantized.product", x.dtype, bool(grouping), *_form(spec, x.dtype))
    codes, rows, at = packed["codes"], len(out), program.address
    blocks = len(grouping.blocks) // 3 if grouping else ceil_div(rows, layout.ROW_BLOCK)
    program.add(
        task, count_items(program, codes.shape[-3] * blocks, rows * spec.rows * spec.columns),
        *_arguments(program, packed, spec), at(x), rows, at(bias), at(add), at(out), out.stride(0),
        *((*map(at, grouping), rows // len(x)) if grouping else ()),
        scratch=SCRATCH_BYTES, alongside=alongside, warm=None if grouping else codes,
    )  # fmt: skip
