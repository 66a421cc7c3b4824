"""Checks the fast paths where the short probe does not reach: far along a sequence, and through `generate()`.

Everything here runs on a private copy of the model, so other threads can go on calling the model itself.
"""

from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel

from qbackend.checks.blocks import BlockTrace, first_tensor, worst_token_error
from qbackend.checks.tolerances import tolerance
from qbackend.core.fused_ops import Block, Rows
from qbackend.errors import ConsistencyError
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.static_graph import StaticSession, static_forward
from qbackend.nn.private_copy import fp8_input_layers, map_tensors, private_copy
from qbackend.nn.tree import block_lists, routers
from qbackend.utils import compat

SHORTEST_LONG_CACHE = 1024
LONGEST_CHECKED_WINDOW = 2**15  # a longer cache would take memory that the plan does not count
WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size")
GENERATED_TOKENS = 3  # two replays, since a launch that escapes a recording still runs once while it is made


def require_close(subject: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The worst token's error. Raises `ConsistencyError` if it is over the limit for a block."""
    error = worst_token_error(actual, expected)
    limit = tolerance("block", dtype)
    if error > limit:
        raise ConsistencyError(f"{subject} is off by {error:.3g}, and the limit is {limit:g}.")
    return error


def _declared_window(model: PreTrainedModel) -> int:
    """The config's longest attention window, or 0. It is read apart from the fused step's own description."""
    config = model.config.get_text_config()
    sizes = [getattr(config, name, None) for name in WINDOW_SETTINGS]
    return max((size for size in sizes if isinstance(size, int) and size <= LONGEST_CHECKED_WINDOW), default=0)


def _first_of_each_kind(model: PreTrainedModel, kinds: Sequence[object]) -> list[int]:
    """The index of the first block of each kind, where `kinds` and the config's layer types tell them apart."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(kinds)
    firsts: dict[object, int] = {}
    for index, kind in enumerate(zip(kinds, layer_types, strict=False)):
        firsts.setdefault(kind, index)
    return list(firsts.values())


def _run_only(blocks: Sequence[nn.Module], chosen: Collection[int]) -> None:
    """Have every block but the chosen ones repeat the first one's output, at no cost."""
    outputs: list[object] = []
    blocks[0].register_forward_hook(lambda _, __, output: outputs.append(output))
    for index, block in enumerate(blocks):
        if index not in chosen:
            block.forward = lambda *_, **__: outputs[-1]  # type: ignore[method-assign]


def _normal(shape: Sequence[int], seed: int, like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu").to(like)


def check_far_attention(model: PreTrainedModel, step: FusedStep) -> float:
    """Each kind of fused attention against the modules, for a token at the highest position after a long cache.

    Both sides get the same random queries, keys and values. Their scores are then spread so that the output
    shows a wrong rotation or a missing window, whatever the model's own weights are.
    """
    blocks = step.decoder.blocks
    positions = min(step.longest, getattr(model.config, "max_position_embeddings", None) or step.longest)
    past = min(positions - 1, max(SHORTEST_LONG_CACHE, _declared_window(model) * 5 // 4))
    position = torch.tensor([[positions - 1]], device=step.device)
    chosen = _first_of_each_kind(model, [block.attention.window for block in blocks])

    clone = private_copy(model)
    clone_of = dict(zip(model.modules(), clone.modules(), strict=True))
    _run_only(list(block_lists(clone)[-1].values()), chosen)
    cache = compat.new_cache(model.config)
    fused: dict[int, Tensor] = {}
    stock: dict[int, Tensor] = {}
    for index in chosen:
        block = blocks[index]
        qkv, keys, values = _random_attention_inputs(step, block, past)
        fused[index] = _attend_after(step, block, qkv.clone(), keys, values, position)
        cache.update(keys, values, index)
        parts = qkv[None].split([layer.out_features for layer in block.qkv], dim=-1)
        for layer, part in zip(block.qkv, parts, strict=True):
            clone_of[layer].register_forward_hook(lambda *_, part=part: part.contiguous())
        clone_of[block.out].register_forward_pre_hook(lambda _, args, index=index: stock.update({index: args[0]}))
    clone(torch.zeros_like(position), position_ids=position, use_cache=True, **{compat.CACHE: cache})

    subject = f"The fused attention of block {{}}, at position {positions - 1} after {past} tokens,"
    return max(require_close(subject.format(index), fused[index], stock[index], step.dtype) for index in chosen)


def _random_attention_inputs(step: FusedStep, block: Block, past: int) -> tuple[Tensor, Tensor, Tensor]:
    """One token's projections, and the keys and values before it, with scores of about unit variance."""
    attention = block.attention
    like = step.decoder.embedding
    qkv = _normal((1, (attention.heads + 2 * attention.kv_heads) * attention.head_size), 0, like)
    qkv[:, : attention.heads * attention.head_size] /= attention.scale * attention.head_size**0.5
    # A prime number of rows, repeated, saves drawing millions. Values drift, so that no span equals another.
    rows = _normal((2, 1, attention.kv_heads, 251, attention.head_size), 1, like)
    slots = torch.arange(past, device=like.device)
    keys, values = rows[:, :, :, slots % 251]
    values += (4 * slots[:, None] / past - 2).to(like)
    if attention.query_norm is not None:
        keys /= attention.query_norm.weight.float().square().mean().sqrt().clamp(min=1).to(like)
    return qkv, keys, values


def _attend_after(step: FusedStep, block: Block, qkv: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    past = keys.shape[2]
    cache = step.new_cache(1, past + 1).fill_(torch.nan)
    cache[0, :, :, :past] = keys
    cache[1, :, :, :past] = values
    zero = torch.zeros_like(position)
    rows = Rows(tokens=zero, positions=zero, slots=zero + past, visible=zero + past + 1)
    return step.operations.attend(qkv, block.attention, cache, step.rotary_rows(position[0].cpu()), rows)


class _SameInputs:
    """Hooks that record one run of some modules, and then give a second run the same inputs and routes.

    Rounding then cannot build up from block to block, or tip a router to another expert.
    """

    def __init__(self, model: nn.Module, compared: dict[str, nn.Module], dtype: torch.dtype) -> None:
        self.is_following = False
        self.worst_error = 0.0
        self._dtype = dtype
        self._recorded: deque[Any] = deque()
        for name, module in compared.items():
            module.register_forward_pre_hook(self._before, with_kwargs=True)
            module.register_forward_hook(partial(self._after, name))
        for router in routers(model).values():
            router.register_forward_hook(lambda _, __, output: self._share(output))
        for name, layer in fp8_input_layers(model).items():
            if ".experts." not in name:
                layer.register_forward_pre_hook(lambda _, args: self._share(args))

    def _share(self, values: Any) -> Any:
        if self.is_following:
            return self._recorded.popleft()
        self._recorded.append(map_tensors(Tensor.clone, values))
        return values

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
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
    sequences, count = trace.tokens.shape
    capacity = StaticSession.capacity_for(model, count - 1, count)
    mask = torch.ones(sequences, capacity, dtype=torch.int64, device="cpu")
    mask[0, :2] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0).to(model.device)
    mask = mask.to(model.device)
    slots = torch.arange(count).to(model.device)
    prefill_and_decode = (slice(0, count - 1), slice(count - 1, count))

    own_cache = compat.new_cache(model.config)
    for part in prefill_and_decode:
        _stock_forward(clone, own_cache, mask[:, : part.stop], trace.tokens[:, part], positions[:, part])
    hooks.is_following = True
    cache = compat.static_cache(model, sequences, capacity)
    for part in prefill_and_decode:
        static_forward(clone, cache, mask, trace.tokens[:, part], positions[:, part], slots[part])
    return max(hooks.worst_error, _check_static_windows(model, called, own_cache))


def _check_static_windows(model: PreTrainedModel, block_names: list[str], short_cache: Cache) -> float:
    """Attention past the window, where transformers' own cache drops tokens and the static one keeps them all."""
    window = _declared_window(model)
    past = window + max(window // 4, 8)
    most_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or past + 1
    past = min(past, most_positions - 1)
    if not compat.IS_V5 or not 0 < window < past:
        return 0.0
    clone = private_copy(model)
    blocks = [clone.get_submodule(name) for name in block_names]
    chosen = _first_of_each_kind(model, [None] * len(blocks))
    _run_only(blocks, chosen)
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
            long_keys = keys.new_zeros((1, keys.shape[1], past, keys.shape[3]))
            long_values = _normal((1, values.shape[1], 1, values.shape[3]), index, values) * sizes.to(values)
            compat.prefill_cache(cache, long_keys, long_values, index)
        return cache

    token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    mask = token.new_ones((1, past + 1))
    _stock_forward(clone, fill(compat.new_cache(model.config)), mask, token, token + past)
    hooks.is_following = True
    static_forward(clone, fill(compat.static_cache(model, 1, past + 1)), mask, token, token + past, token[0] + past)
    return hooks.worst_error


def bare_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A private copy whose outermost module is free of the hooks and overrides that come and go with calls."""
    clone = cast(PreTrainedModel, private_copy(model))
    clone._forward_hooks.clear()
    clone._forward_pre_hooks.clear()
    for name in ("forward", "generate", *compat.LOOP_METHODS):
        vars(clone).pop(name, None)
    return clone


def generate_probe(clone: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Make a real `generate()` call on a private copy, steered to end in `tokens`. Returns its last logits."""
    prompt = tokens[:, :-GENERATED_TOKENS]
    seen: list[Tensor] = []

    def follow_the_probe(ids: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.clone())
        return torch.zeros_like(scores).scatter_(1, tokens[:, ids.shape[1], None], 1.0)

    # Not the model's own settings, which may ask for beams. An end token that never comes exercises the padding.
    vocabulary = len(clone.get_input_embeddings().weight)
    clone.generation_config = GenerationConfig(do_sample=False, eos_token_id=vocabulary, pad_token_id=0, use_cache=True)
    output = clone.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=GENERATED_TOKENS,
        logits_processor=LogitsProcessorList([follow_the_probe]),
    )
    if not torch.equal(output, tokens):
        raise ConsistencyError("generate() does not return the tokens that were chosen.")
    return seen[-1]
