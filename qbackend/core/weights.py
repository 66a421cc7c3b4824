"""The one description of a quantized weight, and the reference dequantization that defines its meaning."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, TypeVar

import torch
from torch import Tensor

from qbackend.core.packing import packing_unit, unpack_codes
from qbackend.core.scales import FLOAT32_SCALES, FLOAT_DTYPES, ScaleSpec, repeat_each, scale_values

E4M3_MAX = 448.0  # the largest float8_e4m3fn
# The sixteen values of 4-bit NormalFloat, as in QLoRA and bitsandbytes.
NF4_VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
# Those of the 4-bit float in MXFP4 and NVFP4.
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

# What a plugin must declare before it is given a weight that has it. See `WeightSpec.features`.
WEIGHT_FEATURES = frozenset(
    {"5-bit codes", "6-bit codes", "offsets", "16-bit scales", "8-bit scales", "flat super-blocks"}
)
TENSOR_NAMES = ("codes", "scales", "zeros", "order", "offsets", "super_scales", "super_offsets", "scale_constant")

ValueMap = Literal["int", "uint", "e4m3"] | tuple[float, ...]  # see `WeightSpec.values`
Layout = tuple[torch.dtype, tuple[int, ...]]  # a tensor's dtype and shape
Weight = TypeVar("Weight", bound="WeightTensors")


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


@dataclass(frozen=True)
class WeightSpec:
    """The shape and encoding of a quantized weight, without its data. Kernels accept or refuse a weight by this.

    Attributes:
        rows: The layer's `out_features`.
        columns: The layer's `in_features`.
        bits: The size of a code: 4 or 8, and for integers also 5 or 6.
        values: What number a code stands for. `"int"` is `code - 2**(bits - 1)`, `"uint"` is the code itself,
            `"e4m3"` reads it as `float8_e4m3fn`, and a tuple is a lookup table.
        block: The (rows, columns) that share one scale. Groups of 128 are `(1, 128)`, and a scale for each output
            channel is `(1, columns)`. Blocks at the edges may be short.
        wraps: Whether blocks run over the flattened weight, and so cross from row to row, as bitsandbytes' do.
        has_zeros: Whether each block also has a zero point.
        fp8_inputs: Whether the layer's input is rounded to FP8 before the matmul, with a scale for each token.
        scales: How each block's scale is stored.
        offsets: How each block's offset is stored. There are offsets exactly when `values` is `"uint"`.
    """

    rows: int
    columns: int
    bits: int
    values: ValueMap
    block: tuple[int, int]
    wraps: bool = False
    has_zeros: bool = False
    fp8_inputs: bool = False
    scales: ScaleSpec = FLOAT32_SCALES
    offsets: ScaleSpec | None = None

    def __post_init__(self) -> None:
        if self.bits not in ((4, 5, 6, 8) if self.values in ("int", "uint") else (4, 8)):
            raise ValueError(f"codes must have 4 or 8 bits, or 5 or 6 if they are integers, not {self.bits}")
        if min(self.rows, self.columns, *self.block) < 1:
            raise ValueError(f"shape {self.rows} x {self.columns} and block {self.block} must be positive")
        if len(code_values(self.values, self.bits)) != 2**self.bits:
            raise ValueError(f"the value map must have {2**self.bits} entries")
        if self.has_zeros and self.values != "int":
            raise ValueError("only integer codes take zero points")
        if self.wraps and (self.block[0] != 1 or self.has_zeros):
            raise ValueError("blocks that wrap must be one row high and have no zero points")
        if (self.offsets is not None) != (self.values == "uint"):
            raise ValueError("unsigned codes need offsets, and no others take them")
        if self.offsets is not None and (self.wraps or self.offsets.flat or self.scales.flat):
            raise ValueError("a weight with offsets must have blocks and super-blocks within its rows")
        for encoding in (self.scales, self.offsets):
            if encoding not in (None, FLOAT32_SCALES):
                self._require_fit(encoding)

    def _require_fit(self, encoding: ScaleSpec) -> None:
        """Raise unless the blocks suit scales that are not plain float32."""
        height, width = self.block
        if height != 1 or (self.wraps and not encoding.flat):
            raise ValueError("such scales need blocks that lie within one row")
        if encoding.flat and not self.wraps and self.columns % width:
            raise ValueError("flat super-blocks need equal blocks")
        size = encoding.super_block
        if size is not None and size % width and (encoding.flat or size < self.columns):
            raise ValueError(f"super-blocks of {size} must hold whole blocks of {width}")

    @property
    def features(self) -> frozenset[str]:
        """Those of `WEIGHT_FEATURES` that a plugin must declare to be given such a weight."""
        features = self.scales.features
        if self.offsets is not None:
            features |= {"offsets", *self.offsets.features}
        return features | {f"{self.bits}-bit codes"} if self.bits in (5, 6) else features

    def with_float32_scales(self) -> "WeightSpec":
        """The spec of the same weight with a float32 for each block's scale, and for its offset."""
        return replace(self, scales=FLOAT32_SCALES, offsets=self.offsets and FLOAT32_SCALES)

    def forms(self) -> list["WeightSpec"]:
        """The specs that hold such a weight exactly: itself, with float32 scales, with 8-bit codes, and with both."""
        by_bits = [self, replace(self, bits=8)] if self.bits in (5, 6) else [self]
        return list(dict.fromkeys(form for spec in by_bits for form in (spec, spec.with_float32_scales())))

    @property
    def label(self) -> str:
        """A short name for the encoding, such as "int8"."""
        if self.values in ("int", "uint"):
            return f"{self.values}{self.bits}"
        if self.values == E2M1_VALUES:
            return "fp4"
        if self.values == "e4m3":
            return "fp8"
        return f"{self.bits}-bit table"

    @property
    def code_shape(self) -> tuple[int, int]:
        """The shape of the packed codes, in bytes."""
        unit = packing_unit(self.bits)
        return self.rows, ceil_div(self.columns, unit) * unit * self.bits // 8

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape of the scales, zero points and offsets: one for each block, and flat if blocks wrap."""
        height, width = self.block
        if self.wraps:
            return (ceil_div(self.rows * self.columns, width),)
        return ceil_div(self.rows, height), ceil_div(self.columns, width)

    def layouts(self) -> dict[str, Layout]:
        """The dtype and shape of each tensor that such a weight has, by name. Any weight may also have an order."""
        layouts: dict[str, Layout] = {"codes": (torch.uint8, self.code_shape)}
        for name, encoding in (("scales", self.scales), ("offsets", self.offsets)):
            if encoding is None:
                continue
            layouts[name] = (encoding.dtype, self.scale_shape)
            if size := encoding.super_block:
                flat_shape = (ceil_div(self.rows * self.columns, size),)
                shape = flat_shape if encoding.flat else (self.rows, ceil_div(self.columns, size))
                layouts[f"super_{name}"] = (FLOAT_DTYPES[encoding.super_dtype], shape)
        if self.has_zeros:
            layouts["zeros"] = (torch.int8, self.scale_shape)
        if self.scales.flat:
            layouts["scale_constant"] = (torch.float32, (1,))
        return layouts

    def tensor_bytes(self) -> dict[str, int]:
        """The size of each tensor in `layouts`."""
        return {name: dtype.itemsize * math.prod(shape) for name, (dtype, shape) in self.layouts().items()}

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
        return repeat_each(per_block[rows // height], width, self.columns)

    def row_runs(self, device: torch.device) -> Iterator[slice]:
        """Split the rows into slices that are small enough to dequantize at once on a device."""
        return row_runs(self.rows, self.columns, device)


def row_runs(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Split a matrix's rows into slices whose float32 values are small enough to hold at once on a device."""
    # A CPU wants its temporaries in cache; an accelerator wants few launches.
    weights_at_once = 2**19 if device.type == "cpu" else 2**25
    step = max(1, weights_at_once // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def code_offset(values: ValueMap, bits: int) -> int:
    """The integer code that stands for zero."""
    return 2 ** (bits - 1) if values == "int" else 0


@cache
def code_values(values: ValueMap, bits: int) -> tuple[float, ...]:
    """The number that each code stands for, in the order of the codes."""
    if values in ("int", "uint"):
        return tuple(float(code - code_offset(values, bits)) for code in range(2**bits))
    if values == "e4m3":
        return scale_values("e4m3")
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
class WeightTensors:
    """The tensors of a `QuantizedWeight`, or with a first axis over the weights, those of a stack.

    Attributes:
        spec: The shape and encoding. `spec.layouts()` says which tensors there are, with their dtypes and shapes.
        codes: As `pack_codes` gives them.
        scales: One for each block. They are float32 unless `spec.scales` says otherwise.
        zeros: An int8 zero point for each block, if `spec.has_zeros`.
        order: An int32 permutation, if the columns are stored out of order, as with GPTQ's `desc_act`.
            Stored column `j` belongs to input feature `order[j]`.
        extras: What a format needs in order to write the same file again. It does not affect the weight's value.
        offsets: One for each block, stored as `spec.offsets` says.
        super_scales: One for each super-block of the scales.
        super_offsets: The same for the offsets.
        scale_constant: What is added to every scale, if `spec.scales.flat`.
    """

    spec: WeightSpec
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    offsets: Tensor | None = None
    super_scales: Tensor | None = None
    super_offsets: Tensor | None = None
    scale_constant: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by name, without the `extras`."""
        return {name: tensor for name in TENSOR_NAMES if (tensor := getattr(self, name)) is not None}

    def to(self: Weight, device: torch.device | str) -> Weight:
        """The same weight on another device. Its `extras` stay where they are."""
        moved = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return type(self)(self.spec, extras=self.extras, **moved)

    def block_scales(self) -> Tensor:
        """The float32 scale of each block, however they are stored."""
        if not self.spec.scales.flat:
            return _decode_blocks(self.spec, self.spec.scales, self.scales, self.super_scales)
        assert self.scale_constant is not None
        flattened = self.scales.flatten(-len(self.spec.scale_shape))
        scales = _decode_blocks(self.spec, self.spec.scales, flattened, self.super_scales) + self.scale_constant
        return scales.reshape(self.scales.shape)

    def block_offsets(self) -> Tensor | None:
        """The float32 offset of each block, if there are offsets."""
        if self.spec.offsets is None or self.offsets is None:
            return None
        return _decode_blocks(self.spec, self.spec.offsets, self.offsets, self.super_offsets)

    def validate_values(self) -> None:
        """Raise `ValueError` for values that no kernel can take."""
        spec = self.spec
        if not self.block_scales().isfinite().all():
            raise ValueError("a scale is NaN or infinite")
        if (offsets := self.block_offsets()) is not None and not offsets.isfinite().all():
            raise ValueError("an offset is NaN or infinite")
        if spec.values == "e4m3" and (self.codes & 0x7F).max() == 0x7F:
            raise ValueError("an FP8 code is NaN")
        columns = torch.arange(spec.columns, device="cpu")
        if self.order is not None and (self.order.cpu().sort().values != columns).any():
            raise ValueError("the column order is not a permutation")


@dataclass(frozen=True, eq=False)
class QuantizedWeight(WeightTensors):
    """A quantized `[out_features, in_features]` weight, whose elements are `(value(code) - zero) * scale + offset`.

    Quantizers and formats produce this one form, and kernels repack it as they like. `WeightTensors` has its fields.
    """

    def validate(self) -> None:
        """Raise `ValueError` unless kernels can safely index and multiply by this weight."""
        tensors = self.tensors()
        layouts = self.spec.layouts()
        if mismatched := (tensors.keys() ^ layouts.keys()) - {"order"}:
            raise ValueError(f"{min(mismatched)} must be present exactly when the spec says so")
        layouts["order"] = (torch.int32, (self.spec.columns,))
        for name, tensor in tensors.items():
            dtype, shape = layouts[name]
            if tensor.dtype != dtype or tensor.shape != shape:
                raise ValueError(f"{name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
        self.validate_values()

    def without_order(self) -> "QuantizedWeight":
        """The weight as a kernel sees it, since the layer permutes its input to match the stored columns."""
        return replace(self, order=None)

    def take_rows(self, rows: Tensor | slice) -> "QuantizedWeight":
        """The weight made of these rows, of which there is at least one. It keeps its encoding where rows can."""
        spec = self.spec
        indices = torch.arange(spec.rows, device=self.codes.device)[rows]
        # Indexing with a tensor would copy a byte at a time.
        codes = self.codes[rows] if isinstance(rows, slice) else self.codes.index_select(0, indices)
        if spec.wraps or spec.scales.flat:
            width = math.gcd(spec.columns, spec.block[1])  # so many columns never cross the edge of a block
            starts = indices[:, None] * spec.columns + torch.arange(0, spec.columns, width, device=indices.device)
            spec = replace(spec, rows=len(indices), block=(1, width), wraps=False, scales=FLOAT32_SCALES)
            return QuantizedWeight(spec, codes, self._scales_at(starts), order=self.order)
        block_rows = indices // spec.block[0]
        names = spec.layouts().keys() - {"codes"}
        per_block = {name: getattr(self, name).index_select(0, block_rows) for name in names}
        spec = replace(spec, rows=len(indices), block=(1, spec.block[1]))
        return QuantizedWeight(spec, codes, order=self.order, **per_block)

    def _scales_at(self, positions: Tensor) -> Tensor:
        """The float32 scales at some positions in the flattened weight, whose blocks are all equal."""
        encoding = self.spec.scales
        stored = self.scales.flatten()[positions // self.spec.block[1]]
        if encoding.super_block is None:
            return stored
        assert self.super_scales is not None and self.scale_constant is not None
        return encoding.decode(stored, self.super_scales[positions // encoding.super_block]) + self.scale_constant

    def decode(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Dequantize the weight, or some rows of it, to float32. Every kernel is checked against this reference."""
        if not len(range(self.spec.rows)[rows] if isinstance(rows, slice) else rows):
            return self.codes.new_empty((0, self.spec.columns), dtype=torch.float32)
        taken = self.take_rows(rows)
        spec = taken.spec
        scales = _per_group(taken.block_scales(), spec)
        groups = _look_up(taken.codes, spec).unflatten(1, (scales.shape[1], -1))
        if taken.zeros is not None:
            groups -= _per_group(taken.zeros, spec).float()
        groups *= scales
        if (offsets := taken.block_offsets()) is not None:
            groups += _per_group(offsets, spec)
        dense = groups.flatten(1)
        return dense if self.order is None else dense[:, self.order.argsort()]


def _decode_blocks(spec: WeightSpec, encoding: ScaleSpec, stored: Tensor, super_scales: Tensor | None) -> Tensor:
    """Stored scales or offsets as float32, where super-blocks run along the last axis."""
    if encoding.super_block is None or super_scales is None:
        return encoding.decode(stored)
    blocks_in_each = ceil_div(encoding.super_block, spec.block[1])
    return encoding.decode(stored, repeat_each(super_scales, blocks_in_each, stored.shape[-1]))


def _look_up(packed: Tensor, spec: WeightSpec) -> Tensor:
    """The float32 value of each code in some rows of packed codes."""
    num_rows = len(packed)
    if spec.bits == 4 and packed.device.type == "cpu":  # not every device has 64-bit elements
        pairs = _pair_table(spec.values).expand(num_rows, -1).gather(1, packed.long())
        return pairs.view(torch.float32)[:, : spec.columns].contiguous()
    codes = unpack_codes(packed, spec.bits, spec.columns)
    if spec.values in ("int", "uint") and spec.bits > 4:
        return codes.float().sub_(code_offset(spec.values, spec.bits))
    table = _device_table(spec.values, spec.bits, packed.device)
    return table.expand(num_rows, -1).gather(1, codes.long())


def _per_group(per_block: Tensor, spec: WeightSpec) -> Tensor:
    """Numbers for blocks within rows as `[rows, num_groups, 1]`, to broadcast over equal groups of columns.

    A group is a whole block where blocks divide a row evenly, and otherwise a single column.
    """
    width = spec.block[1]
    if spec.columns % min(width, spec.columns):
        return repeat_each(per_block, width, spec.columns)[:, :, None]
    return per_block[:, :, None]
