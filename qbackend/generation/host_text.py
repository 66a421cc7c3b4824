"""Keeps a generation's text on the host, for a device that would compile its every length anew.

Scores stay on the device. Processors and criteria that are not known to take ids on the host get a copy there.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from qbackend.core.registry import registry
from qbackend.generation.request import Request

TEXT_ARGUMENTS = ("attention_mask", "cache_position", "position_ids")
# These read only the shape of the ids, or work on the ids' own device.
TAKE_HOST_IDS = (
    transformers.EosTokenCriteria,
    transformers.MaxLengthCriteria,
    transformers.MaxTimeCriteria,
    transformers.MinPLogitsWarper,
    transformers.StopStringCriteria,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
)


@dataclass(frozen=True)
class _OnDevice:
    """A processor or a criterion that is given its ids on the device."""

    function: Callable[..., Tensor]
    device: torch.device

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)  # the loop looks for a criterion's `eos_token_id`

    def upload(self, ids: Tensor) -> Tensor:
        if type(self.function) is transformers.RepetitionPenaltyLogitsProcessor:
            # It penalizes a token once, however often that comes, so the last can fill the ids up to a usual length.
            length = registry().backend(self.device.type).prompt_bucket(ids.shape[1]) or ids.shape[1]
            ids = F.pad(ids[None], (0, length - ids.shape[1]), mode="replicate")[0]
        return ids.to(self.device)


class _Processor(_OnDevice):
    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        return self.function(self.upload(ids), scores)


class _Criterion(_OnDevice):
    def __call__(self, ids: Tensor, scores: object) -> Tensor:
        return torch.as_tensor(self.function(self.upload(ids), scores)).cpu()


def with_text_on_host(request: Request) -> Request:
    """The same request with its ids, mask and positions on the host, if their device has static shapes."""
    device = request.ids.device
    are_plain_lists = type(request.processors) is LogitsProcessorList and type(request.criteria) is StoppingCriteriaList
    if not registry().backend(device.type).static_shapes or not are_plain_lists:
        return request

    def adapted(functions: list[Any], wrapper: type[_OnDevice]) -> Any:
        return [each if type(each) in TAKE_HOST_IDS else wrapper(each, device) for each in functions]

    moved = {name: x.cpu() for name in TEXT_ARGUMENTS if isinstance(x := request.arguments.get(name), Tensor)}
    return replace(
        request,
        ids=request.ids.cpu(),
        processors=LogitsProcessorList(adapted(request.processors, _Processor)),
        criteria=StoppingCriteriaList(adapted(request.criteria, _Criterion)),
        arguments={**request.arguments, **moved},
        scores_device=device,
    )
