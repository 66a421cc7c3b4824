"""Turns what users give as `calibration=` into one batch of model inputs."""

import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.calibration.files import DataFile, read_file
from qbackend.calibration.records import Text, is_empty, text_of
from qbackend.checkpoints.source import Source
from qbackend.core.weights import ceil_div
from qbackend.errors import CheckpointError, OptionError, first_line
from qbackend.nn.inputs import POSITIONAL, Batch, is_text_model
from qbackend.utils.text import content_text, render_chat, require_unicode

File = str | os.PathLike[str] | DataFile
# A file, a tensor, a mapping of tensors, or any number of texts, conversations, records, token ids or batches.
CalibrationData = File | Tensor | Iterable[Any]

MAX_SEQ_LEN = 512
FEWEST_TOKENS = 256
MOST_TOKENS = 2**18  # all go through a layer at once
SAMPLED_TOKENS = 2**16  # of a file that has more than `MOST_TOKENS`
SAMPLED_CHARACTERS = 4096  # a long text is sampled in pieces of this size
MOST_TOKENS_OF_ONE = 2048  # that a sample takes of one conversation
MOST_CHARACTERS_PER_TOKEN = 16  # on average, so a longer file is known to be too large without tokenizing it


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
    try:
        text = text_of(item)
    except OptionError as error:
        raise OptionError(f"A record of the data cannot be used: {error}.") from error
    return _flat([] if is_empty(text) else _tokenize(text, source))


def _tokenize(text: Text, source: Source) -> Sequence[int]:
    try:
        tokenizer = source.tokenizer
    except CheckpointError as error:
        raise OptionError(f"{error} Give token ids in place of text.") from error
    is_templated = not isinstance(text, str) and bool(getattr(tokenizer, "chat_template", None))
    if isinstance(text, str):
        rendered = text
    elif is_templated:
        rendered = render_chat(tokenizer, text)
    else:
        rendered = "\n".join(content_text(turn["content"]) for turn in text)
    require_unicode(rendered, "The data")
    has_bos = bool(tokenizer.bos_token) and rendered.startswith(tokenizer.bos_token)
    return tokenizer(rendered, add_special_tokens=not (is_templated or has_bos), verbose=False)["input_ids"]


def _items(data: CalibrationData) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike | DataFile):
        return []  # a file holds only text
    if isinstance(data, Tensor | Mapping):
        return [data]
    if not isinstance(data, Iterable):
        raise OptionError(f"calibration must be 'auto', a file, texts or batches, not {type(data).__name__}.")
    return data


def _take(pieces: Iterable[Tensor], most_tokens: int) -> tuple[list[Tensor], bool]:
    """The pieces up to the one that passes `most_tokens`, and whether one did."""
    taken = []
    count = 0
    for piece in pieces:
        taken.append(piece)
        count += len(piece)
        if count > most_tokens:
            return taken, True
    return taken, False


def _file_pieces(file: DataFile, source: Source) -> list[Tensor]:
    """All of a file's tokens, or a seeded sample if they are too many. The source's notes say what was left out."""
    texts, num_empty, is_whole = read_file(file)
    if num_empty:
        source.notes.append(f"{num_empty} of the records in {file} were empty, and skipped")
    if is_whole and sum(len(str(text)) for text in texts) <= MOST_CHARACTERS_PER_TOKEN * MOST_TOKENS:
        pieces, are_too_many = _take((_flat(_tokenize(text, source)) for text in texts), MOST_TOKENS)
        if not are_too_many:
            return pieces
    parts = list(_in_parts(texts))
    random.Random(0).shuffle(parts)
    pieces, _ = _take((_flat(_tokenize(part, source)[:MOST_TOKENS_OF_ONE]) for part in parts), SAMPLED_TOKENS)
    sample = torch.cat(pieces)[:SAMPLED_TOKENS] if pieces else _flat([])
    origin = str(file) if is_whole else f"the start of {file}"
    source.notes.append(f"{len(sample)} tokens were sampled from {origin}, since all of it would be too much")
    return [sample]


def _in_parts(texts: list[Text]) -> Iterator[Text]:
    for text in texts:
        if isinstance(text, str):
            yield from (text[start : start + SAMPLED_CHARACTERS] for start in range(0, len(text), SAMPLED_CHARACTERS))
        else:
            yield text


def token_sequences(data: CalibrationData, source: Source) -> Tensor:
    """The data's tokens, laid end to end and cut into equal sequences, so that no padding is counted."""
    model = cast(PreTrainedModel, source.skeleton)
    if isinstance(data, str | os.PathLike | DataFile):
        pieces = _file_pieces(data if isinstance(data, DataFile) else DataFile(data), source)
    else:
        pieces, are_too_many = _take((_tokens_of(item, source) for item in _items(data)), MOST_TOKENS)
        if are_too_many:
            raise OptionError(f"The data has more than {MOST_TOKENS} tokens, the most that is taken. Give a sample.")
    count = sum(map(len, pieces))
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
