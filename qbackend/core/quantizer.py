"""The quantizer plugin, which turns a dense weight into a quantized one."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from qbackend.core.rounding import Hessian
from qbackend.core.weights import QuantizedWeight, WeightSpec

if TYPE_CHECKING:
    pass


class Quantizer(ABC):
    """Turns a dense weight into a quantized one. It never asks what device it is on."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    needs_calibration: ClassVar[bool] = False

    def for_widths(self, widths: set[int]) -> "Quantizer":
        """The quantizer to use on a model whose layers have these numbers of columns."""
        return self

    @abstractmethod
    def spec(self, rows: int, columns: int) -> WeightSpec:
        """What `quantize` will give for a weight of this shape."""

    @abstractmethod
    def quantize(self, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
        """Quantize a finite `[rows, columns]` weight of any float dtype, leaving it unchanged."""
