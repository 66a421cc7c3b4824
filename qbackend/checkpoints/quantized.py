"""Finds how a checkpoint is quantized, and has the right format read each of its layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from qbackend.checkpoints.files import Files
from qbackend.core.format import Config, Format, LayerTensors, StoredWeight
from qbackend.core.registry import registry
from qbackend.core.stacks import ExpertWeights, WeightStack, likeness
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

CONFIG_KEYS = ("quantization_config", "compression_config")
OLDER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
# Scales for activations and the KV cache, which stay in floating point here.
UNUSED_SCALES = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".k_zero_point", ".v_zero_point")


class Quantization(NamedTuple):
    """How a checkpoint is quantized."""

    format: Format
    settings: Config


@dataclass(frozen=True)
class StoredLayer:
    """A quantized layer that is still in its file."""

    weight: StoredWeight
    name: str
    filename: str

    @property
    def spec(self) -> WeightSpec:
        return self.weight.spec

    def read(self) -> QuantizedWeight:
        """The validated weight. Its tensors are copies, so that no kernel is left pointing into the file."""
        weight = self.weight.read()
        try:
            weight.validate()
        except ValueError as error:
            raise CheckpointError(f"The tensors of {self.name!r} in {self.filename} are damaged: {error}.") from error
        copies = {field: tensor.contiguous().clone() for field, tensor in weight.tensors().items()}
        return QuantizedWeight(weight.spec, extras=weight.extras, **copies)


def read_experts(experts: Sequence[StoredLayer | Tensor]) -> ExpertWeights:
    """The validated weights of one projection of a layer's experts, as a stack if they are quantized alike."""
    stored = [expert for expert in experts if isinstance(expert, StoredLayer)]
    if len(stored) == len(experts):
        weights = [layer.weight.read() for layer in stored]
        if len(set(map(likeness, weights))) == 1:
            stack = WeightStack.of(weights)
            with suppress(ValueError):  # read one by one, the expert at fault is named
                stack.validate()
                return stack
    return [expert.read() if isinstance(expert, StoredLayer) else expert for expert in experts]


def take_quantization(config: PretrainedConfig, files: Files) -> Quantization | None:
    """A checkpoint's format and settings, or None if it is dense.

    The settings are removed from `config`, so that transformers builds a plain model.
    """
    in_config = _pop_settings(config)
    # Older GPTQ and AWQ tools wrote only a file of their own.
    settings = in_config or files.read_json("quantize_config.json") or files.read_json("quant_config.json")
    settings = settings or _modelopt_settings(files)
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise CheckpointError(f"The quantization config of {files.name!r} is not a JSON object.")
    settings = {OLDER_KEYS.get(key) or key: value for key, value in settings.items()}
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    elif not method and "quant_algo" in settings:
        method = "modelopt"
    elif not method and not in_config:
        method = "awq" if "zero_point" in settings else "gptq"
    formats = registry().formats
    if not isinstance(method, str) or method not in formats:
        raise CheckpointError(
            f"{files.name!r} has quant_method {method!r}. These can be read: {', '.join(sorted(formats))}."
        )
    try:
        formats[method].check_config(settings)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot read {files.name!r}. {error}") from error
    return Quantization(formats[method], settings)


def _modelopt_settings(files: Files) -> object:
    """Those in Model Optimizer's own file, if there is one."""
    content = files.read_json("hf_quant_config.json")
    return content.get("quantization", content) if isinstance(content, dict) else content


def _pop_settings(config: PretrainedConfig) -> object:
    """Remove all quantization settings from a config and from its text model's. Returns the first that is not empty."""
    removed = []
    for section in (config, config.get_text_config(decoder=True)):
        removed += [vars(section).pop(key, None) for key in CONFIG_KEYS]
    return next((settings for settings in removed if settings), None)


def _unstack_experts(reader: Format, tensors: dict[str, Tensor], files: Files) -> None:
    """Replace the quantized tensors that hold all of a layer's experts by views of each expert."""
    filenames = {key.rpartition(".")[0]: files.origins[key] for key in tensors if ".experts." in key}
    for name, filename in filenames.items():
        if name.endswith(".experts"):
            views = reader.unstack(LayerTensors(name, tensors, files.origins, filename))
            tensors |= {f"{name}.{part}": view for part, view in views.items()}
            files.origins |= {f"{name}.{part}": filename for part in views}


def take_layers(
    reader: Format,
    settings: Config,
    tensors: dict[str, Tensor],
    files: Files,
    in_memory: Callable[[str], str | None] = lambda name: name,
) -> dict[str, StoredLayer]:
    """The quantized layers by their names in the checkpoint. Their tensors are removed from `tensors`."""
    _unstack_experts(reader, tensors, files)
    key_by_layer = {}  # one tensor that shows the layer to be quantized
    for key, tensor in tensors.items():
        name = reader.layer_of(key, tensor)
        if name:
            key_by_layer[name] = key
    if not key_by_layer:
        raise CheckpointError(f"The config of {files.name!r} says {reader.name}, but no tensor is stored that way.")

    layers = {}
    for name, key in key_by_layer.items():
        filename = files.origins[key]
        layer_tensors = LayerTensors(name, tensors, files.origins, filename, module_name=in_memory(name))
        stored = reader.read(settings, layer_tensors)
        if "weight" in layer_tensors:
            raise layer_tensors.fault("weight", "is a second weight for a quantized layer")
        layers[name] = StoredLayer(stored, name, filename)
    for key in list(tensors):
        if key.endswith(UNUSED_SCALES):
            del tensors[key]
    return layers
