"""Generation at fixed shapes for any causal model, so that its backend can capture the stock forward pass."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qbackend import compat
from qbackend.errors import ConsistencyError
from qbackend.model_check import BlockTrace, distance
from qbackend.registry import registry
from qbackend.tolerances import limits, tolerance
from qbackend.weights import ceil_div

CAPACITY_STEP = 128
MOST_NEW_TOKENS = 4096  # every step attends over the whole capacity, so a far larger one costs more than it gains


def refusal(model: Any) -> str | None:
    if not hasattr(model, "generate") or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return "it is for causal language models"
    if registry().backend(model.device.type).prompt_bucket(1) is None:
        return f"the {model.device.type} backend gains nothing from it"
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        return "the model is split over devices"
    if not model._sample.__module__.startswith("transformers."):
        return "the model has a generation loop of its own"
    return None if compat.takes_static_cache(model) else "the model takes no static cache"


class _HostWatch(TorchDispatchMode):
    """Notices operations that pass through the host, which a graph cannot hold."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        if any(tensor.device.type != "cpu" for tensor in tensors):
            from_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
            by_integers = func is torch.ops.aten.index.Tensor and all(
                x is None or x.dtype != torch.bool for x in args[1]
            )
            crosses = any(x.device.type == "cpu" and (x.ndim or "copy" in func.__name__) for x in tensors)
            self.seen |= bool(from_data and not by_integers) or crosses or "lift_fresh" in func.__name__
        return result


class StaticSession:
    """Like `Session`, over a static transformers cache. Prompts are padded on the left to the backend's bucket."""

    def __init__(self, model: Any, sequences: int, capacity: int) -> None:
        self.model, self.device, self.key = weakref.ref(model), model.device, (sequences, capacity)
        self.is_captured = False
        with torch.inference_mode(False):
            self._tokens, self._positions = torch.zeros(2, sequences, 1, dtype=torch.int64, device=self.device)
            self._slot = torch.zeros(1, dtype=torch.int64, device=self.device)
            self._mask = torch.ones(sequences, capacity, dtype=torch.int64, device=self.device)
            self._cache = compat.static_cache(model, sequences, capacity)
        self._replay: Callable[[], Tensor] | None = None

    @staticmethod
    def capacity_for(model: Any, prompt: int, limit: int) -> int | None:
        """None if the generation is too long for fixed shapes."""
        bucket = registry().backend(model.device.type).prompt_bucket
        needed = (bucket(prompt) or prompt) + limit - prompt
        capacity = bucket(ceil_div(needed, CAPACITY_STEP) * CAPACITY_STEP) or needed
        capacity = min(capacity, getattr(model.config.get_text_config(), "max_position_embeddings", None) or capacity)
        return capacity if needed <= capacity and limit - prompt <= MOST_NEW_TOKENS else None

    def _runner(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        # Over the tensors and not the session, so that a recording keeps neither that nor the model alive.
        model, mask, cache = self.model, self._mask, self._cache
        extra, accepted = {"logits_to_keep": 1}, compat.forward_parameters(model())

        def run(tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
            compat.seek(cache, slots)
            optional = {"position_ids": positions, "cache_position": slots, **extra}
            inputs = {name: value for name, value in optional.items() if name in accepted}
            output = model()(tokens, attention_mask=mask, use_cache=True, **inputs, **{compat.CACHE: cache})  # type: ignore[misc]
            return output.logits[:, -1]

        return run

    @torch.inference_mode(False)
    @torch.no_grad()
    def prefill(self, prompt: tuple[Tensor, Tensor, Tensor], limit: int) -> Tensor:
        tokens, mask, positions = prompt
        length = registry().backend(self.device.type).prompt_bucket(tokens.shape[1]) or tokens.shape[1]
        # On the host, since each new length of input would be another graph to compile on the device.
        tokens, mask, positions = (F.pad(x.cpu().long(), (length - x.shape[1], 0)) for x in (tokens, mask, positions))
        self._mask.copy_(F.pad(mask, (0, self._mask.shape[1] - length), value=1))
        self._positions.copy_(positions[:, -1:])
        self._slot.fill_(length - 1)
        self._cache.reset()
        return self._runner()(tokens.to(self.device), positions.to(self.device), torch.arange(length).to(self.device))

    def advance(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens[:, None])
        self._positions += 1
        self._slot += 1
        if self._replay is None:
            run, inputs = self._runner(), (self._tokens, self._positions, self._slot)
            self._replay = self.uncaptured = lambda: run(*inputs)
            with _HostWatch() as watch:
                self._replay()
            if not watch.seen:
                self._replay = registry().backend(self.device.type).capture(self.device, self._replay)
                self.is_captured = True
        return self._replay()


def check(model: Any, trace: BlockTrace) -> tuple[float, bool]:
    """The error of two captured steps against the plain forward pass, and whether they could be captured."""
    sequences, count = trace.tokens.shape
    prompt, capacity = trace.tokens[:, :-2], StaticSession.capacity_for(model, count - 2, count)
    if capacity is None:
        raise ConsistencyError(f"It cannot take {count} tokens.")
    session = StaticSession(model, sequences, capacity)
    session.prefill((prompt, torch.ones_like(prompt), torch.arange(count - 2).expand_as(prompt)), count)
    session.advance(trace.tokens[:, -2])
    replayed = session.advance(trace.tokens[:, -1]).clone()
    limit = tolerance("block", model.dtype)
    # Against the plain pass, rounding differs in every block; against itself, only the capture can differ.
    errors = (
        distance(replayed, trace.output[:, -1]) / limits()["rounding_multiple"],
        distance(replayed, session.uncaptured()),
    )
    if max(errors) > limit:
        raise ConsistencyError(f"Its logits are off by {max(errors):.3g}, and the limit is {limit:g}.")
    return max(errors), session.is_captured
