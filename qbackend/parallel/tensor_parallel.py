"""Makes one rank's share of a model act as the whole, and refuses what a share would get wrong."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qbackend.checks.kernels import KernelChecker
from qbackend.core.weights import QuantizedWeight
from qbackend.errors import ConsistencyError, OptionError
from qbackend.nn.experts import Experts, linear_from_weight
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.state import ModelState, set_state
from qbackend.nn.tree import shallow_copy
from qbackend.parallel.ranks import Ranks
from qbackend.parallel.shard_plan import INPUTS, OUTPUTS, Shard, cut, join

SAMPLE = 4096  # numbers of each whole parameter that the ranks compare


def _digest(tensors: list[Tensor]) -> int:
    data = [tensor.detach().cpu().contiguous().flatten().view(torch.uint8) for tensor in tensors]
    return zlib.crc32(torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *data]).numpy().tobytes())


@dataclass
class TensorParallel:
    ranks: Ranks
    shards: dict[str, Shard]

    def shard_weight(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        share = self.shards.get(name)
        return cut(name, weight, share.axis, self.ranks.rank, self.ranks.count) if share else weight

    def shard_bias(self, name: str, bias: Tensor | None) -> Tensor | None:
        if bias is None or name not in self.shards:
            return bias
        if self.shards[name].axis == OUTPUTS:
            return self._own(bias, 0).clone()
        return bias if self.ranks.rank == 0 else None  # the ranks' outputs are summed

    def shard_dense_layer(self, name: str, layer: Any) -> None:
        """Leave a dense layer only its share."""
        weight, bias = self._own(layer.weight, self.shards[name].axis), self.shard_bias(name, layer.bias)
        layer.weight, layer.bias = (None if x is None else nn.Parameter(x, False) for x in (weight, bias))
        layer.out_features, layer.in_features = weight.shape

    def _own(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.chunk(self.ranks.count, axis)[self.ranks.rank]

    def connect(self, model: nn.Module) -> None:
        """Add the collectives, once the model holds its shares."""
        lists = {name: module for name, module in model.named_modules() if isinstance(module, Experts)}
        for experts in lists.values():
            experts.register_forward_hook(self._sum)
        for name, share in self.shards.items():
            layer = model.get_submodule(name)
            if name.rsplit(".", 2)[0] in lists:
                continue
            if share.axis == INPUTS and share.whole_outside:
                layer.register_forward_pre_hook(self._split)
            if share.axis == INPUTS or share.whole_outside:
                layer.register_forward_hook(self._sum if share.axis == INPUTS else self._concatenate)
        model.base_model.register_forward_pre_hook(self._require_same_call, with_kwargs=True)  # type: ignore[union-attr]
        set_state(model, ModelState(tensor_parallel=self))
        whole = [
            x.flatten()[:SAMPLE] for name, x in model.named_parameters() if name.rpartition(".")[0] not in self.shards
        ]
        if len(set(self.ranks.gather((_digest(whole), len(self.shards))))) > 1:
            raise ConsistencyError("The ranks have loaded different models.")

    def _split(self, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        return self._own(args[0], -1)

    def _sum(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.ranks.sum(_without_gradient(output))

    def _concatenate(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.ranks.concatenate(_without_gradient(output))

    def _require_same_call(self, body: nn.Module, args: Any, kwargs: Any) -> None:
        if any(hasattr(module, "base_layer") for module in body.modules()):
            raise OptionError("A tensor-parallel model takes no adapters. Merge them before quantizing.")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        # Features may differ by rounding from host to host.
        call = [x.shape for x in tensors], _digest([x for x in tensors if not x.is_floating_point()])
        if any(other != call for other in self.ranks.gather(call)):
            raise OptionError("The ranks were given different inputs. Every rank must make the same calls.")

    @contextmanager
    def same_random_state(self, device: torch.device) -> Iterator[None]:
        """For a while, every rank draws the random numbers that follow from the first one's state."""
        seed = self.ranks.from_first(int(torch.randint(2**62, (), device="cpu")))
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(seed)
            yield

    def whole(self, name: str, block: nn.Module) -> nn.Module:
        """A block with all the ranks' shares joined on the CPU, which needs no collective to run."""
        layers = {layer: path for path, layer in block.named_modules(prefix=name) if path in self.shards}

        def joined(layer: Any) -> nn.Module | None:
            if layer not in layers:
                return None
            axis, is_quantized = self.shards[layers[layer]].axis, isinstance(layer, QuantizedLinear)
            own = (layer.quantized_weight() if is_quantized else layer.weight.detach()).to("cpu")
            weights, biases = zip(
                *self.ranks.gather((own, None if layer.bias is None else layer.bias.cpu())), strict=True
            )
            bias = biases[0] if axis == INPUTS or biases[0] is None else torch.cat(biases)
            if is_quantized:
                return QuantizedLinear(
                    layer.name, join(weights, axis), bias, torch.device("cpu"), layer.dtype, KernelChecker(None)
                )
            dense = linear_from_weight(torch.cat(weights, axis))
            dense.bias = None if bias is None else nn.Parameter(bias, False)  # type: ignore[assignment]
            return dense

        return shallow_copy(block, joined)


def _without_gradient(output: Tensor) -> Tensor:
    if output.requires_grad:
        raise OptionError("A tensor-parallel model is for inference: gradients do not pass between its ranks.")
    return output
