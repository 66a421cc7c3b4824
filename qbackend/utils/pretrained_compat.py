"""What qbackend assumes of `from_pretrained` and the models that it makes, in transformers 4.55 and 5."""

from __future__ import annotations

import transformers


def set_attention(config: transformers.PretrainedConfig, name: str) -> None:
    """What `attn_implementation=` does to a config."""
    config._attn_implementation = name


def forget_tied_head(model: transformers.PreTrainedModel) -> None:
    """Keep the output head from being tied to the embedding again, now or when the model is saved and loaded."""
    for config in (model.config, model.config.get_text_config(decoder=True)):
        config.tie_word_embeddings = False
    if hasattr(model, "all_tied_weights_keys"):
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
