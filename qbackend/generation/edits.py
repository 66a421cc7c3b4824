"""Tracks what a model's forward depends on: its modules, tensors, code and settings."""

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from qbackend.generation.families import in_family
from qbackend.generation.reader.adapters import has_scales, is_wrapper
from qbackend.generation.reader.attention import is_stretched, rope_types, short_frequencies
from qbackend.nn.changes import TORCH_ATTRIBUTES, Snapshot, has_global_hooks, is_hooked, tensor_addresses
from qbackend.nn.layer import QuantizedLayer
from qbackend.nn.step_hooks import has_step_hooks, without_step_hooks
from qbackend.utils import compat

Settings = dict[str, object]  # plain values by dotted name, such as "config.sliding_window"

PLAIN_TYPES = (bool, int, float, str, list, tuple, dict, set, type(None))
CONSTRUCTORS = ("__init__", "__setstate__")  # a process's first `torch.compile` replaces those of `nn.Module`
MODELESS_MODULES = (nn.Embedding, nn.Identity, nn.Linear, nn.ModuleDict, nn.ParameterDict)
TRAINING = "the model is in training mode or needs gradients"


@dataclass(frozen=True)
class Fingerprint:
    """Equal for two states of a model only if the same fast paths hold for both."""

    addresses: list[int]  # of modules, tensors and functions
    settings: Settings


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    return isinstance(value, PLAIN_TYPES)


def _settings_of(owner: object) -> Settings:
    """An object's plain attributes, less those that no fast path depends on."""
    attributes = dict(vars(owner))  # a copy, since another thread may be adding one
    names = attributes.keys() - TORCH_ATTRIBUTES - compat.INERT_SETTINGS
    return {name: attributes[name] for name in names if _is_plain(attributes[name])}


def _configs(config: PretrainedConfig, name: str = "config") -> Iterator[tuple[str, PretrainedConfig]]:
    yield name, config
    for key, value in list(vars(config).items()):
        if isinstance(value, PretrainedConfig):
            yield from _configs(value, f"{name}.{key}")


def _namespaces(modules: list[nn.Module]) -> list[Mapping[str, object]]:
    """Where a monkey patch would land: the modules' classes, and the files that define them."""
    classes = dict.fromkeys(base for kind in set(map(type, modules)) for base in kind.__mro__[:2])
    files = {kind.__module__ for kind in classes if kind.__module__.startswith("transformers.models.")}
    return [*map(vars, classes), *(vars(sys.modules[name]) for name in files)]


def _functions_in(namespace: Mapping[str, object]) -> list[object]:
    """Those that a forward may call."""
    entries = list(namespace.items())
    return [value for name, value in entries if inspect.isfunction(value) and name not in CONSTRUCTORS]


def _ignores_mode(module: nn.Module) -> bool:
    """Whether training mode changes nothing in it. PEFT and `resize_token_embeddings` add modules in that mode."""
    return type(module) in MODELESS_MODULES or is_wrapper(module)


def _needs_gradients(modules: list[nn.Module]) -> bool:
    if not torch.is_grad_enabled():
        return False
    parameters = chain.from_iterable(map(dict.values, map(attrgetter("_parameters"), modules)))
    return any(parameter is not None and parameter.requires_grad for parameter in parameters)


def _rewrites_its_frequencies(module: nn.Module) -> bool:
    rope_type = str(vars(module).get("rope_type"))
    return "dynamic" in rope_type or "longrope" in rope_type


class EditTracker:
    """One state of a model. `is_current` is quick enough for every call, and may be false after a harmless edit.

    It holds no reference to the model itself, which would keep the weights alive until a garbage collection.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        names = {module: name for name, module in model.named_modules()}
        self._modules = list(model.modules())[1:]
        self._names = [names[module] for module in self._modules]
        self._mode_dependent = [module for module in self._modules if not _ignores_mode(module)]
        self._with_step_hooks = [module for module in self._modules if has_step_hooks(module)]
        self._without_step_hooks = [module for module in self._modules if not has_step_hooks(module)]
        self._with_fixed_tensors = [module for module in self._modules if not _rewrites_its_frequencies(module)]

        owners: dict[str, object] = dict(_configs(model.config))
        for name, module in zip(self._names, self._modules, strict=True):
            if not isinstance(module, QuantizedLayer):
                owners[name] = module
        settings: Settings = {}
        for name, owner in owners.items():
            settings.update({f"{name}.{key}": value for key, value in _settings_of(owner).items()})
        namespaces = _namespaces([model, *self._modules])
        self._snapshot = Snapshot(
            [
                *map(vars, owners.values()),
                *(module._modules for module in (model, *self._modules)),
                *(value for value in settings.values() if isinstance(value, list | dict)),
                *namespaces,
            ]
        )
        self._config = model.config
        self._own_names = set(vars(model))
        self._own_settings = copy.deepcopy(_settings_of(model))
        self._own_types = set(map(type, self._own_settings.values()))  # a tensor could not be compared
        self._addresses = self._read_addresses(model)
        self._rotaries = [module for module in self._modules if in_family(model) and "rope_type" in vars(module)]
        self._scaled_embeddings = [module for module in self._modules if "embed_scale" in module._buffers]
        self._adapter_scales = [vars(module)["scaling"] for module in self._modules if has_scales(module)]
        self._constants = self._read_constants()
        self._read_early: list[object] | None = None

        # The snapshot keeps these alive, so no other object can take one's id.
        functions = [function for namespace in namespaces for function in _functions_in(namespace)]
        addresses = [*self._addresses, *map(id, self._modules), *sorted(map(id, functions))]
        settings = copy.deepcopy(settings) | self._own_settings
        settings["buffers.constants"] = self._constants
        self.fingerprint = Fingerprint(addresses, settings)

    def _read_addresses(self, model: nn.Module) -> list[int]:
        with torch._C.DisableTorchFunctionSubclass():  # or a narrow weight would widen itself to give an address
            return tensor_addresses([model, *self._with_fixed_tensors])

    def _rotary_embeddings(self) -> list[tuple[nn.Module, str, str]]:
        """Each one's module, the prefix of its attributes there, and its RoPE type."""
        return [(rotary, *entry) for rotary in self._rotaries for entry in rope_types(rotary).items()]

    def _read_constants(self) -> list[object]:
        """The buffers that the fused step copies. By value, since context-extension code, for one, edits in place."""
        frequencies = [short_frequencies(*embedding) for embedding in self._rotary_embeddings()]
        scales = [module.get_buffer("embed_scale") for module in self._scaled_embeddings]
        # PEFT's hot-swapping makes these tensors, and then changes them in place.
        adapter_scales = [scale for by_name in self._adapter_scales for scale in by_name.values()]
        return [*(tensor.tolist() for tensor in (*frequencies, *scales)), *map(float, adapter_scales)]

    def read_constants_now(self) -> None:
        """Read for the next `is_current` what it would otherwise have to wait for the device to give it."""
        self._read_early = self._read_constants()

    def _latest_constants(self) -> list[object]:
        constants, self._read_early = self._read_early, None
        return self._read_constants() if constants is None else constants

    def _has_own_settings(self, model: PreTrainedModel) -> bool:
        attributes = vars(model)
        if attributes.keys() != self._own_names:
            return False
        current = {name: attributes[name] for name in self._own_settings}
        return set(map(type, current.values())) <= self._own_types and current == self._own_settings

    def is_current(self, model: PreTrainedModel) -> bool:
        """Whether the model is certainly as it was when this was made."""
        return (
            model.config is self._config
            and self._snapshot.is_current()
            and self._has_own_settings(model)
            and self._read_addresses(model) == self._addresses
            and self._latest_constants() == self._constants
        )

    def reason_to_call_modules(self) -> str | None:
        """Why something counts on the modules being called, if it does."""
        if any(map(attrgetter("training"), self._mode_dependent)) or _needs_gradients(self._modules):
            return TRAINING
        if any(is_stretched(*embedding) for embedding in self._rotary_embeddings()):
            return "a long sequence has stretched the dynamic rotary embedding, which only its module resets"
        if has_global_hooks():
            return "global forward hooks are registered"
        modules = [*self._without_step_hooks, *map(without_step_hooks, self._with_step_hooks)]
        if not is_hooked(modules):
            return None
        for name, module in zip(self._names, self._modules, strict=True):
            if is_hooked([without_step_hooks(module)]):
                return f"{name} has forward hooks or a replaced forward"
        return None
