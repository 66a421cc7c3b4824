"""transformers' `from_pretrained` runs on qbackend with a `QBackendConfig`, or once the process has opted in."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from helpers import MODEL_ERROR, calls, logits, relative_error, tiny_model, tokens
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import qbackend
from qbackend import CheckpointError, OptionError, QBackendConfig
from qbackend.loading import from_pretrained, patch
from qbackend.nn.tree import quantized_layers
from qbackend.utils import compat

CHECKPOINTS = Path(__file__).parent / "checkpoints"
SAME = MODEL_ERROR[torch.float32]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model("llama").save_pretrained(path)
    return path


@pytest.fixture
def patched(monkeypatch):
    monkeypatch.setattr(patch, "_process_options", None)
    from_pretrained._say_once.cache_clear()
    qbackend.patch_transformers(check=False)


def unchecked(quant="nf4", **options):
    return {"quantization_config": QBackendConfig(quant, check=False, **options), "device_map": "cpu"}


def causal(name, **arguments):
    return AutoModelForCausalLM.from_pretrained(name, **{"device_map": "cpu", **arguments})


def bitsandbytes_config(**settings):
    pytest.importorskip("bitsandbytes")
    return transformers.BitsAndBytesConfig(**settings)


# QBackendConfig


def test_the_model_is_the_one_that_load_gives_and_saves_a_standard_checkpoint(folder, device, tmp_path):
    config = pickle.loads(pickle.dumps(QBackendConfig(qbackend.NF4(block_size=128), skip="o_proj")))
    assert json.loads(config.to_json_string())["skip"] == "o_proj"
    model = causal(folder, quantization_config=config, device_map=device)
    expected = qbackend.load(folder, qbackend.NF4(block_size=128), device, skip="o_proj", check=False)
    assert torch.equal(logits(model, tokens()), logits(expected, tokens()))
    model.generate(tokens().to(device), max_new_tokens=2)
    assert qbackend.report(model).to_dict()["check"]["passed"]
    assert calls(model)["fused"] > 0
    assert calls(model)["stock"] == 0

    model.save_pretrained(tmp_path)
    saved = (tmp_path / "config.json").read_text()
    assert json.loads(saved)["quantization_config"]["quant_method"] == "bitsandbytes"
    assert "qbackend" not in saved
    assert not quantized_layers(causal(folder))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_task_gets_a_new_head_that_trains_and_is_saved(kind, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "base")
    load = AutoModelForSequenceClassification.from_pretrained
    with pytest.warns(UserWarning, match="(score|classifier).weight.*random until trained"):
        model = load(tmp_path / "base", num_labels=3, quantization_config=QBackendConfig("nf4", device="cpu"))
    output = model(tokens(), labels=torch.tensor([0, 2]))
    output.loss.backward()
    head = model.score if kind == "llama" else model.classifier
    assert head.weight.grad.shape[0] == 3
    assert head.weight.grad.any()
    model.save_pretrained(tmp_path / "tuned")
    assert relative_error(logits(load(tmp_path / "tuned", **unchecked(None)), tokens()), output.logits) < SAME

    with pytest.raises(CheckpointError, match="does not have the shape"):
        load(tmp_path / "tuned", num_labels=5, **unchecked())
    with pytest.warns(UserWarning, match="random until trained"):
        resized = load(tmp_path / "tuned", num_labels=5, ignore_mismatched_sizes=True, **unchecked())
    assert logits(resized, tokens()).shape == (2, 5)


def test_only_a_head_may_be_missing(folder):
    with pytest.raises(CheckpointError, match=r"lacks tensor 'model\.layers\.2"):
        AutoModelForSequenceClassification.from_pretrained(folder, num_hidden_layers=3, **unchecked())
    with pytest.raises(CheckpointError, match=r"lacks tensor 'lm_head\.weight'"):
        causal(folder, tie_word_embeddings=False, **unchecked())


def test_a_base_model_takes_its_constructors_arguments(tmp_path):
    tiny_model("bert").save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, add_pooling_layer=False, **unchecked())
    assert model.pooler is None
    expected = qbackend.load(tmp_path, "nf4", "cpu", check=False).base_model
    assert torch.equal(model(tokens())[0], expected(tokens())[0])


def test_the_compute_dtype_does_not_become_the_saved_one(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "base")
    model = causal(tmp_path / "base", **{compat.DTYPE: torch.float32}, **unchecked())
    assert model.dtype == torch.float32
    model.save_pretrained(tmp_path / "saved")
    assert compat.config_dtype(transformers.AutoConfig.from_pretrained(tmp_path / "saved")) == torch.bfloat16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tp_plan": "auto"}, "cannot honour tp_plan="),
        ({"output_loading_info": True}, "cannot honour output_loading_info="),
        ({"load_in_4bit": True}, "not both"),
        ({"torch_dtype": torch.float16}, "different dtypes"),
        ({"no_such_field": 1}, "Unknown option 'no_such_field'"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(folder, arguments, message):
    with pytest.raises(OptionError, match=message):
        causal(folder, **unchecked(dtype="float32"), **arguments)


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(OptionError, match="Did you mean 'nf4'"):
        QBackendConfig("nf5")
    with pytest.raises(OptionError, match="Did you mean 'skip'"):
        qbackend.patch_transformers(skips="o_proj")


@pytest.mark.hub
@pytest.mark.slow
def test_pipelines_and_sentence_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    arguments = {"quantization_config": QBackendConfig("fp8", check=False)}
    generator = transformers.pipeline("text-generation", name, model_kwargs=dict(arguments))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in generator(messages, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]
    assert calls(generator.model)["fused"] > 0

    encoder_class = pytest.importorskip("sentence_transformers").SentenceTransformer
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ours = encoder_class(name, model_kwargs=arguments)
    assert quantized_layers(ours)
    texts = ["A cat sat on the mat.", "Stocks fell sharply."]
    assert relative_error(*(each.encode(texts, convert_to_tensor=True) for each in (ours, encoder_class(name)))) < 0.15


# A process that has opted in


@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True}, {**NF4, "llm_int8_skip_modules": ["lm_head", "model.layers.1", "o_proj", "absent"]}],
    ids=["fp4", "nf4"],
)
def test_bitsandbytes_settings_give_the_weights_that_bitsandbytes_gives(folder, settings, request, caplog):
    theirs = causal(folder, quantization_config=bitsandbytes_config(**settings))
    assert not quantized_layers(theirs)
    request.getfixturevalue("patched")
    ours = causal(folder, quantization_config=bitsandbytes_config(**settings))
    their_layers = {name for name, module in theirs.named_modules() if type(module).__name__ == "Linear4bit"}
    assert quantized_layers(ours).keys() == their_layers
    expected = theirs.dequantize()
    for name, layer in quantized_layers(ours).items():
        assert torch.allclose(layer.dequantize(), expected.get_submodule(name).weight, rtol=1e-3, atol=0)

    assert torch.equal(logits(causal(folder, **settings), tokens()), logits(ours, tokens()))
    said = [record.getMessage() for record in caplog.records if record.name == "qbackend"]
    assert said == [f"qbackend runs {folder}: {settings.get('bnb_4bit_quant_type', 'fp4')}, float32 on cpu"]


def test_the_compute_dtype_and_double_quantization_are_honoured(folder, patched):
    model = causal(folder, **NF4, bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_use_double_quant=True)
    assert model.dtype == torch.bfloat16
    assert all(layer.stored_spec.scales.flat for layer in quantized_layers(model).values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"load_in_8bit": True}, "LLM.int8.*--quant int8"),
        ({**NF4, "bnb_4bit_quant_storage": torch.bfloat16}, "FSDP"),
        ({**NF4, "bnb_4bit_compute_dtype": torch.bfloat16, "torch_dtype": torch.float16}, "one dtype.*--dtype"),
        ({"quantization_config": {**NF4, "bnb_4bit_block_size": 32}}, "Unknown setting of bitsandbytes"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(folder, patched, arguments, message):
    with pytest.raises(OptionError, match=message):
        causal(folder, **arguments)


def test_the_patchs_own_options_win_and_other_loads_are_untouched(folder, patched):
    qbackend.patch_transformers(quant="fp8", check=False)
    assert qbackend.report(causal(folder, load_in_8bit=True)).to_dict()["quant"] == "fp8"
    assert type(causal(folder)) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("name", ["bnb-nf4", "gptq-int8", "ct-w8a16"])
def test_a_quantized_checkpoint_opens_as_it_does_with_load(name, patched):
    expected = qbackend.load(CHECKPOINTS / name, device="cpu", check=False)
    ids = tokens() % expected.config.vocab_size
    for model in (causal(CHECKPOINTS / name), transformers.LlamaForCausalLM.from_pretrained(CHECKPOINTS / name)):
        assert quantized_layers(model).keys() == quantized_layers(expected).keys()
        assert torch.equal(logits(model.cpu(), ids), logits(expected, ids))


def test_a_quantized_checkpoint_keeps_its_settings_and_says_so(patched):
    with pytest.warns(UserWarning, match="keeps its bnb_4bit_quant_type='nf4'"):
        causal(CHECKPOINTS / "bnb-nf4", load_in_4bit=True, bnb_4bit_quant_type="fp4")
    with pytest.raises(OptionError, match="with gptq and not bitsandbytes"):
        causal(CHECKPOINTS / "gptq-int8", **NF4)
