"""`save_pretrained` for a loaded model: a standard checkpoint, which replaces what was there only once it is whole."""

import json
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.checkpoints.assembly import EXPERT_KEY
from qbackend.checkpoints.files import ADAPTER_CONFIG
from qbackend.checkpoints.staging import replace_files
from qbackend.core.format import Format, Written
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.errors import CheckpointError, CompatibilityWarning, OptionError
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.scaled_activation import ScaledActivation
from qbackend.nn.state import state_of
from qbackend.nn.tree import linear_layers, quantized_layers, routers
from qbackend.utils import compat
from qbackend.utils.building import building
from qbackend.utils.dtypes import dtype_name

# Where PEFT keeps a module that it has wrapped.
WRAPPED_BY_PEFT = ("base_layer", "original_module")
OWN_NAMES = (
    "This checkpoint names its layers as transformers 5 does in memory, and not as the original one did. "
    "Tools that expect the original names, such as vLLM, may not open it."
)


def save(
    model: PreTrainedModel, stock_save: Callable[..., None], directory: str | os.PathLike[str], **options: Any
) -> None:
    if state_of(model).tensor_parallel:
        raise CheckpointError("A tensor-parallel model is one rank's share. Save from a single process.")
    if compat.saves_adapter_alone(model):
        stock_save(model, directory, **options)
        return
    for name in ("push_to_hub", "variant", "distributed_checkpoint"):
        if options.get(name):
            raise OptionError(f"save_pretrained does not take {name}= here. Save to a folder, and work from that.")
    if not options.get("is_main_process", True):
        return
    if any(name.rpartition(".")[2] in WRAPPED_BY_PEFT for name, _ in model.named_modules()):
        raise CheckpointError("This model has adapters. Save them with the PEFT model, or unload them first.")
    if any(isinstance(module, ScaledActivation) for module in model.modules()):
        raise CheckpointError("This model has AWQ's activation scales, which no format that qbackend writes can hold.")

    layers = quantized_layers(model)
    dtypes = stored_dtypes(model)
    dtype = dtypes.get("", model.dtype)
    tensors = _in_dtypes(_dense_tensors(model, layers, options.pop("state_dict", None)), dtypes)
    if not keeps_original_names(model, layers):
        options["save_original_format"] = False
    is_renamed = options.get("save_original_format", True)
    written = _write_layers(model, layers, dtype, is_renamed) if layers else Written({}, {})
    tensors |= {key: tensor.contiguous() for key, tensor in written.tensors.items()}

    def write(folder: Path) -> None:
        with building():
            stock_save(model, folder, state_dict=tensors, **options)
        config = json.loads((folder / "config.json").read_bytes())
        _set_dtype(config, dtype)
        if layers:
            config["quantization_config"] = written.config
        for name, content in {"config.json": config, **written.files}.items():
            (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    replace_files(Path(directory), write)
    for caveat in written.caveats:
        warnings.warn(caveat, CompatibilityWarning, stacklevel=3)
    if Path(directory, ADAPTER_CONFIG).exists():
        warnings.warn(
            f"{os.fspath(directory)!r} also holds an adapter, which will be applied when this checkpoint is loaded. "
            f"Remove {ADAPTER_CONFIG} if it belongs to another model.",
            stacklevel=3,
        )


def stored_dtypes(model: nn.Module) -> dict[str, torch.dtype]:
    """The dtype that each tensor had in the source, by its name without adapters. Under "" is the model's own."""
    recorded = state_of(model).stored_dtypes
    return {
        ".".join(part for part in name.split(".") if part not in WRAPPED_BY_PEFT): dtype
        for name, dtype in recorded.items()
    }


def _is_quantized_part(key: str, layers: Collection[str]) -> bool:
    """Whether an entry of a state dict describes the weight of one of these quantized layers."""
    layer, _, part = key.rpartition(".")
    return layer in layers and part != "bias"


def _dense_tensors(
    model: nn.Module, layers: dict[str, QuantizedLinear], given: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """The unquantized tensors to write: those of the given state dict, or else the model's."""
    state = model.state_dict()
    if given is not None:
        for key in sorted(state.keys() | given.keys()):
            if _is_quantized_part(key, layers) and not _same_tensor(state.get(key), given.get(key)):
                raise OptionError(
                    f"state_dict= must hold the quantized layers as model.state_dict() gives them, and {key!r} is "
                    "missing, extra or different. To save other quantized weights, call load_state_dict first."
                )
        state = dict(given)
    return {key: tensor for key, tensor in state.items() if not _is_quantized_part(key, layers)}


def _same_tensor(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and torch.equal(first.cpu(), second.cpu())


def _in_dtypes(tensors: dict[str, Tensor], dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
    """Cast each tensor to its dtype in `dtypes`, unless that would round it, as it would one that was trained."""
    # transformers tells tied tensors by their memory, so each must be cast only once.
    cast: dict[tuple[object, ...], Tensor] = {}
    places = {}
    for key, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            continue
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        places[key] = place
        if place not in cast and dtypes.get(key, tensor.dtype) != tensor.dtype:
            current = tensor.detach().cpu()
            stored = current.to(dtypes[key])
            if torch.equal(stored.to(current.dtype), current):
                cast[place] = stored
    return tensors | {key: cast[place] for key, place in places.items() if place in cast}


def _set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    """Replace the compute dtype, which transformers notes in a config and in those of the model's parts."""
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value is not None:
            config[key] = dtype_name(dtype)
        elif isinstance(value, dict) and "model_type" in value:
            _set_dtype(value, dtype)


def _write_layers(
    model: nn.Module, layers: dict[str, QuantizedLinear], dtype: torch.dtype, is_renamed: bool
) -> Written:
    weighted_routers = {name: router for name, router in routers(model).items() if hasattr(router, "weight")}
    dense = [name for name in linear_layers(model) | weighted_routers if name not in layers]
    names = compat.names_on_disk(model, [*layers, *dense]) if is_renamed else {}
    on_disk = {name: names.get(name) or name for name in (*layers, *dense)}
    weights = {on_disk[name]: layer.quantized_weight().to("cpu") for name, layer in layers.items()}
    in_memory = {on_disk[name]: name for name in layers}

    def renamed(key: str) -> str:
        layer = key
        while layer not in in_memory:
            layer = layer[: layer.rindex(".")]
        return in_memory[layer] + key[len(layer) :]

    # Some tools match skipped layers by their names in memory, and some by their names on disk.
    skipped = sorted({*dense, *(on_disk[name] for name in dense)})
    written = _choose_format(weights).write(weights, skipped, dtype)
    if any(name != layer for layer, name in compat.names_on_disk(model, list(layers)).items()) and not is_renamed:
        written = replace(written, caveats=(*written.caveats, OWN_NAMES))
    # transformers renames tensors for the disk itself.
    return replace(written, tensors={renamed(key): tensor for key, tensor in written.tensors.items()})


def keeps_original_names(model: nn.Module, quantized: Collection[str]) -> bool:
    """Whether each quantized layer has a name of its own in this architecture's original checkpoints.

    If not, the names in memory serve. Raises if transformers would rearrange a tensor saved under one of those.
    """
    if None not in compat.names_on_disk(model, list(quantized)).values():
        return True
    conversions = compat.KeyConversions(model, None)
    keys = [*(f"{name}.weight" for name in quantized), *dict(model.named_parameters())]
    if any(conversions.rearranges(key) for key in keys if not EXPERT_KEY.fullmatch(key)):
        raise CheckpointError(
            "This architecture's checkpoints split or merge its layers, which quantized ones cannot be."
        )
    return False


def _choose_format(weights: Mapping[str, QuantizedWeight]) -> Format:
    refusals = []
    for writer in sorted(registry().formats.values(), key=lambda writer: -writer.priority):
        reason = writer.refusal(weights)
        if not reason:
            return writer
        refusals.append(f"{writer.name} {reason}")
    raise CheckpointError(f"No standard format holds these weights exactly: {'; '.join(refusals)}.")


def require_format(specs: Mapping[str, WeightSpec]) -> None:
    """Raise if no format could hold layers of these kinds, whatever their values."""
    _choose_format({name: _stand_in(spec) for name, spec in specs.items()})


def _stand_in(spec: WeightSpec) -> QuantizedWeight:
    """A weight of zeros that takes no memory."""
    codes = torch.zeros((), dtype=torch.uint8, device="cpu").expand(spec.code_shape)
    scales = torch.ones((), dtype=torch.float32, device="cpu").expand(spec.scale_shape)
    zeros = torch.zeros((), dtype=torch.int8, device="cpu").expand(spec.scale_shape)
    return QuantizedWeight(spec, codes, scales, zeros if spec.has_zeros else None)
