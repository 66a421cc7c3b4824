"""`save_pretrained` for a loaded model: a standard checkpoint, which replaces what was there only once it is whole."""

import json
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.checkpoints.adapter import WRAPPED_BY_PEFT, without_wrappers
from qbackend.checkpoints.expert_layers import ExpertLayers, stacked_weights
from qbackend.checkpoints.files import ADAPTER_CONFIG
from qbackend.checkpoints.staging import replace_files
from qbackend.core.format import Format, Written
from qbackend.core.registry import registry
from qbackend.core.stacks import LayerSpec, single_specs
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.core.widening import feature_refusal, known_forms, widen
from qbackend.errors import CheckpointError, CompatibilityWarning, OptionError
from qbackend.nn.embedding import quantized_embeddings
from qbackend.nn.expert_layout import layer_names, projections
from qbackend.nn.layer import QuantizedLayer
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.scaled_activation import ScaledActivation
from qbackend.nn.state import state_of
from qbackend.nn.tree import linear_layers, routers
from qbackend.utils import compat
from qbackend.utils.building import building
from qbackend.utils.dtypes import dtype_name

MEMORY_NAMES_CAVEAT = (
    "This checkpoint names its layers as transformers 5 does in memory, and not as the original one did. "
    "Tools that expect the original names, such as vLLM, may not open it."
)


def save(
    model: PreTrainedModel, stock_save: Callable[..., None], directory: str | os.PathLike[str], **options: Any
) -> None:
    """Save a model in the first standard format that holds its quantized weights exactly.

    `stock_save` is transformers' own `save_pretrained`, which writes the files, and `options` are its options.
    """
    if state_of(model).tensor_parallel:
        raise CheckpointError("Each rank holds only a shard of a tensor-parallel model. Save from a single process.")
    if compat.saves_adapter_alone(model):
        stock_save(model, directory, **options)
        return
    for name in ("push_to_hub", "variant", "distributed_checkpoint"):
        if options.get(name):
            raise OptionError(f"save_pretrained does not take {name}= here. Save to a folder, and work from that.")
    if not options.get("is_main_process", True):
        return
    _refuse_wrapped_modules(model)

    embeddings = quantized_embeddings(model)
    every_layer = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLayer)}
    tied_heads = [embedding.owner for embedding in embeddings.values()]
    layers = {name: layer for name, layer in every_layer.items() if layer not in tied_heads}
    dtypes = stored_dtypes(model)
    dtype = dtypes.get("", model.dtype)
    tensors = _restore_dtypes(
        _dense_tensors(model, {*every_layer, *embeddings}, options.pop("state_dict", None)), dtypes
    )
    use_original_names = keeps_original_names(model, layers) and options.get("save_original_format", True)
    weights, dense_experts = _layer_weights(model, layers)
    writer, weights = _choose_format(weights) if weights else (None, weights)
    # No format holds a quantized embedding, and only float32 holds its values.
    tensors |= {f"{name}.weight": _in_float32(embedding.owner) for name, embedding in embeddings.items()}
    experts = ExpertLayers(model, use_original_names, writer.name if writer else "")
    dense_experts |= experts.take_dense(tensors)
    dense_experts = {f"{name}.weight": weight.contiguous() for name, weight in dense_experts.items()}
    tensors |= _restore_dtypes(dense_experts, dict.fromkeys(dense_experts, dtype))
    written = Written(tensors={}, config={})
    if writer:
        written = _write_layers(model, writer, weights, experts, dtype, use_original_names)
    # Renamed here, since transformers would compile a pattern for each of the experts' many tensors.
    options["save_original_format"] = False
    if use_original_names:
        tensors = compat.with_names_on_disk(model, tensors)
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


def _in_float32(layer: QuantizedLinear) -> Tensor:
    weight = layer.quantized_weight().to("cpu")
    dense = torch.empty((layer.out_features, layer.in_features), dtype=torch.float32, device="cpu")
    for rows in weight.spec.row_runs(dense.device):
        dense[rows] = weight.decode(rows)
    return dense


def _refuse_wrapped_modules(model: nn.Module) -> None:
    if any(name.rpartition(".")[2] in WRAPPED_BY_PEFT for name, _ in model.named_modules()):
        raise CheckpointError("This model has adapters. Save them with the PEFT model, or unload them first.")
    if any(isinstance(module, ScaledActivation) for module in model.modules()):
        raise CheckpointError("This model has AWQ's activation scales, which no format that qbackend writes can hold.")


def stored_dtypes(model: nn.Module) -> dict[str, torch.dtype]:
    """The dtype that each tensor had in the source, by its name without adapters. Under "" is the model's own."""
    return {without_wrappers(name): dtype for name, dtype in state_of(model).stored_dtypes.items()}


def _is_quantized_entry(key: str, layers: Collection[str]) -> bool:
    """Whether an entry of a state dict describes the weight of one of these quantized layers."""
    layer, _, leaf = key.rpartition(".")
    is_one_expert = layer.rpartition(".")[0] in layers  # of a stack whose experts differ
    return is_one_expert or (layer in layers and leaf != "bias")


def _dense_tensors(model: nn.Module, layers: Collection[str], given: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """The unquantized tensors to write: those of the given state dict, or else the model's."""
    state = model.state_dict()
    if given is not None:
        for key in sorted(state.keys() | given.keys()):
            if _is_quantized_entry(key, layers) and not _same_tensor(state.get(key), given.get(key)):
                raise OptionError(
                    f"state_dict= must hold the quantized layers as model.state_dict() gives them, and {key!r} is "
                    "missing, extra or different. To save other quantized weights, call load_state_dict first."
                )
        state = dict(given)
    return {key: tensor for key, tensor in state.items() if not _is_quantized_entry(key, layers)}


def _same_tensor(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and torch.equal(a.cpu(), b.cpu())


def _restore_dtypes(tensors: dict[str, Tensor], dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
    """Cast each tensor to its dtype in `dtypes`, unless that would round it, as it would one that was trained."""
    # transformers tells tied tensors by their memory, so all keys of one tensor must get the same cast copy.
    identities = {}
    cast_copies: dict[tuple[object, ...], Tensor] = {}
    for key, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            continue
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        identities[key] = identity
        stored_dtype = dtypes.get(key, tensor.dtype)
        if identity in cast_copies or stored_dtype == tensor.dtype:
            continue
        original = tensor.detach().cpu()
        cast_copy = original.to(stored_dtype)
        if torch.equal(cast_copy.to(original.dtype), original):
            cast_copies[identity] = cast_copy
    return tensors | {key: cast_copies[identity] for key, identity in identities.items() if identity in cast_copies}


def _set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    """Replace the compute dtype, which transformers notes in a config and in those of the model's parts."""
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value is not None:
            config[key] = dtype_name(dtype)
        elif isinstance(value, dict) and "model_type" in value:
            _set_dtype(value, dtype)


def _layer_weights(
    model: nn.Module, layers: Mapping[str, QuantizedLayer]
) -> tuple[dict[str, QuantizedWeight], dict[str, Tensor]]:
    """The quantized weights on the CPU, and the dense ones that stacks hold beside them. Each expert is a layer."""
    linear = {name: layer for name, layer in layers.items() if isinstance(layer, QuantizedLinear)}
    quantized = {name: layer.quantized_weight().to("cpu") for name, layer in linear.items()}
    dense = {}
    for name, weight in stacked_weights(model).items():
        if isinstance(weight, Tensor):
            dense[name] = weight
        else:
            quantized[name] = weight
    return quantized, dense


def _write_layers(
    model: PreTrainedModel,
    writer: Format,
    layers: dict[str, QuantizedWeight],
    experts: ExpertLayers,
    dtype: torch.dtype,
    use_original_names: bool,
) -> Written:
    """Have a format turn the quantized layers into tensors and a config, under their names on disk."""
    weighted_routers = {name: router for name, router in routers(model).items() if hasattr(router, "weight")}
    shapes = {name: _weight_shape(model, name) for name in linear_layers(model) | weighted_routers}
    original_names = compat.names_on_disk(model, shapes) | experts.names_on_disk()
    dense = [name for name in original_names if name not in layers]
    name_on_disk = {
        name: (original if use_original_names else None) or name for name, original in original_names.items()
    }

    weights = {name_on_disk[name]: weight for name, weight in layers.items()}
    # Some tools match skipped layers by their names in memory, and some by their names on disk.
    skipped = set(dense) | {name_on_disk[name] for name in dense}
    written = writer.write(weights, sorted(skipped), dtype)

    caveats = list(written.caveats)
    if not use_original_names and any(original_names[name] != name for name in layers):
        caveats.append(MEMORY_NAMES_CAVEAT)
    caveats += experts.caveats()
    return replace(written, caveats=caveats)


def _weight_shape(model: nn.Module, layer: str) -> tuple[int, ...]:
    return cast(Tensor, model.get_submodule(layer).weight).shape


def keeps_original_names(model: nn.Module, quantized: Collection[str]) -> bool:
    """Whether each quantized layer has a name of its own in this architecture's original checkpoints.

    If not, the names in memory are used. Raises if transformers would rearrange a tensor saved under one of those.
    """
    stacks = projections(model)
    shapes = {name: _weight_shape(model, name) for name in quantized if name not in stacks}
    leaves = layer_names(model) if stacks else {}
    # One expert of each stack stands for them all.
    experts = {stack.expert_names(leaves)[0]: stack.shape[1:] for name, stack in stacks.items() if name in quantized}
    if None not in compat.names_on_disk(model, shapes | experts).values():
        return True
    conversions = compat.KeyConversions(model, key_mapping=None)
    split = {projection.parameter_name for projection in ExpertLayers(model, use_original_names=False).projections}
    split |= {stack.parameter_name for name, stack in stacks.items() if name in quantized}
    keys = [*(f"{name}.weight" for name in shapes), *dict(model.named_parameters()).keys() - split]
    if any(map(conversions.rearranges, keys)):
        raise CheckpointError(
            "This architecture's checkpoints split or merge its layers, which quantized ones cannot be."
        )
    return False


def _choose_format(weights: Mapping[str, QuantizedWeight]) -> tuple[Format, dict[str, QuantizedWeight]]:
    """The format of the highest priority that accepts all the weights, and the form in which it does.

    A format that can keep the weights' own encodings comes before one that needs them widened.
    """
    specs = {weight.spec for weight in weights.values()}
    needed = frozenset().union(*(spec.features for spec in specs))
    writers = sorted(registry().formats.values(), key=lambda writer: -writer.priority)
    known = frozenset().union(*(writer.features for writer in writers))
    for name, weight in weights.items():
        if not known_forms(weight.spec, known):
            missing = " and ".join(sorted(weight.spec.forms()[-1].features - known))
            raise CheckpointError(f"No standard format holds these weights exactly: {name} has {missing}.")
    attempts = [(writer, writer.features) for writer in writers if writer.features & needed]
    attempts.sort(key=lambda attempt: not needed <= attempt[1])
    attempts += [(writer, frozenset()) for writer in writers]

    @cache
    def in_forms_with(features: frozenset[str]) -> dict[str, QuantizedWeight]:
        return {name: widen(weight, known_forms(weight.spec, features)[0]) for name, weight in weights.items()}

    refusals = {}
    for writer, features in attempts:
        unknown = next((spec for spec in specs if not known_forms(spec, features)), None)
        reason = feature_refusal(unknown, features) if unknown else writer.refusal(in_forms_with(features))
        if not reason:
            return writer, in_forms_with(features)
        refusals[writer.name] = f"{writer.name} {reason}"
    raise CheckpointError(f"No standard format holds these weights exactly: {'; '.join(refusals.values())}.")


def require_format(layers: Mapping[str, LayerSpec]) -> None:
    """Raise if no format could hold layers of these kinds, whatever their values."""
    _choose_format({name: _placeholder(spec) for name, spec in single_specs(layers).items()})


def _placeholder(spec: WeightSpec) -> QuantizedWeight:
    """A weight of ones and zeros that takes no memory."""
    tensors = {
        name: torch.full((), name.endswith("scales"), dtype=dtype, device="cpu").expand(shape)
        for name, (dtype, shape) in spec.layouts().items()
    }
    return QuantizedWeight(spec, extras={}, **tensors)
