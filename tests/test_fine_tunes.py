"""An adapter is loaded with its base model, or merged into it as PEFT would merge it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from chat_helpers import save_chat_model, serving
from helpers import MODEL_ERROR, calls, dequantized_model, logits, relative_error, tiny_model, tokens
from test_docs import ROOT, blocks

import qbackend
from qbackend import CheckpointError, OptionError
from qbackend.checkpoints import merging
from qbackend.checkpoints.pretrained import open_source
from qbackend.nn.tree import quantized_layers
from qbackend.tools.quantize import export

peft = pytest.importorskip("peft")

SAME = MODEL_ERROR[torch.float32]
CHECKPOINTS = Path(__file__).parent / "checkpoints"
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def fine_tune(folder, kind, config=None, **settings):
    """Save a model in `base` and an adapter for it in `adapter`, and return PEFT's model of the two."""
    base = tiny_model(kind)
    base.save_pretrained(folder / "base")
    base = type(base).from_pretrained(folder / "base")
    model = peft.get_peft_model(base, config or peft.LoraConfig(r=4, lora_alpha=12, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model


def load(model, quant=None, **options):
    return qbackend.load(model, quant, "cpu", check=False, **options)


def merge(folder, quant="nf4", **options):
    source = open_source(folder / "adapter", {})
    return export(source, str(folder / "merged"), None, quant=quant, device="cpu", check=False, **options)


# Loading


def test_every_way_to_name_an_adapter_gives_pefts_model_on_the_fused_step(tmp_path, device):
    fine_tune(tmp_path, "mistral", **ATTENTION)
    base = tmp_path / "base"
    adapter = tmp_path / "adapter"
    plain = load(base, "nf4")
    dense = dequantized_model(transformers.MistralForCausalLM.from_pretrained(base), plain)
    expected = logits(peft.PeftModel.from_pretrained(dense, adapter, torch_device="cpu"), tokens())
    assert relative_error(logits(plain, tokens()), expected) > 0.1
    config = qbackend.QBackendConfig("nf4", device=device, check=False)
    for model in (
        qbackend.load(base, "nf4", device, adapter=adapter),
        qbackend.load(adapter, "nf4", device, check=False),
        transformers.AutoModelForCausalLM.from_pretrained(adapter, quantization_config=config),
        transformers.MistralForCausalLM.from_pretrained(adapter, quantization_config=config),
    ):
        assert relative_error(logits(model, tokens()), expected) < SAME
        assert calls(model)["fused"] > 0


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"bias": "all", "modules_to_save": ["up_proj"]}], ids=str)
def test_an_adapters_other_tensors_take_effect(tmp_path, settings):
    fine_tune(tmp_path, "qwen2", **ATTENTION, **settings)
    plain = load(tmp_path / "base", "nf4")
    dense = dequantized_model(transformers.Qwen2ForCausalLM.from_pretrained(tmp_path / "base"), plain)
    expected = logits(peft.PeftModel.from_pretrained(dense, tmp_path / "adapter", torch_device="cpu"), tokens())
    plain.load_adapter(str(tmp_path / "adapter"))
    for model in (plain, load(tmp_path / "adapter", "nf4")):
        assert relative_error(logits(model, tokens()), expected) < SAME


def test_a_hub_adapter_has_its_own_revision(tmp_path):
    fine_tune(tmp_path, "mistral", **ATTENTION)
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    expected = logits(load(tmp_path / "adapter"), tokens())
    settings["base_model_name_or_path"] = "someone/base"
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(settings))
    for name, commit in (("base", "a" * 40), ("adapter", "b" * 40)):
        home = tmp_path / "cache" / f"models--someone--{name}"
        shutil.copytree(tmp_path / name, home / "snapshots" / commit)
        (home / "refs").mkdir()
        (home / "refs" / "main").write_text(commit)
    (home / ".no_exist" / commit).mkdir(parents=True)
    (home / ".no_exist" / commit / "config.json").touch()
    hub = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    for model in (
        load("someone/adapter", revision="b" * 40, **hub),
        load("someone/base", adapter="someone/adapter", revision="a" * 40, **hub),
    ):
        assert torch.equal(logits(model, tokens()), expected)


def test_a_wrong_adapter_is_refused_by_name(tmp_path):
    fine_tune(tmp_path, "mistral", **ATTENTION)
    with pytest.raises(CheckpointError, match="base' is not a PEFT adapter's folder"):
        load(tmp_path / "base", adapter=tmp_path / "base")
    with pytest.raises(OptionError, match="no name"):
        load(tmp_path / "base", adapter="")
    with pytest.raises(CheckpointError, match="without its base model"):
        load(tmp_path / "adapter", adapter=False)
    tiny_model("mistral", hidden_size=64).save_pretrained(tmp_path / "other")
    with pytest.raises(
        CheckpointError, match=r"q_proj.lora_A.* has the shape \[4, 128\], and the model needs \[4, 64\]"
    ):
        load(tmp_path / "other", adapter=tmp_path / "adapter")


# Merging

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MERGES = {
    "rslora and patterns": (
        "mistral",
        {**ATTENTION, "use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 5}},
    ),
    "dora": ("mistral", {"target_modules": "all-linear", "use_dora": True}),
    "biases": ("qwen2", {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "embeddings": ("mistral", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "modules to save": ("mistral", {**ATTENTION, "modules_to_save": ["lm_head", "mlp", "input_layernorm"]}),
    "tokens": ("llama", {**ATTENTION, "trainable_token_indices": tokens()[0].unique().tolist()}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "experts": ("qwen3moe", EXPERTS),
}


@pytest.mark.parametrize(("kind", "settings"), MERGES.values(), ids=MERGES)
def test_the_merged_checkpoint_is_pefts_merge_quantized(tmp_path, kind, settings):
    tuned = fine_tune(tmp_path, kind, **settings)
    expected = load(tuned.merge_and_unload(), "nf4").state_dict()
    merge(tmp_path)
    assert not list((tmp_path / "merged").glob("adapter*"))
    merged = load(tmp_path / "merged").state_dict()
    assert merged.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(merged[key], expected[key])] == []


@pytest.mark.parametrize(
    "settings", [{"target_modules": ["embed_tokens"]}, {**ATTENTION, "modules_to_save": ["lm_head"]}], ids=str
)
def test_a_tied_head_is_untied_if_only_one_side_was_tuned(tmp_path, settings):
    """PEFT's own merge would change both, so the unmerged model is the reference."""
    expected = logits(fine_tune(tmp_path, "llama", **settings), tokens())
    merge(tmp_path, quant=None)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert not merged.config.tie_word_embeddings
    assert relative_error(logits(merged, tokens()), expected) < SAME


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", ATTENTION), ("mistral", {**ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]})],
    ids=["tied", "trained"],
)
def test_an_adapter_with_added_tokens_resizes_the_model(tmp_path, kind, settings):
    tiny_model(kind).bfloat16().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    size = base.config.vocab_size + 5
    base.resize_token_embeddings(size, mean_resizing=False)
    for parameter in base.parameters():
        parameter.data = parameter.data.bfloat16().float()
    tuned = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings))
    if "modules_to_save" in settings:
        tuned.lm_head.weight.data += 1e-3  # past what 16 bits hold
    tuned.save_pretrained(tmp_path / "adapter")
    ids = tokens()
    ids[:, 1] = size - 1
    assert relative_error(logits(load(tmp_path / "adapter", dtype="float32"), ids), logits(tuned, ids)) < SAME
    dense = tuned.merge_and_unload()
    dense.lm_head.weight.data = dense.lm_head.weight.data.bfloat16().float()  # as it is saved
    expected = logits(load(dense, "nf4"), ids)
    merge(tmp_path)
    merged = load(tmp_path / "merged", dtype="float32")
    assert merged.config.tie_word_embeddings == (kind == "llama")
    assert relative_error(logits(merged, ids), expected) < SAME


def test_no_layer_is_merged_before_it_is_quantized(tmp_path, monkeypatch):
    fine_tune(tmp_path, "mistral", target_modules="all-linear")
    source = open_source(tmp_path / "adapter", {})
    merged = merging.MergedSource(source, source.adapter)
    held = {name: each.untyped_storage().nbytes() for name, each in merged._adapted.named_parameters()}
    assert {size for name, size in held.items() if "lora_" not in name} == {4}

    merges = []
    stock = merging._Merger._merge_layer
    monkeypatch.setattr(merging._Merger, "_merge_layer", lambda *args: merges.append(args[1]) or stock(*args))
    layers = qbackend.plan(merged, "nf4", "cpu").placement.layers
    merged.open(torch.float32, layers)
    assert merges == []
    assert quantized_layers(load(merged, "nf4")).keys() == {prefix[:-1] for prefix in merges}


def test_the_losses_are_measured_and_the_adapters_tokenizer_is_written(tmp_path):
    fine_tune(tmp_path, "mistral", **ATTENTION)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINTS / "bnb-nf4")
    tokenizer.chat_template = "old"
    tokenizer.save_pretrained(tmp_path / "base")
    tokenizer.chat_template = "new"
    tokenizer.save_pretrained(tmp_path / "adapter")
    result = merge(tmp_path, "fp8")
    assert qbackend.load_tokenizer(tmp_path / "merged").chat_template == "new"
    assert "against the quantized base" in str(result)
    facts = result.to_dict()
    assert facts["adapter"] == str(tmp_path / "adapter")
    assert 0 < facts["loss"]["kl_divergence"] < 0.02
    assert 0 < facts["against_unmerged"]["kl_divergence"] < 0.02
    assert facts["against_unmerged"]["perplexity_after"] == pytest.approx(facts["loss"]["perplexity_after"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(**ATTENTION, init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (peft.LoraConfig(**ATTENTION, layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "peft_type='IA3'"),
    ],
    ids=["pissa", "replication", "ia3"],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, config, message):
    fine_tune(tmp_path, "mistral", config)
    with pytest.raises(OptionError, match=message):
        merge(tmp_path)
    assert not list(tmp_path.glob("merged/*"))


def test_a_merge_needs_dense_weights_and_another_folder(tmp_path):
    fine_tune(tmp_path, "mistral", **ATTENTION)
    with pytest.raises(OptionError, match="already quantized"):
        export(open_source(CHECKPOINTS / "bnb-nf4", {"adapter": tmp_path / "adapter"}), str(tmp_path / "out"), None)
    with pytest.raises(OptionError, match="adapter's own folder"):
        export(open_source(tmp_path / "adapter", {}), str(tmp_path / "adapter"), None)


@pytest.mark.slow
def test_the_page_goes_from_training_to_serving(tmp_path, monkeypatch):
    """With a tiny model in the real one's place."""
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "fine-tunes.md"
    (training,) = blocks(page, "python")
    exec(training.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(save_chat_model(tmp_path / "base"))), {})
    run, quantize, serve = (shlex.split(block) for block in blocks(page, "sh"))
    for command in (run, quantize):
        result = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-2000:]
    assert "against the quantized base" in result.stdout

    messages = [{"role": "user", "content": "Who are you?"}]
    tokenizer = qbackend.load_tokenizer("my-model")
    inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")

    def answer(model):
        output = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])

    expected = answer(load("my-model"))
    assert expected != answer(load("base", "nf4"))
    assert serve[:2] == ["qbackend", "serve"]
    with serving(*serve[2:]) as server:
        reply = server.client.chat.completions.create(model="my-model", messages=messages, max_tokens=8, temperature=0)
    assert reply.choices[0].message.content == expected
