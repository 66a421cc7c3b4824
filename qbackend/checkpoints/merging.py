"""A dense checkpoint with its LoRA adapter merged in, a layer at a time.

PEFT does the arithmetic. The adapter is added to a copy of the model whose weights are stand-ins that take no memory.
To read a merged weight, one of PEFT's wrappers is copied, given its layer's real weights in float32, and merged.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qbackend.checkpoints.adapter import Adapter, without_wrappers
from qbackend.checkpoints.files import ADAPTER_CONFIG
from qbackend.checkpoints.source import OpenedModel, Source
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.nn.expert_layout import Projection, stacked_projections
from qbackend.nn.tree import convert_tensors
from qbackend.utils.pretrained_compat import forget_tied_head

# The other ways to start an adapter also change the base model's weights, and its files do not hold that change.
PLAIN_INITIALIZATIONS = (True, False, "eva", "gaussian", "orthogonal")
UNMERGEABLE_SETTINGS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "use_qalora")


class MergedSource(Source):
    """`base` with `adapter` merged into its weights. Raises at once if that cannot be done exactly."""

    def __init__(self, base: Source, adapter: Adapter) -> None:
        super().__init__()
        if base.quantized_specs:
            raise OptionError(
                f"{base.name} is already quantized, and an adapter is merged into dense weights. Name the dense model, "
                "with --adapter."
            )
        _refuse_unmergeable(adapter)
        self.base = base
        self._adapter = adapter
        self.name = base.name
        self.skeleton = copy.deepcopy(base.skeleton)
        adapter.fit_vocabulary(self.skeleton)
        self.dtype = base.dtype
        self.notes = base.notes
        self._adapted = _with_stand_ins(self.skeleton)
        adapter.attach(self._adapted)

    @cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        return self.base.tokenizer

    def open(self, dtype: torch.dtype, layers: Collection[str]) -> OpenedModel:
        opened = self.base.open(dtype, layers)
        model = cast(transformers.PreTrainedModel, opened.model)
        self._adapter.fit_vocabulary(model)
        stacks = stacked_projections(model, layers)
        merger = _Merger(self._adapted, opened, stacks)
        weight_names = {name: stacks[name].parameter_name if name in stacks else f"{name}.weight" for name in layers}
        weight_names |= {name: stack.parameter_name for name, stack in stacks.items()}
        readers = dict(opened.weights)
        for name, key in weight_names.items():
            if key in merger.changed and name in stacks:
                readers[name] = partial(merger.projection, stacks[name])
            elif key in merger.changed:
                readers[name] = partial(merger.linear_weight, key, isinstance(model.get_submodule(name), Conv1D))

        holders = defaultdict(list)
        for key, tensor in model.state_dict(keep_vars=True).items():
            holders[tensor].append(key)
        for tensor, keys in holders.items():
            is_read_later = set(keys) <= set(weight_names.values())
            if not is_read_later and not merger.changed.isdisjoint(keys):
                stored_dtype = next(filter(None, map(opened.stored_dtypes.get, keys)), self.dtype)
                _replace_tensor(model, {key: merger.merged(key).to(stored_dtype).to(tensor.dtype) for key in keys})
        return OpenedModel(model, readers, opened.stored_dtypes)


def _refuse_unmergeable(adapter: Adapter) -> None:
    settings = adapter.files.read_json(ADAPTER_CONFIG) or {}
    causes = [name for name in UNMERGEABLE_SETTINGS if settings.get(name)]
    if settings.get("peft_type") != "LORA":
        causes.append(f"peft_type={settings.get('peft_type')!r}")
    if settings.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS:
        causes.append(f"init_lora_weights={settings['init_lora_weights']!r}")
    if causes:
        raise OptionError(f"The adapter in {adapter.files.name!r} cannot be merged, because it has {causes[0]}.")


def _with_stand_ins(skeleton: nn.Module) -> nn.Module:
    """A copy in which each saved tensor is a single NaN, so that any use of one shows."""
    model = copy.deepcopy(skeleton)
    saved = model.state_dict().keys()

    def stand_in(name: str, tensor: Tensor) -> Tensor:
        if name not in saved or not tensor.is_floating_point():
            return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor
        return torch.full((), torch.nan, dtype=torch.float32, device="cpu").expand(tensor.shape)

    convert_tensors(model, stand_in, leave=set())
    return model


def _is_stand_in(tensor: Tensor) -> bool:
    return not any(tensor.stride()) and bool(tensor[(0,) * tensor.ndim].isnan())


def _wrappers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """PEFT's outermost wrappers, each with the prefix of its tensors' names."""
    for name, child in module.named_children():
        if hasattr(child, "merged_adapters") or hasattr(child, "unload_and_optionally_merge_module"):
            yield f"{prefix}{name}.", child
        else:
            yield from _wrappers(child, f"{prefix}{name}.")


class _Merger:
    """Gives the merged value of each tensor of an opened model, by its name. It keeps only the latest layer's."""

    def __init__(self, adapted: nn.Module, opened: OpenedModel, stacks: dict[str, Projection]) -> None:
        self._originals = opened.model.state_dict()
        self._readers = opened.weights
        self._stacks = stacks
        self._wrappers = dict(_wrappers(adapted))
        self._latest: dict[str, Tensor] = {}
        floats = [key for key, tensor in self._originals.items() if tensor.is_floating_point()]
        self._prefixes = {
            prefix + key: prefix
            for prefix in self._wrappers
            for key, tensor in opened.model.get_submodule(prefix.removesuffix(".")).state_dict().items()
            if tensor.is_floating_point()
        }
        # Tensors that the adapter's file holds whole, such as the biases of `bias="all"`.
        state = adapted.state_dict()
        self._replaced = {key: state[key] for key in floats if key in state and not _is_stand_in(state[key])}
        self.changed = self._prefixes.keys() | self._replaced.keys()

    def merged(self, key: str) -> Tensor:
        if key not in self._prefixes:
            return self._replaced.get(key, self._originals[key])
        if key not in self._latest:
            self._latest = {}
            self._latest = self._merge_layer(self._prefixes[key])
        return self._latest[key]

    def linear_weight(self, key: str, is_transposed: bool) -> Tensor:
        return self.merged(key).T if is_transposed else self.merged(key)

    def projection(self, stack: Projection) -> Tensor:
        return stack.within(self.merged(stack.parameter_name))

    def _original(self, key: str) -> Tensor:
        """A float32 copy of one of the model's tensors."""
        stacks = [stack for stack in self._stacks.values() if stack.parameter_name == key]
        if not stacks:
            return self._originals[key].to(torch.float32, copy=True)
        parameter = torch.empty(self._originals[key].shape, dtype=torch.float32, device="cpu")
        for stack in stacks:
            experts = cast("Sequence[Tensor]", self._readers[stack.name]())
            for view, weight in zip(stack.within(parameter), experts, strict=True):
                view.copy_(weight)
        return parameter

    @torch.no_grad()
    def _merge_layer(self, prefix: str) -> dict[str, Tensor]:
        empty = self._wrappers[prefix]
        real_tensors: dict[int, Tensor] = {}
        for name, tensor in (*empty.named_parameters(), *empty.named_buffers()):
            key = prefix + without_wrappers(name)
            if key in self._prefixes and _is_stand_in(tensor):
                real_tensors[id(tensor)] = nn.Parameter(self._original(key), requires_grad=False)
        wrapper: Any = copy.deepcopy(empty, memo=real_tensors)
        try:
            if hasattr(wrapper, "unload_and_optionally_merge_module"):
                layer = wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                wrapper.merge()
                layer = wrapper.get_base_layer()
        except Exception as error:  # each kind of adapter fails in its own way
            raise CheckpointError(f"PEFT cannot merge the adapter of {prefix[:-1]!r}: {first_line(error)}") from error
        if any(_wrappers(layer)):
            raise CheckpointError(f"The adapter of {prefix[:-1]!r} has another within it, and cannot be merged.")
        return layer.state_dict(prefix=prefix)


def _replace_tensor(model: transformers.PreTrainedModel, values: dict[str, Tensor]) -> None:
    """Give a tensor its merged value under each of its names. A tied head that now differs gets a tensor of its own."""
    first = next(iter(values.values()))
    stays_tied = all(value is first or torch.equal(value, first) for value in values.values())
    owners = {key: model.get_submodule(key.rpartition(".")[0]) for key in values}
    if not stays_tied:
        is_head = set(owners.values()) == {model.get_input_embeddings(), model.get_output_embeddings()}
        if not is_head or model.config.is_encoder_decoder:
            raise OptionError(f"The adapter cannot be merged, because it changes only some of the tied {list(values)}.")
        forget_tied_head(model)
    shared = nn.Parameter(first, requires_grad=False)
    for key, owner in owners.items():
        leaf = key.rpartition(".")[2]
        if leaf in owner._buffers:
            setattr(owner, leaf, values[key])
        else:
            setattr(owner, leaf, shared if stays_tied else nn.Parameter(values[key], requires_grad=False))
