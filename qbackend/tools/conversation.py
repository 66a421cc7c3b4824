"""A conversation of several turns, which runs only the tokens that its KV cache does not hold yet."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteria

from qbackend.loading.report import report
from qbackend.tools.chat import answer, overrides
from qbackend.tools.prompts import encode_turns, max_seq_len, opening_turns, require_fit, require_usable_text
from qbackend.utils import cache_compat, compat

Turn = dict[str, str]

OWN_CACHE = {"use_cache": True, "cache_implementation": None}  # whatever cache a checkpoint asks for


@dataclass(frozen=True)
class Reply:
    """One answer, and what it took."""

    tokens: list[int]
    reused_tokens: int  # of the prompt, which the cache already held
    forgotten_exchanges: int  # that were dropped to make room
    is_cut_short: bool  # by `max_new_tokens` or the end of the context


class _StopWhenSet(StoppingCriteria):
    def __init__(self, event: threading.Event) -> None:
        self._event = event

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Any:
        return torch.full((len(input_ids),), self._event.is_set(), device=input_ids.device)


class Conversation:
    """Each answer is the one that the model would give to the whole conversation, laid out anew by its template.

    A template may rewrite earlier turns, as when it drops their reasoning, so the cache is kept only as far as its
    tokens agree with the new prompt.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = None,
        context: int | None = None,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._opening = opening_turns(system)
        self._context = min(context or max_seq_len(model), max_seq_len(model))
        self._keeps_cache = _gains_from_cache(model)
        self.turns: list[Turn] = []  # the user's and the model's, by turns
        self._cache: Cache | None = None
        self._cached_ids: list[int] = []

    def reply(
        self, message: str, max_new_tokens: int, sampling: Mapping[str, Any], stop: threading.Event, stream: bool
    ) -> Reply:
        """Answer a message, until `stop` is set. If this raises, the turns are as they were."""
        require_usable_text(message)
        turns, ids = self._fitting([*self.turns, {"role": "user", "content": message}], max_new_tokens)
        settings = {**sampling, "stopping_criteria": [_StopWhenSet(stop)]}
        cache = self._take_cache(ids)
        reused_tokens = 0
        if cache is not None:
            settings |= {compat.CACHE: cache, **overrides(self._model, OWN_CACHE)}
            reused_tokens = int(cache.get_seq_length())

        limit = min(max_new_tokens, self._context - len(ids))
        tokens = answer(self._model, self._tokenizer, {"input_ids": torch.tensor([ids])}, limit, settings, stream)
        if cache is not None:
            self._cache = cache
            self._cached_ids = (ids + tokens)[: cache.get_seq_length()]
        forgotten_exchanges = (len(self.turns) + 1 - len(turns)) // 2
        text = str(self._tokenizer.decode(tokens, skip_special_tokens=True))
        self.turns = [*turns, {"role": "assistant", "content": text}]
        return Reply(tokens, reused_tokens, forgotten_exchanges, is_cut_short=len(tokens) == limit)

    def _fitting(self, turns: list[Turn], max_new_tokens: int) -> tuple[list[Turn], list[int]]:
        """The latest turns that leave room for an answer, and their tokens."""
        ids = encode_turns(self._tokenizer, self._opening + turns)
        if len(ids) + min(max_new_tokens, self._context // 4) > self._context:
            # Dropping any turn spoils the cache, so drop enough for it to last a while.
            while len(turns) > 1 and len(ids) > self._context // 2:
                turns = turns[2:]
                ids = encode_turns(self._tokenizer, self._opening + turns)
        require_fit(self._model, ids, self._context)
        return turns, ids

    def _take_cache(self, ids: list[int]) -> Cache | None:
        """A cache that holds a prefix of `ids`. The conversation lets go of it, since a failed call may spoil it."""
        if not self._keeps_cache:
            return None
        cache = self._cache
        self._cache = None
        shared = _shared_length(self._cached_ids, ids[:-1])  # the last token must run, for its logits
        if cache is not None and shared == len(self._cached_ids):
            return cache
        if cache is not None and shared and cache_compat.can_crop(cache):
            cache.crop(shared - len(self._cached_ids))
            return cache
        return cache_compat.new_dynamic_cache(self._model)


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _gains_from_cache(model: PreTrainedModel) -> bool:
    """Passing a cache would take a model off the static path, which saves more than a repeated prefill costs."""
    facts = report(model).to_dict()
    is_static = facts["fixed_shapes"]["on"] and not facts["fused_step"]["on"]
    return cache_compat.takes_dynamic_cache(model) and not is_static
