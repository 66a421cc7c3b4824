"""Streams a model's answer to a prompt."""

import sys
from typing import Any

import transformers

from qbackend.errors import OptionError
from qbackend.tables import printable


class _Printer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text, keep="\n\t") if sys.stdout.isatty() else text, end="\n" * stream_end, flush=True)


def answer(model: Any, tokenizer: Any, prompt: str, max_new_tokens: int, temperature: float, stream: bool) -> list[int]:
    """The ids of the new tokens. A temperature of 0 is greedy."""
    if not hasattr(model, "generate") or model.main_input_name != "input_ids":
        raise OptionError(f"{type(model).__name__} does not generate text from text. Use qbackend.load from Python.")
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt", verbose=False)
    ids = inputs["input_ids"].to(model.device)
    start = 1 if model.config.is_encoder_decoder else ids.shape[1]
    room = (getattr(model.config, "max_position_embeddings", None) or sys.maxsize) - start
    if ids.numel() == 0 or room < 1:
        raise OptionError(f"The prompt has {ids.shape[1]} tokens, and this model takes from 1 to {room + start - 1}.")
    streamer = _Printer(tokenizer, skip_prompt=True, skip_special_tokens=True) if stream else None
    settings = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    output = model.generate(
        ids,
        attention_mask=ids.new_ones(ids.shape),
        max_new_tokens=min(max_new_tokens, room),
        streamer=streamer,
        **settings,
    )
    return output[0, start:].tolist()
