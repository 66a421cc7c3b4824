"""A PEFT adapter that is loaded with a model: one that was named, or one that lies beside the weights."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from typing import Any, cast

from torch import Tensor, nn

from qbackend.checkpoints.files import ADAPTER_CONFIG, HUB_OPTIONS, Files
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.nn.expert_adapters import PEFT_PREFIX, convert_saved_adapter
from qbackend.nn.narrow import NARROW_DTYPES, narrow_dtype, narrow_in_place
from qbackend.nn.state import stock_class
from qbackend.utils.building import building
from qbackend.utils.pretrained_compat import REPORT_MISMATCHES

WRAPPED_BY_PEFT = ("base_layer", "original_module", "token_adapter")  # where its wrappers keep what they wrap
DORA_MAGNITUDES = ".lora_magnitude_vector"
SAVED_COPY = ".modules_to_save."
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Adapter:
    """An adapter's tensors. They are read at once, so that a bad file is reported before the model is quantized."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._name = files.name
        if find_spec("peft") is None:
            raise CheckpointError(
                f"{files.name!r} holds an adapter, which needs peft. "
                "Run `pip install peft`, or pass adapter=False to leave the adapter out."
            )
        path = files.find_first(WEIGHT_FILES)
        if path is None:
            raise CheckpointError(
                f"{files.name!r} has {ADAPTER_CONFIG}, but {WEIGHT_FILES[0]} {files.absence(WEIGHT_FILES[0])}. "
                "Pass adapter=False to leave the adapter out."
            )
        self._folder = path.parent
        self._tensors = files.read_tensors(path)

    def fit_vocabulary(self, model: Any) -> None:
        """Resize a model's embedding and head, if the adapter replaces both with ones for another vocabulary."""
        head = model.get_output_embeddings()
        if head is None:
            return
        tables = (model.get_input_embeddings(), head)
        names = [name for name, module in model.named_modules() if module in tables]
        rows = {
            without_wrappers(key.removeprefix(PEFT_PREFIX)): tensor.shape[:1] for key, tensor in self._tensors.items()
        }
        sizes = {rows.get(f"{name}.weight") for name in names}
        if len(sizes) == 1 and (size := sizes.pop()) and size != head.weight.shape[:1]:
            model.resize_token_embeddings(size[0], mean_resizing=False)

    def attach(self, model: nn.Module) -> None:
        """Add the adapter to a model. Raises unless its tensors and the model's adapter layers match exactly."""
        # Copies, so that the model changes neither with the file nor with another model that has this adapter.
        tensors = {key: tensor.clone() for key, tensor in self._tensors.items()}
        try:
            with building():
                self.fit_vocabulary(model)
                stock_load = cast(Any, stock_class(model)).load_adapter
                info = load_adapter(
                    model, stock_load, str(self._folder), adapter_state_dict=tensors, **REPORT_MISMATCHES
                )
        except Exception as error:  # each kind of adapter fails in its own way
            raise CheckpointError(f"Cannot add the adapter in {self._name!r}: {first_line(error)}") from error
        # transformers only logs these, and before version 5 does not return them.
        unexpected = getattr(info, "unexpected_keys", None)
        missing = getattr(info, "missing_keys", None)
        if mismatched := getattr(info, "mismatched_keys", None):
            key, saved, expected = min(mismatched)
            raise CheckpointError(
                f"Tensor {key!r} of the adapter in {self._name!r} has the shape {list(saved)}, and the model needs "
                f"{list(expected)}. It was made for another model."
            )
        if unexpected:
            raise CheckpointError(
                f"Tensor {min(unexpected)!r} of the adapter in {self._name!r} has no place in the model."
            )
        if missing:
            raise CheckpointError(f"The adapter in {self._name!r} lacks tensor {min(missing)!r}.")
        _move_beside_base_layers(model)


def without_wrappers(name: str) -> str:
    """What a tensor or a module is called in a model that has no adapter."""
    return ".".join(piece for piece in name.split(".") if piece not in WRAPPED_BY_PEFT)


def load_adapter(
    model: nn.Module, stock_load: Callable[..., object], peft_model_id: str | None = None, *args: Any, **options: Any
) -> object:
    """transformers' own `load_adapter`, which is `stock_load`, after converting what that would drop or misread."""
    tensors = options.get("adapter_state_dict") or {}
    reads_config = options.get("peft_config") is None and len(args) < 2
    if peft_model_id is not None and reads_config:
        import peft

        hub_options = {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}
        hub_options |= options.get("adapter_kwargs") or {}
        config = peft.PeftConfig.from_pretrained(peft_model_id, **hub_options)
        saved = tensors or peft.load_peft_weights(peft_model_id, "cpu", **hub_options)
        tensors = _with_known_keys(saved)
        if convert_saved_adapter(model, config, tensors) or tensors.keys() != saved.keys():
            config.inference_mode = not options.get("is_trainable", False)
            options |= {"peft_config": config, "adapter_state_dict": tensors}
    with _keeping_narrow_weights(model, dict(tensors)):
        return stock_load(model, peft_model_id, *args, **options)


def _with_known_keys(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT shortens the names of DoRA's magnitudes, and saves a trained copy of a resized embedding twice."""
    tensors = {}
    for key, tensor in saved.items():
        is_repeat = SAVED_COPY in key and key.replace(SAVED_COPY, ".") in saved
        if not is_repeat:
            tensors[f"{key}.weight" if key.endswith(DORA_MAGNITUDES) else key] = tensor
    return tensors


@contextmanager
def _keeping_narrow_weights(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """transformers would put a plain 16-bit tensor in the place of a narrow weight that an adapter holds whole."""
    weights = {module: module.get_parameter("weight") for module in model.modules() if narrow_dtype(module)}
    yield
    for name, module in model.named_modules():
        loaded = module._parameters.get("weight")
        if loaded is None or loaded.dtype not in NARROW_DTYPES:
            continue
        if module in weights:
            module.weight = weights[module]  # which keeps its ties
        elif weights and SAVED_COPY in name:
            narrow_in_place(loaded, loaded.dtype)
        else:
            continue
        key = PEFT_PREFIX + re.sub(rf"{SAVED_COPY}[^.]+", "", name) + ".weight"
        module.get_parameter("weight").copy_(tensors.get(key, loaded).detach())  # widens it if it needs more bits


def _move_beside_base_layers(model: nn.Module) -> None:
    """Move each adapter layer to its base layer's device. transformers puts them all on a split model's first."""
    for module in model.modules():
        children = dict(module.named_children())
        base = children.pop("base_layer", None)
        if base is not None:
            device = next(chain(base.parameters(), base.buffers())).device
            for child in children.values():
                child.to(device)


def named_adapter(files: Files, option: bool | str | os.PathLike[str] | Files | None) -> Files | None:
    """The files of the adapter that the `adapter` option names, if it names one. `files` are the model's."""
    if option is None or isinstance(option, bool):
        return None
    if not isinstance(option, Files) and not os.fspath(option):
        raise OptionError("The adapter has no name. Name a folder or a hub id.")
    adapter = option if isinstance(option, Files) else files.sibling(os.fspath(option))
    if adapter.read_json(ADAPTER_CONFIG) is None:
        absence = adapter.absence(ADAPTER_CONFIG)
        raise CheckpointError(f"{adapter.name!r} is not a PEFT adapter's folder or hub id: {ADAPTER_CONFIG} {absence}.")
    return adapter


def find_adapter(files: Files, wanted: bool | Files | None) -> Adapter | None:
    """The adapter to add to a checkpoint's model, if there is one.

    `wanted` is the named adapter, or else the `adapter` option. None takes one that is plainly meant for these weights.
    """
    if isinstance(wanted, Files):
        return Adapter(wanted)
    if wanted is False:
        return None
    settings = files.read_json(ADAPTER_CONFIG)
    if settings is None:
        if wanted:
            raise CheckpointError(f"adapter=True needs {ADAPTER_CONFIG}, and {files.name!r} has none.")
        return None
    base = settings.get("base_model_name_or_path") or files.name
    # transformers passes over the weights of such a repository, which often have the adapter merged in already.
    if wanted is None and not files.is_local and base != files.name:
        raise CheckpointError(
            f"{files.name!r} holds weights, and also an adapter for {base!r}. Pass adapter=False if the weights "
            "have it merged in, or adapter=True to add it to them."
        )
    return Adapter(files)
