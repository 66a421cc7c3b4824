"""Checks the stock forward over the static KV cache against the same forward over transformers' own cache."""

from collections import deque
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from qbackend.checks.blocks import BlockTrace, first_tensor, precision_of
from qbackend.generation.static_graph import StaticSession, static_forward
from qbackend.generation.verify.common import (
    declared_sliding_window,
    first_of_each_kind,
    require_close,
    run_only,
    seeded_normal,
)
from qbackend.nn.private_copy import fp8_input_layers, map_tensors, private_copy
from qbackend.nn.tree import routers
from qbackend.utils import compat

Values = TypeVar("Values")  # a tensor, or a structure of them


class _SameInputs:
    """Hooks that record one run of some modules, and then give a second run the same inputs and routes.

    Rounding then cannot build up from block to block, or tip a router to another expert.
    """

    def __init__(self, model: nn.Module, compared: dict[str, nn.Module], dtype: torch.dtype) -> None:
        self.is_following = False
        self.worst_error = 0.0
        self._dtype = precision_of(model, dtype)
        self._recorded: deque[object] = deque()
        for name, module in compared.items():
            module.register_forward_pre_hook(self._before, with_kwargs=True)
            module.register_forward_hook(partial(self._after, name))
        for router in routers(model).values():
            router.register_forward_hook(lambda _, __, output: self._share(output))
        for name, layer in fp8_input_layers(model).items():
            if ".experts." not in name:
                layer.register_forward_pre_hook(lambda _, args: self._share(args))

    def _share(self, values: Values) -> Values:
        """Record the values in the first run. In the second, return the first run's in their place."""
        if self.is_following:
            return cast(Values, self._recorded.popleft())
        self._recorded.append(map_tensors(Tensor.clone, values))
        return values

    def _before(
        self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if "hidden_states" in kwargs:
            return args, kwargs | {"hidden_states": self._share(kwargs["hidden_states"])}
        return (self._share(args[0]), *args[1:]), kwargs

    def _after(self, name: str, _: nn.Module, __: object, output: object) -> None:
        last_token = first_tensor(output)[..., -1, :]
        expected = self._share(last_token)
        error = require_close(f"Over the static cache, {name!r}", last_token, expected, self._dtype)
        self.worst_error = max(self.worst_error, error)


def _stock_forward(model: nn.Module, cache: Cache, mask: Tensor, tokens: Tensor, positions: Tensor) -> None:
    inputs = {"position_ids": positions} if "position_ids" in compat.forward_parameters(model) else {}
    model(tokens, attention_mask=mask, use_cache=True, **inputs, **{compat.CACHE: cache})


def check_static_cache(model: PreTrainedModel, trace: BlockTrace) -> float:
    """Each block over the static cache against the same block over transformers' own, on the same inputs."""
    clone = private_copy(model)
    called = [call.name for call in trace.calls()]
    hooks = _SameInputs(clone, {name: clone.get_submodule(name) for name in called}, model.dtype)
    batch_size, count = trace.tokens.shape
    capacity = StaticSession.capacity_for(model, count - 1, count)
    mask = torch.ones(batch_size, capacity, dtype=torch.int64, device="cpu")
    mask[0, :2] = 0  # one sequence is padded
    positions = (mask.cumsum(1) - 1).clamp(min=0).to(model.device)
    mask = mask.to(model.device)
    slots = torch.arange(count).to(model.device)
    prefill_and_decode = (slice(0, count - 1), slice(count - 1, count))

    dynamic_cache = compat.new_cache(model.config)
    for span in prefill_and_decode:
        _stock_forward(clone, dynamic_cache, mask[:, : span.stop], trace.tokens[:, span], positions[:, span])
    hooks.is_following = True
    cache = compat.static_cache(model, batch_size, capacity)
    for span in prefill_and_decode:
        static_forward(clone, cache, mask, trace.tokens[:, span], positions[:, span], slots[span])
    return max(hooks.worst_error, _check_static_windows(model, called, dynamic_cache))


def _check_static_windows(model: PreTrainedModel, block_names: list[str], short_cache: Cache) -> float:
    """Attention past the window, where transformers' own cache drops tokens and the static one keeps them all."""
    window = declared_sliding_window(model)
    past = window + max(window // 4, 8)
    most_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or past + 1
    past = min(past, most_positions - 1)
    if not compat.IS_V5 or not 0 < window < past:
        return 0.0
    clone = private_copy(model)
    blocks = [clone.get_submodule(name) for name in block_names]
    chosen = first_of_each_kind(model, [None] * len(blocks))
    run_only(blocks, chosen)
    attentions = {
        f"{block_names[index]}.{name}": child
        for index in chosen
        for name, child in blocks[index].named_children()
        if type(child).__name__.endswith("Attention")
    }
    hooks = _SameInputs(clone, attentions or {block_names[index]: blocks[index] for index in chosen}, model.dtype)

    def fill(cache: Cache) -> Cache:
        # Zero keys weigh every visible token alike. The values of those before the window are far larger.
        sizes = torch.where(torch.arange(past) < past - window, 16.0, 1.0)[:, None]
        for index in chosen:
            keys, values = compat.cached_keys_and_values(short_cache, index)
            assert keys is not None and values is not None
            long_keys = keys.new_zeros((1, keys.shape[1], past, keys.shape[3]))
            long_values = seeded_normal((1, values.shape[1], 1, values.shape[3]), index, values) * sizes.to(values)
            compat.prefill_cache(cache, long_keys, long_values, index)
        return cache

    token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    mask = token.new_ones((1, past + 1))
    _stock_forward(clone, fill(compat.new_cache(model.config)), mask, token, token + past)
    hooks.is_following = True
    static_forward(clone, fill(compat.static_cache(model, 1, past + 1)), mask, token, token + past, token[0] + past)
    return hooks.worst_error
