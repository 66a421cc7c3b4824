"""What a request may ask for. Each refusal is an `OptionError`, which the client gets with status 400."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from qbackend.errors import OptionError
from qbackend.tools.prompts import require_usable_text
from qbackend.tools.sampling import RANGES, sampling_settings

Body = Mapping[str, Any]

# Fields that transformers ignores although they would change the answer, each with the values that would not.
IGNORED_FIELDS: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "functions": ([],),
    "logprobs": (False,),
    "n": (1,),
    "presence_penalty": (0,),
    "previous_response_id": (),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    "tool_choice": ("auto",),
    "top_logprobs": (0,),
}
# transformers would pass on any key of these two fields, and some keys name code, files or a template to run.
ALLOWED_KEYS = {
    "generation_config": (*RANGES, "max_new_tokens"),
    "chat_template_kwargs": ("enable_thinking", "reasoning_effort", "thinking"),
}
ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
MOST_STOP_STRINGS = 16
LONGEST_STOP_STRING = 256
TEXT_PARTS = ("text", "input_text", "output_text")
INLINE_DATA = re.compile(r"data:(image|audio|video)/[\w+-]+;base64,")


def check_fields(body: Body) -> None:
    """Refuse what would be ignored, and what would reach past the generation's settings."""
    for name, harmless in IGNORED_FIELDS.items():
        value = body.get(name)
        is_zero_logprobs = name == "logprobs" and value is not False and value == 0  # which asks for the chosen one's
        if value is not None and (value not in harmless or is_zero_logprobs):
            raise OptionError(f"This server does not support {name}={reprlib.repr(value)}.")
    for name, allowed in ALLOWED_KEYS.items():
        if unknown := _mapping(body, name).keys() - allowed:
            raise OptionError(f"{name} may set only {', '.join(allowed)}, and not {reprlib.repr(min(unknown))}.")
    if isinstance(body.get("prompt"), str):
        require_usable_text(body["prompt"])


def _mapping(body: Body, name: str) -> Mapping[str, Any]:
    value = body.get(name) or {}
    if isinstance(value, str):
        value = json.loads(value)
    if not isinstance(value, dict):
        raise OptionError(f"{name} must be a JSON object.")
    return value


def check_turns(given: Sequence[Body], converted: Sequence[Body], fetches_urls: bool) -> None:
    """Check a request's messages, and what transformers has made of them, before its processor opens any media."""
    media = [part for part in _parts(converted) if part["type"] != "text"]
    if len(media) < sum(part["type"] not in TEXT_PARTS for part in _parts(given)):
        raise OptionError("A message has a part, such as an image, that this model does not read.")
    for part in media:
        is_web_address = part["url"].startswith(("http://", "https://"))
        if is_web_address and not fetches_urls:
            raise OptionError("This server fetches no URLs. Send a data: URL, or start it with --fetch-urls.")
        if not is_web_address and not INLINE_DATA.match(part["url"]):
            raise OptionError("This server reads no files. Send the data as a URL such as data:image/png;base64,...")
    require_usable_text("".join(part["text"] for part in _parts(converted) if part["type"] == "text"))


def _parts(turns: Sequence[Body]) -> list[Body]:
    parts: list[Body] = []
    for turn in turns:
        content = turn.get("content") or []
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts


def checked_settings(body: Body, proposed: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `generate()`, from those that transformers has made of a request and the model's config.

    transformers would stay greedy at any temperature, unless the model's config samples.
    """
    settings = {name: value for name, value in proposed.items() if value is not None}
    requested = {**body, **_mapping(body, "generation_config")}
    samples = settings.pop("do_sample", False) or any(requested.get(name) is not None for name in ASK_FOR_SAMPLING)
    sampling = {name: settings.pop(name) for name in RANGES if name in settings}
    sampling["temperature"] = sampling.get("temperature", 1.0) if samples else 0.0

    if type(settings.get("max_new_tokens")) is not int or settings["max_new_tokens"] < 1:
        raise OptionError("The limit on new tokens must be a whole number from 1 up.")
    if body.get("logit_bias") and "sequence_bias" not in settings:
        raise OptionError("This server supports logit_bias only for chat completions.")
    if not body.get("logit_bias"):
        settings.pop("sequence_bias", None)
    else:
        settings["sequence_bias"] = {token: float(bias) for token, bias in settings["sequence_bias"].items()}
    if stop_strings := settings.pop("stop_strings", None):
        settings["stop_strings"] = _checked_stop_strings(stop_strings)
    return settings | sampling_settings(**sampling)


def _checked_stop_strings(given: Any) -> list[str]:
    """transformers builds a table of the vocabulary's size for each."""
    strings = given if isinstance(given, list) else [given]
    are_short = all(isinstance(string, str) and 0 < len(string) <= LONGEST_STOP_STRING for string in strings)
    if len(strings) > MOST_STOP_STRINGS or not are_short:
        raise OptionError(f"stop takes up to {MOST_STOP_STRINGS} strings of 1 to {LONGEST_STOP_STRING} characters.")
    return strings
