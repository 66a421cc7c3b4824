"""Makes the real `generate()` call by which the engine checks qbackend's own generation loop."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from qbackend.checks.blocks import token_embedding
from qbackend.errors import ConsistencyError
from qbackend.nn.private_copy import private_copy
from qbackend.utils import compat

GENERATED_TOKENS = 3  # two replays, since a launch that escapes a recording still runs once while it is made


def bare_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A private copy whose outermost module is free of the hooks and overrides that come and go with calls."""
    clone = cast(PreTrainedModel, private_copy(model))
    clone._forward_hooks.clear()
    clone._forward_pre_hooks.clear()
    for name in ("forward", "generate", *compat.LOOP_METHODS):
        vars(clone).pop(name, None)
    return clone


def generate_probe(clone: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Make a real `generate()` call on a private copy, steered to end in `tokens`. Returns its last logits."""
    prompt = tokens[:, :-GENERATED_TOKENS]
    seen: list[Tensor] = []

    def follow_the_probe(ids: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores.clone())
        return torch.zeros_like(scores).scatter_(1, tokens[:, ids.shape[1], None], 1.0)

    # Not the model's own settings, which may ask for beams. An end token that never comes exercises the padding.
    vocab_size = len(token_embedding(clone))
    clone.generation_config = GenerationConfig(do_sample=False, eos_token_id=vocab_size, pad_token_id=0, use_cache=True)
    generate = cast(Callable[..., Tensor], clone.generate)
    output = generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=GENERATED_TOKENS,
        logits_processor=LogitsProcessorList([follow_the_probe]),
    )
    if not torch.equal(output, tokens):
        raise ConsistencyError("generate() does not return the tokens that were chosen.")
    return seen[-1]
