"""The dtypes that models compute in."""

import torch

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def autocast_dtype_on(device_type: str) -> torch.dtype | None:
    """The dtype that a dense linear layer would give under autocast, or None if that is off."""
    # torch 2.11 cannot trace `is_autocast_available`, and every device that compiles has autocast.
    has_autocast = torch.compiler.is_compiling() or torch.amp.is_autocast_available(device_type)
    is_on = has_autocast and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype as users write it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")
