"""The settings of a `BitsAndBytesConfig` as options of `load`. Each is honoured or refused."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from qbackend.core.quantizer import Quantizer
from qbackend.errors import OptionError, unknown_choice
from qbackend.nn.expert_layout import projections
from qbackend.nn.tree import linear_layers
from qbackend.quantizers.nf4 import FP4, NF4
from qbackend.utils.pretrained_compat import skips_for_bitsandbytes

Settings = Mapping[str, Any]

# `from_pretrained` also takes these as arguments of its own.
DEFAULTS: Settings = {
    "load_in_4bit": False,
    "load_in_8bit": False,
    "bnb_4bit_compute_dtype": "float32",
    "bnb_4bit_quant_storage": "uint8",
    "bnb_4bit_quant_type": "fp4",
    "bnb_4bit_use_double_quant": False,
    "llm_int8_enable_fp32_cpu_offload": False,  # only permits a device_map that qbackend refuses
    "llm_int8_has_fp16_weight": False,  # this and the threshold are LLM.int8's
    "llm_int8_threshold": 6.0,
    "llm_int8_skip_modules": None,
}
QUANTIZERS = {"fp4": FP4, "nf4": NF4}


def asks_for_bitsandbytes(settings: Settings) -> bool:
    return bool(settings.get("load_in_4bit") or settings.get("load_in_8bit"))


def bitsandbytes_options(settings: Settings, dtype: object, chosen: Settings, skeleton: nn.Module) -> dict[str, Any]:
    """The options that mean what `settings` do in a call with this `dtype`, except those already `chosen`."""
    settings = {**DEFAULTS, **{name: value for name, value in settings.items() if value is not None}}
    # `to_dict()` has some settings a second time, with an underscore.
    if unknown := {name.lstrip("_") for name in settings} - {*DEFAULTS, "quant_method"}:
        raise unknown_choice("setting of bitsandbytes", min(unknown), DEFAULTS)
    if _name(settings["bnb_4bit_quant_storage"]) != "uint8":
        raise OptionError("bnb_4bit_quant_storage is for sharding with FSDP, which qbackend's layers do not support.")
    options: dict[str, Any] = {}
    if "quant" not in chosen:
        options["quant"] = _quantizer(settings)
    if "dtype" not in chosen:
        options["dtype"] = _compute_dtype(settings, dtype)
    if "skip" not in chosen:
        options["skip"] = _skipped_layers(settings["llm_int8_skip_modules"] or [], skeleton)
    return options


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _quantizer(settings: Settings) -> Quantizer:
    if settings["load_in_8bit"]:
        raise OptionError(
            "load_in_8bit asks for LLM.int8, which qbackend does not have. To use its weight-only int8 instead, say "
            "so with `qbackend exec --quant int8` or patch_transformers(quant='int8')."
        )
    kind = settings["bnb_4bit_quant_type"]
    if kind not in QUANTIZERS:
        raise unknown_choice("bnb_4bit_quant_type", kind, QUANTIZERS)
    return QUANTIZERS[kind](double_quant=settings["bnb_4bit_use_double_quant"])


def _compute_dtype(settings: Settings, model_dtype: object) -> object:
    """bitsandbytes has one dtype for its matmuls and another for the rest of the model. qbackend has one for both."""
    matmul_dtype = _name(settings["bnb_4bit_compute_dtype"])
    # With float32, the default, it sums inputs and weights of the model's dtype in float32, as every kernel does.
    if matmul_dtype == "float32" or settings["load_in_8bit"]:
        return model_dtype
    if _name(model_dtype) not in ("None", "auto", matmul_dtype):
        raise OptionError(
            f"bnb_4bit_compute_dtype is {matmul_dtype} and the model's dtype is {_name(model_dtype)}, but qbackend "
            "computes in one dtype. Choose it with `qbackend exec --dtype` or patch_transformers(dtype=)."
        )
    return matmul_dtype


def _skipped_layers(keys: list[str], skeleton: nn.Module) -> list[str]:
    """The layers that transformers would skip. Unlike a pattern of `skip`, a key need not match any."""
    names = [*linear_layers(skeleton), *(projection.parameter_name for projection in projections(skeleton).values())]
    return [name for name in names if skips_for_bitsandbytes(name, keys)]
