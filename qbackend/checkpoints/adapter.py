"""A PEFT adapter that lies beside a checkpoint's weights."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any

from torch import nn

from qbackend.checkpoints.files import ADAPTER_CONFIG, HUB_OPTIONS, Files
from qbackend.errors import CheckpointError, first_line
from qbackend.nn.expert_adapters import convert_saved_adapter
from qbackend.nn.expert_layout import experts_modules
from qbackend.utils.building import building

if TYPE_CHECKING:
    from transformers import PreTrainedModel

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Adapter:
    """An adapter's tensors. They are read at once, so that a bad file is reported before the model is quantized."""

    def __init__(self, files: Files) -> None:
        self._name = files.name
        if find_spec("peft") is None:
            raise CheckpointError(
                f"{files.name!r} holds an adapter beside its weights, which needs peft. "
                "Run `pip install peft`, or pass adapter=False to leave the adapter out."
            )
        path = files.find_first(WEIGHT_FILES)
        if path is None:
            raise CheckpointError(
                f"{files.name!r} has {ADAPTER_CONFIG}, but {WEIGHT_FILES[0]} {files.absence(WEIGHT_FILES[0])}. "
                "Pass adapter=False to leave the adapter out."
            )
        self._folder = path.parent
        # Copies, so that the model does not change when the file is overwritten.
        self._tensors = {key: tensor.clone() for key, tensor in files.read_tensors(path).items()}

    def attach(self, model: PreTrainedModel) -> None:
        """Add the adapter to a model. Raises unless its tensors and the model's adapter layers match exactly."""
        try:
            with building():
                info = model.load_adapter(str(self._folder), adapter_state_dict=self._tensors)
        except Exception as error:  # each kind of adapter fails in its own way
            raise CheckpointError(f"Cannot add the adapter in {self._name!r}: {first_line(error)}") from error
        # transformers only logs these, and before version 5 does not return them.
        unexpected = getattr(info, "unexpected_keys", None)
        missing = getattr(info, "missing_keys", None)
        if unexpected:
            raise CheckpointError(
                f"Tensor {min(unexpected)!r} of the adapter in {self._name!r} has no place in the model."
            )
        if missing:
            raise CheckpointError(f"The adapter in {self._name!r} lacks tensor {min(missing)!r}.")
        _move_beside_base_layers(model)


def load_adapter(
    model: nn.Module, stock_load: Callable[..., object], peft_model_id: str | None = None, *args: Any, **options: Any
) -> object:
    """transformers' own `load_adapter`, which is `stock_load`, after converting an adapter on single experts."""
    reads_config = options.get("peft_config") is None and len(args) < 2
    if peft_model_id is not None and reads_config and experts_modules(model):
        import peft

        hub_options = {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}
        hub_options |= options.get("adapter_kwargs") or {}
        config = peft.PeftConfig.from_pretrained(peft_model_id, **hub_options)
        tensors = dict(options.get("adapter_state_dict") or peft.load_peft_weights(peft_model_id, "cpu", **hub_options))
        if convert_saved_adapter(model, config, tensors):
            config.inference_mode = not options.get("is_trainable", False)
            options |= {"peft_config": config, "adapter_state_dict": tensors}
    return stock_load(model, peft_model_id, *args, **options)


def _move_beside_base_layers(model: nn.Module) -> None:
    """Move each adapter layer to its base layer's device. transformers puts them all on a split model's first."""
    for module in model.modules():
        children = dict(module.named_children())
        base = children.pop("base_layer", None)
        if base is not None:
            device = next(chain(base.parameters(), base.buffers())).device
            for child in children.values():
                child.to(device)


def find_adapter(files: Files, wanted: bool | None) -> Adapter | None:
    """The adapter to add to a checkpoint's model, if there is one.

    `wanted` is the `adapter` option. None takes an adapter that is plainly meant for these weights.
    """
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
