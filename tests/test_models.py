"""Tiny random models of each kind, against stock transformers holding the decoded weights."""

import copy

import pytest
import torch
from helpers import (
    DTYPES,
    FUSED,
    MODEL_ERROR,
    QUANTS,
    ROUTED,
    TINY,
    dequantized_model,
    logits,
    relative_error,
    tiny_model,
    tokens,
)
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.nn.tree import quantized_layers
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_agrees(kind, quant, device, dtype):
    dense = tiny_model(kind).to(dtype).float()  # so that the dense parts lose nothing to the compute dtype
    model = qbackend.load(copy.deepcopy(dense), quant, device, dtype=dtype, calibration=tokens(8, 64))
    facts = qbackend.report(model).to_dict()
    assert facts["check"]["passed"]
    assert {layer["kernel"] for layer in facts["layers"].values()} <= {"cpu-integer", "cpu-vector", "cuda-triton"}
    assert (
        relative_error(logits(model, tokens()), logits(dequantized_model(dense, model), tokens())) < MODEL_ERROR[dtype]
    )
    return facts


@pytest.mark.parametrize("kind", TINY)
def test_each_architecture_agrees_with_its_decoded_twin(kind, device):
    # In bfloat16 a router can pick another expert, which moves a token by far more than rounding.
    facts = assert_agrees(kind, "nf4", device, torch.float32 if kind in ROUTED else torch.bfloat16)
    assert set(facts["dense_layers"].values()) <= {"output head", "router"}
    assert any(".experts." in name for name in facts["layers"]) == (kind in ROUTED)
    is_fused_in_v5 = kind == "gemma2" or (kind in ROUTED and device.type == "cpu")
    is_fused = kind in (*FUSED, "gptneo") or (is_fused_in_v5 and compat.IS_V5)
    is_fused |= kind == "gpt2" and device.type == "cuda"  # the CPU's kernel refuses its width
    assert facts["fused_step"]["on"] == is_fused, facts["fused_step"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_each_format_and_dtype(kind, quant, dtype, device):
    assert_agrees(kind, quant, device, dtype)


@pytest.mark.parametrize("kind", TINY)
def test_a_folder_gives_the_same_model_as_the_module(kind, tmp_path):
    dense = tiny_model(kind)
    dense.save_pretrained(tmp_path, max_shard_size="100KB")
    from_folder, from_module = qbackend.load(tmp_path, "nf4", "cpu"), qbackend.load(dense, "nf4", "cpu")
    assert from_module is dense
    assert type(from_folder).__name__ == TINY[kind][0]
    assert quantized_layers(from_folder).keys() == quantized_layers(from_module).keys()
    assert torch.equal(logits(from_folder, tokens()), logits(from_module, tokens()))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_default_calibration_needs_no_data_and_repeats(kind, device):
    first, second = tiny_model(kind), tiny_model(kind)
    state = torch.get_rng_state()
    for model in (first, second):
        qbackend.load(model, "int8", device)
    assert torch.equal(torch.get_rng_state(), state)
    assert qbackend.report(first).to_dict()["calibration"]
    assert torch.equal(logits(first, tokens()), logits(second, tokens()))


@pytest.mark.skipif(not compat.IS_V5, reason="earlier releases configure it differently")
def test_the_report_says_when_experts_stay_dense():
    model = qbackend.load(tiny_stock_model("DbrxForCausalLM"), "nf4", "cpu")
    assert "stay dense" in qbackend.report(model).to_dict()["notes"][0]


def test_tied_weights_stay_tied_and_dense(device):
    model = qbackend.load(tiny_model("llama"), "nf4", device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert qbackend.report(model).to_dict()["dense_layers"] == {"lm_head": "output head"}


def test_moving_and_casting_keep_the_codes(device):
    model = qbackend.load(tiny_model("qwen2"), "fp8", "cpu")
    before, expected = copy.deepcopy(model.state_dict()), logits(model, tokens())
    model.to(device).half()
    assert relative_error(logits(model, tokens()), expected) < MODEL_ERROR[torch.float16]
    after = model.cpu().float().state_dict()
    packed = [key for key in before if key.endswith(("codes", "scales"))]
    assert len(packed) == 28
    assert all(torch.equal(before[key], after[key]) for key in packed)
