"""Checkpoints with unusual contents open as they do in transformers, and no option is dropped on the way."""

import copy
import json
import shutil
from dataclasses import dataclass

import pytest
import torch
import transformers
from helpers import MODEL_ERROR, dequantized_model, logits, relative_error, tiny_model, tokens
from safetensors.torch import load_file
from test_bad_input import edit_json, edit_tensors

import qbackend
from qbackend import CheckpointError, OptionError
from qbackend.checkpoints.pretrained import Checkpoint
from qbackend.nn.tree import quantized_layers
from qbackend.plugin import pack_fields
from qbackend.utils import compat

needs_version_5 = pytest.mark.skipif(not compat.IS_V5, reason="needs transformers 5")
ERROR = MODEL_ERROR[torch.float32]
TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def load(folder, quant=None, **options):
    return qbackend.load(folder, quant, "cpu", dtype="float32", **options)


def build(kind, auto="AutoModelForCausalLM", **settings):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    return getattr(transformers, auto).from_config(config).eval()


def tiny_llava():
    text = {**TEXT, "model_type": "llama"}
    vision = {**VISION, "model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
    return build("llava", "AutoModelForImageTextToText", text_config=text, vision_config=vision, image_token_index=255)


def notes(model):
    return " ".join(qbackend.report(model).to_dict()["notes"])


def assert_same_logits(first, second):
    assert torch.equal(logits(first, tokens()), logits(second, tokens()))


@pytest.fixture
def folder(tmp_path):
    tiny_model("mistral").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


# Adapters


def add_adapter(folder):
    peft = pytest.importorskip("peft")
    settings = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    peft.get_peft_model(tiny_model("mistral"), peft.LoraConfig(**settings)).save_pretrained(folder)
    return peft


def test_an_adapter_beside_the_weights_takes_effect(folder):
    plain = load(folder, "nf4")
    peft = add_adapter(folder)
    expected = peft.PeftModel.from_pretrained(dequantized_model(tiny_model("mistral"), plain), folder)
    assert relative_error(logits(plain, tokens()), logits(expected, tokens())) > 0.1
    assert relative_error(logits(load(folder, "nf4"), tokens()), logits(expected, tokens())) < ERROR
    assert_same_logits(load(folder, "nf4", adapter=False), plain)


@needs_version_5
@pytest.mark.parametrize(("change", "message"), [("drop", "lacks tensor.*lora_B"), ("add", "up_proj.*has no place")])
def test_an_adapter_that_does_not_fit_is_refused(folder, change, message):
    add_adapter(folder)
    key = "base_model.model.model.layers.0.mlp.down_proj.lora_B.weight"
    edits = {"drop": lambda t: t.pop(key), "add": lambda t: t.update({key.replace("down", "up"): t[key].clone()})}
    edit_tensors(folder, edits[change], "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        load(folder, "nf4")


def test_an_adapter_needs_peft_and_a_base_model(folder, monkeypatch):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    monkeypatch.setattr("qbackend.checkpoints.adapter.find_spec", lambda name: None)
    with pytest.raises(CheckpointError, match="pip install peft"):
        load(folder, "nf4")
    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"adapter without its base model\. Load 'some/base'"):
        load(folder, "nf4")


# Options


def test_none_is_a_value_for_a_config_field_and_unsets_an_option(folder):
    unset = dict.fromkeys(["revision", "token", "attn_implementation", "device_map", "skip", "context"])
    assert load(folder, "nf4", sliding_window=None, **unset).config.sliding_window is None
    assert load(tiny_model("mistral"), "nf4", **unset).config.sliding_window == 48
    with pytest.raises(OptionError, match="sliding_window"):
        load(tiny_model("mistral"), "nf4", sliding_window=None)


def test_the_attention_asked_for_replaces_one_that_is_not_installed(folder):
    edit_json(folder / "config.json", lambda config: config.update(attn_implementation="flash_attention_2"))
    assert load(folder, "nf4", attn_implementation="eager").config._attn_implementation == "eager"


def test_a_plugins_settings_are_held_to_their_annotations(folder, plugins):
    @dataclass(frozen=True)
    class Careless(qbackend.NF4):
        eager: bool = False
        name = "careless"

    plugins.quantizers["careless"] = Careless()
    with pytest.raises(OptionError, match="eager of quantizer 'careless' must be True or False, not 'false'"):
        load(folder, {"name": "careless", "eager": "false"})


def test_settings_that_a_quantized_checkpoint_overrules_are_noted(folder):
    load(folder, "nf4").save_pretrained(folder)
    assert "keeps its own blocks" not in notes(load(folder, "nf4"))
    assert "keeps its own blocks" in notes(load(folder, qbackend.NF4(128)))


def test_the_config_can_name_the_weights_file(folder):
    expected = load(folder, "nf4")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(transformers_weights="consolidated.safetensors"))
    model = load(folder, "nf4")
    assert_same_logits(model, expected)
    model.save_pretrained(folder)
    assert_same_logits(load(folder), expected)


# Hub models, laid out in a cache as a download leaves them

REPOSITORY = "someone/model"
OLD = "a" * 40
NEW = "b" * 40


class HubCache:
    def __init__(self, root):
        self.home = root / "models--someone--model"
        self.options = {"cache_dir": root, "local_files_only": True}

    def commit(self, sha, folder):
        (self.home / "refs").mkdir(parents=True, exist_ok=True)
        (self.home / "refs" / "main").write_text(sha)
        return shutil.copytree(folder, self.home / "snapshots" / sha)


@pytest.fixture
def hub(tmp_path):
    return HubCache(tmp_path / "cache")


@pytest.mark.parametrize("subfolder", ["", "a/b"])
def test_all_files_come_from_one_commit(hub, tmp_path, subfolder):
    root = tmp_path / "model"
    tiny_model("mistral").save_pretrained(root / subfolder, max_shard_size="200KB")
    hub.commit(OLD, root)
    source = Checkpoint(REPOSITORY, {**hub.options, "subfolder": subfolder})
    expected = load(root / subfolder, "nf4")
    tiny_model("mistral", initializer_range=0.1).save_pretrained(root / subfolder, max_shard_size="200KB")
    hub.commit(NEW, root)
    assert_same_logits(load(source, "nf4"), expected)


def test_weights_that_are_not_cached_are_not_called_missing(hub, folder):
    (hub.commit(OLD, folder) / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="are not cached"):
        load(REPOSITORY, "nf4", **hub.options)


def test_a_hub_adapter_for_another_base_is_not_guessed_at(hub, folder):
    expected = load(folder, "nf4")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    hub.commit(OLD, folder)
    with pytest.raises(CheckpointError, match="adapter=False if the weights have it merged"):
        load(REPOSITORY, "nf4", **hub.options)
    assert_same_logits(load(REPOSITORY, "nf4", adapter=False, **hub.options), expected)


def test_code_revision_pins_the_models_code(hub, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoModelForCausalLM": "pinned.Pinned"}
    edit_json(folder / "config.json", lambda config: config.update(architectures=["Pinned"], auto_map=classes))
    for sha in (OLD, NEW):
        code = f"import transformers\nclass Pinned(transformers.MistralForCausalLM):\n    commit = {sha!r}\n"
        (folder / "pinned.py").write_text(code)
        hub.commit(sha, folder)
    assert load(REPOSITORY, "nf4", trust_remote_code=True, code_revision=OLD, **hub.options).commit == OLD
    assert load(REPOSITORY, "nf4", trust_remote_code=True, **hub.options).commit == NEW


# Architectures

GEMMA_4 = {
    **TEXT,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "head_dim": 32,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 32,
}
GEMMA_4_SIZES = {
    "shared keys": {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "keys as values": {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0},
    "experts": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
}


def gemma_4_with_towers():
    vision = {**VISION, "num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
    audio = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 64}
    settings = {"text_config": GEMMA_4, "vision_config": vision, "audio_config": audio}
    return build("gemma4", "AutoModelForImageTextToText", **settings)


@pytest.mark.parametrize("size", [*GEMMA_4_SIZES, "towers"])
def test_gemma_4_loads_saves_and_reloads(size, tmp_path):
    dense = gemma_4_with_towers() if size == "towers" else build("gemma4_text", **GEMMA_4 | GEMMA_4_SIZES[size])
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", "nf4")
    assert relative_error(logits(model, tokens()), logits(dequantized_model(dense, model), tokens())) < ERROR
    model.save_pretrained(tmp_path / "nf4")
    assert_same_logits(load(tmp_path / "nf4"), model)


def test_the_planned_cache_follows_each_layer_of_the_text_model(tmp_path):
    dense = gemma_4_with_towers()
    dense.save_pretrained(tmp_path)
    planned = qbackend.plan(tmp_path, "nf4", "cpu", dtype="float32", context=7).to_dict()["devices"]["cpu"]
    layers = dense(tokens(1, 7), use_cache=True).past_key_values.layers
    assert planned["cache"] == sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


@pytest.mark.parametrize("quant", [None, "fp8"])
@pytest.mark.parametrize(
    "index",
    [pytest.param(2, id="after the last block"), pytest.param(46, id="named by the class", marks=needs_version_5)],
)
def test_a_multi_token_prediction_layer_is_passed_over(index, quant, tmp_path):
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    dense = build("glm4_moe", **TEXT, **routing, head_dim=32, num_nextn_predict_layers=1)
    (load(dense, quant) if quant else dense).save_pretrained(tmp_path)
    expected = load(tmp_path, "fp8")

    def add_layer(tensors):
        last = [key for key in tensors if ".layers.1." in key]
        tensors.update({key.replace(".layers.1.", f".layers.{index}."): tensors[key].clone() for key in last})

    edit_tensors(tmp_path, add_layer)
    model = load(tmp_path, "fp8")
    assert_same_logits(model, expected)
    assert "dequantized" not in notes(model)


@pytest.mark.parametrize("make", [lambda: tiny_model("mixtral"), tiny_llava], ids=["mixtral", "llava"])
def test_autogptqs_zero_biases_are_dropped_under_any_name(make, tmp_path):
    make().save_pretrained(tmp_path)
    expected = load(tmp_path, "int8", calibration=False)
    expected.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    widths = {key.replace(".scales", ".bias"): x.shape[1] for key, x in stored.items() if key.endswith(".scales")}
    added = {key: torch.zeros(width) for key, width in widths.items() if key not in stored}
    edit_tensors(tmp_path, lambda tensors: tensors.update(added))
    assert_same_logits(load(tmp_path), expected)
    edit_tensors(tmp_path, lambda tensors: tensors[min(added)].fill_(1))
    with pytest.raises(CheckpointError, match=f"'{min(added)}' in model.safetensors has no place"):
        load(tmp_path)


def test_compressed_tensors_targets_name_modules_in_memory(tmp_path):
    tiny_llava().save_pretrained(tmp_path)
    expected = load(tmp_path, "fp8", skip=["vision_tower", "multi_modal_projector"])
    expected.save_pretrained(tmp_path)

    def rename(tensors):
        for key in list(tensors):
            tensors[key.replace("model.language_model.", "language_model.model.")] = tensors.pop(key)

    def retarget(config):
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = [r"re:model\.language_model.*_proj$"]

    edit_tensors(tmp_path, rename)
    edit_json(tmp_path / "config.json", retarget)
    assert_same_logits(load(tmp_path), expected)


def awq_tensors(name, weight):
    """Rounds `weight` in place to 4 bits a row, and gives the tensors that AutoAWQ would store."""
    scales = (weight.abs().amax(1, keepdim=True) / 7).half()
    codes = (weight / scales).round()
    weight.copy_(codes * scales)

    def packed(fields):
        return pack_fields(fields.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1).to(torch.uint8), 4)

    parts = {"qweight": packed(codes + 8), "qzeros": packed(torch.full_like(scales, 8)), "scales": scales.T}
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def test_awq_scales_of_activations_are_applied(tmp_path):
    dense = build("starcoder2", **TEXT).requires_grad_(False)
    dense.save_pretrained(tmp_path)
    scales = torch.rand(128) + 0.5
    weight = dense.model.layers[1].mlp.c_proj.weight.mul_(scales)
    added = awq_tensors("model.layers.1.mlp.c_proj", weight) | {"model.layers.1.mlp.act.scales": scales}
    weight.div_(scales)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.c_proj.weight"))
    edit_tensors(tmp_path, lambda tensors: tensors.update(added))
    (tmp_path / "quant_config.json").write_text(json.dumps({"zero_point": True, "w_bit": 4}))
    assert relative_error(logits(load(tmp_path), tokens()), logits(dense, tokens())) < ERROR
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.1.mlp.act.scales"][3].zero_())
    with pytest.raises(CheckpointError, match=r"act\.scales.*positive number"):
        load(tmp_path)


# Stored layers stay quantized


@pytest.mark.parametrize(("kind", "part"), [("mistral", "o_proj"), ("mixtral", "experts")])
def test_a_copied_placeholder_is_an_error_and_not_a_dense_layer(kind, part, tmp_path, monkeypatch):
    load(tiny_model(kind), "nf4").save_pretrained(tmp_path)
    stock_build = Checkpoint._build

    def copying_build(self, tensors, dtype):
        return stock_build(self, {key: x.clone() if part in key else x for key, x in tensors.items()}, dtype)

    monkeypatch.setattr(Checkpoint, "_build", copying_build)
    with pytest.raises(CheckpointError, match=f"{part}.*did not reach its layer"):
        load(tmp_path)


def test_a_stored_embedding_is_dequantized_with_a_note(folder):
    load(folder, "fp8").save_pretrained(folder)
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    codes = (embedding * 64).to(torch.float8_e4m3fn)
    stored = {"model.embed_tokens.weight": codes, "model.embed_tokens.weight_scale": torch.ones(len(codes), 1) / 64}
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    model = load(folder)
    assert torch.equal(model.model.embed_tokens.weight, codes.float() / 64)
    assert len(quantized_layers(model)) == 14
    assert "dequantized, such as model.embed_tokens" in notes(model)


def test_a_stored_layer_that_needs_float32_is_not_run_in_float16(tmp_path):
    load(tiny_model("t5"), "nf4").save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"wo\.weight.*cannot stay quantized in float16"):
        qbackend.load(tmp_path, device="cpu", dtype="float16")
