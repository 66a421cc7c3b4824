"""Finds how a checkpoint is quantized, and has the right format read each of its layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qbackend.checkpoints.files import Files
from qbackend.core.format import Config, Format, LayerTensors, StoredWeight
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight
from qbackend.errors import CheckpointError

CONFIG_KEYS = ("quantization_config", "compression_config")
OLDER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
# Scales for activations and the KV cache, which stay in floating point here.
UNUSED_SCALES = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".k_zero_point", ".v_zero_point")


def take_description(config: Any, files: Files) -> tuple[Format, Config] | None:
    """The format and its settings, removed from `config` so that transformers builds a plain model."""
    holders = config, config.get_text_config(decoder=True)
    found = [vars(holder).pop(key, None) for holder in holders for key in CONFIG_KEYS]
    # Older GPTQ and AWQ tools wrote only a file of their own.
    settings = (
        next(filter(None, found), None)
        or files.read_json("quantize_config.json")
        or files.read_json("quant_config.json")
    )
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise CheckpointError(f"The quantization config of {files.name!r} is not a JSON object.")
    settings = {OLDER_KEYS.get(key, key): value for key, value in settings.items()}
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    elif not any(found):
        method = method or ("awq" if "zero_point" in settings else "gptq")
    formats = registry().formats
    if not isinstance(method, str) or method not in formats:
        raise CheckpointError(
            f"{files.name!r} has quant_method {method!r}. These can be read: {', '.join(sorted(formats))}."
        )
    try:
        formats[method].check_config(settings)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot read {files.name!r}. {error}") from error
    return formats[method], settings


def take_layers(
    reader: Format,
    settings: Config,
    tensors: dict[str, Tensor],
    files: Files,
    in_memory: Callable[[str], str | None] = lambda name: name,
) -> dict[str, StoredWeight]:
    """The quantized layers by their names in the checkpoint. Their tensors are removed from `tensors`."""
    markers = {name: key for key, tensor in tensors.items() if (name := reader.layer_of(key, tensor))}
    if not markers:
        raise CheckpointError(f"The config of {files.name!r} says {reader.name}, but no tensor is stored that way.")
    layers = {}
    for name, marker in markers.items():
        parts = LayerTensors(name, tensors, files.origins, files.origins[marker], in_memory(name))
        stored = reader.read(settings, parts)
        if "weight" in parts:
            raise parts.fault("weight", "is a second weight for a quantized layer")
        layers[name] = StoredWeight(stored.spec, _validated(stored.read, name, files.origins[marker]))
    for key in [key for key in tensors if key.endswith(UNUSED_SCALES)]:
        del tensors[key]
    return layers


def _validated(read: Callable[[], QuantizedWeight], name: str, file: str) -> Callable[[], QuantizedWeight]:
    def checked() -> QuantizedWeight:
        weight = read()
        try:
            weight.validate()
        except ValueError as error:
            raise CheckpointError(f"The tensors of {name!r} in {file} are damaged: {error}.") from error
        # A copy, so that no kernel is left pointing into the file.
        parts = {part: tensor.contiguous().clone() for part, tensor in weight.tensors().items()}
        return QuantizedWeight(weight.spec, extras=weight.extras, **parts)

    return checked
