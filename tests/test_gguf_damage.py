"""A GGUF file that is cut, misaligned or false is refused with an error that names it."""

import random
import re
import shutil
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_helpers import SAMPLES, contents, load, rewrite, sample

from qbackend import CheckpointError
from qbackend.checkpoints.pretrained import open_source

DOWN = "blk.1.ffn_down.weight"


def assert_refused(path, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        load(path)
    assert path.name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"general.architecture": "falcon"}, "'falcon', which cannot be read. These can: gemma3"),
        ("llama", {"general.type": "adapter"}, "'adapter', which is not a model"),
        ("llama", {"llama.block_count": None}, "lacks the setting 'llama.block_count'"),
        ("llama", {"llama.block_count": 2**30}, "does not match the tensors"),
        ("llama", {"llama.block_count": 1}, r"'blk\.1\.\w+\.weight' .* has no place"),
        ("llama", {"llama.block_count": 3}, r"'blk\.2\.\w+\.weight' .* is missing"),
        ("llama", {"llama.block_count": "2"}, "must be a whole number"),
        ("llama", {"llama.attention.key_length": 2**30}, "more than any tensor's shape allows"),
        ("llama", {"llama.attention.head_count": 0}, "must be positive"),
        ("llama", {"llama.attention.head_count": [4, 4]}, "must be a whole number"),
        ("llama", {"llama.attention.head_count_kv": 1}, r"attn_k.* has shape \[32, 32\], and .* \[16, 32\]"),
        ("llama", {"llama.embedding_length": 64}, "'token_embd.weight' .* 64 columns"),
        ("llama", {"llama.rope.dimension_count": 8}, "must be 16"),
        ("llama", {"llama.rope.freq_base": float("nan")}, "must be a finite number"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, "must be 'none', 'linear' or 'yarn'"),
        ("llama", {"llama.rope.scaling.factor": 2.0}, "'rope_freqs.weight' .* cannot be combined"),
        ("llama", {"llama.attention.causal": False}, "must be True"),
        ("llama", {"llama.logit_scale": 2.0}, "'llama.logit_scale' = 2.0, which qbackend does not know"),
        ("llama", {"prism.hadamard.version": 1}, "does not know how to apply"),
        ("llama", {"tokenizer.ggml.eos_token_id": 384}, "outside the vocabulary"),
        ("qwen3moe", {"qwen3moe.expert_used_count": 5}, "num_experts_per_tok=5"),
        ("qwen35", {"qwen35.ssm.group_count": 4}, "does not suit 4 key heads"),
        ("qwen35", {"qwen35.attention.recurrent_layers": [True]}, "must cover 2 layers"),
    ],
    ids=lambda value: str(value)[:50] if isinstance(value, dict) else "",
)
def test_false_settings(name, settings, message, tmp_path):
    assert_refused(rewrite(name, tmp_path / "bad.gguf", settings), message)


@pytest.mark.parametrize(
    ("name", "tensor", "replacement", "message"),
    [
        ("llama", DOWN, None, "is missing"),
        ("llama", "token_embd.weight", None, "is missing"),
        ("llama", DOWN, (np.ones((32, 64), np.int8), Type.I8), "has the type I8, which cannot be read"),
        ("mixed", DOWN, (np.ones((256, 50), np.uint8), Type.IQ1_S), "has the type IQ1_S, which cannot be read"),
        ("llama", DOWN, (np.ones((64, 32), np.float32), Type.F32), "has shape"),
        ("llama", DOWN, (np.full((32, 68), 255, np.uint8), Type.Q8_0), "is damaged: a scale is NaN"),
        ("llama", "output_norm.weight", (np.full(32, np.inf, np.float32), Type.F32), "infinite values"),
        ("llama", "blk.0.ffn_down.scale", (np.ones(1, np.float32), Type.F32), "has no place"),
        ("llama", "rope_freqs.weight", (np.zeros(8, np.float32), Type.F32), "8 positive numbers"),
        ("llama-joined", "blk.0.attn_qkv.weight", (np.ones((96, 32), np.float32), Type.F32), "has shape"),
        ("qwen35", "blk.0.ssm_a", (np.ones(6, np.float32), Type.F32), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_tensors(name, tensor, replacement, message, tmp_path):
    path = rewrite(name, tmp_path / "bad.gguf", tensors={tensor: replacement})
    assert_refused(path, f"{re.escape(repr(tensor))} in .* {message}")


@pytest.mark.parametrize(
    ("anchor", "distance", "content", "message"),
    [
        ("GGUF", -4, b"GGML", "not a GGUF file"),
        ("GGUF", 0, struct.pack(">I", 3), "big-endian"),
        ("GGUF", 4, struct.pack("<Q", 2**60), "tensors, and the limit"),
        ("GGUF", 12, struct.pack("<Q", 2**60), "settings, and the limit"),
        ("tokenizer.ggml.scores", 8, struct.pack("<Q", 2**60), "items in a list"),
        ("tokenizer.ggml.tokens", 16, struct.pack("<Q", 2**60), "has no end"),
        (DOWN, 4, struct.pack("<QQ", 2**32, 2**32), f"'{DOWN}': its shape or its offset is impossible"),
        (DOWN, 4, struct.pack("<Q", 65), f"'{DOWN}'.* not a multiple"),
        (DOWN, 20, struct.pack("<I", 99), f"'{DOWN}': its type, number 99, is unknown"),
        (DOWN, 20, struct.pack("<I", Type.Q4_0), f"is misaligned.* '{DOWN}' ends"),
        (DOWN, 24, struct.pack("<Q", 33), f"'{DOWN}' .* is misaligned"),
        (DOWN, 24, struct.pack("<Q", 0), f"'{DOWN}' .* is misaligned"),
        (DOWN, 24, struct.pack("<Q", 2**64 - 32), f"'{DOWN}': its shape or its offset is impossible"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "",
)
def test_a_false_header(anchor, distance, content, message, tmp_path):
    """`content` is written `distance` bytes after the end of the first `anchor`."""
    data = bytearray(sample("llama").read_bytes())
    start = data.index(anchor.encode()) + len(anchor) + distance
    data[start : start + len(content)] = content
    (tmp_path / "bad.gguf").write_bytes(data)
    assert_refused(tmp_path / "bad.gguf", message)


def test_unfinished_downloads(tmp_path):
    data = sample("mixed").read_bytes()
    last = list(contents("mixed")[1])[-1]
    cases = {
        b"": "cut short",
        data[:3000]: "cut short",
        data[:-100]: f"cut short.* tensor '{last}'",
        data[:300_001].ljust(len(data), b"\0"): "a run of zeros",
        data + bytes(100): "belong to no tensor",
        b"version https://git-lfs.github.com/spec/v1": "Git LFS pointer",
    }
    for content, message in cases.items():
        (tmp_path / "bad.gguf").write_bytes(content)
        assert_refused(tmp_path / "bad.gguf", message)


def test_missing_and_misnamed_parts(tmp_path):
    first, second, third = (shutil.copy(path, tmp_path / path.name) for path in sorted(SAMPLES.glob("split-*")))
    assert_refused(shutil.copy(first, tmp_path / "whole.gguf"), "holds part 1 of 3")
    third.unlink()
    assert_refused(first, f"{third.name}', which is missing")
    shutil.copy(second, third)
    assert_refused(third, "holds part 2 of 3")


@pytest.mark.parametrize("name", ["llama-joined", "qwen35", "gemma3"])
def test_a_corrupted_header_is_refused_or_describes_the_same_tensors(name, tmp_path):
    def described(path):
        weights = open_source(path, {})._weights
        return {
            key: (weight.shape, weight.stored.type, weight.stored.data.flatten()[-8:].tolist())
            for key, weight in weights.items()
        }

    original = sample(name).read_bytes()
    reader = gguf.GGUFReader(sample(name))
    vocabulary = range(reader.fields["tokenizer.ggml.tokens"].offset + 64, reader.tensors[0].field.offset - 512)
    positions = [position for position in range(reader.data_offset) if position not in vocabulary]
    want = described(sample(name))
    rng = random.Random(0)
    num_refused = 0
    for trial in range(60):
        data = bytearray(original)
        data[rng.choice(positions)] ^= rng.choice([1, 2, 16, 128, 255])
        path = tmp_path / f"{trial}.gguf"
        path.write_bytes(data if trial % 10 else data[: rng.randrange(len(data) - 32)])
        try:
            assert described(path) == want
        except CheckpointError as error:
            assert path.name in str(error)
            num_refused += 1
    assert num_refused > 30
