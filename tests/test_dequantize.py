"""`model.dequantize()` gives a dense transformers model with the same weights."""

from pathlib import Path

import pytest
import torch
from helpers import MODEL_ERROR, logits, relative_error, tiny_model, tokens

import qbackend

SAME = MODEL_ERROR[torch.float32]
GGUF_FILES = Path(__file__).parent / "gguf_files"


def assert_becomes_stock(model, folder):
    ids = tokens() % model.config.vocab_size
    expected = logits(model, ids)
    assert model.dequantize() is model
    assert not any(base.__module__.startswith("qbackend") for each in model.modules() for base in type(each).__mro__)
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not hasattr(model, "is_loaded_in_4bit")
    model.tie_weights()
    assert relative_error(logits(model, ids), expected) < SAME
    model.save_pretrained(folder)
    assert relative_error(logits(type(model).from_pretrained(folder), ids), expected) < SAME


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {"quantize_head": True}), ("gpt2", {}), ("qwen3moe", {"skip": "experts.1"})]
)
def test_the_dense_model_gives_the_same_logits_and_saves_as_one(kind, options, device, tmp_path):
    tiny_model(kind).bfloat16().save_pretrained(tmp_path / "source")
    model = qbackend.load(tmp_path / "source", "nf4", device, dtype="float32", check=False, **options)
    assert_becomes_stock(model, tmp_path / "dense")


@pytest.mark.parametrize("name", ["gemma3", "llama"])
def test_a_quantized_embedding_becomes_dense_and_keeps_its_tie(name, tmp_path):
    model = qbackend.load(GGUF_FILES / f"{name}.gguf", device="cpu", dtype="float32", check=False)
    assert type(model.get_input_embeddings()).__name__ == "QuantizedEmbedding"
    is_tied = model.config.tie_word_embeddings
    assert_becomes_stock(model, tmp_path)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == is_tied


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_an_adapter_can_be_merged_afterwards(kind):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(qbackend.load(tiny_model(kind), "nf4", "cpu", check=False), config).eval()
    expected = logits(model, tokens())
    with pytest.raises(qbackend.QBackendError, match=r"qbackend quantize .*--adapter.*dequantize\(\)"):
        model.merge_and_unload()
    model.dequantize()
    assert relative_error(logits(model.merge_and_unload(), tokens()), expected) < SAME


def test_a_dtype_is_given_to_every_parameter():
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu", check=False)
    with pytest.raises(qbackend.OptionError, match="floating-point"):
        model.dequantize(torch.int8)
    assert {parameter.dtype for parameter in model.dequantize(torch.bfloat16).parameters()} == {torch.bfloat16}
