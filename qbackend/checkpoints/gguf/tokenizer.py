"""The tokenizer in a GGUF file, and the tokens that end its model's answers.

transformers' own conversion gives wrong ids for Llama 3 in releases up to 5.17, and for SmolLM in all. So the parts
are put together here, from the `tokenizers` library.
"""

from dataclasses import dataclass
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers.convert_slow_tokenizer import generate_merges

from qbackend.checkpoints.gguf.file import Metadata, Value
from qbackend.errors import CheckpointError, first_line

PREFIX = "tokenizer.ggml."
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token, where a chat model has several. llama.cpp knows the others by their text, too.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>")

SPACE = "▁"  # as SentencePiece spells it
LONGEST_PIECE = 512  # characters, which is the most that SentencePiece can be trained for


@dataclass(frozen=True)
class WordRules:
    """How a byte-level vocabulary cuts text into words. A file holds only a name for this."""

    pattern: str | None = None  # None is GPT-2's
    splits_digits: bool = False  # before the pattern applies
    composes_accents: bool = False
    prefers_whole_words: bool = False  # a word that is a token stays whole, whatever the merges would give
    adds_bos: bool = False  # if the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA_3 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])
_QWEN_2 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])
_QWEN_3_5 = "|".join([_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS])
_TEKKEN = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS]
)
WORD_RULES = {
    "gpt-2": WordRules(),
    **dict.fromkeys(["smollm", "starcoder", "refact"], WordRules(splits_digits=True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], WordRules(_LLAMA_3)),
    **dict.fromkeys(["llama3", "llama-v3", "llama-bpe"], WordRules(_LLAMA_3, prefers_whole_words=True, adds_bos=True)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], WordRules(_QWEN_2, composes_accents=True)),
    "qwen35": WordRules(_QWEN_3_5, composes_accents=True),
    **dict.fromkeys(["tekken", "pixtral"], WordRules(_TEKKEN, prefers_whole_words=True, adds_bos=True)),
}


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


def read_tokenizer(metadata: Metadata) -> transformers.PreTrainedTokenizerBase:
    """The file's tokenizer, with its special tokens and chat templates."""
    tokens = metadata.get_list(f"{PREFIX}tokens", str)
    if not tokens:
        raise CheckpointError(f"{metadata.filename} has no tokenizer.")
    ids = {role: _token_id(metadata, name, len(tokens)) for role, name in SPECIAL_TOKENS.items()}
    special_tokens = {role: tokens[token_id] for role, token_id in ids.items() if token_id is not None}

    kind = metadata.require(f"{PREFIX}model", str)
    if kind == "gpt2":
        rules = _word_rules(metadata)
        backend = _byte_level(metadata, tokens, rules)
        usually_adds_bos = rules.adds_bos
    elif kind == "llama":
        backend = _sentencepiece(metadata, tokens, special_tokens.get("unk_token"))
        usually_adds_bos = True
    else:
        raise metadata.fault(f"{PREFIX}model", "is a kind of tokenizer that cannot be read")
    backend.add_tokens(_whole_tokens(metadata, tokens))
    adds_bos = metadata.get(f"{PREFIX}add_bos_token", bool)
    backend.post_processor = _framing(
        bos_id=ids["bos_token"] if adds_bos or (adds_bos is None and usually_adds_bos) else None,
        eos_id=ids["eos_token"] if metadata.get(f"{PREFIX}add_eos_token", bool) else None,
        tokens=tokens,
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_templates(metadata),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **special_tokens,
    )


def _for_each_token(metadata: Metadata, name: str, kind: type[Value], tokens: list[str]) -> list[Value]:
    values = metadata.get_list(PREFIX + name, kind)
    if values is None:
        raise metadata.missing(PREFIX + name)
    if len(values) != len(tokens):
        raise metadata.fault(PREFIX + name, f"must cover {len(tokens)} tokens")
    return values


def _whole_tokens(metadata: Metadata, tokens: list[str]) -> list[AddedToken]:
    """The tokens that are found in a text before it is cut into words, such as `<|im_end|>` and `<think>`."""
    types = _for_each_token(metadata, "token_type", int, tokens)
    return [
        AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
        for token, kind in zip(tokens, types, strict=True)
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]


def _word_rules(metadata: Metadata) -> WordRules:
    name = metadata.require(f"{PREFIX}pre", str)
    if name not in WORD_RULES:
        raise metadata.fault(f"{PREFIX}pre", "splits text in an unknown way. Load the original model's tokenizer")
    return WORD_RULES[name]


def _byte_level(metadata: Metadata, tokens: list[str], rules: WordRules) -> Tokenizer:
    merges = metadata.get_list(f"{PREFIX}merges", str)
    if merges is None:
        raise metadata.missing(f"{PREFIX}merges")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    try:
        pairs: list[Any] = [tuple(merge.split(" ")) for merge in merges]
        backend = Tokenizer(BPE(vocabulary, pairs, ignore_merges=rules.prefers_whole_words))
    except Exception as error:  # the library raises plain ones
        raise CheckpointError(f"The merges in {metadata.filename} are damaged: {first_line(error)}") from error

    steps: list[pre_tokenizers.PreTokenizer] = []
    if rules.splits_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if rules.pattern:
        steps.append(pre_tokenizers.Split(Regex(rules.pattern), behavior="isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rules.pattern is None))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if rules.composes_accents:
        backend.normalizer = normalizers.NFC()
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: Metadata, tokens: list[str], unknown: str | None) -> Tokenizer:
    """The file holds no merges. SentencePiece joins the pair whose result has the highest score."""
    scores = _for_each_token(metadata, "scores", float, tokens)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    # Finding a token's pairs takes the square of its length.
    mergeable = {token: score for token, score in zip(tokens, scores, strict=True) if len(token) <= LONGEST_PIECE}
    merges = generate_merges(vocabulary, mergeable)
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = metadata.get(f"{PREFIX}add_space_prefix", bool) is not False
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first" if adds_space else "never", split=False)
    steps: list[decoders.Decoder] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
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
