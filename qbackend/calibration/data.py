"""Turns what users give as `calibration=` into one batch of model inputs."""

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.checkpoints.source import Source
from qbackend.core.weights import ceil_div
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.nn.inputs import POSITIONAL, Batch, is_text_model
from qbackend.utils.text import Conversation, content_text, render_chat, require_unicode

# A file's path, a tensor, a mapping of tensors, or any number of texts, conversations, token ids or batches.
CalibrationData = str | os.PathLike[str] | Tensor | Iterable[Any]

MAX_SEQ_LEN = 512
FEWEST_TOKENS = 256
MOST_TOKENS = 2**18  # all go through a layer at once
MOST_FILE_BYTES = 2**24


def _read_utf8(path: Path) -> str:
    try:
        # A pipe has no size to ask for.
        with path.open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise OptionError(f"Cannot read {str(path)[:200]!r} as a UTF-8 text file: {first_line(error)}") from error
    if len(data) > MOST_FILE_BYTES:
        raise OptionError(f"{path} is larger than {MOST_FILE_BYTES >> 20} MiB. Give a sample of it.")
    try:
        content = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise OptionError(f"Cannot read {str(path)!r} as a UTF-8 text file: {first_line(error)}") from error
    if "\0" in content:
        raise OptionError(f"{path} is not UTF-8 text: it holds null bytes.")
    return content


def read_texts(path: Path) -> list[str | Conversation]:
    """A text file's content, or a JSONL file's texts and conversations."""
    content = _read_utf8(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [content]
    records = []
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        try:
            records.append(_text_of(json.loads(line)))
        except (RecursionError, ValueError) as error:
            raise OptionError(f"Line {number} of {path} is not a JSONL record of text: {first_line(error)}") from error
    return records


def _text_of(record: object) -> str | Conversation:
    if isinstance(record, Mapping):
        record = record.get("messages", record.get("text"))
    if isinstance(record, str) or _is_conversation(record):
        return record
    raise OptionError("a record must be a string, or have 'text', or have 'messages' with 'role' and 'content'")


def _is_conversation(item: object) -> TypeGuard[Conversation]:
    if not isinstance(item, list) or not item:
        return False
    return all(isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in item)


def _is_ids(item: object) -> bool:
    """Whether this is an array, or a list that starts with a number at any depth."""
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return isinstance(item, int | float) or hasattr(item, "__array__")


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _flat(values: object) -> Tensor:
    """Token ids or a mask, with the rows laid end to end. The rows may differ in length."""
    if isinstance(values, list | tuple) and not values:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    if isinstance(values, list | tuple) and _is_row(values[0]):
        return torch.cat([_flat(row) for row in values])
    try:
        flat = torch.as_tensor(values, device="cpu").flatten()
    except (RuntimeError, TypeError, ValueError) as error:
        raise OptionError(f"Token ids and masks must be integers, or rows of them: {first_line(error)}") from error
    # Token files often hold uint16, with which torch can do little.
    return flat if flat.is_floating_point() else flat.long()


def _tokens_of(item: object, source: Source) -> Tensor:
    """One item's token ids, in one dimension and without padding."""
    if isinstance(item, Mapping) and "input_ids" in item:
        ids = _flat(item["input_ids"])
        if item.get("attention_mask") is None:
            return ids
        mask = _flat(item["attention_mask"])
        if len(mask) != len(ids):
            raise OptionError(f"The data has {len(ids)} input_ids, and an attention_mask for {len(mask)}.")
        return ids[mask.bool()]
    if _is_ids(item):
        return _flat(item)
    text = _text_of(item)
    return _flat(_tokenize(text, source) if text else [])


def _tokenize(text: str | Conversation, source: Source) -> Sequence[int]:
    try:
        tokenizer = source.tokenizer
    except CheckpointError as error:
        raise OptionError(f"{error} Give token ids in place of text.") from error
    if isinstance(text, str):
        rendered = text
    elif getattr(tokenizer, "chat_template", None):
        rendered = render_chat(tokenizer, text)
    else:
        rendered = "\n".join(content_text(turn["content"]) for turn in text)
    require_unicode(rendered, "The data")
    return tokenizer(rendered, verbose=False)["input_ids"]


def _items(data: CalibrationData) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike):
        return read_texts(Path(os.path.expanduser(data)))
    if isinstance(data, Tensor | Mapping):
        return [data]
    if not isinstance(data, Iterable):
        raise OptionError(f"calibration must be 'auto', a file, texts or batches, not {type(data).__name__}.")
    return data


def token_sequences(data: CalibrationData, source: Source) -> Tensor:
    """The data's tokens, laid end to end and cut into equal sequences, so that no padding is counted."""
    model = cast(PreTrainedModel, source.skeleton)
    pieces = []
    count = 0
    for item in _items(data):
        pieces.append(_tokens_of(item, source))
        count += len(pieces[-1])
        if count > MOST_TOKENS:
            raise OptionError(f"The data has more than {MOST_TOKENS} tokens, the most that is taken. Give a sample.")
    if count < FEWEST_TOKENS:
        raise OptionError(f"The data has {count} tokens. Give at least {FEWEST_TOKENS}, and better several thousand.")
    tokens = torch.cat(pieces)
    if tokens.is_floating_point() or tokens.min() < 0 or tokens.max() >= vocab_size(model):
        raise OptionError(
            f"Token ids must be integers from 0 to {vocab_size(model) - 1}, and the data's run from "
            f"{tokens.min().item()} to {tokens.max().item()}."
        )
    num_sequences = ceil_div(count, max_seq_len(model))
    seq_len = count // num_sequences
    return tokens[: num_sequences * seq_len].view(num_sequences, seq_len).long()


def max_seq_len(model: PreTrainedModel) -> int:
    """The longest sequence to calibrate this model on."""
    max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(MAX_SEQ_LEN, max_positions or MAX_SEQ_LEN)


def vocab_size(model: PreTrainedModel) -> int:
    """The number of tokens that the model's embedding has."""
    return cast(nn.Embedding, model.get_input_embeddings()).weight.shape[0]


def make_batch(data: CalibrationData, source: Source) -> Batch:
    """All of the data as one batch: token sequences for a text model, and otherwise the tensors concatenated."""
    if is_text_model(source.skeleton):
        return {"input_ids": token_sequences(data, source)}
    batches = [{POSITIONAL: item} if isinstance(item, Tensor) else item for item in _items(data)]
    try:
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    except (LookupError, RuntimeError, TypeError) as error:
        raise OptionError(
            f"{source.name} does not read text. Calibrate it on tensors, or on dicts of tensors, of one shape: "
            f"{first_line(error)}"
        ) from error
