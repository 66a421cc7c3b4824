"""What `save_pretrained` and `qbackend quantize` write, and what they leave alone."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from helpers import logits, relative_error, tiny_model, tokens
from safetensors.torch import load_file
from test_formats import SAMPLES

import qbackend
from qbackend import CompatibilityWarning
from qbackend.checkpoints.pretrained import open_source
from qbackend.formats.bitsandbytes import BitsAndBytesFormat
from qbackend.tools import quantize as export

NORM = "model.norm.weight"


def dense_folder(folder, dtype=torch.float32, files=None, **changes):
    model = tiny_model("llama", **changes)
    model.model.norm.weight.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder)
    return with_files(folder, files or {})


def with_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def quantize(source, output, trust=False, **options):
    opened = open_source(source, {"trust_remote_code": trust})
    return export.export(opened, str(output), None, **{"quant": "nf4", "device": "cpu", **options})


def load_float32(folder, quant=None):
    return qbackend.load(folder, quant, "cpu", dtype="float32")


def lora_config(**settings):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(**{"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, **settings})


@pytest.mark.parametrize("tied", [False, True])
def test_the_files_do_not_depend_on_a_wider_compute_dtype(tmp_path, tied):
    source = dense_folder(tmp_path / "source", torch.bfloat16, tie_word_embeddings=tied, attention_bias=True)
    for dtype in ("bfloat16", "float32"):
        qbackend.load(source, "nf4", "cpu", dtype=dtype).save_pretrained(tmp_path / dtype)
    assert contents(tmp_path / "float32") == contents(tmp_path / "bfloat16")
    assert b"float32" not in contents(tmp_path / "float32")["config.json"]


@pytest.mark.parametrize("config_dtype", ["bfloat16", None])
def test_each_tensor_keeps_the_dtype_that_its_file_gave_it(tmp_path, config_dtype):
    dense = tiny_model("llama").bfloat16()
    dense.model.norm.float()
    dense.save_pretrained(tmp_path / "dense")
    config = json.loads((tmp_path / "dense" / "config.json").read_text())
    config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, config_dtype)
    (tmp_path / "dense" / "config.json").write_text(json.dumps(config))
    for dtype in ("bfloat16", "float32"):
        qbackend.load(tmp_path / "dense", "nf4", "cpu", dtype=dtype).save_pretrained(tmp_path / dtype)
        saved = load_file(tmp_path / dtype / "model.safetensors")
        assert saved["model.norm.weight"].dtype == torch.float32
        assert saved["model.embed_tokens.weight"].dtype == torch.bfloat16
        assert "lm_head.weight" not in saved


def test_the_configs_of_a_models_parts_name_the_stored_dtype(tmp_path):
    vision = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, image_size=32
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_model("llama").config, image_token_index=1)
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path / "source")
    load_float32(tmp_path / "source", "nf4").save_pretrained(tmp_path / "out")
    assert "float32" not in (tmp_path / "out" / "config.json").read_text()


def test_a_trained_tensor_keeps_its_precision(tmp_path):
    model = load_float32(dense_folder(tmp_path / "source", torch.bfloat16), "nf4")
    model.model.norm.weight.data += 1e-4
    model.save_pretrained(tmp_path / "out")
    saved = load_file(tmp_path / "out" / "model.safetensors")
    assert torch.equal(saved[NORM], model.model.norm.weight)
    assert saved["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert torch.equal(logits(load_float32(tmp_path / "out"), tokens()), logits(model, tokens()))


@pytest.mark.parametrize("stored", [torch.float16, torch.float32], ids=str)
def test_quantize_writes_the_sources_values_whatever_it_computes_in(tmp_path, stored):
    source = dense_folder(tmp_path / "source", stored, tie_word_embeddings=True, attention_bias=True)
    for dtype in ("bfloat16", "float32"):
        quantize(source, tmp_path / dtype, dtype=dtype)
    assert contents(tmp_path / "bfloat16") == contents(tmp_path / "float32")
    written = load_file(tmp_path / "bfloat16" / "model.safetensors")[NORM]
    assert written.dtype == stored
    assert torch.equal(written, load_file(source / "model.safetensors")[NORM])


def test_a_state_dict_is_honoured_or_refused(tmp_path):
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu")
    state = model.state_dict() | {NORM: model.model.norm.weight * 2}
    model.save_pretrained(tmp_path, state_dict=state)
    assert torch.equal(load_float32(tmp_path).model.norm.weight, state[NORM])
    before = contents(tmp_path)
    scales = "model.layers.0.mlp.up_proj.scales"
    for wrong in ({}, state | {scales: state[scales] * 2}, tiny_model("llama").state_dict()):
        with pytest.raises(qbackend.OptionError, match="must hold the quantized layers"):
            model.save_pretrained(tmp_path, state_dict=wrong)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_model_saves_once_its_adapter_is_unloaded(tmp_path, wrapped_first):
    peft = pytest.importorskip("peft")
    source = dense_folder(tmp_path / "source", torch.bfloat16, attention_bias=True)
    load_float32(source, "nf4").save_pretrained(tmp_path / "plain")
    if wrapped_first:
        dense = transformers.AutoModelForCausalLM.from_pretrained(source)
        wrapper = load_float32(peft.get_peft_model(dense, lora_config()), "nf4")
    else:
        wrapper = peft.get_peft_model(load_float32(source, "nf4"), lora_config())
    with pytest.raises(qbackend.CheckpointError, match="has adapters"):
        wrapper.get_base_model().save_pretrained(tmp_path / "out")
    wrapper.unload().save_pretrained(tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "plain")


def test_an_adapter_on_a_dense_layer_is_not_written_as_weights(tmp_path):
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu", skip=["q_proj"])
    pytest.importorskip("peft").get_peft_model(model, lora_config(target_modules=["q_proj"]))
    with pytest.raises(qbackend.CheckpointError, match="has adapters"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("through", ["get_peft_model", "add_adapter"])
def test_trainer_saves_and_resumes_an_adapter(tmp_path, through):
    peft = pytest.importorskip("peft")
    source = dense_folder(tmp_path / "source")

    def trainer():
        torch.manual_seed(0)
        model = load_float32(source, "nf4")
        if through == "add_adapter":
            model.add_adapter(lora_config())
        else:
            model = peft.get_peft_model(model, lora_config(task_type="CAUSAL_LM"))
        settings = transformers.TrainingArguments(
            tmp_path / "run", max_steps=2, save_steps=1, learning_rate=1e-2, use_cpu=True, report_to=[]
        )
        return transformers.Trainer(model, settings, train_dataset=[{"input_ids": x, "labels": x} for x in tokens()])

    first = trainer()
    untrained = logits(first.model, tokens())
    first.train()
    first.save_model(tmp_path / "final")
    trained = logits(first.model.eval(), tokens())
    assert not torch.allclose(trained, untrained, atol=1e-3)
    for folder in (tmp_path / "final", tmp_path / "run" / "checkpoint-2"):
        reloaded = peft.PeftModel.from_pretrained(load_float32(source, "nf4"), folder)
        torch.testing.assert_close(logits(reloaded, tokens()), trained)
    if through == "add_adapter":  # Trainer resumes only a PeftModel
        return
    second = trainer()
    second.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    torch.testing.assert_close(logits(second.model.eval(), tokens()), trained)


def test_trainer_saves_a_whole_model_whose_norm_it_trained(tmp_path):
    model = load_float32(dense_folder(tmp_path / "source", torch.bfloat16), "nf4")
    untrained = model.model.norm.weight.clone()
    model.model.norm.requires_grad_()
    settings = transformers.TrainingArguments(tmp_path / "run", max_steps=1, save_steps=1, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model, settings, train_dataset=[{"input_ids": x, "labels": x} for x in tokens()])
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert not torch.equal(model.model.norm.weight, untrained)
    for folder in (tmp_path / "final", tmp_path / "run" / "checkpoint-1"):
        assert torch.equal(load_float32(folder).model.norm.weight, model.model.norm.weight)


@pytest.mark.hub
def test_sentence_transformers_opens_what_is_saved_from_it_or_from_the_hub(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    pytest.importorskip("bitsandbytes")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["The sky is blue.", "Prices rose in March."]
    wrapper = load_float32(library.SentenceTransformer(name, device="cpu"), "nf4")
    wanted = wrapper.encode(sentences, convert_to_tensor=True)
    wrapper.save(str(tmp_path / "saved"), create_model_card=False)
    quantize(name, tmp_path / "quantized")
    assert {"1_Pooling/config.json", "modules.json", "README.md"} < contents(tmp_path / "quantized").keys()
    for folder in (tmp_path / "saved", tmp_path / "quantized"):
        found = library.SentenceTransformer(str(folder), device="cpu").encode(sentences, convert_to_tensor=True)
        # On some CPUs bitsandbytes computes in bfloat16.
        assert torch.cosine_similarity(found, wanted).min() > 0.999
    assert contents(tmp_path / "saved")["model.safetensors"] == contents(tmp_path / "quantized")["model.safetensors"]


def test_caveats_are_told(tmp_path, monkeypatch):
    write = BitsAndBytesFormat.write
    monkeypatch.setattr(BitsAndBytesFormat, "write", lambda *args: replace(write(*args), caveats=["One.", "Two."]))
    with pytest.warns(CompatibilityWarning) as caught:
        qbackend.load(tiny_model("llama"), "nf4", "cpu").save_pretrained(tmp_path / "saved")
    assert [str(one.message) for one in caught if one.category is CompatibilityWarning] == ["One.", "Two."]
    result = quantize(dense_folder(tmp_path / "source"), tmp_path / "out")
    assert result.to_dict()["caveats"] == ["One.", "Two."]
    assert "Two." in str(result)


def test_saving_beside_an_adapter_warns(tmp_path):
    with_files(tmp_path, {"adapter_config.json": "{}"})
    with pytest.warns(UserWarning, match="also holds an adapter"):
        qbackend.load(tiny_model("llama"), "nf4", "cpu").save_pretrained(tmp_path)


SAVED = {"config.json", "generation_config.json", "model.safetensors"}


def test_quantize_carries_side_files_and_no_other_weights(tmp_path):
    carried = {
        "preprocessor_config.json": "{}",
        "additional_chat_templates/tools.jinja": "tools",
        "LICENSE": "terms",
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]),
        "1_Pooling/config.json": "{}",
        "2_Dense/model.safetensors": "a later stage's",
    }
    others = ["pytorch_model.bin", "q4.gguf", "onnx/model.onnx", "onnx/config.json", ".git/HEAD", "params.json"]
    source = dense_folder(tmp_path / "source", files=carried | dict.fromkeys(others, "{}"))
    for _ in range(2):  # the second run meets its own output inside the source
        notes = quantize(source, source / "out").to_dict()["notes"]
        written = contents(source / "out")
        assert written.keys() == SAVED | carried.keys()
        assert all(written[name].decode() == text for name, text in carried.items())
        assert notes == ["other weights of the source were left out: onnx, q4.gguf"]


def test_quantize_carries_remote_code(tmp_path):
    code = "from transformers import LlamaForCausalLM\n\nclass Own(LlamaForCausalLM):\n    pass\n"
    source = dense_folder(tmp_path / "source", files={"modeling_own.py": code, "processing_own.py": "# its own"})
    config = json.loads((source / "config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}
    (source / "config.json").write_text(json.dumps(config))
    quantize(source, tmp_path / "out", trust=True)
    shutil.rmtree(source)
    assert (tmp_path / "out" / "processing_own.py").exists()
    assert type(qbackend.load(tmp_path / "out", device="cpu", trust_remote_code=True)).__name__ == "Own"


def test_quantize_keeps_generation_settings_that_transformers_will_not_save(tmp_path):
    source = dense_folder(tmp_path / "source", files={"generation_config.json": '{"temperature": 0.6}'})
    quantize(source, tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").temperature == 0.6


def test_quantize_clears_an_earlier_model_and_destroys_nothing(tmp_path):
    stale = ["chat_template.jinja", "adapter_config.json", "adapter_model.safetensors", "pytorch_model.bin", "LICENSE"]
    mine = {"notes.txt": "mine", "vectors.safetensors": "mine", "runs/log": "mine"}
    out = dense_folder(tmp_path / "out", files=mine | dict.fromkeys(stale, "earlier"))
    notes = quantize(dense_folder(tmp_path / "source", files={"LICENSE": "new"}), out).to_dict()["notes"]
    (aside,) = out.glob(".replaced-*")
    assert contents(aside) == dict.fromkeys(stale, b"earlier")
    assert str(aside) in notes[0]
    shutil.rmtree(aside)
    assert contents(out).keys() == {*SAVED, *mine, "LICENSE"}
    assert contents(out)["LICENSE"] == b"new"


def test_quantize_into_a_project_keeps_its_readme_and_its_config(tmp_path):
    out = with_files(tmp_path / "project", {"README.md": "mine", "config.json": '{"port": 80}'})
    quantize(dense_folder(tmp_path / "source", files={"README.md": "the card"}), out)
    assert (out / "README.md").read_text() == "mine"
    (aside,) = out.glob(".replaced-*")
    assert contents(aside) == {"config.json": b'{"port": 80}'}


@pytest.mark.parametrize("failing_move", [0, 2, 5])
def test_an_interrupted_quantize_leaves_the_output_as_it_was(tmp_path, monkeypatch, failing_move):
    source = dense_folder(tmp_path / "source")
    out = dense_folder(tmp_path / "out", files={"chat_template.jinja": "earlier"})
    before = contents(out)
    move = Path.replace
    moves = iter(range(99))

    def interrupted(path, target):
        if out in (path.parent, target.parent) and next(moves) == failing_move:
            raise KeyboardInterrupt
        return move(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, out)
    assert contents(out) == before


def test_quantize_refuses_before_the_work(tmp_path, monkeypatch):
    source = dense_folder(tmp_path / "source")
    (source / "model.safetensors").unlink()
    monkeypatch.setattr(export, "load", lambda *_, **__: pytest.fail("the work began"))
    with pytest.raises(qbackend.CheckpointError, match=r"No standard format.*Without quantize_head"):
        quantize(source, tmp_path / "new" / "out", quantize_head=True)
    with pytest.raises(qbackend.CheckpointError, match="Cannot save to"):
        quantize(source, source / "config.json" / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_quantize_does_not_copy_a_pointer_in_place_of_a_file(tmp_path):
    source = dense_folder(tmp_path / "source", files={"spiece.model": "version https://git-lfs.github.com/spec/v1"})
    with pytest.raises(qbackend.CheckpointError, match="LFS pointer"):
        quantize(source, tmp_path / "out")


def test_without_the_hub_quantize_copies_what_is_cached_and_says_so(tmp_path):
    cached = tmp_path / "cache" / "models--some--model"
    commit = "a" * 40
    dense_folder(cached / "snapshots" / commit, files={"LICENSE": "terms"})
    with_files(cached, {"refs/main": commit})
    source = open_source("some/model", {"cache_dir": tmp_path / "cache", "local_files_only": True})
    result = export.export(source, str(tmp_path / "out"), None, quant="nf4", device="cpu")
    assert contents(tmp_path / "out").keys() == {*SAVED, "LICENSE"}
    assert "only cached side files" in result.to_dict()["notes"][0]


@pytest.mark.parametrize("beside_the_weights", [True, False])
def test_quantize_merges_an_adapter(tmp_path, beside_the_weights):
    source = dense_folder(tmp_path / "source")
    before = logits(load_float32(source, "nf4"), tokens())
    dense = transformers.AutoModelForCausalLM.from_pretrained(source)
    adapter = source if beside_the_weights else tmp_path / "adapter"
    tuned = pytest.importorskip("peft").get_peft_model(dense, lora_config())
    tuned.save_pretrained(adapter)
    quantize(adapter, tmp_path / "out", dtype="float32")
    expected = logits(load_float32(tuned.merge_and_unload(), "nf4"), tokens())
    assert relative_error(before, expected) > 0.01
    assert relative_error(logits(load_float32(tmp_path / "out"), tokens()), expected) < 1e-4
    assert not list((tmp_path / "out").glob("adapter*"))


def test_quantize_rewrites_a_quantized_checkpoint_without_its_old_description(tmp_path):
    quantize(SAMPLES / "awq-gemm", tmp_path, quant=None)
    wanted = logits(load_float32(SAMPLES / "awq-gemm"), tokens())
    assert torch.equal(logits(load_float32(tmp_path), tokens()), wanted)
    assert not list(tmp_path.glob("quant*"))
