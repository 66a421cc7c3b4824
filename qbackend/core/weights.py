"""The one description of a quantized weight, and the reference dequantization that defines its meaning."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from qbackend.core.packing import unpack_codes

E4M3_MAX = 448.0  # the largest float8_e4m3fn
# The sixteen values of 4-bit NormalFloat, as in QLoRA and bitsandbytes.
NF4_VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

ValueMap = Literal["int", "e4m3"] | tuple[float, ...]  # see `WeightSpec.values`


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


@dataclass(frozen=True)
class WeightSpec:
    """The shape and encoding of a quantized weight, without its data. Kernels accept or refuse a weight by this.

    Attributes:
        rows: The layer's `out_features`.
        columns: The layer's `in_features`.
        bits: The size of a code, 4 or 8.
        values: What number a code stands for. `"int"` is `code - 2**(bits - 1)`, `"e4m3"` reads the code as
            `float8_e4m3fn`, and a tuple is a lookup table.
        block: The (rows, columns) that share one scale. Groups of 128 are `(1, 128)`, and a scale for each output
            channel is `(1, columns)`. Blocks at the edges may be short.
        wraps: Whether blocks run over the flattened weight, and so cross from row to row, as bitsandbytes' do.
        has_zeros: Whether each block also has a zero point.
        fp8_inputs: Whether the layer's input is rounded to FP8 before the matmul, with a scale for each token.
    """

    rows: int
    columns: int
    bits: int
    values: ValueMap
    block: tuple[int, int]
    wraps: bool = False
    has_zeros: bool = False
    fp8_inputs: bool = False

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise ValueError(f"codes must have 4 or 8 bits, not {self.bits}")
        if min(self.rows, self.columns, *self.block) < 1:
            raise ValueError(f"shape {self.rows} x {self.columns} and block {self.block} must be positive")
        if len(code_values(self.values, self.bits)) != 2**self.bits:
            raise ValueError(f"the value map must have {2**self.bits} entries")
        if self.has_zeros and self.values != "int":
            raise ValueError("only integer codes take zero points")
        if self.wraps and (self.block[0] != 1 or self.has_zeros):
            raise ValueError("blocks that wrap must be one row high and have no zero points")

    @property
    def label(self) -> str:
        """A short name for the encoding, such as "int8"."""
        if self.values == "int":
            return f"int{self.bits}"
        if self.values == "e4m3":
            return "fp8"
        return f"{self.bits}-bit table"

    @property
    def code_shape(self) -> tuple[int, int]:
        """The shape of the packed codes, in bytes."""
        return self.rows, ceil_div(self.columns * self.bits, 8)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape of the scales and of the zero points: one for each block, and flat if blocks wrap."""
        height, width = self.block
        if self.wraps:
            return (ceil_div(self.rows * self.columns, width),)
        return ceil_div(self.rows, height), ceil_div(self.columns, width)

    def table(self, device: torch.device | str = "cpu") -> Tensor:
        """The float32 value of each code."""
        return torch.tensor(code_values(self.values, self.bits), dtype=torch.float32, device=device)

    def spread(self, per_block: Tensor, rows: Tensor) -> Tensor:
        """Expand scales or zero points to `[len(rows), columns]`: one for each weight in the rows of these indices."""
        height, width = self.block
        if self.wraps:
            columns = torch.arange(self.columns, device=rows.device)
            flat_indices = rows[:, None] * self.columns + columns
            return per_block[flat_indices // width]
        per_row = per_block[rows // height]
        repeated = per_row[:, :, None].expand(-1, -1, min(width, self.columns))
        return repeated.flatten(1)[:, : self.columns]

    def row_runs(self, device: torch.device) -> Iterator[slice]:
        """Split the rows into slices that are small enough to dequantize at once on a device."""
        # A CPU wants its temporaries in cache; an accelerator wants few launches.
        weights_at_once = 2**19 if device.type == "cpu" else 2**25
        step = max(1, weights_at_once // self.columns)
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step))


@cache
def code_values(values: ValueMap, bits: int) -> tuple[float, ...]:
    """The number that each code stands for, in the order of the codes."""
    if values == "int":
        return tuple(float(code - 2 ** (bits - 1)) for code in range(2**bits))
    if values == "e4m3":
        every_byte = torch.arange(256, dtype=torch.uint8, device="cpu")
        return tuple(every_byte.view(torch.float8_e4m3fn).float().tolist())
    if isinstance(values, tuple):
        return values
    raise ValueError(f"unknown value map {values!r}")


@cache
def _device_table(values: ValueMap, bits: int, device: torch.device) -> Tensor:
    """The code values, cached on the device so that dequantizing can be captured in a CUDA graph."""
    return torch.tensor(code_values(values, bits), dtype=torch.float32, device=device)


@cache
def _pair_table(values: ValueMap) -> Tensor:
    """For each byte, the float32 values of its two 4-bit codes as one element, so that one lookup finds both."""
    table = code_values(values, 4)
    pairs = [(high, low) for high in table for low in table]
    return torch.tensor(pairs, dtype=torch.float32, device="cpu").view(torch.int64).flatten()


def input_scales(x: Tensor) -> Tensor:
    """The scales by which activations are divided before they are rounded to FP8.

    There is one for each token, so that tokens cannot affect each other. It maps the token's largest magnitude to
    half of `E4M3_MAX`, which is within the FP8 range of every device.
    """
    return x.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) * (2 / E4M3_MAX)


def round_inputs(x: Tensor) -> Tensor:
    """Quantize activations to FP8 and dequantize them again, to float32."""
    scales = input_scales(x)
    scaled = x.float() * scales.reciprocal()
    # By arithmetic, since not every device has the dtype. It has three mantissa bits, and a least exponent of -6.
    exponent = scaled.abs().clamp(min=2.0**-6).log2().floor()
    step = torch.exp2(exponent - 3)
    return (scaled / step).round() * step * scales


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A quantized `[out_features, in_features]` weight, whose elements are `(value(code) - zero) * scale`.

    Quantizers and formats produce this one form, and kernels repack it as they like.

    Attributes:
        spec: The shape and encoding.
        codes: uint8 of shape `spec.code_shape`, as `pack_codes` gives it.
        scales: float32 of shape `spec.scale_shape`.
        zeros: int8 zero points of that same shape, if `spec.has_zeros`.
        order: An int32 permutation, if the columns are stored out of order, as with GPTQ's `desc_act`.
            Stored column `j` belongs to input feature `order[j]`.
        extras: What a format needs in order to write the same file again. It does not affect the weight's value.
    """

    spec: WeightSpec
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    def tensors(self) -> dict[str, Tensor]:
        """Those of `codes`, `scales`, `zeros` and `order` that are present, by name."""
        tensors = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros, "order": self.order}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """The same weight on another device. Its `extras` stay where they are."""
        moved = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return QuantizedWeight(self.spec, extras=self.extras, **moved)

    def validate(self) -> None:
        """Raise `ValueError` unless kernels can safely index and multiply by this weight."""
        spec = self.spec
        if spec.has_zeros != (self.zeros is not None):
            raise ValueError("zero points must be present exactly when the spec says so")
        layouts = {
            "codes": (torch.uint8, spec.code_shape),
            "scales": (torch.float32, spec.scale_shape),
            "zeros": (torch.int8, spec.scale_shape),
            "order": (torch.int32, (spec.columns,)),
        }
        for name, tensor in self.tensors().items():
            dtype, shape = layouts[name]
            if tensor.dtype != dtype or tensor.shape != shape:
                raise ValueError(f"{name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
        validate_values(spec, self.codes, self.scales, self.order)

    def without_order(self) -> "QuantizedWeight":
        """The weight as a kernel sees it, since the layer permutes its input to match the stored columns."""
        return replace(self, order=None)

    def decode(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Dequantize the weight, or some rows of it, to float32. Every kernel is checked against this reference."""
        spec = self.spec
        row_indices = torch.arange(spec.rows, device=self.codes.device)[rows]
        # Indexing with a tensor would copy a byte at a time.
        packed = self.codes[rows] if isinstance(rows, slice) else self.codes.index_select(0, row_indices)
        scales = _per_group(self.scales, spec, row_indices)
        num_groups = scales.shape[1]
        groups = _look_up(packed, spec).unflatten(1, (num_groups, -1))
        if self.zeros is not None:
            groups -= _per_group(self.zeros, spec, row_indices).float()
        dense = groups.mul_(scales).flatten(1)
        return dense if self.order is None else dense[:, self.order.argsort()]


def validate_values(spec: WeightSpec, codes: Tensor, scales: Tensor, order: Tensor | None) -> None:
    """Raise `ValueError` for values that no kernel can take, in the tensors of one weight or of a stack of them."""
    if not scales.isfinite().all():
        raise ValueError("a scale is NaN or infinite")
    if spec.values == "e4m3" and (codes & 0x7F).max() == 0x7F:
        raise ValueError("an FP8 code is NaN")
    if order is not None and (order.cpu().sort().values != torch.arange(spec.columns, device="cpu")).any():
        raise ValueError("the column order is not a permutation")


def _look_up(packed: Tensor, spec: WeightSpec) -> Tensor:
    """The float32 value of each code in some rows of packed codes."""
    num_rows = len(packed)
    if spec.values == "int" and spec.bits == 8:
        return packed.float().sub_(128)
    if spec.bits == 4 and packed.device.type == "cpu":  # not every device has 64-bit elements
        pairs = _pair_table(spec.values).expand(num_rows, -1).gather(1, packed.long())
        return pairs.view(torch.float32)[:, : spec.columns].contiguous()
    codes = unpack_codes(packed, spec.bits, spec.columns)
    table = _device_table(spec.values, spec.bits, packed.device)
    return table.expand(num_rows, -1).gather(1, codes.long())


def _per_group(per_block: Tensor, spec: WeightSpec, rows: Tensor) -> Tensor:
    """Scales or zero points as `[len(rows), num_groups, 1]`, to broadcast over equal groups of columns.

    A group is a whole block where blocks divide a row evenly, and otherwise a single column.
    """
    height, width = spec.block
    if spec.wraps or spec.columns % min(width, spec.columns):
        return spec.spread(per_block, rows)[:, :, None]
    return per_block.index_select(0, rows // height)[:, :, None]
