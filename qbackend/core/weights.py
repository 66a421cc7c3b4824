"""The one description of a quantized weight, and the plain-torch decoder that defines its meaning."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from qbackend.core.packing import unpack_codes

E4M3_MAX = 448.0
NF4_VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

ValueMap = Literal["int", "e4m3"] | tuple[float, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class WeightSpec:
    """What a kernel needs to know of a `[rows, columns]` weight in order to accept it.

    `values` maps a code to a number: `"int"` is `code - 2**(bits - 1)`, `"e4m3"` reads the code as
    `float8_e4m3fn`, and a tuple is a table. One scale covers a `block` of (rows, columns). With
    `wraps`, blocks run over the flattened weight and so cross from one row to the next. With
    `fp8_inputs`, the layer multiplies what `round_inputs` makes of its input.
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
        return {"int": f"int{self.bits}", "e4m3": "fp8"}.get(self.values, f"{self.bits}-bit table")  # type: ignore[arg-type]

    @property
    def code_shape(self) -> tuple[int, int]:
        return self.rows, ceil_div(self.columns * self.bits, 8)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        if self.wraps:
            return (ceil_div(self.rows * self.columns, self.block[1]),)
        return ceil_div(self.rows, self.block[0]), ceil_div(self.columns, self.block[1])

    def table(self, device: torch.device | str = "cpu") -> Tensor:
        """The float32 value of each code."""
        return torch.tensor(code_values(self.values, self.bits), dtype=torch.float32, device=device)

    def spread(self, per_block: Tensor, rows: Tensor) -> Tensor:
        """Repeat scales or zero points to one for each weight of the given rows."""
        if self.wraps:
            columns = torch.arange(self.columns, device=rows.device)
            return per_block[(rows[:, None] * self.columns + columns) // self.block[1]]
        per_row = per_block[rows // self.block[0]]
        width = min(self.block[1], self.columns)
        return per_row[:, :, None].expand(-1, -1, width).flatten(1)[:, : self.columns]

    def row_runs(self, device: torch.device) -> Iterator[slice]:
        """Runs of rows whose float32 values are small enough to work on at once."""
        # A CPU wants its temporaries in cache; an accelerator wants few launches.
        weights = 2**19 if device.type == "cpu" else 2**25
        step = max(1, weights // self.columns)
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step))


@cache
def code_values(values: ValueMap, bits: int) -> tuple[float, ...]:
    if values == "int":
        return tuple(float(code - 2 ** (bits - 1)) for code in range(2**bits))
    if values == "e4m3":
        return tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().tolist())
    if isinstance(values, tuple):
        return values
    raise ValueError(f"unknown value map {values!r}")


@cache
def _kept_table(values: ValueMap, bits: int, device: torch.device) -> Tensor:
    """So that decoding copies nothing from the host, and can be captured in a graph."""
    return torch.tensor(code_values(values, bits), dtype=torch.float32, device=device)


@cache
def _pair_table(values: ValueMap) -> Tensor:
    """For each byte, the float32 values of its two 4-bit codes as one element, so that one lookup finds both."""
    table = code_values(values, 4)
    pairs = [(high, low) for high in table for low in table]
    return torch.tensor(pairs, dtype=torch.float32, device="cpu").view(torch.int64).flatten()


def input_scales(x: Tensor) -> Tensor:
    """One for each row, so that rows cannot affect each other. Half of e4m3's range, which every device has."""
    return x.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) * (2 / E4M3_MAX)


def round_inputs(x: Tensor) -> Tensor:
    """Activations as FP8 holds them, in float32."""
    scales = input_scales(x)
    scaled = x.float() * scales.reciprocal()
    # In arithmetic, since not every device has the dtype: three bits below the leading one, and none below 2^-9.
    step = torch.exp2(scaled.abs().clamp(min=2.0**-6).log2().floor() - 3)
    return (scaled / step).round() * step * scales


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight in `nn.Linear` orientation, whose elements are `(value(code) - zero) * scale`.

    `codes` is uint8, as `pack_codes` gives it. `scales` is float32 and `zeros` int8, both of
    `spec.scale_shape`. Stored column `j` belongs to input feature `order[j]`. `extras` holds what a
    format needs to write the same file again, and has no bearing on the weight's value.
    """

    spec: WeightSpec
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    def tensors(self) -> dict[str, Tensor]:
        parts = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros, "order": self.order}
        return {name: part for name, part in parts.items() if part is not None}

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        moved = {name: part.to(device) for name, part in self.tensors().items()}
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
        for name, part in self.tensors().items():
            dtype, shape = layouts[name]
            if part.dtype != dtype or part.shape != shape:
                raise ValueError(f"{name} must be {dtype} {list(shape)}, not {part.dtype} {list(part.shape)}")
        if not self.scales.isfinite().all():
            raise ValueError("a scale is NaN or infinite")
        if spec.values == "e4m3" and (self.codes & 0x7F).max() == 0x7F:
            raise ValueError("an FP8 code is NaN")
        if self.order is not None and self.order.sort().values.tolist() != list(range(spec.columns)):
            raise ValueError("the column order is not a permutation")

    def without_order(self) -> "QuantizedWeight":
        """What a kernel sees: the layer has already put its input in stored order."""
        return replace(self, order=None)

    def decode(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The float32 weight, or some rows of it. Every kernel is held to this."""
        spec, device = self.spec, self.codes.device
        indices = torch.arange(spec.rows, device=device)[rows]
        # Indexing with a tensor would copy a byte at a time.
        packed = self.codes[rows] if isinstance(rows, slice) else self.codes.index_select(0, indices)
        values = _look_up(packed, spec)
        scales = _per_run(self.scales, spec, indices)
        runs = values.unflatten(1, (scales.shape[1], -1))
        if self.zeros is not None:
            runs -= _per_run(self.zeros, spec, indices).float()
        values = runs.mul_(scales).flatten(1)
        return values if self.order is None else values[:, self.order.argsort()]


def _look_up(packed: Tensor, spec: WeightSpec) -> Tensor:
    """The float32 value of each code in some rows."""
    if spec.values == "int" and spec.bits == 8:
        return packed.float().sub_(128)
    if spec.bits == 4 and packed.device.type == "cpu":  # not every device has 64-bit elements
        pairs = _pair_table(spec.values).expand(len(packed), -1).gather(1, packed.long())
        return pairs.view(torch.float32)[:, : spec.columns].contiguous()
    codes = unpack_codes(packed, spec.bits, spec.columns)
    return _kept_table(spec.values, spec.bits, packed.device).expand(len(codes), -1).gather(1, codes.long())


def _per_run(per_block: Tensor, spec: WeightSpec, rows: Tensor) -> Tensor:
    """Scales or zero points as `[rows, runs, 1]`, for equal runs of columns: whole blocks, or else single columns."""
    if spec.wraps or spec.columns % min(spec.block[1], spec.columns):
        return spec.spread(per_block, rows)[:, :, None]
    return per_block.index_select(0, rows // spec.block[0])[:, :, None]
