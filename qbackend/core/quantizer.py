"""The quantizer plugin, which turns a dense weight into a quantized one."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from qbackend.core.rounding import Hessian
from qbackend.core.weights import QuantizedWeight, WeightSpec


class Quantizer(ABC):
    """Turns a dense weight into a quantized one. It is the same on every device.

    A subclass needs `name`, `spec` and `quantize`. Most choose scales, as `block_absmax` does, and leave the
    codes to `round_weight`.
    """

    name: ClassVar[str]  # what users pass as `quant=`
    aliases: ClassVar[tuple[str, ...]] = ()  # other names that they may pass
    needs_calibration: ClassVar[bool] = False  # whether `calibration="auto"` is the default

    def for_widths(self, widths: set[int]) -> "Quantizer":
        """The quantizer to use on a model whose layers have these `in_features`.

        Override it to choose a setting for the whole model, such as a group size that divides them all.
        """
        return self

    def is_blockwise(self) -> bool:
        """Whether, without a Hessian, each block is quantized from its own values alone, and there are no `extras`.

        If so, many experts are quantized in one call, one below the other.
        """
        return False

    @abstractmethod
    def spec(self, rows: int, columns: int) -> WeightSpec:
        """The spec of what `quantize` gives for a `[rows, columns]` weight, by which memory is planned beforehand."""

    @abstractmethod
    def quantize(self, weight: Tensor, hessian: Hessian | None = None) -> QuantizedWeight:
        """Quantize a finite `[rows, columns]` weight of any float dtype, leaving it unchanged.

        `hessian` describes the layer's inputs, and is given only when the model is calibrated.
        """
