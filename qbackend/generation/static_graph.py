"""Generation over a static KV cache for any causal model, so that its backend can capture the stock forward."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedModel

from qbackend.core.fused_ops import NotCoveredError
from qbackend.core.kv_cache import CAPACITY_STEP
from qbackend.core.registry import registry
from qbackend.core.weights import ceil_div
from qbackend.generation.arguments import override_refusal
from qbackend.nn.state import ranks_of, stock_class
from qbackend.utils import compat

MOST_NEW_TOKENS = 4096  # every step attends over the whole capacity, so a far larger one costs more than it gains


def refusal(model: PreTrainedModel) -> str | None:
    """Why this model cannot generate over a static cache, or None if it can."""
    if not hasattr(model, "generate") or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return "the static cache is for causal language models"
    if registry().backend(model.device.type).prompt_bucket(1) is None:
        return f"the {model.device.type} backend gains nothing from a static cache"
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        return "the model is split over devices"
    if ranks_of(model) is not None:
        return "the model is split over ranks"
    if compat.has_own_loop(model):
        return "the model has a generation loop of its own"
    if not compat.takes_static_cache(model):
        return "the model takes no static cache"
    return override_refusal(type(model))


class _HostSyncDetector(TorchDispatchMode):
    """Notices operations that need the host, which a graph cannot hold."""

    seen = False

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        if any(tensor.device.type != "cpu" for tensor in tensors):
            self.seen |= _reads_values(func, args) or _crosses_to_host(func, tensors)
        return result


def _reads_values(func: OpOverload, args: Sequence[Any]) -> bool:
    """Whether the host must wait for a tensor's values, as for `.item()` or a boolean index."""
    if func is torch.ops.aten.index.Tensor and all(index is None or index.dtype != torch.bool for index in args[1]):
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _crosses_to_host(func: OpOverload, tensors: list[Tensor]) -> bool:
    """Whether an operation on the device also reads or writes host memory."""
    if "lift_fresh" in func.__name__:  # a tensor made from Python values
        return True
    is_copy = "copy" in func.__name__
    return any(tensor.device.type == "cpu" and (tensor.ndim > 0 or is_copy) for tensor in tensors)


def static_forward(
    model: nn.Module, cache: Cache, mask: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor
) -> Tensor:
    """The last token's logits from the stock forward, which writes keys and values to `slots` of a static cache."""
    compat.seek_static_cache(cache, slots)
    accepted = compat.forward_parameters(model)
    optional = {"position_ids": positions, "cache_position": slots, "logits_to_keep": 1}
    inputs = {name: value for name, value in optional.items() if name in accepted}
    # Not through the model's own forward, so that a step does not count as a call.
    output = stock_class(model).forward(
        model, tokens, attention_mask=mask, use_cache=True, return_dict=True, **inputs, **{compat.CACHE: cache}
    )
    return output.logits[:, -1]


class StaticSession:
    """Like `Session`, over a static transformers cache. Prompts are padded on the left to the backend's bucket."""

    def __init__(self, model: PreTrainedModel, batch_size: int, capacity: int) -> None:
        self.device = model.device
        self.is_captured = False
        self._model = weakref.ref(model)
        with torch.inference_mode(False):
            self._tokens = torch.zeros(batch_size, 1, dtype=torch.int64, device=self.device)
            self._positions = torch.zeros_like(self._tokens)
            self._slot = torch.zeros(1, dtype=torch.int64, device=self.device)
            self._mask = torch.ones(batch_size, capacity, dtype=torch.int64, device=self.device)
            self._cache = compat.static_cache(model, batch_size, capacity)
        self._replay: Callable[[], Tensor] | None = None

    @staticmethod
    def capacity_for(model: PreTrainedModel, prompt_length: int, limit: int) -> int:
        """The slots that a generation of up to `limit` tokens needs. Raises `NotCoveredError` if it is too long."""
        backend = registry().backend(model.device.type)
        bucket = backend.prompt_bucket
        new_tokens = limit - prompt_length
        if new_tokens > MOST_NEW_TOKENS and not backend.static_shapes:  # or else each token would be compiled
            raise NotCoveredError(f"the static cache takes at most {MOST_NEW_TOKENS} new tokens")
        needed = (bucket(prompt_length) or prompt_length) + new_tokens
        capacity = bucket(ceil_div(needed, CAPACITY_STEP) * CAPACITY_STEP) or needed
        most_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or capacity
        if needed > most_positions:
            raise NotCoveredError(f"the padded generation may pass the model's {most_positions} positions")
        return min(capacity, most_positions)

    def _bind_forward(self, tokens: Tensor, positions: Tensor, slots: Tensor) -> Callable[[], Tensor]:
        """A function that runs the model on whatever these tensors then hold."""
        # Over the tensors and not the session, so that a recording keeps neither that nor the model alive.
        model = self._model
        mask = self._mask
        cache = self._cache
        return lambda: static_forward(cast(nn.Module, model()), cache, mask, tokens, positions, slots)

    @torch.inference_mode(False)
    @torch.no_grad()
    def prefill(self, tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        """Start on new prompts, and return their next-token logits."""
        length = registry().backend(self.device.type).prompt_bucket(tokens.shape[1]) or tokens.shape[1]
        # On the host, since each new length of input would be another graph to compile on the device.
        tokens, mask, positions = (F.pad(x.cpu().long(), (length - x.shape[1], 0)) for x in (tokens, mask, positions))
        self._mask.copy_(F.pad(mask, (0, self._mask.shape[1] - length), value=1))
        self._positions.copy_(positions[:, -1:])
        self._slot.fill_(length - 1)
        self._cache.reset()
        slots = torch.arange(length).to(self.device)
        return self._bind_forward(tokens.to(self.device), positions.to(self.device), slots)()

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The logits are valid until the next call."""
        self._tokens.copy_(tokens[:, None])
        self._positions += 1
        self._slot += 1
        if self._replay is None:
            self._replay = self._bind_forward(self._tokens, self._positions, self._slot)
            with _HostSyncDetector() as host_sync:
                self._replay()
            if not host_sync.seen:
                self._replay = registry().backend(self.device.type).capture(self.device, self._replay)
                self.is_captured = True
        return self._replay()

    def run_uncaptured(self) -> Tensor:
        """The last step again, without its recording."""
        return self._bind_forward(self._tokens, self._positions, self._slot)()
