"""Opens LoRA adapters that were trained where each expert was a module: in the first release, or in transformers 4.

PEFT converts such an adapter to one on the stacked parameters, but only for some architectures and settings. For
others it drops the experts' part, or scales it wrongly, with no error. So the conversion is done, or done again, here.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qbackend.errors import CheckpointError
from qbackend.nn.expert_layout import GATED, ROLES, Projection, experts_modules, layer_names, projections_of

PEFT_PREFIX = "base_model.model."
WRAPPED = ".base_layer"  # where each of PEFT's wrappers keeps what it wraps
SINGLE_KEY = re.compile(rf"(?P<module>.+)\.(?P<expert>\d+)\.(?P<layer>{'|'.join(ROLES)})\.(?P<tensor>.+)")
BASE_TENSORS = ("codes", "order", "scales", "weight", "zeros")  # which are no adapter's

LoraConfig = Any  # PEFT's, which need not be installed


class Factors(NamedTuple):
    """An update of `b @ a`."""

    a: Tensor
    b: Tensor


SingleFactors = dict[tuple[str, int], Factors]  # by role and expert


def _key(module: str, factor: str, adapter: str) -> str:
    """A factor's key. Those in files have no adapter's name."""
    return ".".join(filter(None, (module, f"lora_{factor}", adapter, "weight")))


def _take(tensors: dict[str, Tensor], module: str, adapter: str) -> Factors | None:
    """Remove and return a module's factors. PEFT puts the adapter's name only in keys that it has a place for."""
    for name in (adapter, ""):
        a_key = _key(module, "A", name)
        b_key = _key(module, "B", name)
        if a_key in tensors and b_key in tensors:
            return Factors(tensors.pop(a_key), tensors.pop(b_key))
    return None


def _put(tensors: dict[str, Tensor], module: str, adapter: str, factors: Factors) -> None:
    tensors[_key(module, "A", adapter)], tensors[_key(module, "B", adapter)] = factors


def _scale(config: LoraConfig, name: str, rank: int) -> float:
    """What PEFT multiplies the update of this layer or parameter by."""
    return _alpha(config, name) / (math.sqrt(rank) if config.use_rslora else rank)


def _alpha(config: LoraConfig, name: str) -> float:
    return _setting(config.alpha_pattern, name, config.lora_alpha)


def _setting(by_pattern: dict[str, int], name: str, default: int) -> int:
    from peft.utils.other import get_pattern_key

    return by_pattern.get(get_pattern_key(list(by_pattern), name), default)


class _Experts:
    """One layer's experts, and the conversion of an adapter's tensors for them."""

    def __init__(self, model: nn.Module, name: str, module: nn.Module, layers: dict[str, str]) -> None:
        self.model = model
        self.name = name.replace(WRAPPED, "")
        self.layers = layers
        self.parameters: dict[str, list[Projection]] = defaultdict(list)
        for projection in projections_of(module, self.name):
            self.parameters[projection.parameter].append(projection)

    def take_singles(self, tensors: dict[str, Tensor], keys: list[re.Match[str]], adapter: str) -> SingleFactors:
        """Remove the factors of single experts from `tensors`."""
        singles = {}
        for match in keys:
            if factors := _take(tensors, match.string.removesuffix(f".{match['tensor']}"), adapter):
                singles[ROLES[match["layer"]], int(match["expert"])] = factors
        return singles

    def stack(self, singles: SingleFactors, config: LoraConfig) -> Iterator[tuple[str, Factors]]:
        """Each parameter's factors as PEFT holds them, with the same effect. `config` is made to target them."""
        for parameter, own in self.parameters.items():
            ranks = [len(factors.a) for (role, _), factors in singles.items() if role in GATED[parameter]]
            if not ranks:
                continue
            name = own[0].parameter_name
            rank = max(config.r, *ranks)
            count, rows, columns = own[0].shape
            a = torch.zeros(count, len(own), rank, columns, device="cpu")
            b = torch.zeros(len(own), rows, len(own), rank, count, device="cpu")
            self._target(config, name, len(own), rank)
            stacked_scale = _scale(config, name, len(own) * rank)
            for (role, expert), factors in singles.items():
                if role not in GATED[parameter]:
                    continue
                layer = f"{self.name}.{expert}.{self.layers[role]}"
                own_rank = len(factors.a)
                if expert >= count or (factors.a.shape, factors.b.shape) != ((own_rank, columns), (rows, own_rank)):
                    raise CheckpointError(f"The adapter's tensors for {layer!r} do not fit the model.")
                index = GATED[parameter].index(role)
                a[expert, index, :own_rank] = factors.a
                correction = _scale(config, layer, own_rank) / stacked_scale
                b[index, :, index, :own_rank, expert] = factors.b.float() * correction
            yield parameter, Factors(a.flatten(0, 2), b.flatten(2).flatten(0, 1))

    def _target(self, config: LoraConfig, name: str, num_projections: int, rank: int) -> None:
        """Target a parameter with the rank and alpha that PEFT's own conversion gives, which a reload may apply."""
        pattern = re.escape(name)
        # First, since PEFT takes the first pattern that matches.
        config.rank_pattern = {pattern: 0, **config.rank_pattern}
        config.rank_pattern[pattern] = num_projections * rank
        config.alpha_pattern = {pattern: num_projections * config.lora_alpha, **config.alpha_pattern}
        config.lora_dropout = 0.0  # PEFT has none on parameters, which only training would miss
        targets = config.target_parameters or ()
        if not any(f".{name}".endswith(f".{target}") for target in targets):
            config.target_parameters = [*targets, name]

    def wrappers(self) -> dict[str, str]:
        """The name of PEFT's wrapper for each parameter that has one."""
        names = {}
        name = self.name
        while hasattr(module := self.model.get_submodule(name), "parameter_name"):
            names[str(module.parameter_name)] = name
            name += WRAPPED
        return names

    def take_merged(self, tensors: dict[str, Tensor], prefix: str, adapter: str, config: LoraConfig) -> SingleFactors:
        """Remove factors that PEFT has merged from single experts', and split them again. Leave any others."""
        if any(re.escape(own[0].parameter_name) in config.rank_pattern for own in self.parameters.values()):
            return {}  # they were converted here, and saved since
        rest = dict(tensors)
        found = {}
        for name in (prefix + self.name + WRAPPED, prefix + self.name):
            merged = _take(rest, name, adapter)
            for parameter, own in self.parameters.items():
                _, rows, columns = own[0].shape
                if merged and (len(merged.b), merged.a.shape[-1]) == (len(own) * rows, columns):
                    rank = _setting(config.rank_pattern, f"{self.name}.0.{self.layers[own[0].role]}", config.r)
                    found[parameter] = _split(merged, own, rank)
        have_places = found.keys() <= self.wrappers().keys()
        # Only the scale of gate and up can be wrong in place, and an untrained adapter has nothing to scale.
        has_effect = any(factors.b.any() for factors in (found.get("gate_up_proj") or {}).values())
        if have_places and (None in found.values() or not has_effect):
            return {}
        if None in found.values():
            raise CheckpointError(
                f"PEFT cannot convert this adapter's tensors for some of the experts in {self.name!r}. "
                "Add it with model.load_adapter(...), which can."
            )
        for key in tensors.keys() - rest.keys():
            del tensors[key]
        return {place: factors for singles in found.values() if singles for place, factors in singles.items()}

    def wrap(self, parameter: str, adapter: str, config: LoraConfig) -> None:
        """Give a parameter an adapter of the rank and alpha that `config` has for it."""
        from peft.tuners.lora import ParamWrapper

        name = self.parameters[parameter][0].parameter_name
        settings: dict[str, Any] = {"r": config.rank_pattern[re.escape(name)], "lora_alpha": _alpha(config, name)}
        settings["config"] = replace(config, init_lora_weights=True)  # the values are about to be loaded
        if parameter in self.wrappers():
            wrapper: Any = self.model.get_submodule(self.wrappers()[parameter])
            wrapper.update_layer(adapter, **settings)
        else:
            wrapper = ParamWrapper(self.model.get_submodule(self.name), adapter, parameter, **settings)
            self.model.set_submodule(self.name, wrapper.train(self.model.training))
        for factors in (wrapper.lora_A, wrapper.lora_B):
            factors[adapter].float()  # as PEFT holds its other adapters


def _split(merged: Factors, own: list[Projection], rank: int) -> SingleFactors | None:
    """The factors of single experts, or None unless all have `rank` and share none, as they do if trained stacked."""
    count, rows, columns = own[0].shape
    if len(merged.a) != count * len(own) * rank:
        return None
    a = merged.a.reshape(count, len(own), -1, columns)
    b = merged.b.reshape(len(own), rows, len(own), -1, count)
    if len(own) == 2 and (b[0, :, 1].any() or b[1, :, 0].any()):
        return None
    return {
        (projection.role, expert): Factors(a[expert, index], b[index, :, index, :, expert])
        for index, projection in enumerate(own)
        for expert in range(count)
    }


def _experts_and_keys(
    model: nn.Module, tensors: dict[str, Tensor], prefix: str
) -> list[tuple[_Experts, list[re.Match[str]]]]:
    """The experts that were once a list of modules, each with the keys of single experts in it."""
    keys = defaultdict(list)
    for match in filter(None, map(SINGLE_KEY.fullmatch, tensors)):
        keys[match["module"].removeprefix(prefix)].append(match)
    layers = layer_names(model)
    found = []
    for name, module in experts_modules(model).items():
        layout = projections_of(module, name)[0].layout
        if layout.roles == GATED and not layout.is_transposed and not layout.is_interleaved:
            experts = _Experts(model, name, module, layers)
            found.append((experts, keys[experts.name]))
    return found


def _refuse_leftovers(tensors: dict[str, Tensor], keys: list[re.Match[str]]) -> None:
    for match in keys:
        if match.string in tensors and match["tensor"] not in BASE_TENSORS:
            raise CheckpointError(
                f"Tensor {match.string!r} is for a single expert, and of such adapters only plain LoRA can be applied "
                "to stacked experts. Merge the adapter into the dense model, and quantize that."
            )


def convert_saved_adapter(model: nn.Module, config: LoraConfig, tensors: dict[str, Tensor]) -> bool:
    """Convert an adapter, as its files hold it, in place. Returns whether it had anything for single experts."""
    is_converted = False
    for experts, keys in _experts_and_keys(model, tensors, PEFT_PREFIX):
        singles = experts.take_singles(tensors, keys, adapter="")
        _refuse_leftovers(tensors, keys)
        name = PEFT_PREFIX + experts.name
        for _, factors in reversed(list(experts.stack(singles, config))):  # the last parameter's wrapper is outermost
            _put(tensors, name, "", factors)
            name += WRAPPED
            is_converted = True
    if is_converted:
        layers = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in tensors if ".lora_" in key}
        modules = model.named_modules()
        config.target_modules = {name for name, module in modules if name in layers and _is_layer(module)}
    return is_converted


def _is_layer(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Linear | nn.Embedding)


def convert_loading_adapter(model: nn.Module, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook for `load_state_dict`, by which `PeftModel` fills an adapter that it has already put in place."""
    configs = vars(model).get("peft_config")
    if not configs:
        return
    named = {piece for key in tensors if ".lora_" in key for piece in key.split(".")}
    adapters = [name for name in configs if name in named] or list(configs)[-1:]
    for experts, keys in _experts_and_keys(model, tensors, prefix):
        for adapter in adapters:
            config = configs[adapter]
            if config.peft_type != "LORA":
                continue
            singles = experts.take_singles(tensors, keys, adapter)
            singles = singles or experts.take_merged(tensors, prefix, adapter, config)
            stacked = dict(experts.stack(singles, config))
            for parameter in stacked:
                experts.wrap(parameter, adapter, config)
            for parameter, factors in stacked.items():
                _put(tensors, prefix + experts.wrappers()[parameter], adapter, factors)
        _refuse_leftovers(tensors, keys)
