"""Calibration text that needs no download."""

from typing import Any

import torch
from torch import Tensor

from qbackend.calibration.data import max_seq_len, token_sequences
from qbackend.checkpoints.source import Source
from qbackend.errors import OptionError
from qbackend.utils.progress import working

SEQUENCES, LENGTH = 32, 256
SEED = 0
BUILT_IN_TEXT = "Python's reference manual"


def writes_text(model: Any) -> bool:
    return hasattr(model, "generate") and not model.config.is_encoder_decoder and model.can_generate()


def sample_from_model(model: Any) -> Tensor:
    """Sequences drawn from a causal model's own distribution, each from a random first token.

    They are then joined in pairs where the model allows, since a learned position that calibration never saw is
    served worse.
    """
    from transformers import GenerationConfig

    generator = torch.Generator().manual_seed(SEED)
    vocabulary, length = model.get_input_embeddings().weight.shape[0], min(LENGTH, max_seq_len(model))
    starts = torch.randint(vocabulary, (SEQUENCES, 1), generator=generator, device="cpu").to(model.device)
    # One uniform number a token picks from the cumulative distribution, and leaves the user's random state alone.
    draws = torch.rand(length, SEQUENCES, 1, generator=generator, dtype=torch.float32, device="cpu").to(model.device)

    with working("Sampling calibration text", length - 1) as advance:

        def pick(ids: Tensor, scores: Tensor) -> Tensor:
            advance()
            cumulative = scores.softmax(-1).cumsum(-1)
            return (cumulative >= draws[ids.shape[1]] * cumulative[:, -1:]).float()  # the first 1 wins the argmax

        # In place of the model's own, whose penalties and stop tokens would bend the sample.
        own, model.generation_config = model.generation_config, GenerationConfig(max_length=length, do_sample=False)
        try:
            sample = model.generate(starts, attention_mask=torch.ones_like(starts), logits_processor=[pick])
        finally:
            model.generation_config = own
    return sample.cpu().view(-1, max_seq_len(model) // length * length)


def built_in_text(source: Source) -> tuple[Tensor, str]:
    """For a model that cannot write: the reference manual that comes with Python, else random tokens."""
    from pydoc_data.topics import topics

    manual = " ".join(" ".join(topics[name].split()[:80]) for name in sorted(topics))
    try:
        return token_sequences([manual], source), BUILT_IN_TEXT
    except OptionError:
        model: Any = source.skeleton
        shape = SEQUENCES, min(LENGTH, max_seq_len(model))
        vocabulary, generator = model.get_input_embeddings().weight.shape[0], torch.Generator().manual_seed(SEED)
        return torch.randint(
            vocabulary, shape, generator=generator, device="cpu"
        ), "random ids, for want of a tokenizer"
