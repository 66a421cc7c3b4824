"""Quantizes a model's layers in the order that one forward pass reaches them.

Each layer sees the whole calibration batch, as the already quantized layers before it have shaped it,
and only that layer's dense weight is on the device. This needs no knowledge of the architecture.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qbackend.calibration.data import POSITIONAL, Batch
from qbackend.compat import forward_parameters
from qbackend.errors import OptionError, QBackendError, first_line
from qbackend.registry import registry
from qbackend.rounding import Hessian
from qbackend.structure import dense_weight, replace_modules
from qbackend.weights import QuantizedWeight

HESSIAN_ROWS = 4096  # converted to float32 at a time


class _FinishedError(Exception):
    """Every layer is done, so the rest of the pass, with its large logits, can be left out."""


def measure_hessian(x: Tensor) -> Hessian:
    rows = x.reshape(-1, x.shape[-1])
    matrix = torch.zeros(rows.shape[1], rows.shape[1], dtype=torch.float32, device=x.device)
    for part in rows.split(HESSIAN_ROWS):
        part = part.float()
        matrix.addmm_(part.T, part, alpha=1 / len(rows))
    return Hessian(matrix, partial(registry().backend(x.device.type).capture, x.device))


class _Pass:
    def __init__(self, count: int, quantize: Callable[[str, Hessian | None], QuantizedWeight]) -> None:
        self.count, self.quantize = count, quantize
        self.done: dict[str, QuantizedWeight] = {}
        self._last: tuple[Tensor, int, Hessian] | None = None

    def weight_for(self, name: str, x: Tensor) -> Tensor:
        if name not in self.done:
            if self._last is None or self._last[0] is not x or self._last[1] != x._version:
                self._last = None
                self._last = x, x._version, measure_hessian(x)
            if not self._last[2].energy.isfinite().all():
                raise OptionError(f"The calibration inputs of layer {name!r} overflow {x.dtype}. Use a wider dtype.")
            self.done[name] = self.quantize(name, self._last[2])
            if len(self.done) == self.count:
                raise _FinishedError
        return self.done[name].to(x.device).decode().to(x.dtype)


class _Tap(nn.Module):
    def __init__(self, name: str, layer: nn.Module, dtype: torch.dtype, calibration: _Pass) -> None:
        super().__init__()
        self.name, self.dtype, self.calibration, self._layer = name, dtype, calibration, (layer,)

    @property
    def weight(self) -> Tensor:
        return dense_weight(self._layer[0]).to(self.dtype)

    @property
    def bias(self) -> Any:
        return self._layer[0].bias

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:  # an expert that no token chose
            return x.new_empty((*x.shape[:-1], len(self.weight)))
        return F.linear(x, self.calibration.weight_for(self.name, x), None if self.bias is None else self.bias.to(x))


def run_inputs(model: nn.Module, batch: Batch) -> Any:
    """Call a model on a batch, with no cache, and with the decoder's inputs if it has a decoder."""
    inputs: dict[str, Any] = dict(batch)
    accepted = forward_parameters(model)
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    if "decoder_input_ids" in accepted and "decoder_input_ids" not in inputs:
        config: Any = model.config
        start = getattr(config, "decoder_start_token_id", None) or 0
        first = next(iter(batch.values()))
        text = batch.get("input_ids", first.new_zeros((len(first), 1), dtype=torch.int64))
        inputs["decoder_input_ids"] = F.pad(text[:, :-1], (1, 0), value=start)
    positional = [inputs.pop(POSITIONAL)] if POSITIONAL in inputs else []
    return model(*positional, **inputs)


def calibrate(
    model: nn.Module,
    names: list[str],
    batch: Batch,
    dtype: torch.dtype,
    quantize: Callable[[str, Hessian | None], QuantizedWeight],
) -> dict[str, QuantizedWeight]:
    """The weights of the layers that the batch reaches. Leaves taps in the model, for the caller to undo."""
    calibration = _Pass(len(names), quantize)
    layers = {name: model.get_submodule(name) for name in names}
    replace_modules(model, {layer: _Tap(name, layer, dtype, calibration) for name, layer in layers.items()})
    try:
        run_inputs(model, batch)
    except _FinishedError:
        pass
    except (QBackendError, torch.OutOfMemoryError):
        raise
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise OptionError(f"The model cannot run on the calibration data: {first_line(error)}") from error
    return calibration.done
