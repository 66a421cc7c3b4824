"""Tiny models that can chat."""

import tokenizers
import transformers
from helpers import tiny_model

TEMPLATE = "{% for turn in messages %}<{{ turn.role[0] }}>{{ turn.content }}{% endfor %}<a>"


def ascii_tokenizer(template=TEMPLATE):
    """One token for each character, so that any answer reads back as the same tokens."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, merges=[]))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def endless(model):
    """The model, which now never ends an answer by itself."""
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


def save_chat_model(folder, **changes):
    endless(tiny_model("llama", vocab_size=128, initializer_range=0.2, **changes)).save_pretrained(folder)
    ascii_tokenizer().save_pretrained(folder)
    return folder
