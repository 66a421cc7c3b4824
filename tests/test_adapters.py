"""LoRA adapters run inside the fused step, and give what PEFT gives on the stock model."""

import pytest
import torch
from helpers import MODEL_ERROR, calls, dequantized_model, logits, relative_error, tiny_model, tokens

import qbackend

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::qbackend.SlowPathWarning")
SCORED = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "max_new_tokens": 8}


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 2, **settings})


def adapt(model, config, name="default"):
    """With the same weights on any device."""
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, name)
    generator = torch.Generator().manual_seed(len(name))
    for key, parameter in model.named_parameters():
        if f".{name}" in key:
            parameter.data += torch.randn(parameter.shape, generator=generator).to(parameter) / 16
    return model


def adapted_pair(config, device="cpu", kind="qwen2", **options):
    dtype = torch.float32 if str(device) == "cpu" else torch.float16
    model = qbackend.load(tiny_model(kind, hidden_size=128), "nf4", device, dtype=dtype, **options)
    stock = dequantized_model(tiny_model(kind, hidden_size=128), model)
    ours = adapt(model, config)
    stock = adapt(stock, config)
    state = {key: x.cpu() for key, x in ours.named_parameters() if ".default" in key}
    stock.load_state_dict(state, strict=False)
    return ours, stock


def assert_fused_and_right(ours, stock):
    before = calls(ours)
    result = ours.generate(input_ids=tokens().to(ours.device), **SCORED)
    assert calls(ours) == before | {"fused": before["fused"] + 1}
    expected = logits(stock, result.sequences[:, :-1])[:, -8:]
    assert relative_error(torch.stack(result.logits, dim=1), expected) < MODEL_ERROR[ours.dtype]
    return result.logits[0]


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on tied embeddings
@pytest.mark.parametrize(
    "settings",
    [
        {"r": 16},
        {"r": 3, "target_modules": ["k_proj", "up_proj"], "use_rslora": True},
        {"r": 4, "rank_pattern": {"v_proj": 70}, "alpha_pattern": {"o_proj": 5}, "lora_dropout": 0.3},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens", "down_proj", "input_layernorm"]},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_an_adapter_runs_in_the_fused_step(settings, device):
    ours, stock = (model.eval() for model in adapted_pair(lora(**settings), device))
    adapted = assert_fused_and_right(ours, stock)
    with ours.disable_adapter(), stock.disable_adapter():
        assert relative_error(assert_fused_and_right(ours, stock), adapted) > 0.05


@pytest.mark.parametrize("kind", ["gpt2", "phi3"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_fused_projections_take_adapters(kind):
    assert_fused_and_right(*adapted_pair(lora(), kind=kind))


def test_switching_scaling_and_training_take_effect_at_once():
    pair = adapted_pair(lora())
    for model in pair:
        adapt(model, lora(r=2, target_modules=["v_proj", "down_proj"], init_lora_weights=True), "other")
    pair[1].load_state_dict({key: x for key, x in pair[0].named_parameters() if ".other" in key}, strict=False)

    def train(model):
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                parameter.data.mul_(-2)

    edits = [
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        train,
        lambda model: model.base_model.model.model.layers[0].self_attn.v_proj.scale_layer(9.0),
        lambda model: model.set_adapter("default"),
    ]
    last = assert_fused_and_right(*pair)
    for edit in edits:
        for model in pair:
            edit(model)
        current = assert_fused_and_right(*pair)
        assert relative_error(current, last) > 0.01
        last = current


def test_a_hot_swap_takes_effect_at_once(tmp_path):
    from peft.utils import hotswap

    adapted_pair(lora(lora_alpha=9))[1].save_pretrained(tmp_path)
    pair = adapted_pair(lora())
    for model in pair:
        hotswap.prepare_model_for_compiled_hotswap(model.eval(), target_rank=8)
    before = assert_fused_and_right(*pair)
    for model in pair:
        hotswap.hotswap_adapter(model, str(tmp_path), "default")
    assert relative_error(assert_fused_and_right(*pair), before) > 0.05


def test_an_adapter_keeps_batch_invariance(device):
    ours, _ = adapted_pair(lora(target_modules=["q_proj", "up_proj", "down_proj"]), device, batch_invariant=True)
    ids = tokens(19, 40)
    assert torch.equal(logits(ours, ids[3:4]), logits(ours, ids)[3:4])
    assert calls(ours)["stock"] == 0


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"use_dora": True}, "DoRA|Dora"), ({"lora_bias": True, "init_lora_weights": True}, "no bias")],
)
def test_other_kinds_of_adapter_run_on_the_modules_and_say_so(settings, reason):
    ours, stock = adapted_pair(lora(target_modules=["q_proj"], **settings))
    with pytest.warns(qbackend.SlowPathWarning, match=reason):
        assert relative_error(logits(ours.eval(), tokens()), logits(stock, tokens())) < MODEL_ERROR[torch.float32]


def test_a_model_that_is_prepared_for_training_generates_on_the_fused_step():
    ours, stock = adapted_pair(lora())
    ours.gradient_checkpointing_enable()
    ours.enable_input_require_grads()
    assert_fused_and_right(ours.eval(), stock)
    with pytest.warns(qbackend.SlowPathWarning, match="hooks"):
        assert ours.requires_grad_(False)(tokens()).logits.requires_grad


def test_active_dropout_and_gradients_need_the_modules():
    ours, _ = adapted_pair(lora(lora_dropout=0.5))
    assert not torch.equal(logits(ours, tokens()), logits(ours, tokens()))
    assert ours.eval()(tokens()).logits.requires_grad
    assert calls(ours)["fused"] == 0
