"""The fused step's operations on CUDA. A recorded step is a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from triton import next_power_of_2

from qbackend.backends.cuda import tilings
from qbackend.backends.cuda.graphs import capture
from qbackend.backends.cuda.kernel import TritonKernel
from qbackend.backends.cuda.launch import card, launch
from qbackend.backends.cuda.operands import Operand, dense_operand, operand, suits_fragments
from qbackend.backends.cuda.products import activate, group_rows, multiply
from qbackend.backends.cuda.programs import attention as attention_programs
from qbackend.backends.cuda.programs import experts, rowwise
from qbackend.plugin import (
    Activation,
    Attention,
    Decoder,
    Norm,
    Operations,
    QuantizedLinear,
    Routed,
    Rows,
    Stack,
    ceil_div,
)

SPLIT_ROWS = 256  # tokens attended in splits at once, which bounds the memory for their sums
LARGEST_HEAD = 128


def _operand(layer: nn.Linear) -> Operand:
    if isinstance(layer, QuantizedLinear):
        return operand(layer.packed, layer.spec, layer.bias)
    return dense_operand(layer.weight, layer.bias)


def _stacked(stack: Stack) -> tuple[Operand, int]:
    return operand(stack.packed, stack.spec, None), stack.spec.columns


class CudaOperations(Operations):
    mixes_experts = True
    recorded_prompt_rows = 512

    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> None:
        self.device, self.dtype, self.batch_invariant = device, dtype, batch_invariant
        self._overlap = card(device).overlaps_launches

    def refusal(self, decoder: Decoder) -> str | None:
        if self.dtype == torch.float32:
            return "on CUDA it computes in bfloat16 or float16"
        if decoder.blocks[0].attention.head_size > LARGEST_HEAD:
            return f"on CUDA it takes heads of up to {LARGEST_HEAD} features"
        for layer in decoder.layers():
            if isinstance(layer, QuantizedLinear) and not isinstance(layer.choice.kernel, TritonKernel):
                return f"layer {layer.name!r} is served by the {layer.choice.kernel.name!r} kernel"
        if not all(isinstance(stack.kernel, TritonKernel) for stack in decoder.stacks()):
            return f"it needs experts on the {TritonKernel.name!r} kernel"
        weights = [*((_operand(x), x.in_features) for x in decoder.layers()), *map(_stacked, decoder.stacks())]
        if self.batch_invariant and not all(suits_fragments(*weight, self.dtype) for weight in weights):
            return "batch invariance on CUDA needs widths and groups that 64 divides"
        return None

    def take(self, table: Tensor, indices: Tensor, add: Tensor | None = None) -> Tensor:
        found = table.index_select(0, indices.flatten())
        return found if add is None else found + add

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        out, block = torch.empty_like(x), next_power_of_2(x.shape[1])
        launch(
            rowwise.norm, (len(x),), x, norm.weight, norm.bias, out, norm.eps,
            WIDTH=x.shape[1], BLOCK=block, OVERLAP=self._overlap, num_warps=max(1, min(8, block // 512)),
        )  # fmt: skip
        return out

    def _multiply(self, x: Tensor, layers: Sequence[nn.Linear], add: Tensor | None, gated: bool) -> Tensor:
        orders = [layer.packed.get("order") if isinstance(layer, QuantizedLinear) else None for layer in layers]
        operands = [*map(_operand, layers)]
        product = partial(multiply, invariant=self.batch_invariant, overlap=self._overlap)
        if all(order is None for order in orders):
            return product(x, operands, add, gated=gated)
        inputs = [x if order is None else x.index_select(1, order) for order in orders]
        if len(layers) == 1:
            return product(inputs[0], operands, add, gated=gated)
        out = torch.cat([product(own, [one]) for own, one in zip(inputs, operands, strict=True)], dim=1)
        return activate(out) if gated else out if add is None else out + add

    def linear(self, x: Tensor, layers: Sequence[nn.Linear], add: Tensor | None = None) -> Tensor:
        return self._multiply(x, layers, add, gated=False)

    def activated(self, x: Tensor, layers: Sequence[nn.Linear], activation: Activation) -> Tensor:
        out = self._multiply(x, layers, None, gated=activation == "swiglu")
        return out if activation == "swiglu" else activate(out, gated=False, overlap=self._overlap)

    def route(self, logits: Tensor, routed: Routed) -> tuple[Tensor, Tensor]:
        (rows, count), shape = logits.shape, (len(logits), routed.choices)
        chosen, weights = logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)
        launch(
            experts.route, (rows,), logits, chosen, weights, EXPERTS=count, CHOICES=routed.choices,
            NORMALIZES=routed.normalizes, BLOCK=next_power_of_2(count), OVERLAP=self._overlap, num_warps=1,
        )  # fmt: skip
        return chosen, weights

    def mix(self, x: Tensor, routed: Routed, chosen: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        stacks, out, width = [*map(_stacked, routed.stacks)], torch.empty_like(x), x.shape[1]
        grouping = group_rows(chosen, stacks, self.dtype, self.batch_invariant, self._overlap)
        (gate, _), (up, _), (down, _) = stacks
        product = partial(multiply, overlap=self._overlap, grouping=grouping)
        launch(
            experts.mix, (len(x), ceil_div(width, 512)), product(product(x, [gate, up], gated=True), [down]), weights,
            add, out, WIDTH=width, CHOICES=routed.choices, BLOCK=512, OVERLAP=self._overlap,
        )  # fmt: skip
        return out

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, rotary: Tensor, rows: Rows) -> Tensor:
        (sequences, tokens), capacity, (keys, values) = rows.tokens.shape, cache.shape[3], cache
        heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
        group, features = heads // kv_heads, max(16, next_power_of_2(size))
        shape = {"KV_HEADS": kv_heads, "GROUP": group, "SIZE": size, "OVERLAP": self._overlap}
        query_norm, key_norm = attention.query_norm, attention.key_norm
        launch(
            attention_programs.rotate, (len(qkv), kv_heads), qkv, keys, values, rotary, rows.positions, rows.slots,
            query_norm and query_norm.weight, key_norm and key_norm.weight, key_norm.eps if key_norm else 0.0,
            tokens, capacity, HEADS_BLOCK=next_power_of_2(group + 2), HALF_BLOCK=features // 2, num_warps=2, **shape,
        )  # fmt: skip
        out, inputs = qkv.new_empty((len(qkv), heads * size)), (qkv, keys, values, rows.visible)
        if tokens > 1 and not self.batch_invariant:
            queries = max(64, next_power_of_2(group))
            launch(
                attention_programs.attend, (sequences * ceil_div(tokens, queries // group), kv_heads, 1),
                *inputs, out, None, attention.scale, 0, tokens, capacity,
                TILE_TOKENS=queries // group, QUERIES=queries, KEYS=64, FEATURES=features,
                WINDOW=attention.window, num_stages=2, **shape,
            )  # fmt: skip
            return out
        blocks = {"KEYS": 64, "FEATURES": features}
        splits, stages = tilings.attention(len(qkv) * kv_heads, self.batch_invariant, card(self.device))
        for first in range(0, len(qkv), SPLIT_ROWS):
            count = min(SPLIT_ROWS, len(qkv) - first)
            parts, statistics = (qkv.new_empty((count, heads, splits, last), dtype=torch.float32) for last in (size, 2))
            launch(
                attention_programs.attend, (count, kv_heads, splits),
                *inputs, parts, statistics, attention.scale, first, tokens, capacity,
                TILE_TOKENS=1, QUERIES=max(16, next_power_of_2(group)), WINDOW=attention.window,
                num_stages=stages, **blocks, **shape,
            )  # fmt: skip
            launch(
                attention_programs.combine, (count, heads), parts, statistics, rows.visible, out, first, splits,
                HEADS=heads, SIZE=size, MOST_SPLITS=tilings.MOST_SPLITS, OVERLAP=self._overlap,
                num_warps=ceil_div(features, 32), **blocks,
            )  # fmt: skip
        return out

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return capture(self.device, step)
