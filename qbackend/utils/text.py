"""Turns prompts and conversations into text that a tokenizer can take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from transformers import PreTrainedTokenizerBase

from qbackend.errors import OptionError, first_line

Conversation = Sequence[Mapping[str, Any]]
MARKER = "what-the-user-wrote"  # a test message, to see whether a chat template passes text through


def require_unicode(text: str, subject: str) -> None:
    """Refuse lone surrogates, which come from bytes in another encoding or from half an emoji in JSON."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.end + 20]
        raise OptionError(f"{subject} is not valid UTF-8 text, near {near!a}.") from error


def content_text(content: object) -> str:
    """A turn's text. Its content may be a list of parts, of which images and sounds are left out."""
    if content is None:  # as in a call to a tool
        return ""
    if isinstance(content, Mapping):
        return content_text(content.get("text"))
    if isinstance(content, list | tuple):
        return "\n".join(filter(None, map(content_text, content)))
    return str(content)


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def render_chat(tokenizer: PreTrainedTokenizerBase, turns: Conversation, add_generation_prompt: bool = False) -> str:
    """A conversation as the tokenizer's chat template lays it out."""

    def render(texts: list[str], form: Callable[[str], object]) -> str:
        filled = [{**turn, "content": form(text)} for turn, text in zip(turns, texts, strict=True)]
        messages = cast("list[dict[str, str]]", filled)  # transformers' annotation leaves out lists of parts
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt))

    # Most templates take strings. Those of some vision models take only parts, and silently drop a string.
    failures = []
    for form in (str, _as_parts):
        try:
            if MARKER in render([MARKER] * len(turns), form):
                return render([content_text(turn["content"]) for turn in turns], form)
            failures.append("it leaves the messages' text out")
        except Exception as error:  # a template is a program, and can raise anything
            failures.append(first_line(error))
    raise OptionError(f"The model's chat template does not take this conversation: {failures[0]}")
