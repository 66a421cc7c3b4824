"""Chooses each next token, with the logits processors that `generate()` prepared."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

Processor = Callable[[Tensor, Tensor], Tensor]  # from the ids so far and the scores to new scores

# These judge a token by its score and not by its id, so they give the same answer on a shortlist.
SCORE_ONLY_WARPERS = (
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TemperatureLogitsWarper,
)
# These keep no state, and give each token a score that depends only on its own logit, and never falls as that rises.
MONOTONIC_PROCESSORS = (
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TemperatureLogitsWarper,
)
# Top-k also keeps the tokens that tie with the k-th, so the shortlist is longer than k.
MAX_TIES = 256
USUAL_TIES = 12


class Ranking(NamedTuple):
    """A choice that depends only on the `top_k` best scores that some monotonic processors give."""

    processors: Sequence[Processor]
    top_k: int

    @classmethod
    def of(cls, processors: Sequence[Processor], top_k: int) -> "Ranking | None":
        are_monotonic = all(type(processor) in MONOTONIC_PROCESSORS for processor in processors)
        return cls(processors, top_k) if are_monotonic else None

    def scores(self, ids: Tensor, logits: Tensor) -> Tensor:
        return _process(self.processors, ids, logits)


class Sampler:
    """Greedy search or sampling over the whole vocabulary, as in transformers."""

    def __init__(self, processors: Sequence[Processor], config: GenerationConfig) -> None:
        self._processors = processors
        self._config = config

    @property
    def ranking(self) -> Ranking | None:
        """All that its tokens depend on, or None if that is every logit."""
        return None if self._config.do_sample else Ranking.of(self._processors, 1)

    def choose(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each sequence's next token, and the processed scores."""
        scores = _process(self._processors, ids, logits)
        if self._config.do_sample:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0], scores
        return argmax(scores), scores


class TopKSampler(Sampler):
    """Samples from a shortlist, since sorting a whole vocabulary can cost as much as a small model's step.

    `before` runs on the whole vocabulary, and `after` on the best `top_k` tokens.
    """

    def __init__(self, before: list[Processor], top_k: int, after: list[Processor], config: GenerationConfig) -> None:
        super().__init__(after, config)
        self._before = before
        self._top_k = top_k

    @property
    def ranking(self) -> Ranking | None:
        return Ranking.of(self._before, self._top_k)

    def choose(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each sequence's next token, and scores that are the processed ones only if the config asks for them."""
        top_k = min(self._top_k, logits.shape[1])
        scores, tokens = shortlist(_process(self._before, ids, logits), top_k)
        scores.masked_fill_(scores < scores[:, top_k - 1 : top_k], -torch.inf)
        picks, scores = super().choose(ids, scores)
        next_tokens = tokens.gather(1, picks[:, None])[:, 0]
        if self._config.output_scores:
            return next_tokens, torch.full_like(logits, -torch.inf).scatter_(1, tokens, scores)
        return next_tokens, logits


class TopPSampler(Sampler):
    """Samples as transformers does after a last top-p warper, without its two softmaxes over the vocabulary.

    It draws the same random numbers, so a seed gives the same tokens. It gives no processed scores.
    """

    def __init__(self, before: list[Processor], top_p: transformers.TopPLogitsWarper, config: GenerationConfig) -> None:
        super().__init__(before, config)
        self._top_p = top_p

    def choose(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        ascending, tokens = _sort(_process(self._processors, ids, logits))
        weights = (ascending - ascending[:, -1:]).exp_()
        totals = weights.cumsum(1)
        optional = slice(None, -self._top_p.min_tokens_to_keep)
        weights[:, optional].masked_fill_(totals[:, optional] <= totals[:, -1:] * (1 - self._top_p.top_p), 0)
        torch._assert_async(totals[:, -1].amin() > 0, "The scores to sample from hold NaN or inf.")
        # What `multinomial` does, less its own checks, which take a GPU as long as the rest.
        noise = torch.empty_like(weights).exponential_()
        picks = weights.div_(noise.gather(1, tokens)).argmax(1, keepdim=True)
        return tokens.gather(1, picks)[:, 0], logits


def make_sampler(processor_list: LogitsProcessorList, config: GenerationConfig) -> Sampler:
    """The fastest sampler that chooses as transformers would with these processors."""
    processors = _unwrap(processor_list)
    before = list(processors)
    after: list[Processor] = []
    while before and type(before[-1]) in SCORE_ONLY_WARPERS:
        after.insert(0, before.pop())
    top_k: object = before.pop() if before else None
    if not config.do_sample:
        return Sampler(processors, config)
    if type(top_k) is not transformers.TopKLogitsWarper or top_k.filter_value != -torch.inf:
        last: object = processors[-1] if processors else None
        if type(last) is transformers.TopPLogitsWarper and last.filter_value == -torch.inf and not config.output_scores:
            return TopPSampler(processors[:-1], last, config)
        return Sampler(processors, config)
    if before and type(before[-1]) is transformers.TemperatureLogitsWarper:  # it keeps the order, so it can wait
        after.insert(0, before.pop())
    return TopKSampler(before, top_k.top_k, after, config)


def _unwrap(processors: LogitsProcessorList) -> list[Processor]:
    """The processors one by one, if that is safe. Calling their list reads every signature, which is slow."""
    takes_extra_arguments = any(len(inspect.signature(processor.__call__).parameters) > 2 for processor in processors)
    if takes_extra_arguments or type(processors) is not LogitsProcessorList:
        return [cast(Processor, processors)]
    return list(processors)


def _process(processors: Sequence[Processor], ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        scores = processor(ids, scores)
    return scores


def argmax(scores: Tensor) -> Tensor:
    """Each row's first best token. On the CPU, NumPy finds it many times sooner than torch."""
    if scores.device.type != "cpu" or scores.dtype != torch.float32:
        return scores.argmax(-1)
    return torch.from_numpy(scores.numpy(force=True).argmax(-1))


def shortlist(scores: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The best scores in order and their tokens: `top_k` of them, and more for those that tie with the last."""
    vocab_size = scores.shape[1]
    longest = min(top_k + MAX_TIES, vocab_size)
    if scores.device.type != "cpu":  # looking at a shorter list first would stall the queue
        return scores.topk(longest)
    best, tokens = scores.topk(min(top_k + USUAL_TIES, vocab_size))
    if not all(row[-1] < row[top_k - 1] for row in best.tolist()):
        tokens = _sort(-scores)[1][:, :longest]
    # `topk` leaves ties in an order that depends on the scores outside the list, which a screened head does not have.
    tokens = tokens.sort().values
    best, order = scores.gather(1, tokens).sort(descending=True, stable=True)
    return best, tokens.gather(1, order)


def _sort(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scores in ascending order, and their tokens. Ties are in the order of their ids."""
    if scores.device.type != "cpu" or scores.dtype != torch.float32:
        return scores.sort(stable=True)
    # NumPy's vectorized sort is ten times quicker than torch's, but not stable, so each key ends in its token.
    bits = scores.numpy().view(np.int32)
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (ordered_bits.astype(np.int64) << 32) | np.arange(scores.shape[1])
    tokens = torch.from_numpy(np.sort(keys) & 0xFFFFFFFF)
    return scores.gather(1, tokens), tokens
