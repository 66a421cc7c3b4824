"""A loaded model under PEFT's methods and helpers, against the stock model with the same weights."""

import pytest
import torch
from helpers import MODEL_ERROR, calls, dequantized_model, logits, relative_error, tiny_model, tokens

import qbackend

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::qbackend.SlowPathWarning")
SAME = MODEL_ERROR[torch.float32]


def load(dtype="float32", **options):
    return qbackend.load(tiny_model("qwen2"), "nf4", "cpu", dtype=dtype, **options)


def adapted_pair(config):
    model = load()
    pair = []
    for one in (model, dequantized_model(tiny_model("qwen2"), model)):
        torch.manual_seed(1)
        pair.append(peft.get_peft_model(one, config).eval())
    return pair


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig", "PromptEncoderConfig"])
def test_learned_prompts_shape_the_generated_text(method):
    ours, stock = adapted_pair(getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=4))
    inputs = {"input_ids": tokens(), "attention_mask": torch.ones_like(tokens()), "max_new_tokens": 8}
    text = ours.generate(**inputs)
    assert torch.equal(text, stock.generate(**inputs))
    before = calls(ours)["fused"]
    with ours.disable_adapter():
        assert not torch.equal(ours.base_model.generate(**inputs), text)
    assert calls(ours)["fused"] == before + 1


@pytest.mark.parametrize("saved", ["down_proj", "layers.1.mlp", "k_proj"])
def test_modules_to_save_trains_a_quantized_layer_and_reloads(saved, tmp_path):
    pair = adapted_pair(peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[saved]))
    before = logits(pair[0], tokens())
    for model in pair:
        model(tokens(), labels=tokens()).loss.backward()
        torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.5).step()
    expected = logits(pair[1], tokens())
    assert relative_error(before, expected) > 0.1
    assert relative_error(logits(pair[0], tokens()), expected) < 1e-4

    pair[0].save_pretrained(tmp_path)
    by_transformers = load()
    by_transformers.load_adapter(str(tmp_path))
    for reloaded in (peft.PeftModel.from_pretrained(load(), tmp_path), by_transformers):
        assert relative_error(logits(reloaded, tokens()), expected) < 1e-4


def test_a_second_adapter_that_cannot_train_its_layer_is_refused():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    model = peft.get_peft_model(load(), config)
    model.add_adapter("second", config)
    with pytest.raises(qbackend.OptionError, match=r"modules_to_save\.second is quantized.*skip="):
        model.train()(tokens())


def test_a_dense_weight_for_a_quantized_layer_is_not_dropped():
    with pytest.raises(RuntimeError, match="q_proj is quantized, and cannot take a dense weight"):
        load().load_state_dict(tiny_model("qwen2").state_dict(), strict=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_usual_qlora_recipe_checkpoints_and_gives_the_stock_gradients(dtype):
    model = load(dtype)
    twin = dequantized_model(tiny_model("qwen2"), model)
    model = peft.prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing
    gradients = []
    for one in (model, twin):
        torch.manual_seed(1)
        one = peft.get_peft_model(one, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()
        one(tokens(), labels=tokens()).loss.backward()
        gradients.append(torch.cat([x.grad.flatten() for x in one.parameters() if x.requires_grad]))
    assert relative_error(*gradients) < max(1e-4, MODEL_ERROR[getattr(torch, dtype)])


def test_quantized_weights_count_as_parameters():
    model, dense = load(), tiny_model("qwen2")
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == dense.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == 0


def test_tying_again_leaves_a_quantized_head_as_it_is():
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu", quantize_head=True)
    before = logits(model, tokens())
    model.tie_weights()
    assert torch.equal(logits(model, tokens()), before)
