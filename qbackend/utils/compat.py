"""Every private name of transformers that qbackend uses, and what differs between transformers 4.55 and 5.

tests/test_compat.py holds each of them to what is assumed of it.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightTransform

VERSION = transformers.__version__
IS_V5 = int(VERSION.split(".")[0]) >= 5
DTYPE = "dtype" if IS_V5 else "torch_dtype"  # the name of the config attribute and of the keyword argument
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"  # the KV cache's name in inputs and outputs

SAMPLE_METHOD = "_sample"  # the loop of greedy search and sampling
# What that loop calls around each forward.
LOOP_METHODS = ("prepare_inputs_for_generation", "_prefill", "_update_model_kwargs_for_generation")
PLAIN_CACHE_LAYERS = frozenset({"DummyLayer", "DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer"})
ATTENTION_SETTING = "_attn_implementation_internal"
FORMATS_OF_MERGED_EXPERTS = ("compressed-tensors",)  # from which version 5 stacks quantized experts as it loads
# Attributes of configs and modules that no fast path depends on, or that each call reads for itself.
INERT_SETTINGS = frozenset(
    {
        *vars(transformers.PretrainedConfig()).keys() - {ATTENTION_SETTING, "add_cross_attention"},
        "_output_capturing_hooks_installed",
        "bos_token_id",
        "checked_parameters",  # in lazy mode, Gaudi's bridge notes here what has been looked up on a module
        "dtype",
        "eos_token_id",
        "gradient_checkpointing",
        "max_seq_len_cached",
        "name_or_path",
        "output_router_logits",
        "pad_token_id",
        "rope_deltas",
        "use_cache",
    }
)


def config_dtype(config: transformers.PretrainedConfig) -> torch.dtype | None:
    """The dtype in which a model was saved, if its config says."""
    dtype = getattr(config, DTYPE, None) or getattr(config, "dtype", None)
    return getattr(torch, dtype, None) if isinstance(dtype, str) else dtype


def new_cache(config: transformers.PretrainedConfig) -> transformers.DynamicCache:
    """An empty KV cache, of the kind that the model would make for itself."""
    return transformers.DynamicCache(config=config) if IS_V5 else transformers.DynamicCache()


def cached_keys_and_values(cache: transformers.Cache, layer: int) -> tuple[Tensor | None, Tensor | None]:
    """One layer's, which are None if it has none."""
    held = cache.layers[layer] if layer < len(cache.layers) else None
    return getattr(held, "keys", None), getattr(held, "values", None)


def cached_recurrent_state(cache: transformers.Cache, layer: int) -> tuple[Tensor | None, Tensor | None]:
    """One layer's `[sequences, channels, taps]` convolution state and its recurrent state, where it has them."""
    held: Any = cache.layers[layer]
    return held.conv_states[0], held.recurrent_states[0]


def store_recurrent_state(
    cache: transformers.Cache, layer: int, conv: Tensor, recurrent: Tensor | None, new_tokens: int
) -> None:
    """Replace one layer's states. `conv` is `[sequences, channels, taps - 1]`."""
    held: Any = cache.layers[layer]
    padded = torch.nn.functional.pad(conv, (1, 0))
    held.update_conv_state(padded)
    if hasattr(held, "cumulative_length_linear"):  # later releases count the columns that they are given as tokens
        held.cumulative_length_linear.add_(new_tokens - padded.shape[2])
    if recurrent is not None:
        held.update_recurrent_state(recurrent)


def has_places_for_recurrent_states(cache: transformers.Cache) -> bool:
    """Whether a cache has layers for recurrent states, which keep only the latest."""
    layers = [layer for layer in cache.layers if type(layer).__name__ == "LinearAttentionLayer"]
    return bool(layers) and not any(getattr(layer, "record_past", False) for layer in layers)


def cached_tensors(cache: transformers.Cache) -> list[Tensor]:
    """The keys and then the values of each layer that has any."""
    tensors = (tensor for layer in range(len(cache.layers)) for tensor in cached_keys_and_values(cache, layer))
    return [tensor for tensor in tensors if tensor is not None]


def has_plain_layers(cache: transformers.Cache) -> bool:
    """Whether a dynamic cache only appends keys and values or replaces states, and keeps them on their device."""
    kinds = {type(layer).__name__ for layer in cache.layers}
    return kinds <= PLAIN_CACHE_LAYERS and not getattr(cache, "offloading", False)


def prefill(model: Any, ids: Tensor, config: transformers.GenerationConfig, arguments: dict[str, Any]) -> Tensor:
    """Run a prompt as transformers 5's own loop does, which fills the cache in `arguments`. Returns the last logits."""
    return model._prefill(ids, config, arguments).logits[:, -1]


def prefill_cache(cache: transformers.Cache, keys: Tensor, values: Tensor, layer: int) -> None:
    """Write the first keys and values of one layer, in a dynamic or a static cache."""
    cache.update(keys, values, layer, {"cache_position": torch.arange(keys.shape[2], device=keys.device)})


def mark_users_cache(cache: transformers.Cache) -> None:
    """Mark a cache that the caller of `generate()` passed in, as only the newest releases do themselves."""
    vars(cache)["_is_user_defined"] = True


def is_users_cache(cache: transformers.Cache | None) -> bool:
    """Whether the caller of `generate()` passed this cache in, and so may read it afterwards."""
    return getattr(cache, "_is_user_defined", False)


def pad_token(config: transformers.GenerationConfig) -> Tensor:
    """The token that follows a finished sequence, in a config that `generate()` has prepared."""
    return vars(config)["_pad_token_tensor"]


def attention_name(config: transformers.PretrainedConfig) -> str | None:
    """The attention implementation in use, such as "sdpa"."""
    return config._attn_implementation


def attention_functions(name: str) -> list[object]:
    """The functions that are registered under a name, for attention and for its mask."""
    # Imported here because they import Triton, which listing the plugins must not.
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return [table[name] for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS) if name in table]


def has_own_loop(model: transformers.PreTrainedModel) -> bool:
    """Whether another library, such as optimum-habana, has replaced the loop of greedy search and sampling."""
    loop = getattr(model, SAMPLE_METHOD, None)
    return loop is not None and not loop.__module__.startswith("transformers.")


def forward_parameters(model: torch.nn.Module) -> set[str]:
    """The names of the parameters of a model's `forward`."""
    return set(inspect.signature(model.forward).parameters)


def takes_static_cache(model: transformers.PreTrainedModel) -> bool:
    """Whether a model has only ordinary attention layers, and can run at static shapes with a static KV cache."""
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if not layer_types <= {"full_attention", "sliding_attention"} or getattr(model, "_is_stateful", False):
        return False
    return getattr(model, "_can_compile_fullgraph", False) and CACHE in forward_parameters(model)


def static_cache(model: transformers.PreTrainedModel, sequences: int, capacity: int) -> transformers.StaticCache:
    """A static KV cache for a batch of `sequences`, with room for `capacity` tokens in every layer."""
    if not IS_V5:
        return transformers.StaticCache(
            config=model.config,
            max_batch_size=sequences,
            max_cache_len=capacity,
            device=model.device,
            dtype=model.dtype,
        )
    cache = transformers.StaticCache(config=model.config, max_cache_len=capacity)
    # A sliding-window layer counts its tokens in Python, which a graph cannot replay. The mask applies the window.
    cache.layers = [transformers.cache_utils.StaticLayer(capacity) for _ in cache.layers]
    return cache


def seek_static_cache(cache: transformers.Cache, slots: Tensor) -> None:
    """Make a static cache write its next tokens from `slots[0]` on.

    Later releases keep that position in the cache, where earlier ones take it from `cache_position`.
    """
    for layer in cache.layers:
        length = getattr(layer, "cumulative_length", None)
        if isinstance(length, Tensor):
            length.copy_(slots[0])


def only_asks_for_gradients(hook: Callable[..., object]) -> bool:
    """Whether this is the hook that gradient checkpointing leaves on the embedding. It changes no value."""
    is_transformers = getattr(hook, "__module__", "").startswith("transformers.")
    return is_transformers and getattr(hook, "__name__", "") == "make_inputs_require_grads"


def is_output_recorder(hook: Callable[..., object]) -> bool:
    """Whether this is a hook that version 5 leaves in place once hidden states have been asked for.

    Such hooks do nothing in other calls.
    """
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def has_experts_interface(module: torch.nn.Module) -> bool:
    """Whether a module holds a layer's experts, and looks its forward up in version 5's `ExpertsInterface`."""
    return "is_transposed" in vars(module) and "config" in vars(module) and hasattr(type(module), "_apply_gate")


def has_plain_gating(experts: torch.nn.Module) -> bool:
    """Whether such a module computes `act_fn(gate) * up`, and has no norm on each expert's output."""
    gate_function = getattr(experts, "_apply_gate", None)
    is_default = getattr(gate_function, "__name__", "") == "_default_apply_gate"
    return is_default and not norms_expert_outputs(experts)


def activate_experts(experts: Any, x: Tensor) -> Tensor:
    """What such a module does between its projections."""
    return experts._apply_gate(x) if getattr(experts, "has_gate", True) else experts.act_fn(x)


def norms_expert_outputs(experts: torch.nn.Module) -> bool:
    """Whether such a module has a norm on each expert's output."""
    return getattr(experts, "has_post_expert_norm", False)


def norm_expert_outputs(experts: Any, outputs: Tensor, expert_ids: Tensor) -> Tensor:
    """Apply that norm, if there is one."""
    return experts._apply_post_expert_norm(outputs, expert_ids) if norms_expert_outputs(experts) else outputs


def register_experts_forward(forward: Callable[..., Tensor]) -> None:
    """Make a function the one that `use_own_experts_forward` selects."""
    if IS_V5:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(_OwnExpertsConfig._experts_implementation, forward)


class _OwnExpertsConfig:
    """A model's config as one experts module sees it. The model's own setting is for the experts that stay dense."""

    _experts_implementation = "qbackend"

    def __init__(self, config: transformers.PretrainedConfig) -> None:
        self.model_config = config

    def __getattr__(self, name: str) -> Any:
        if name == "model_config" or name.startswith("__"):  # asked for while it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.model_config, name)


def use_own_experts_forward(experts: Any) -> None:
    """Make one module run the function that was given to `register_experts_forward`."""
    if not isinstance(experts.config, _OwnExpertsConfig):
        experts.config = _OwnExpertsConfig(experts.config)


def use_stock_experts_forward(experts: Any) -> None:
    """Undo `use_own_experts_forward`, if it was applied."""
    if isinstance(getattr(experts, "config", None), _OwnExpertsConfig):
        experts.config = experts.config.model_config


def makes_list_of_experts(experts: torch.nn.Module, quant_method: str) -> bool:
    """Whether transformers puts a module for each expert in this one's place, to read such a checkpoint."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    patch = cast("dict[str, dict[str, Any]]", MODULES_TO_PATCH_FOR_QUANTIZATION).get(type(experts).__name__)
    return patch is not None and quant_method in patch["quantization_methods"]


def expert_layer_names(model: torch.nn.Module) -> tuple[str, str, str]:
    """What this architecture's checkpoints call an expert's gate, up and down projections."""
    if not IS_V5 or not isinstance(model, transformers.PreTrainedModel):
        return "gate_proj", "up_proj", "down_proj"
    from transformers.conversion_mapping import get_model_conversion_mapping

    for rule in get_model_conversion_mapping(model):
        if any("w1" in pattern for pattern in rule.source_patterns):
            return "w1", "w3", "w2"
    return "gate_proj", "up_proj", "down_proj"


def stop_rwkv_rescaling(module: torch.nn.Module) -> None:
    """Keep RWKV from dividing some weights in place on its first call. Any other module is left as it is.

    RWKV halves its hidden states to match, only to stay in float16's range: its norms undo both.
    """
    if getattr(module, "layers_are_rescaled", None) is False:
        cast("transformers.RwkvConfig", module.config).rescale_every = 0


def saves_adapter_alone(model: transformers.PreTrainedModel) -> bool:
    """Whether transformers itself added an adapter to the model, in which case `save_pretrained` writes only that."""
    return getattr(model, "_hf_peft_config_loaded", False)


def tensor_parallel_plan(model: transformers.PreTrainedModel) -> dict[str, str]:
    """How the layers outside the base model are sharded, by pattern."""
    return getattr(model, "_tp_plan", None) or {}


def float32_patterns(model: torch.nn.Module, dtype: torch.dtype) -> list[str]:
    """The modules that an architecture keeps in float32 when it computes in `dtype`."""
    if dtype == torch.float32:
        return []
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:  # these need only more range, which bfloat16 has
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return patterns


def class_for_task(auto_class: str, config: transformers.PretrainedConfig) -> object:
    """The class that an Auto class would build for a config, or None."""
    return getattr(transformers, auto_class)._model_mapping.get(type(config), None)


def cached_file(name: str, filename: str, is_required: bool, hub_options: dict[str, Any]) -> str | None:
    """The path of a folder's or a hub model's file. One that is absent gives None, unless it is required."""
    return transformers.utils.cached_file(
        name, filename, _raise_exceptions_for_missing_entries=is_required, **hub_options
    )


class KeyConversions:
    """How transformers changes a checkpoint's tensors as it loads them."""

    def __init__(self, model: torch.nn.Module, key_mapping: dict[str, str] | None) -> None:
        self._patterns: dict[str, str] = {}
        self._renamings: list[WeightTransform] = []
        self._converters: list[WeightTransform] = []
        if not IS_V5:
            self._patterns = key_mapping or getattr(model, "_checkpoint_conversion_mapping", {})
            return
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        rules = get_model_conversion_mapping(cast("transformers.PreTrainedModel", model), key_mapping)
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]

    def renamed(self, key: str) -> str:
        """What the model in memory calls a checkpoint's tensor."""
        for pattern, replacement in self._patterns.items():
            if re.search(pattern, key):
                return re.sub(pattern, replacement, key)
        for rule in self._renamings:
            key = rule.rename_source_key(key)[0]
        return key

    def rearranges(self, key: str) -> bool:
        """Whether the tensor is split, merged or permuted."""
        return self.rearranged(key) is not None

    def rearranged(self, key: str) -> str | None:
        """The name of the first tensor that this one is split, merged or permuted into, or None if it is not."""
        renamed = self.renamed(key)
        results = (rule.rename_source_key(renamed) for rule in self._converters)
        return next((target for target, pattern in results if pattern is not None), None)


def names_on_disk(model: torch.nn.Module, layers: Mapping[str, Sequence[int]]) -> dict[str, str | None]:
    """What a checkpoint calls each layer, given its weight's shape, or None if saving does more than rename it."""
    if not IS_V5:
        return {name: name for name in layers}
    from transformers.core_model_loading import revert_weight_conversion

    # A placeholder that is only renamed comes back as the same object.
    weights = {name: torch.empty(shape, device="meta") for name, shape in layers.items()}
    state_dict = {f"{name}.weight": weight for name, weight in weights.items()}
    saved = revert_weight_conversion(cast("transformers.PreTrainedModel", model), state_dict)
    keys = {id(weight): key.removesuffix(".weight") for key, weight in saved.items() if key.endswith(".weight")}
    return {name: keys.get(id(weight)) for name, weight in weights.items()}


def with_names_on_disk(model: torch.nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict as version 5 would save it: with tied tensors once, and in the original checkpoint's layout."""
    if not IS_V5:
        return tensors
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    model = cast("transformers.PreTrainedModel", model)
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    kept = {key: tensor for key, tensor in tensors.items() if key not in ignored}
    return revert_weight_conversion(model, remove_tied_weights_from_state_dict(kept, model))


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the progress bar and tables of a load that qbackend reports on itself."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
