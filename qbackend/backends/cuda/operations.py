"""The fused step's operations on CUDA, which `Operations` documents. A recorded step is a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from triton import next_power_of_2

from qbackend.backends.cuda import matmul, tilings
from qbackend.backends.cuda.graphs import capture
from qbackend.backends.cuda.kernel import TritonKernel
from qbackend.backends.cuda.launch import card, launch
from qbackend.backends.cuda.operands import Operand, dense_operand, operand, suits_fragments
from qbackend.backends.cuda.programs import attention as attention_kernels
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

MAX_HEAD_DIM = 128
MAX_SPLIT_TOKENS = 256  # attended in splits by one launch, which bounds the memory for their partial outputs
BLOCK_KEYS = 64


def _layer_operand(layer: nn.Linear) -> Operand:
    if isinstance(layer, QuantizedLinear):
        return operand(layer.packed, layer.spec, layer.bias)
    return dense_operand(layer.weight, layer.bias)


def _stack_operand(stack: Stack) -> tuple[Operand, int]:
    """The operand for a stack of experts, and its in_features."""
    return operand(stack.packed, stack.spec, None), stack.spec.columns


def _column_order(layer: nn.Linear) -> Tensor | None:
    """The order in which a layer takes its input features (GPTQ's `desc_act`), if it has one."""
    return layer.packed.get("order") if isinstance(layer, QuantizedLinear) else None


def _block_dim(attention: Attention) -> int:
    """The head size, padded to one that `tl.dot` takes."""
    return max(16, next_power_of_2(attention.head_size))


class CudaOperations(Operations):
    """The fused step's operations, as Triton kernels."""

    mixes_experts = True
    recorded_prompt_rows = 512

    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool) -> None:
        self.device = device
        self.dtype = dtype
        self.batch_invariant = batch_invariant
        self._overlap = card(device).overlaps_launches

    def refusal(self, decoder: Decoder) -> str | None:
        if self.dtype == torch.float32:
            return "the fused step on CUDA needs bfloat16 or float16"
        if decoder.blocks[0].attention.head_size > MAX_HEAD_DIM:
            return f"the fused step on CUDA supports attention heads of up to {MAX_HEAD_DIM} features"
        for layer in decoder.layers():
            if isinstance(layer, QuantizedLinear) and not isinstance(layer.choice.kernel, TritonKernel):
                return (
                    f"layer {layer.name!r} runs on the {layer.choice.kernel.name!r} kernel, "
                    f"and the fused step needs {TritonKernel.name!r}"
                )
        if not all(isinstance(stack.kernel, TritonKernel) for stack in decoder.stacks()):
            return f"the fused step needs the experts to run on the {TritonKernel.name!r} kernel"
        if self.batch_invariant and not self._suits_skinny_kernel(decoder):
            return "batch invariance on CUDA needs every layer's in_features and group size to be multiples of 64"
        return None

    def _suits_skinny_kernel(self, decoder: Decoder) -> bool:
        weights = [(_layer_operand(layer), layer.in_features) for layer in decoder.layers()]
        weights += [_stack_operand(stack) for stack in decoder.stacks()]
        return all(suits_fragments(weight, in_features, self.dtype) for weight, in_features in weights)

    def take(self, table: Tensor, indices: Tensor, add: Tensor | None = None) -> Tensor:
        embeddings = table.index_select(0, indices.flatten())
        return embeddings if add is None else embeddings + add

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        num_tokens, width = x.shape
        out = torch.empty_like(x)
        block = next_power_of_2(width)
        launch(
            rowwise.norm, (num_tokens,),
            x, norm.weight, norm.bias, out, norm.eps,
            WIDTH=width, BLOCK=block, OVERLAP=self._overlap, num_warps=max(1, min(8, block // 512)),
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, layers: Sequence[nn.Linear], add: Tensor | None = None) -> Tensor:
        return self._multiply(x, layers, add, gated=False)

    def activated(self, x: Tensor, layers: Sequence[nn.Linear], activation: Activation) -> Tensor:
        if activation == "swiglu":
            return self._multiply(x, layers, None, gated=True)
        out = self._multiply(x, layers, None, gated=False)
        return matmul.activate(out, gated=False, overlap=self._overlap)

    def _multiply(self, x: Tensor, layers: Sequence[nn.Linear], residual: Tensor | None, gated: bool) -> Tensor:
        multiply = partial(matmul.multiply, batch_invariant=self.batch_invariant, overlap=self._overlap)
        operands = [_layer_operand(layer) for layer in layers]
        orders = [_column_order(layer) for layer in layers]
        if all(order is None for order in orders):
            return multiply(x, operands, residual, gated=gated)

        # Layers that reorder their inputs cannot share a launch.
        inputs = [x if order is None else x.index_select(1, order) for order in orders]
        if len(layers) == 1:
            return multiply(inputs[0], operands, residual, gated=gated)
        out = torch.cat([multiply(ordered, [weight]) for ordered, weight in zip(inputs, operands, strict=True)], dim=1)
        if gated:
            return matmul.activate(out, gated=True)
        return out if residual is None else out + residual

    def route(self, logits: Tensor, routed: Routed) -> tuple[Tensor, Tensor]:
        num_tokens, num_experts = logits.shape
        expert_ids = logits.new_empty((num_tokens, routed.choices), dtype=torch.int64)
        weights = logits.new_empty((num_tokens, routed.choices), dtype=torch.float32)
        launch(
            experts.route, (num_tokens,),
            logits, expert_ids, weights,
            EXPERTS=num_experts, TOP_K=routed.choices, NORMALIZE=routed.normalizes,
            BLOCK=next_power_of_2(num_experts), OVERLAP=self._overlap, num_warps=1,
        )  # fmt: skip
        return expert_ids, weights

    def mix(self, x: Tensor, routed: Routed, chosen: Tensor, weights: Tensor, add: Tensor) -> Tensor:
        num_tokens, width = x.shape
        out = torch.empty_like(x)
        stacks = [_stack_operand(stack) for stack in routed.stacks]
        gate, up, down = (stack for stack, _ in stacks)
        grouping = matmul.group_by_expert(
            chosen, stacks, self.dtype, batch_invariant=self.batch_invariant, overlap=self._overlap
        )
        hidden = matmul.multiply(x, [gate, up], gated=True, overlap=self._overlap, grouping=grouping)
        expert_outputs = matmul.multiply(hidden, [down], overlap=self._overlap, grouping=grouping)
        launch(
            experts.weighted_sum, (num_tokens, ceil_div(width, 512)),
            expert_outputs, weights, add, out,
            WIDTH=width, TOP_K=routed.choices, BLOCK=512, OVERLAP=self._overlap,
        )  # fmt: skip
        return out

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, rotary: Tensor, rows: Rows) -> Tensor:
        keys, values = cache
        self._rope_and_cache(qkv, attention, keys, values, rotary, rows)
        out = qkv.new_empty((len(qkv), attention.heads * attention.head_size))
        is_prefill = rows.tokens.shape[1] > 1
        if is_prefill and not self.batch_invariant:
            self._attend_in_tiles(qkv, attention, keys, values, rows, out)
        else:
            self._attend_in_splits(qkv, attention, keys, values, rows, out)
        return out

    def _rope_and_cache(
        self, qkv: Tensor, attention: Attention, keys: Tensor, values: Tensor, rotary: Tensor, rows: Rows
    ) -> None:
        new_tokens = rows.tokens.shape[1]
        capacity = keys.shape[2]
        group = attention.heads // attention.kv_heads
        query_norm_weight = attention.query_norm.weight if attention.query_norm else None
        key_norm_weight = attention.key_norm.weight if attention.key_norm else None
        eps = attention.key_norm.eps if attention.key_norm else 0.0
        launch(
            attention_kernels.rope_and_cache, (len(qkv), attention.kv_heads),
            qkv, keys, values, rotary, rows.positions, rows.slots, query_norm_weight, key_norm_weight, eps,
            new_tokens, capacity,
            KV_HEADS=attention.kv_heads, GROUP=group, HEAD_DIM=attention.head_size,
            BLOCK_HEADS=next_power_of_2(group + 2), BLOCK_HALF=_block_dim(attention) // 2,
            OVERLAP=self._overlap, num_warps=2,
        )  # fmt: skip

    def _attend_constants(self, attention: Attention) -> dict[str, object]:
        """The constants that both ways of launching `attend` have in common."""
        return {
            "KV_HEADS": attention.kv_heads,
            "GROUP": attention.heads // attention.kv_heads,
            "HEAD_DIM": attention.head_size,
            "BLOCK_KEYS": BLOCK_KEYS,
            "BLOCK_DIM": _block_dim(attention),
            "SLIDING_WINDOW": attention.window,
            "OVERLAP": self._overlap,
        }

    def _attend_in_tiles(
        self, qkv: Tensor, attention: Attention, keys: Tensor, values: Tensor, rows: Rows, out: Tensor
    ) -> None:
        """Give each program a tile of tokens and all their keys."""
        num_sequences, new_tokens = rows.tokens.shape
        capacity = keys.shape[2]
        group = attention.heads // attention.kv_heads
        block_queries = max(64, next_power_of_2(group))
        tile_tokens = block_queries // group
        softmax_stats = None
        first_tile = 0
        grid = (num_sequences * ceil_div(new_tokens, tile_tokens), attention.kv_heads, 1)
        launch(
            attention_kernels.attend, grid,
            qkv, keys, values, rows.visible, out, softmax_stats, attention.scale, first_tile, new_tokens, capacity,
            TILE_TOKENS=tile_tokens, BLOCK_QUERIES=block_queries, num_stages=2, **self._attend_constants(attention),
        )  # fmt: skip

    def _attend_in_splits(
        self, qkv: Tensor, attention: Attention, keys: Tensor, values: Tensor, rows: Rows, out: Tensor
    ) -> None:
        """Give each program one token and a split of its keys, and then combine the splits."""
        new_tokens = rows.tokens.shape[1]
        capacity = keys.shape[2]
        block_queries = max(16, next_power_of_2(attention.heads // attention.kv_heads))
        block_dim = _block_dim(attention)
        splits, stages = tilings.attention(len(qkv) * attention.kv_heads, self.batch_invariant, card(self.device))
        for start in range(0, len(qkv), MAX_SPLIT_TOKENS):
            num_tokens = min(MAX_SPLIT_TOKENS, len(qkv) - start)
            entries = (num_tokens, attention.heads, splits)
            partial_outputs = qkv.new_empty((*entries, attention.head_size), dtype=torch.float32)
            softmax_stats = qkv.new_empty((*entries, 2), dtype=torch.float32)
            launch(
                attention_kernels.attend, (num_tokens, attention.kv_heads, splits),
                qkv, keys, values, rows.visible, partial_outputs, softmax_stats, attention.scale, start,
                new_tokens, capacity,
                TILE_TOKENS=1, BLOCK_QUERIES=block_queries, num_stages=stages, **self._attend_constants(attention),
            )  # fmt: skip
            launch(
                attention_kernels.combine_splits, (num_tokens, attention.heads),
                partial_outputs, softmax_stats, rows.visible, out, start, splits,
                HEADS=attention.heads, HEAD_DIM=attention.head_size, BLOCK_KEYS=BLOCK_KEYS, BLOCK_DIM=block_dim,
                MAX_SPLITS=tilings.MAX_ATTENTION_SPLITS, OVERLAP=self._overlap, num_warps=ceil_div(block_dim, 32),
            )  # fmt: skip

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return capture(self.device, step)
