"""The tokenizer in a GGUF file, and the tokens that end its model's answers."""

import json
from types import ModuleType
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors

from qbackend.checkpoints.gguf.file import Metadata
from qbackend.errors import CheckpointError, first_line
from qbackend.utils import compat
from qbackend.utils.gguf_compat import tokenizer_converter

PREFIX = "tokenizer.ggml."
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token, where a chat model has several. llama.cpp knows the others by their text, too.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>")

# What transformers does not know of the pre-tokenizers, by their names in a file.
PLAIN = ("gpt-2",)
SPLIT_DIGITS = ("smollm", "starcoder", "refact")
COMPOSE_ACCENTS = ("qwen2", "qwen35")
WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")  # they also begin with BOS


def token_ids(metadata: Metadata, vocab_size: int) -> dict[str, Any]:
    """A config's ids of the tokens that begin, pad and end a sequence."""
    end_ids = [_token_id(metadata, name, vocab_size) for name in ("eos", "eot", "eom")]
    tokens = (metadata.get_list(f"{PREFIX}tokens", str) or [])[:vocab_size]
    end_ids += [tokens.index(token) for token in END_TOKENS if token in tokens]
    return {
        "bos_token_id": _token_id(metadata, "bos", vocab_size),
        "pad_token_id": _token_id(metadata, "padding", vocab_size),
        "eos_token_id": [token_id for token_id in dict.fromkeys(end_ids) if token_id is not None] or None,
    }


def _token_id(metadata: Metadata, name: str, vocab_size: int) -> int | None:
    key = f"{PREFIX}{name}_token_id"
    token_id = metadata.get(key, int)
    if token_id is not None and not 0 <= token_id < vocab_size:
        raise metadata.fault(key, f"is outside the vocabulary of {vocab_size} tokens")
    return token_id


def read_tokenizer(metadata: Metadata, architecture: str) -> transformers.PreTrainedTokenizerBase:
    """The file's tokenizer, with its special tokens and chat templates."""
    converter = tokenizer_converter()
    if converter is None:
        raise CheckpointError(
            f"transformers {compat.VERSION} misreads the tokenizers of GGUF files. Upgrade it, or load the tokenizer "
            f"of the model that {metadata.filename} was converted from."
        )
    tokens = metadata.get_list(f"{PREFIX}tokens", str)
    if not tokens:
        raise CheckpointError(f"{metadata.filename} has no tokenizer.")
    ids = {role: _token_id(metadata, name, len(tokens)) for role, name in SPECIAL_TOKENS.items()}
    special_tokens = {role: tokens[token_id] for role, token_id in ids.items() if token_id is not None}

    kind = metadata.require(f"{PREFIX}model", str)
    if kind == "gpt2":
        backend = _byte_level(converter, metadata, architecture, tokens)
    elif kind == "llama":
        backend = _sentencepiece(converter, metadata, architecture, tokens)
    else:
        raise metadata.fault(f"{PREFIX}model", "is a kind of tokenizer that cannot be read")
    usually_begins = kind == "llama" or metadata.get(f"{PREFIX}pre", str) in WHOLE_WORDS_FIRST
    adds_bos = metadata.get(f"{PREFIX}add_bos_token", bool)
    backend.post_processor = _framing(
        bos_id=ids["bos_token"] if adds_bos or (adds_bos is None and usually_begins) else None,
        eos_id=ids["eos_token"] if metadata.get(f"{PREFIX}add_eos_token", bool) else None,
        tokens=tokens,
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_templates(metadata),
        clean_up_tokenization_spaces=False,
        **special_tokens,
    )


def _convert(
    converter: ModuleType, metadata: Metadata, architecture: str, tokens: list[str], **description: object
) -> Tokenizer:
    types = metadata.get_list(f"{PREFIX}token_type", int) or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise metadata.fault(f"{PREFIX}token_type", f"must cover {len(tokens)} tokens")
    try:
        backend, _ = converter.convert_gguf_tokenizer(
            architecture, {"tokens": tokens, "token_type": types, **description}
        )
    except Exception as error:  # the tokenizers library raises plain ones
        raise CheckpointError(f"The tokenizer in {metadata.filename} is damaged: {first_line(error)}") from error
    if max(backend.get_added_tokens_decoder(), default=0) < len(tokens):
        return backend
    # transformers has added its class's own special tokens, for which the model has no embedding.
    content = json.loads(backend.to_str())
    content["added_tokens"] = [token for token in content["added_tokens"] if token["id"] < len(tokens)]
    return Tokenizer.from_str(json.dumps(content))


def _byte_level(converter: ModuleType, metadata: Metadata, architecture: str, tokens: list[str]) -> Tokenizer:
    name = metadata.require(f"{PREFIX}pre", str)
    if name not in (*converter.GGUF_PRE_TOKENIZER_SPLITS, *PLAIN, *SPLIT_DIGITS):
        raise metadata.fault(f"{PREFIX}pre", "splits text in an unknown way. Load the original model's tokenizer")
    merges = metadata.get_list(f"{PREFIX}merges", str)
    if merges is None:
        raise metadata.missing(f"{PREFIX}merges")
    backend = _convert(
        converter, metadata, architecture, tokens, tokenizer_type="gpt2", pre_tokenizer_type=name, merges=merges
    )
    if name in SPLIT_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if name in COMPOSE_ACCENTS:
        backend.normalizer = normalizers.NFC()
    backend.model.ignore_merges = name in WHOLE_WORDS_FIRST
    return backend


def _sentencepiece(converter: ModuleType, metadata: Metadata, architecture: str, tokens: list[str]) -> Tokenizer:
    scores = metadata.get_list(f"{PREFIX}scores", float)
    if scores is None or len(scores) != len(tokens):
        raise CheckpointError(f"{metadata.filename} lacks a score for each of its tokens.")
    backend = _convert(converter, metadata, architecture, tokens, tokenizer_type="llama", scores=scores)
    has_prefix = isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace)
    if has_prefix and metadata.get(f"{PREFIX}add_space_prefix", bool) is False:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def _framing(bos_id: int | None, eos_id: int | None, tokens: list[str]) -> processors.PostProcessor:
    """What puts these tokens around each text."""
    ids = {name: token_id for name, token_id in {"bos": bos_id, "eos": eos_id}.items() if token_id is not None}
    before = ["bos"] if "bos" in ids else []
    after = ["eos"] if "eos" in ids else []
    single = [*before, "$A", *after]
    return processors.TemplateProcessing(
        single=single,
        pair=[*single, *before, "$B:1", *after],
        special_tokens=[{"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in ids.items()],
    )


def _chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    default = metadata.get("tokenizer.chat_template", str)
    names = metadata.get_list("tokenizer.chat_templates", str) or []
    named = {name: metadata.require(f"tokenizer.chat_template.{name}", str) for name in names}
    if not named:
        return default
    return named if default is None else named | {"default": default}
