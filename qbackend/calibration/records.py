"""Finds the text or the conversation in a record of a data set, in the layouts that people keep them in."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from qbackend.errors import OptionError
from qbackend.utils.text import Conversation, content_text

Text = str | Conversation

WHOLE_COLUMNS = ("messages", "conversations", "conversation", "text")
# The columns of a question and of its answer. Alpaca also has "input", which follows its instruction.
PAIRS = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"), ("question", "answer"))
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def text_of(record: object, column: str | None = None) -> Text:
    """The record's text, which may be empty. With a `column`, it is what that one holds."""
    if not isinstance(record, Mapping):
        return _as_text(record)
    if column is not None:
        if column not in record:
            raise OptionError(f"there is no column {column!r}, only {_names(record)}")
        return _as_text(record[column])
    by_name = {str(name).strip().lower(): value for name, value in record.items()}
    # In a table of mixed layouts, each row has None in the others' columns.
    texts = [_as_text(by_name[name]) for name in WHOLE_COLUMNS if name in by_name]
    texts += [_exchange(by_name, *pair) for pair in PAIRS if by_name.keys() >= set(pair)]
    if not texts and record:
        raise OptionError(
            f"no column of {_names(record)} is known to hold text, as 'text' and 'messages' are. "
            "Name one with --column, or with qbackend.DataFile(path, column=...)"
        )
    return next((text for text in texts if not is_empty(text)), "")


def is_empty(text: Text) -> bool:
    if isinstance(text, str):
        return not text.strip()
    return not any(content_text(turn["content"]).strip() or turn.get("tool_calls") for turn in text)


def _names(record: Mapping[Any, Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in list(record)[:20])


def _as_text(value: object) -> Text:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
        return [_as_turn(turn) for turn in value]
    raise OptionError(f"a record's text must be a string or a list of messages, not {type(value).__name__}")


def _as_turn(given: Mapping[str, Any]) -> dict[str, Any]:
    """A message as chat templates take it. They test for a key, so one that a table filled with None is dropped."""
    turn = {name: value for name, value in given.items() if value is not None}
    if isinstance(speaker := turn.get("from"), str):
        return {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
    if "role" not in turn:
        raise OptionError(f"a message must have 'role' and 'content', or 'from' and 'value', not {_names(given)}")
    if isinstance(turn.get("tool_calls"), list):
        turn["tool_calls"] = [_with_parsed_arguments(call) for call in turn["tool_calls"]]
    return {"content": None} | turn


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's format has a call's arguments as JSON text, and chat templates want them as an object."""
    with suppress(LookupError, TypeError, ValueError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call


def _exchange(record: Mapping[str, object], question_name: str, answer_name: str) -> Text:
    question = _as_text(record[question_name])
    answer = _as_text(record[answer_name])
    if isinstance(question, str) and question_name == "instruction":
        question = "\n\n".join(filter(None, [question, content_text(record.get("input"))]))
    if isinstance(question, str) and isinstance(answer, str) and question_name == "prompt":
        return question + answer  # as TRL has it: plain strings are a text and its continuation
    return [*_as_turns("user", question), *_as_turns("assistant", answer)]


def _as_turns(role: str, text: Text) -> Conversation:
    return [{"role": role, "content": text}] if isinstance(text, str) else text
