"""What `generate()` hands to its decoding loop."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import BaseStreamer

from qbackend.generation.arguments import Arguments, cache_in
from qbackend.generation.sampling import Sampler, make_sampler
from qbackend.nn.state import state_of
from qbackend.utils import compat

OTHER_DRAFT_SETTINGS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type", "use_mtp")


@dataclass(frozen=True)
class Request:
    ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: BaseStreamer | None
    arguments: Arguments  # for the forward
    assistant: PreTrainedModel | None = None
    scores_device: torch.device | None = None  # that of the caller's ids, if `ids` have been moved from there

    @cached_property
    def sampler(self) -> Sampler:
        return make_sampler(self.processors, self.config)

    @property
    def returned_cache(self) -> Cache | None:
        """The cache that the caller will see afterwards, if any."""
        cache = cache_in(self.arguments)
        return cache if self.config.return_dict_in_generate or compat.is_users_cache(cache) else None

    @property
    def wants_lookup(self) -> bool:
        sizes = (self.config.prompt_lookup_num_tokens, self.config.max_matching_ngram_size or 2)
        return all(type(size) is int and size > 0 for size in sizes)

    @property
    def has_plain_drafts(self) -> bool:
        """Whether it is a greedy search with drafts of a kind that qbackend's own loop makes.

        When transformers samples with drafts, it draws its random numbers in another way.
        """
        config = self.config
        is_greedy = len(self.ids) == 1 and config.use_cache and not config.do_sample
        if not is_greedy or any(getattr(config, name, None) for name in OTHER_DRAFT_SETTINGS):
            return False
        if config.prompt_lookup_num_tokens is not None:
            return self.wants_lookup
        return self.assistant is not None and state_of(self.assistant).engine is not None
