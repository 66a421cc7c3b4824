"""Makes one rank's shard of a model act as the whole, and refuses what a shard would get wrong.

As in Megatron, a column-parallel layer feeds a row-parallel one, whose partial outputs are summed over the ranks.
The collectives are forward hooks, so the model's own code runs unchanged. The fused step reads them, and does the same.
"""

import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from qbackend.checks.kernels import KernelChecker
from qbackend.core.collectives import CallPath, Collective
from qbackend.core.stacks import ExpertWeights, WeightStack, on_host
from qbackend.core.weights import QuantizedWeight
from qbackend.errors import ConsistencyError, OptionError
from qbackend.nn.expert_layout import Projection, projections
from qbackend.nn.linear import QuantizedLinear, linear_from_weight
from qbackend.nn.shard_hooks import ShardHooks
from qbackend.nn.stack import QuantizedStack
from qbackend.nn.state import ModelState, set_state
from qbackend.nn.step_hooks import StepHooks
from qbackend.nn.tree import dense_parameters, linear_layers, shallow_copy
from qbackend.parallel.ranks import Ranks
from qbackend.parallel.shard_plan import INPUTS, OUTPUTS, Shard, cut, join

COMPARED_VALUES = 4096  # of each unsharded parameter, to show that the ranks loaded the same model


@dataclass
class TensorParallel(StepHooks):
    """Shards a model's layers for this rank, and adds the collectives between them."""

    ranks: Ranks
    shards: dict[str, Shard]

    def shard_weight(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        """What this rank holds of a layer's quantized weight."""
        if name not in self.shards:
            return weight
        return cut(name, weight, self.shards[name].axis, self.ranks.rank, self.ranks.count)

    def shard_experts(self, name: str, weights: ExpertWeights) -> ExpertWeights:
        """What this rank holds of a stack's weights."""
        if name not in self.shards:
            return weights
        axis = self.shards[name].axis
        if isinstance(weights, WeightStack):
            return cut(name, weights, axis, self.ranks.rank, self.ranks.count)
        return [
            self.ranks.local_chunk(weight, axis) if isinstance(weight, Tensor) else self.shard_weight(name, weight)
            for weight in weights
        ]

    def shard_bias(self, name: str, bias: Tensor | None) -> Tensor | None:
        """What this rank holds of a layer's bias."""
        if bias is None or name not in self.shards:
            return bias
        if self.shards[name].axis == OUTPUTS:
            return self.ranks.local_chunk(bias, 0).clone()
        return bias if self.ranks.rank == 0 else None  # the ranks' outputs are summed, so only one adds it

    def shard_dense_layers(self, model: nn.Module, quantized: Collection[str]) -> None:
        """Leave the dense layers and experts only this rank's shards, in place."""
        dense = self.shards.keys() - set(quantized)
        for name, layer in linear_layers(model).items():
            if name in dense:
                assert isinstance(layer, nn.Linear)
                weight = self.ranks.local_chunk(layer.weight, self.shards[name].axis)
                layer.weight = nn.Parameter(weight, requires_grad=False)
                _set_bias(layer, self.shard_bias(name, layer.bias))
                layer.out_features, layer.in_features = weight.shape
        _replace_dense_experts(
            [projection for name, projection in projections(model).items() if name in dense],
            lambda projection: self.ranks.local_chunk(projection.dense(), self.shards[projection.name].axis - 2),
        )

    def connect(self, model: PreTrainedModel) -> None:
        """Add the collectives, once the model holds its shards."""
        for name, layer in linear_layers(model).items():
            if name in self.shards:
                self._add_hooks(layer, self.shards[name])
        for name, projection in projections(model).items():
            if name in self.shards and projection.role == "down":
                self._add_hooks(projection.module, self.shards[name])  # one sum for all of a layer's experts
        model.base_model.register_forward_pre_hook(self._require_same_call, with_kwargs=True)
        set_state(model, ModelState(tensor_parallel=self))
        self._require_same_model(model)

    @contextmanager
    def same_random_state(self, device: torch.device) -> Iterator[None]:
        """For a while, every rank draws the random numbers that follow from rank 0's state."""
        seed = self.ranks.broadcast(int(torch.randint(2**62, (), device="cpu")))
        accelerators = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(accelerators, device_type=device.type):
            torch.manual_seed(seed)
            yield

    def gather_block(self, name: str, block: nn.Module) -> nn.Module:
        """A copy of a block with all the ranks' shards joined on the CPU, which needs no collective to run."""
        shards = {layer: self.shards[path] for path, layer in block.named_modules(prefix=name) if path in self.shards}

        def gather(module: nn.Module) -> nn.Module | None:
            if module not in shards:
                return None
            if isinstance(module, QuantizedLinear):
                return self._gather_quantized_layer(module, shards[module].axis)
            if isinstance(module, QuantizedStack):
                return self._gather_stack(module, shards[module].axis)
            assert isinstance(module, nn.Linear)
            return self._gather_dense_layer(module, shards[module].axis)

        def gather_experts(projection: Projection) -> Tensor:
            axis = self.shards[f"{name}.{projection.name}"].axis
            return torch.cat(self.ranks.all_gather_object(projection.dense().cpu().contiguous()), axis - 2)

        whole = shallow_copy(block, gather)
        sharded = [each for path, each in projections(whole).items() if f"{name}.{path}" in self.shards]
        _replace_dense_experts([each for each in sharded if not hasattr(each.module, each.attribute)], gather_experts)
        return whole

    def _gather_stack(self, stack: QuantizedStack, axis: int) -> QuantizedStack:
        shards = self.ranks.all_gather_object(on_host(stack.weights()))
        if all(isinstance(shard, WeightStack) for shard in shards):
            weights = _join_any(shards, axis)
        else:
            weights = [_join_any(expert, axis) for expert in zip(*shards, strict=True)]
        return QuantizedStack(stack.name, weights, torch.device("cpu"), stack.dtype, KernelChecker(None))

    def _gather_quantized_layer(self, layer: QuantizedLinear, axis: int) -> QuantizedLinear:
        weight = join(self.ranks.all_gather_object(layer.quantized_weight().to("cpu")), axis)
        bias = self._gather_bias(layer.bias, axis)
        return QuantizedLinear(layer.name, weight, bias, torch.device("cpu"), layer.dtype, KernelChecker(None))

    def _gather_dense_layer(self, layer: nn.Linear, axis: int) -> nn.Linear:
        weight = torch.cat(self.ranks.all_gather_object(layer.weight.detach().cpu()), axis)
        whole = linear_from_weight(weight)
        _set_bias(whole, self._gather_bias(layer.bias, axis))
        return whole

    def _gather_bias(self, bias: Tensor | None, axis: int) -> Tensor | None:
        gathered = self.ranks.all_gather_object(None if bias is None else bias.cpu())
        biases = [each for each in gathered if each is not None]
        if not biases:
            return None
        return biases[0] if axis == INPUTS else torch.cat(biases)

    def _add_hooks(self, layer: nn.Module, shard: Shard) -> None:
        if shard.axis == INPUTS:
            ShardHooks(Collective(self.ranks, "split_and_sum" if shard.whole_outside else "sum")).add_to(layer)
        elif shard.whole_outside:
            ShardHooks(Collective(self.ranks, "gather")).add_to(layer)

    def _require_same_model(self, model: nn.Module) -> None:
        sharded_experts = {each.parameter_name for name, each in projections(model).items() if name in self.shards}
        held = set(dense_parameters(model))
        samples = [
            parameter.flatten()[:COMPARED_VALUES]
            for name, parameter in model.named_parameters()
            if name.rpartition(".")[0] not in self.shards and name not in sharded_experts and parameter in held
        ]
        fingerprint = (_checksum(samples), len(self.shards))
        if len(set(self.ranks.all_gather_object(fingerprint))) > 1:
            raise ConsistencyError("The ranks have loaded different models.")

    def _require_same_call(self, body: nn.Module, args: tuple, kwargs: dict[str, object]) -> None:
        if any(hasattr(module, "base_layer") for module in body.modules()):
            raise OptionError("A tensor-parallel model takes no adapters. Merge them before quantizing.")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        shapes = [tensor.shape for tensor in tensors]
        # Floating-point inputs may differ by rounding from host to host.
        integers = [tensor for tensor in tensors if not tensor.is_floating_point()]
        self.ranks.agree_on_call(CallPath.MODULES, (shapes, _checksum(integers)))


def _join_any(shards: Sequence[Any], axis: int) -> Any:
    return torch.cat(tuple(shards), axis) if isinstance(shards[0], Tensor) else join(shards, axis)


def _replace_dense_experts(dense: list[Projection], new_weights: Callable[[Projection], Tensor]) -> None:
    """Give new weights to projections that make up whole parameters."""
    for _, members in groupby(dense, key=lambda projection: projection.parameter_name):
        first, *others = members
        merged = first.layout.merge([new_weights(projection) for projection in (first, *others)])
        setattr(first.module, first.parameter, nn.Parameter(first.layout.oriented(merged), requires_grad=False))


def _set_bias(layer: nn.Linear, bias: Tensor | None) -> None:
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))


def _checksum(tensors: list[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
        checksum = zlib.crc32(data.numpy().tobytes(), checksum)
    return checksum
