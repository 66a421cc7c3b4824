"""The sample GGUF files, and a way to write altered copies."""

from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from helpers import logits, relative_error
from safetensors.torch import load_file

import qbackend

SAMPLES = Path(__file__).parent / "gguf_files"
NEWER_TYPES = {"ministral3": "ministral3", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}


@cache
def expected():
    return load_file(SAMPLES / "expected.safetensors")


def sample(name):
    if NEWER_TYPES.get(name, "llama") not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    return SAMPLES / f"{name}.gguf"


def load(path, quant=None, device="cpu", **options):
    return qbackend.load(path, quant, device, **{"dtype": torch.float32, "check": False, **options})


def error_against_original(model, name, **inputs):
    return relative_error(logits(model, expected()["input_ids"], **inputs)[0, 7::8], expected()[f"{name}.logits"])


@cache
def contents(name):
    """A sample's settings, and each tensor's data and type, as the stock reader gives them."""
    reader = gguf.GGUFReader(sample(name))
    settings = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return settings, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def rewrite(name, path, settings=None, tensors=None):
    """Write a sample with some settings and tensors replaced. None removes one."""
    old_settings, old_tensors = contents(name)
    settings = old_settings | (settings or {})
    writer = gguf.GGUFWriter(path, settings.pop("general.architecture"))
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in (old_tensors | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(key, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
