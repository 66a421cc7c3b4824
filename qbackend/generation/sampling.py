"""Chooses each next token, with the logits processors that `generate()` prepared."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

# These judge a token by its score alone, so they give the same answer on a shortlist.
ORDER_BLIND = (transformers.TopPLogitsWarper, transformers.MinPLogitsWarper, transformers.TemperatureLogitsWarper)
TIE_ROOM = 256  # top-k also keeps the tokens that tie with the k-th; the shortlist has room for so many
USUAL_TIES = 12


def _process(processors: Sequence[Any], ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        scores = processor(ids, scores)
    return scores


def _shortlist(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best scores and their tokens, with those that tie with the last."""
    if scores.device.type == "cpu" and count + USUAL_TIES <= scores.shape[1]:  # looking costs no wait there
        best, tokens = scores.topk(count + USUAL_TIES)
        if all(row[-1] < row[count - 1] for row in best.tolist()):
            return best, tokens
    return scores.topk(min(count + TIE_ROOM, scores.shape[1]))


def chooser(processors: Any, config: Any) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """A function from the text so far and its logits to the next tokens and the processed scores."""
    # transformers' list reads every signature on every call, which takes longer than most processors.
    is_plain = all(len(inspect.signature(processor.__call__).parameters) <= 2 for processor in processors)
    steps = list(processors) if is_plain and type(processors) is transformers.LogitsProcessorList else [processors]

    def choose(ids: Tensor, scores: Tensor, steps: list[Any] = steps) -> tuple[Tensor, Tensor]:
        scores = _process(steps, ids, scores)
        return torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1), scores

    cut = max((index for index, step in enumerate(steps) if type(step) not in ORDER_BLIND), default=None)
    if not config.do_sample or cut is None or type(steps[cut]) is not transformers.TopKLogitsWarper:
        return choose
    before, top_k, after = steps[:cut], steps[cut], steps[cut + 1 :]
    if top_k.filter_value != -torch.inf:
        return choose
    if before and type(before[-1]) is transformers.TemperatureLogitsWarper:  # it keeps the order, so it can wait
        after.insert(0, before.pop())

    def choose_from_shortlist(ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        # Sorting and sampling a whole vocabulary can cost as much as a small model's step.
        count = min(top_k.top_k, scores.shape[1])
        best, tokens = _shortlist(_process(before, ids, scores), count)
        picks, best = choose(ids, best.masked_fill_(best < best[:, count - 1 : count], -torch.inf), after)
        if config.output_scores:
            scores = torch.full_like(scores, -torch.inf).scatter_(1, tokens, best)
        return tokens.gather(1, picks[:, None])[:, 0], scores

    return choose_from_shortlist
