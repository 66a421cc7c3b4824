"""Turns what users give as `calibration=` into one batch of model inputs."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.sources import Source
from qbackend.taps import POSITIONAL, Batch
from qbackend.weights import ceil_div

WINDOW = 512  # tokens in a sequence
FEWEST_TOKENS = 256
MOST_TOKENS = 2**18  # all go through a layer at once
MOST_FILE_BYTES = 2**24


def is_text_model(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def read_texts(path: Path) -> list[Any]:
    """A text file's content, or a JSONL file's texts and conversations."""
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise OptionError(f"{path} is larger than {MOST_FILE_BYTES >> 20} MiB. Give a sample of it.")
        content = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise OptionError(f"Cannot read {str(path)[:200]!r} as a UTF-8 text file: {first_line(error)}") from error
    if "\0" in content:
        raise OptionError(f"{path} is not UTF-8 text: it holds null bytes.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [content]
    records = []
    for number, line in enumerate(content.split("\n"), 1):
        try:
            records += [_text_of(json.loads(line))] if line.strip() else []
        except ValueError as error:
            raise OptionError(f"Line {number} of {path} is not a JSONL record of text: {first_line(error)}") from error
    return records


def _text_of(record: Any) -> str | list[Mapping[str, Any]]:
    if isinstance(record, Mapping):
        record = record.get("messages", record.get("text"))
    if isinstance(record, str) or _is_conversation(record):
        return record
    raise OptionError("a record must be a string, or have 'text', or have 'messages' with 'role' and 'content'")


def _is_conversation(item: Any) -> bool:
    is_list = isinstance(item, list) and len(item) > 0
    return is_list and all(isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in item)


def _token_runs(item: Any, source: Source) -> Iterator[Tensor]:
    if isinstance(item, Mapping) and "input_ids" in item:
        ids = torch.as_tensor(item["input_ids"])
        yield ids[torch.as_tensor(item.get("attention_mask", torch.ones_like(ids))).bool()]
    elif isinstance(item, Tensor) or (isinstance(item, list) and item and isinstance(item[0], int)):
        yield torch.as_tensor(item).flatten()
    elif text := _text_of(item):
        try:
            tokenizer = source.tokenizer
        except CheckpointError as error:
            raise OptionError(f"{error} Give token ids in place of text.") from error
        if not isinstance(text, str):
            has_template = getattr(tokenizer, "chat_template", None)
            plain = "\n".join(str(turn["content"]) for turn in text)
            text = tokenizer.apply_chat_template(text, tokenize=False) if has_template else plain
        yield torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)


def _items(data: Any) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike):
        return read_texts(Path(data).expanduser())
    if isinstance(data, Tensor | Mapping):
        return [data]
    if not isinstance(data, Iterable):
        raise OptionError(f"calibration must be 'auto', a file, texts or batches, not {type(data).__name__}.")
    return data


def token_windows(data: Any, source: Source) -> Tensor:
    """The data's tokens, laid end to end and cut into equal sequences, so that no padding is counted."""
    model: Any = source.skeleton
    runs, count = [], 0
    for run in (run for item in _items(data) for run in _token_runs(item, source)):
        runs.append(run.cpu())
        if (count := count + len(run)) > MOST_TOKENS:
            raise OptionError(f"The data has more than {MOST_TOKENS} tokens, the most that is taken. Give a sample.")
    if count < FEWEST_TOKENS:
        raise OptionError(f"The data has {count} tokens. Give at least {FEWEST_TOKENS}, and better several thousand.")
    tokens, vocabulary = torch.cat(runs), model.get_input_embeddings().weight.shape[0]
    if tokens.is_floating_point() or tokens.min() < 0 or tokens.max() >= vocabulary:
        raise OptionError(f"Token ids must be integers from 0 to {vocabulary - 1}.")
    sequences = ceil_div(count, longest_window(model))
    return tokens[: count // sequences * sequences].view(sequences, -1).long()


def longest_window(model: Any) -> int:
    return min(WINDOW, getattr(model.config.get_text_config(), "max_position_embeddings", None) or WINDOW)


def make_batch(data: Any, source: Source) -> Batch:
    if is_text_model(source.skeleton):
        return {"input_ids": token_windows(data, source)}
    batches = [{POSITIONAL: item} if isinstance(item, Tensor) else item for item in _items(data)]
    try:
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    except (LookupError, RuntimeError, TypeError) as error:
        raise OptionError(
            f"{source.name} does not read text. Calibrate it on tensors, or on dicts of tensors, of one shape: "
            f"{first_line(error)}"
        ) from error
