"""A GGUF file's rotary embedding, in the terms of a transformers config."""

import math
from typing import Any

import torch
from torch import Tensor

from qbackend.checkpoints.gguf.file import DENSE_TYPES
from qbackend.checkpoints.gguf.settings import Settings

FACTORS = "rope_freqs.weight"  # what each frequency is divided by
# The file keeps only the factors that these give. Every Llama from 3.1 on has the same.
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN_NAMES = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


def rope_scaling(settings: Settings, theta: float, size: int) -> dict[str, Any] | None:
    """The config's `rope_scaling`, or None for plain frequencies. `size` is the number of rotated features."""
    scaling = _named_scaling(settings)
    if FACTORS not in settings.file.tensors:
        return scaling
    stored = settings.file.tensors[FACTORS]
    if scaling is not None:
        raise stored.fault(f"cannot be combined with {scaling['rope_type']} scaling")
    is_usable = stored.type in DENSE_TYPES and stored.shape == (size // 2,)
    if not is_usable or not stored.data.isfinite().all() or stored.data.min() <= 0:
        raise stored.fault(f"must hold {size // 2} positive numbers")

    factors = stored.data.double()
    largest = factors.max().item()
    if torch.allclose(factors, _llama3_factors(theta, size, largest), rtol=1e-5):
        return {"rope_type": "llama3", "factor": largest, **LLAMA3}
    # LongRoPE takes any factors. With the same ones for short and long sequences, it does nothing else.
    return {
        "rope_type": "longrope",
        "short_factor": factors.tolist(),
        "long_factor": factors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": settings.count("context_length"),
    }


def _named_scaling(settings: Settings) -> dict[str, Any] | None:
    kind = settings.metadata.get(settings.key("rope.scaling.type"), str) or "linear"
    factor = settings.number("rope.scaling.factor", 0) or settings.number("rope.scale_linear", 0) or 1.0
    original_length = settings.count("rope.scaling.original_context_length", settings.count("context_length"))
    settings.ignore("rope.scaling.finetuned", bool)
    if kind == "none" or (kind == "linear" and factor == 1):
        return None
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        raise settings.fault("rope.scaling.type", "must be 'none', 'linear' or 'yarn'")

    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
    for key, name in YARN_NAMES.items():
        if f"rope.scaling.{key}" in settings:
            scaling[name] = settings.number(f"rope.scaling.{key}")
    if log_multiplier := settings.number("rope.scaling.yarn_log_multiplier", 0):
        scaling |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}
    settings.expect("rope.scaling.yarn_ext_factor", 1.0)
    settings.expect("rope.scaling.yarn_truncate", True)
    return scaling


def _llama3_factors(theta: float, size: int, factor: float) -> Tensor:
    """1 for short wavelengths and `factor` for long ones, with a ramp between."""
    wavelengths = 2 * math.pi * theta ** (torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size)
    turns = LLAMA3["original_max_position_embeddings"] / wavelengths
    ramp = (turns - LLAMA3["low_freq_factor"]) / (LLAMA3["high_freq_factor"] - LLAMA3["low_freq_factor"])
    unscaled = ramp.clamp(0, 1)
    return 1 / (unscaled + (1 - unscaled) / factor)
