"""Cuts a model's layers into segments, each of which runs on one device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from qbackend.core.expert_cache import ExpertCache, ExpertFetcher
from qbackend.core.fused_ops import NotCoveredError, Operations, TokenBatch
from qbackend.core.model_spec import Attention, Layer, ModelSpec, MoE, Rotary, parts_of
from qbackend.core.registry import registry

OperationsOn = Callable[[torch.device], Operations]


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive layers. The first segment also runs the embedding, and the last one the output head."""

    device: torch.device
    operations: Operations
    layers: range
    expert_caches: tuple[ExpertCache, ...] = ()  # of those whose experts are in host memory

    @cached_property
    def _fetchers(self) -> list[ExpertFetcher]:
        return list(dict.fromkeys(cache.fetcher for cache in self.expert_caches))

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Its device is the current one, and no other thread uses its caches of experts."""
        with registry().backend(self.device.type).guard(self.device), ExitStack() as turns:
            for fetcher in self._fetchers:
                turns.enter_context(fetcher.turn())
            yield

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`Operations.record`, for work that runs these layers."""
        if not self._fetchers:
            return self.operations.record(work)
        is_recordable = all(fetcher.is_recordable for fetcher in self._fetchers)
        return self.guard()(self.operations.record(work) if is_recordable else work)

    def receive(self, x: Tensor) -> Tensor:
        """`x` on this device. It goes through the host, since a direct link between two cards can lose data."""
        return x if x.device == self.device else x.cpu().to(self.device)

    def receive_batch(self, batch: TokenBatch) -> TokenBatch:
        if batch.tokens.device == self.device:
            return batch
        return TokenBatch._make([*map(self.receive, batch.tensors()), batch.longest])


def kv_source(layer: Layer) -> int | None:
    """The index of the layer whose KV cache this one reads, if not its own."""
    mixer = layer.token_mixer
    return mixer.shares_kv_of if isinstance(mixer, Attention) else None


def split_into_segments(spec: ModelSpec, operations_on: OperationsOn) -> list[Segment]:
    """The first and the last are on the embedding's device, even if that leaves them no layers."""
    ends = [getattr(spec, field.name) for field in fields(spec) if field.name != "layers"]
    home = _device_of(ends, "the embedding and the output head")
    devices = [_device_of(layer, layer.name) for layer in spec.layers]
    for layer, device in zip(spec.layers, devices, strict=True):
        source = kv_source(layer)
        if source is not None and devices[source] != device:
            raise NotCoveredError(f"{layer.name} shares a KV cache that is on another device")
    if spec.per_layer_embedding is not None and set(devices) != {home}:
        raise NotCoveredError("the fused step needs a model with per-layer embeddings to be on one device")

    operations = {device: operations_on(device) for device in dict.fromkeys([home, *devices])}
    segments = []
    start = -1  # the embedding, which comes before layer 0
    for device, members in groupby([home, *devices, home]):
        stop = start + len(list(members))
        indices = range(max(start, 0), min(stop, len(devices)))
        parts = parts_of(spec.layers[indices.start : indices.stop])
        caches = tuple(part.cache for part in parts if isinstance(part, MoE) and part.cache is not None)
        segments.append(Segment(device, operations[device], indices, caches))
        start = stop
    return segments


def _device_of(part: object, name: str) -> torch.device:
    devices = {tensor.device for tensor in _weights(part)}
    if len(devices) != 1:
        raise NotCoveredError(f"the fused step needs all the weights of {name} on one device")
    return devices.pop()


def _weights(part: object) -> Iterator[Tensor]:
    """The tensors in a part of a description, less the rotary frequencies, which are on the host."""
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple | list | dict):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _weights(item)
    elif is_dataclass(part) and not isinstance(part, Rotary):
        yield from _weights(vars(part))
