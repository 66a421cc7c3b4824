"""PEFT's adapters on quantized experts, against the stock model with the same weights."""

import copy

import pytest
import torch
from helpers import dequantized_model, logits, relative_error, tokens
from safetensors.torch import save_file
from test_expert_stacks import load, stock_model
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.nn.expert_layout import layer_names, projections
from qbackend.nn.stack import QuantizedStack
from qbackend.utils import compat

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.skipif(not compat.IS_V5, reason="earlier releases hold most experts in a list")
ON_PARAMETERS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LAYERS = ["gate_proj", "up_proj", "down_proj"]


def assert_close(model, other):
    assert relative_error(logits(model, tokens()), logits(other, tokens())) < 1e-4


def adapted(model, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **settings)).eval()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3moe", {"target_modules": "all-linear"}),
        ("qwen3moe", {"target_modules": r".*\.(gate|up|down)_proj"}),
        ("gpt_oss", ON_PARAMETERS),
        ("llama4", ON_PARAMETERS),
    ],
)
def test_training_and_reloading_match_stock_without_dequantizing_a_stack(kind, settings, tmp_path, monkeypatch):
    base = load(stock_model(kind), "nf4")
    stock = adapted(dequantized_model(stock_model(kind), base), **settings)
    monkeypatch.delattr(QuantizedStack, "dequantize")
    ours = adapted(copy.deepcopy(base), **settings)
    for model in (ours, stock):
        model(tokens(), labels=tokens()).loss.backward()
        trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        assert sum(".experts." in name and bool(x.grad.any()) for name, x in trained.items()) == 8
        torch.optim.SGD(trained.values(), lr=0.1).step()
    assert_close(ours, stock)
    with ours.disable_adapter():
        assert_close(ours, base)

    for number, model in enumerate((ours, stock)):
        model.save_pretrained(tmp_path / str(number))
        assert_close(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / str(number)), stock)
    base.load_adapter(str(tmp_path / "1"))
    assert_close(base, stock)


def test_two_adapters_at_once_and_a_refused_merge():
    base = load(stock_model("gpt_oss"), "fp8")
    pair = [adapted(model, **ON_PARAMETERS) for model in (dequantized_model(stock_model("gpt_oss"), base), base)]
    for model in pair:
        torch.manual_seed(2)
        model.add_adapter("second", peft.LoraConfig(r=3, lora_alpha=1, init_lora_weights=False, **ON_PARAMETERS))
        model.base_model.set_adapter(["default", "second"])
    assert_close(*pair)
    with pytest.raises(qbackend.QBackendError, match="cannot be changed"):
        base.model.layers[0].mlp.experts.merge()


def test_a_trainable_copy_of_the_experts_is_dense():
    base = load(stock_model("qwen3moe"), "nf4")
    stock = dequantized_model(stock_model("qwen3moe"), base)
    pair = [adapted(model, target_modules=["q_proj"], modules_to_save=["experts"]) for model in (base, stock)]
    for model in pair:
        model(tokens(), labels=tokens()).loss.backward()
        torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.5).step()
    assert_close(*pair)


def save_adapter_on_single_experts(stock, folder, layers, **settings):
    """Write an adapter as the first release did, and merge it into `stock`."""
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=["o_proj", *layers], **settings).save_pretrained(folder)
    weights = {name: module.weight for name, module in stock.named_modules() if isinstance(module, torch.nn.Linear)}
    for projection in projections(stock).values():
        weights.update(zip(projection.expert_names(layer_names(stock)), projection.dense(), strict=True))
    tensors = {}
    for name, weight in weights.items():
        if name.endswith(("o_proj", *layers)):
            a, b = 0.1 * torch.randn(2, weight.shape[1]), 0.1 * torch.randn(len(weight), 2)
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            weight += b @ a * 3 / (2**0.5 if settings.get("use_rslora") else 2)
    save_file(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("name", "layers", "settings", "peft_refusal"),
    [
        ("Qwen2MoeForCausalLM", LAYERS, {"use_rslora": True}, None),
        ("Qwen3MoeForCausalLM", LAYERS[:2], {}, None),
        ("GraniteMoeForCausalLM", LAYERS, {"lora_dropout": 0.1}, None),  # PEFT converts nothing
        ("Lfm2MoeForCausalLM", ["w1", "w2", "w3"], {}, None),  # PEFT converts the tensors and not the config
        ("Qwen3MoeForCausalLM", LAYERS, {"lora_dropout": 0.1}, "lora_dropout"),
        ("Qwen3MoeForCausalLM", ["experts.1.down_proj"], {}, "load_adapter"),
    ],
)
def test_an_adapter_on_single_experts_has_its_full_effect(name, layers, settings, peft_refusal, tmp_path):
    dense = tiny_stock_model(name)
    base = load(copy.deepcopy(dense), "nf4", check=False)
    merged = dequantized_model(dense, base)
    save_adapter_on_single_experts(merged, tmp_path, layers, **settings)

    model = copy.deepcopy(base)
    model.load_adapter(str(tmp_path))
    assert_close(model, merged)
    if peft_refusal:
        with pytest.raises((ValueError, qbackend.CheckpointError), match=peft_refusal):
            peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    else:
        model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
        assert_close(model, merged)
    model.save_pretrained(tmp_path / "again")
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "again"), merged)
