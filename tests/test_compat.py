"""What qbackend assumes of each private name of transformers. A release that breaks one fails here, by name."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from helpers import logits, relative_error, tiny_model, tokens

import qbackend
from qbackend.utils import compat

only_v5 = pytest.mark.skipif(not compat.IS_V5, reason="transformers 4.55 does not have it")


def test_no_other_module_names_what_compat_does():
    source = Path(compat.__file__).read_text()
    private = set(re.findall(r"(?<!self\.)(?<![\w])_[a-z]\w+", source)) - {"_parameters"}
    assert len(private) > 10
    for path in Path(qbackend.__file__).parent.rglob("*.py"):
        used = set(re.findall(r"(?<!self)[.\"](_[a-z]\w+)", path.read_text()))
        assert path.name.endswith("compat.py") or not used & private, path


def test_generate_hands_its_loop_the_known_arguments(monkeypatch):
    model, seen = tiny_model("llama"), {}
    monkeypatch.setattr(type(model), compat.SAMPLE_METHOD, lambda _, ids, **kwargs: seen.update(kwargs), raising=False)
    model.generate(tokens(), max_new_tokens=2, pad_token_id=7)
    assert seen.keys() >= {"logits_processor", "stopping_criteria", "generation_config"}
    assert compat.pad_token(seen["generation_config"]).item() == 7
    assert not compat.is_users_cache(seen[compat.CACHE])
    assert compat.has_own_loop(model)
    assert not compat.has_own_loop(tiny_model("qwen2"))


def test_the_loop_calls_no_method_that_is_not_known():
    source = inspect.getsource(getattr(transformers.GenerationMixin, compat.SAMPLE_METHOD))
    harmless = {"_has_unfinished_sequences", "_valid_auto_compile_criteria", "get_compiled_call"}
    harmless |= {"_get_initial_cache_position", "_prefill_chunking"}
    assert set(re.findall(r"self\.(\w+)\(", source)) <= {*compat.LOOP_METHODS, *harmless}


def test_a_users_cache_is_marked():
    cache = compat.new_cache(tiny_model("llama").config)
    compat.mark_users_cache(cache)
    assert compat.is_users_cache(cache)


def test_the_attention_setting_and_its_functions():
    config = tiny_model("llama").config
    assert compat.attention_name(config) == vars(config)[compat.ATTENTION_SETTING] == "sdpa"
    assert len(compat.attention_functions("sdpa")) == 2


def test_recording_outputs_changes_only_inert_settings_and_adds_only_idle_hooks():
    model = tiny_model("llama")
    before = [set(vars(module)) for module in model.modules()]
    model(tokens(), output_hidden_states=True)
    for module, names in zip(model.modules(), before, strict=True):
        assert vars(module).keys() - names <= {*compat.INERT_SETTINGS, "forward"}
        assert all(map(compat.is_output_recorder, module._forward_hooks.values()))


def test_a_dynamic_cache_shows_its_keys_and_values():
    model = tiny_model("llama")
    cache = model(tokens())[compat.CACHE]
    assert compat.has_plain_layers(cache)
    assert [x.shape for x in compat.cached_tensors(cache)] == [(2, 2, 16, 32)] * 4
    assert compat.cached_keys_and_values(cache, 1)[1] is compat.cached_tensors(cache)[3]
    assert compat.cached_tensors(compat.new_cache(model.config)) == []


def test_a_static_cache_writes_where_it_is_told_to():
    model = tiny_model("gemma2")
    assert compat.takes_static_cache(model)
    assert not compat.takes_static_cache(tiny_model("bert"))
    cache, entry = compat.static_cache(model, 1, 32), torch.ones(1, 2, 1, 32)
    compat.prefill_cache(cache, entry, entry, 0)
    slot = torch.tensor([20])
    compat.seek_static_cache(cache, slot)
    cache.update(entry, entry, 0, {"cache_position": slot})
    assert compat.cached_keys_and_values(cache, 0)[0][0, 0, :, 0].nonzero().flatten().tolist() == [0, 20]


@only_v5
def test_fused_experts_are_recognized_and_named():
    for kind, gate in (("mixtral", "w1"), ("qwen3moe", "gate_proj")):
        model = tiny_model(kind)
        assert compat.has_experts_interface(model.model.layers[0].mlp.experts)
        assert compat.has_plain_gating(model.model.layers[0].mlp.experts)
        assert compat.expert_layer_names(model)[0] == gate


@only_v5
def test_keys_are_renamed_in_both_directions():
    model = tiny_model("mixtral")
    on_disk = "model.layers.0.block_sparse_moe"
    conversions = compat.KeyConversions(model, None)
    assert conversions.renamed(f"{on_disk}.gate.weight") == "model.layers.0.mlp.gate.weight"
    assert conversions.rearranges(f"{on_disk}.experts.0.w1.weight")
    assert not conversions.rearranges(f"{on_disk}.gate.weight")
    router = "model.layers.0.mlp.gate"
    assert compat.names_on_disk(model, {router: (4, 128)}) == {router: f"{on_disk}.gate"}


@pytest.mark.skipif(compat.IS_V5, reason="it has conversion rules in its place")
def test_a_classs_own_key_mapping_is_followed():
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig())
    assert compat.KeyConversions(model, None).renamed("language_model.lm_head.weight") == "lm_head.weight"


def test_an_added_adapter_is_known_of():
    peft = pytest.importorskip("peft")
    model = tiny_model("llama")
    assert not compat.saves_adapter_alone(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert compat.saves_adapter_alone(model)


def test_the_plans_and_tables_of_a_class():
    model = tiny_model("llama")
    assert compat.tensor_parallel_plan(model)["lm_head"].startswith("colwise")
    assert compat.class_for_task("AutoModelForCausalLM", model.config) is transformers.LlamaForCausalLM
    assert compat.class_for_task("AutoModelForSeq2SeqLM", model.config) is None
    assert compat.float32_patterns(tiny_model("t5"), torch.float16) == ["wo"]
    assert hasattr(model, "_keep_in_fp32_modules_strict")


def test_an_absent_file_is_an_error_only_when_required(tmp_path):
    assert compat.cached_file(str(tmp_path), "absent.json", False, {}) is None
    with pytest.raises(OSError, match=r"absent\.json"):
        compat.cached_file(str(tmp_path), "absent.json", True, {})


def test_rwkv_can_be_kept_from_rescaling_its_weights():
    config = transformers.RwkvConfig(vocab_size=32, hidden_size=16, num_hidden_layers=2, rescale_every=1)
    for is_stopped in (False, True):
        model = transformers.RwkvModel(config).eval()
        weight = torch.nn.init.ones_(model.blocks[1].attention.output.weight)
        if is_stopped:
            compat.stop_rwkv_rescaling(model)
        model(torch.tensor([[1, 2]]))
        assert bool((weight == 1).all()) == is_stopped


@only_v5
def test_a_recurrent_state_comes_back_as_it_was_stored():
    config = transformers.Qwen3_5TextConfig(num_hidden_layers=1, layer_types=["linear_attention"])
    cache = compat.new_cache(config)
    assert compat.has_places_for_recurrent_states(cache)
    conv = torch.randn(2, 8, 3)
    recurrent = torch.randn(2, 4, 5, 5)
    compat.store_recurrent_state(cache, 0, conv, recurrent, new_tokens=9)
    stored_conv, stored_recurrent = compat.cached_recurrent_state(cache, 0)
    assert torch.equal(stored_conv[:, :, 1:], conv)
    assert torch.equal(stored_recurrent, recurrent)


@only_v5
@torch.no_grad()
def test_the_stock_prefill_fills_the_cache_that_it_is_given():
    model = tiny_model("llama")
    cache = compat.new_cache(model.config)
    arguments = {compat.CACHE: cache, "use_cache": True}
    last_logits = compat.prefill(model, tokens(), model.generation_config, arguments)
    assert cache.get_seq_length() == tokens().shape[1]
    torch.testing.assert_close(last_logits, model(tokens()).logits[:, -1])


def test_rotary_settings_that_transformers_5_wrote_hold_in_every_version(tmp_path):
    scaling = {"rope_type": "linear", "factor": 4.0}
    dense = tiny_model("llama", rope_theta=50.0, rope_scaling=dict(scaling))
    dense.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config = {name: value for name, value in config.items() if not name.startswith("rope_")}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": scaling | {"rope_theta": 50.0}}))
    model = qbackend.load(tmp_path, device="cpu", dtype="float32")
    assert relative_error(logits(model, tokens(1, 40)), logits(dense, tokens(1, 40))) < 2e-5

    if not compat.IS_V5:
        by_layer = {"full_attention": {"rope_theta": 50.0}}
        (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": by_layer}))
        with pytest.raises(qbackend.CheckpointError, match="written by transformers 5"):
            qbackend.load(tmp_path, device="cpu")
