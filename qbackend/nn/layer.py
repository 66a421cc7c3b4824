"""What a quantized linear layer and a stack of quantized experts have in common."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from qbackend.core.registry import registry
from qbackend.core.weights import WeightSpec
from qbackend.errors import OptionError
from qbackend.nn.selection import Choice
from qbackend.utils.dtypes import COMPUTE_DTYPES, autocast_dtype_on


class QuantizedLayer(nn.Module):
    """A module whose weight is quantized, and is held only in the layout of the kernel that runs it.

    It selects and checks a kernel when it is made, and again when it is moved, cast or given a state dict.

    Attributes:
        name: The layer's name in the model, for messages.
        spec: The weight's shape and encoding, in the form that the kernel holds.
        stored_spec: The same as the weight was given, and as it is saved.
        choice: The selected kernel, with its check's result and the reasons why others were passed over.
        device: Where it computes.
        dtype: The dtype in which it computes.
    """

    name: str
    spec: WeightSpec
    stored_spec: WeightSpec
    choice: Choice
    device: torch.device
    dtype: torch.dtype
    in_features: int
    out_features: int

    def _output_dtype(self, x: Tensor) -> torch.dtype:
        """That of autocast, or else that of `x`. Raises if the layer cannot take `x`."""
        autocast_dtype = autocast_dtype_on(self.device.type)
        # PEFT's prepare_model_for_kbit_training widens every other tensor to float32.
        is_castable = x.dtype in (self.dtype, torch.float32) or (autocast_dtype and x.is_floating_point())
        if not is_castable or x.device != self.device or x.shape[-1:] != (self.in_features,):
            raise OptionError(
                f"Layer {self.name!r} takes {self.dtype} [..., {self.in_features}] on {self.device}, "
                f"but got {x.dtype} {list(x.shape)} on {x.device}."
            )
        return autocast_dtype or x.dtype

    def destination(self, convert: Callable[[Tensor], Tensor]) -> tuple[torch.device, torch.dtype]:
        """The device and dtype that `.to()` or a cast asks for. Raises if the layer cannot compute there."""
        # The packed tensors must not be converted, so ask an empty one.
        converted = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        if converted.dtype not in COMPUTE_DTYPES:
            raise OptionError(f"Quantized layers compute in bfloat16, float16 or float32, not {converted.dtype}.")
        registry().backend(converted.device.type)  # raises if there is none
        return converted.device, converted.dtype
