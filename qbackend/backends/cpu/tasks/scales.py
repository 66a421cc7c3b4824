"""Reads the scales or the offsets of a packed weight's blocks, however they are stored, as float32 vectors.

Each comes out with exactly the bits of `QuantizedWeight.block_scales`. `layout.py` describes the tensors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from qbackend.backends.cpu.layout import N_TILE
from qbackend.backends.cpu.tasks.dequantize import fp8_scale_factor, fp8_values
from qbackend.backends.cpu.vectors import CACHE_LINE, F32, I8, I32, I64, Emitter, Value
from qbackend.plugin import ScaleSpec

PREFETCH_BYTES = 1024  # how far ahead they are fetched
SMALLEST_E8M0 = 0x00400000  # the bits of 2**-127, which is subnormal


class Place(NamedTuple):
    """Where a k_tile is."""

    expert: Value  # 0 for an ordinary layer
    n_tile: Value  # within the expert's weight
    k_start: Value
    group: Value  # the index of its 64 scales, among those of all the experts


class BlockScales:
    """A weight's scales or offsets. `addresses` are of the stored ones, their super-scales and their constant."""

    def __init__(
        self, e: Emitter, encoding: ScaleSpec, addresses: Sequence[Value], n_tiles: Value, in_features: Value
    ) -> None:
        self._e = e
        self._encoding = encoding
        self._stored, self._super_scales, self._constant = addresses
        self._super_dtype: torch.dtype = getattr(torch, encoding.super_dtype)
        self._n_tiles = n_tiles
        self._in_features = in_features
        if isinstance(encoding.values, tuple):
            self._table = e.table(encoding.values)

    def prefetch(self, place: Place) -> None:
        """Prefetch those of a later k_tile."""
        encoding = self._encoding
        runs = [(self._address(place), encoding.dtype.itemsize)]
        if encoding.super_block and not encoding.flat:
            runs.append((self._super_address(place), self._super_dtype.itemsize))
        for address, itemsize in runs:
            for line in range(0, N_TILE * itemsize, CACHE_LINE):
                self._e.prefetch(address + PREFETCH_BYTES + line)

    def load(self, place: Place, row: Value) -> Value:
        """Those of a vector of the k_tile's rows."""
        e = self._e
        encoding = self._encoding
        values = self._values(self._address(place), row)
        if not encoding.super_block:
            return values
        if encoding.flat:
            super_scales = self._flat_super_scales(place, row)
        else:
            super_scales = e.read(self._super_address(place), row, e.isa.lanes, self._super_dtype)
        values = values / super_scales if encoding.divides else values * super_scales
        return values + e.load(self._constant + place.expert * 4, F32) if encoding.flat else values

    def _address(self, place: Place) -> Value:
        return self._stored + place.group * (N_TILE * self._encoding.dtype.itemsize)

    def _values(self, address: Value, row: Value) -> Value:
        e = self._e
        encoding = self._encoding
        lanes = e.isa.lanes
        if not encoding.is_8_bit:
            return e.read(address, row, lanes, encoding.dtype)
        if isinstance(encoding.values, tuple):
            indices = [e.load(address + row + lane, I8).convert("zext", I64) for lane in range(lanes)]
            return _from_scalars(e, [e.load(self._table + index * 4, F32) for index in indices])
        codes = e.load(address + row, I8, lanes)
        if encoding.values == "int8":
            return codes.convert("sitofp", F32)
        if encoding.values == "e4m3":
            return fp8_values(e, codes) * fp8_scale_factor(e)
        return (codes.convert("zext", I32) << 23).at_least(SMALLEST_E8M0).view(F32)

    def _super_address(self, place: Place) -> Value:
        size = self._encoding.super_block
        assert size
        n_tile = place.expert * self._n_tiles + place.n_tile
        index = n_tile * self._in_features.ceil_div(size) + place.k_start // size
        return self._super_scales + index * (N_TILE * self._super_dtype.itemsize)

    def _flat_super_scales(self, place: Place, row: Value) -> Value:
        e = self._e
        size = self._encoding.super_block
        assert size
        first_of_expert = place.expert * (self._n_tiles * N_TILE * self._in_features).ceil_div(size)
        position = first_of_expert * size + (place.n_tile * N_TILE + row) * self._in_features + place.k_start
        indices = [(position + self._in_features * lane) // size for lane in range(e.isa.lanes)]
        return _from_scalars(e, [e.read(self._super_scales, index, dtype=self._super_dtype) for index in indices])


def _from_scalars(e: Emitter, scalars: Sequence[Value]) -> Value:
    vector = e.zeros(len(scalars))
    for lane, scalar in enumerate(scalars):
        vector = vector.with_lane(lane, scalar)
    return vector
