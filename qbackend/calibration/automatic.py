"""Calibration text that needs no download."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from qbackend.calibration.data import max_seq_len, token_sequences, vocab_size
from qbackend.checkpoints.source import Source
from qbackend.errors import OptionError
from qbackend.utils.progress import working

NUM_SEQUENCES = 32
SEQ_LEN = 256
SEED = 0
BUILT_IN_TEXT = "Python's reference manual"
WORDS_PER_TOPIC = 80  # of that manual


def writes_text(model: nn.Module) -> bool:
    """Whether this is a causal language model that can generate."""
    if not hasattr(model, "generate"):
        return False
    model = cast(PreTrainedModel, model)
    return not model.config.is_encoder_decoder and model.can_generate()


def sample_from_model(model: PreTrainedModel) -> Tensor:
    """Sequences drawn from a causal model's own distribution, each from a random first token.

    They are then joined in pairs where the model allows, since a model with learned positions is quantized worse
    for the positions that calibration never saw.
    """
    generator = torch.Generator().manual_seed(SEED)
    seq_len = min(SEQ_LEN, max_seq_len(model))
    first_tokens = torch.randint(vocab_size(model), (NUM_SEQUENCES, 1), generator=generator, device="cpu")
    first_tokens = first_tokens.to(model.device)
    # Each token is picked by one of these, within greedy search, which leaves the user's random state alone.
    uniforms = torch.rand(seq_len, NUM_SEQUENCES, 1, generator=generator, dtype=torch.float32, device="cpu")
    uniforms = uniforms.to(model.device)

    with working("Sampling calibration text", seq_len - 1) as advance:

        def pick(ids: Tensor, scores: Tensor) -> Tensor:
            advance()
            cumulative = scores.softmax(-1).cumsum(-1)
            threshold = uniforms[ids.shape[1]] * cumulative[:, -1:]
            return (cumulative >= threshold).float()  # the first 1 wins the argmax

        generate = cast(Callable[..., Tensor], model.generate)
        # The model's own settings have penalties and stop tokens, which would bend the sample.
        original_config = model.generation_config
        model.generation_config = GenerationConfig(max_length=seq_len, do_sample=False)
        try:
            sample = generate(first_tokens, attention_mask=torch.ones_like(first_tokens), logits_processor=[pick])
        finally:
            model.generation_config = original_config
    joined_len = max_seq_len(model) // seq_len * seq_len
    return sample.cpu().view(-1, joined_len)


def built_in_text(source: Source) -> tuple[Tensor, str]:
    """Tokens for a model that cannot write, and what they are: the manual that comes with Python, else random ids."""
    from pydoc_data.topics import topics

    openings = [" ".join(topics[name].split()[:WORDS_PER_TOPIC]) for name in sorted(topics)]
    try:
        return token_sequences([" ".join(openings)], source), BUILT_IN_TEXT
    except OptionError:
        return _random_ids(cast(PreTrainedModel, source.skeleton)), "random ids, since there is no tokenizer"


def _random_ids(model: PreTrainedModel) -> Tensor:
    shape = (NUM_SEQUENCES, min(SEQ_LEN, max_seq_len(model)))
    return torch.randint(vocab_size(model), shape, generator=torch.Generator().manual_seed(SEED), device="cpu")
