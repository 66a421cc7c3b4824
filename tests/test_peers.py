"""Other tools open what qbackend writes, and qbackend opens the variants that no sample has."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import logits, relative_error, tiny_model, tokens
from safetensors.torch import load_file, save_file
from test_bad_input import edit_json, edit_tensors
from test_formats import SAMPLES, assert_same_weights, load_sample

import qbackend
from qbackend.nn.tree import quantized_layers


def saved(folder, quant, kind="llama"):
    model = qbackend.load(tiny_model(kind, intermediate_size=256), quant, "cpu", calibration=tokens(8, 32))
    model.save_pretrained(folder)
    return model


def open_stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", dtype=torch.float32, **options)


def open_with_bitsandbytes(folder, **options):
    bnb, model = pytest.importorskip("bitsandbytes"), open_stock(folder, **options)
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            layer.support_avx512bf16_for_cpu = False  # that path rounds scales and activations to bfloat16
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("double_quant", [False, True])
def test_bitsandbytes_opens_calibrated_nf4(tmp_path, double_quant, kind):
    pytest.importorskip("bitsandbytes")
    ours = saved(tmp_path, qbackend.NF4(double_quant=double_quant), kind)
    assert relative_error(logits(open_with_bitsandbytes(tmp_path), tokens()), logits(ours, tokens())) < 1e-5


@pytest.mark.parametrize(("kind", "storage"), [("fp4", "uint8"), ("nf4", "bfloat16"), ("nf4", "float32")])
def test_what_bitsandbytes_writes_with_blocks_that_cross_rows(tmp_path, kind, storage):
    bnb = pytest.importorskip("bitsandbytes")
    tiny_model("opt", ffn_dim=132 if storage == "uint8" else 136).save_pretrained(tmp_path / "dense")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_quant_storage=storage
    )
    theirs = open_with_bitsandbytes(tmp_path / "dense", quantization_config=settings)
    theirs.save_pretrained(tmp_path / "packed")
    for name, layer in quantized_layers(qbackend.load(tmp_path / "packed", device="cpu")).items():
        packed = theirs.get_submodule(name).weight
        codes, state = packed.data.flatten().view(torch.uint8), packed.quant_state
        values = bnb.functional.get_4bit_type(kind, "cpu")[torch.stack([codes >> 4, codes & 15], 1).flatten().long()]
        assert torch.equal(
            layer.quantized_weight().decode().flatten(), values * state.absmax.repeat_interleave(64)[: len(values)]
        )
        assert layer.choice.kernel.name in ("cpu-integer", "cpu-vector")


def test_the_weights_of_llm_int8(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model("llama").save_pretrained(tmp_path / "dense")
    open_stock(
        tmp_path / "dense", quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True)
    ).save_pretrained(tmp_path / "packed")
    assert (
        relative_error(
            logits(qbackend.load(tmp_path / "packed", device="cpu"), tokens()), logits(tiny_model("llama"), tokens())
        )
        < 0.05
    )


@pytest.mark.parametrize("source", ["channel", "tensor", "block", "awq-gemm"])
def test_compressed_tensors_opens_fp8_and_asymmetric_integers(tmp_path, source):
    pytest.importorskip("compressed_tensors")
    ours = (
        load_sample(source)
        if source == "awq-gemm"
        else qbackend.load(
            tiny_model("llama", intermediate_size=256, num_key_value_heads=4), qbackend.FP8(source), "cpu"
        )
    )
    ours.save_pretrained(tmp_path)
    theirs = open_stock(tmp_path)
    logits(theirs, tokens())
    for layer in theirs.modules():
        layer.quantization_enabled = False  # or it would round activations to FP8 as well
    assert relative_error(logits(theirs, tokens()), logits(ours, tokens())) < 1e-5


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "W8A16", "FP8_DYNAMIC"])
def test_weights_that_compressed_tensors_has_not_yet_compressed(tmp_path, scheme):
    library = pytest.importorskip("compressed_tensors.quantization")
    dense = tiny_model("llama", intermediate_size=256).bfloat16()
    config = library.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    library.apply_quantization_config(dense, config)
    expected = {}
    for name, layer in dense.named_modules():
        if hasattr(layer, "weight_scale"):
            settings, blocks = layer.quantization_scheme.weights, layer.weight.view(*layer.weight_scale.shape, -1)
            scales, zeros = library.utils.calculate_qparams(blocks.amin(-1), blocks.amax(-1), settings)
            layer.weight_scale.data = scales
            if not settings.symmetric:
                layer.weight_zero_point.data = zeros
            expected[name] = library.fake_quantize(layer.weight, scales, zeros, settings)
    dense.config.save_pretrained(tmp_path)
    tensors = {key: x.clone() for key, x in dense.state_dict().items() if key != "lm_head.weight"}
    save_file(tensors, tmp_path / "model.safetensors")
    described = config.model_dump(mode="json") | {"quantization_status": "frozen"}
    edit_json(tmp_path / "config.json", lambda saved: saved.update(quantization_config=described))
    layers = quantized_layers(qbackend.load(tmp_path, device="cpu"))
    assert layers.keys() == expected.keys()
    assert all(torch.equal(x.quantized_weight().decode().bfloat16(), expected[name]) for name, x in layers.items())


@pytest.mark.parametrize("source", ["int8", "gptq-int4-descact"])
def test_gptqmodel_opens_gptq(tmp_path, source):
    gptqmodel = pytest.importorskip("gptqmodel")
    ours = saved(tmp_path, source) if source == "int8" else load_sample(source)
    ours.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(SAMPLES / "gptq-int8" / name, tmp_path)
    theirs = gptqmodel.GPTQModel.load(str(tmp_path), device="cpu", backend="gptq_torch", dtype=torch.float16).model
    assert relative_error(logits(theirs, tokens()), logits(ours, tokens())) < 6e-3


def test_the_conventions_of_autogptq(tmp_path):
    """Its own config and weight file names, older keys, a bias of zeros on every layer, and no g_idx."""
    folder = shutil.copytree(SAMPLES / "gptq-int8", tmp_path / "old")

    def age(tensors):
        for key in [key for key in tensors if key.endswith("g_idx")]:
            del tensors[key]
            tensors[key.replace("g_idx", "bias")] = torch.zeros_like(tensors[key.replace("g_idx", "scales")][0])

    edit_tensors(folder, age)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    (folder / "quantize_config.json").write_text(json.dumps({"wbits": 8, "q_group_size": 128}))
    (folder / "model.safetensors").rename(folder / "gptq_model-8bit-128g.safetensors")
    assert_same_weights(load_sample("old", folder=tmp_path), load_sample("gptq-int8"))


@pytest.mark.parametrize("dialect", ["ue8m0", "inverse", "per tensor"])
def test_the_dialects_of_fp8(tmp_path, dialect):
    folder, settings = (
        shutil.copytree(SAMPLES / "fp8-block", tmp_path / "other"),
        {"inverse": {"weight_scale_semantics": "inverse"}, "per tensor": {"weight_block_size": None}},
    )

    def restate(tensors):
        for key in [key for key in tensors if key.endswith("scale_inv")]:
            blocks = torch.ones_like(tensors.pop(key), dtype=torch.float32)
            stored = {
                "ue8m0": (key, (blocks * 117).byte()),
                "inverse": (key, blocks * 1024),
                "per tensor": (key[:-4], torch.tensor(2.0**-10)),
            }
            tensors.update([stored[dialect]])

    edit_tensors(folder, restate)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(settings.get(dialect, {})))
    stored = load_file(folder / "model.safetensors")
    for name, layer in quantized_layers(load_sample("other", folder=tmp_path)).items():
        assert torch.equal(layer.quantized_weight().decode(), stored[f"{name}.weight"].float() / 1024)
