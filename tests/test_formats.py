"""Checkpoints that the real tools wrote, and the ones that qbackend writes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import MODEL_ERROR, logits, relative_error, tiny_model, tokens
from safetensors.torch import load_file, save_file

import qbackend
from qbackend.checkpoints.expert_layers import stacked_weights
from qbackend.conformance.case import same_bits
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.tree import quantized_layers
from qbackend.utils import compat

SAMPLES = Path(__file__).parent / "checkpoints"
NAMES = sorted(path.name for path in SAMPLES.iterdir() if path.is_dir())


def under_old_names(name):
    """The settings that transformers 4.55 looks for under other names."""
    return {"num_experts": 4} if "qwen3moe" in name else {}


def load_sample(name, device="cpu", dtype="float32", folder=SAMPLES, check=True):
    settings = {} if compat.IS_V5 else under_old_names(name)
    return qbackend.load(folder / name, device=device, dtype=dtype, check=check, **settings)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        # A mixture's one scale for a whole weight is written once for each row.
        is_repeated = key.endswith(".scales") and theirs[key].shape[-2:] == (1, 1)
        expected = theirs[key].expand_as(tensor) if is_repeated else theirs[key]
        assert torch.equal(tensor.cpu(), expected.cpu()), key


@pytest.mark.parametrize("name", NAMES)
def test_samples_match_their_expected_logits(name, device):
    model, expected = load_sample(name, device), load_file(SAMPLES / name / "expected.safetensors")
    assert (logits(model, expected["input_ids"]) - expected["logits"]).abs().max() < 1e-4
    layers = quantized_layers(model)
    assert "portable" not in {layer.choice.kernel.name for layer in layers.values()}
    weights = {key: layer.quantized_weight() for key, layer in layers.items() if isinstance(layer, QuantizedLinear)}
    weights |= stacked_weights(model)
    assert {f"rows.{layer}" for layer in weights} == {key for key in expected if key.startswith("rows.")}
    for key, weight in weights.items():
        assert torch.equal(weight.to("cpu").decode()[[0, -1]], expected[f"rows.{key}"])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name in NAMES if "moe" not in name])
def test_samples_in_bfloat16(name, device):
    model, expected = load_sample(name, device, "bfloat16"), load_file(SAMPLES / name / "expected.safetensors")
    assert qbackend.report(model).to_dict()["fused_step"]["on"]
    for count in (4, 16):
        found = logits(model, expected["input_ids"][:, :count])
        assert relative_error(found, expected["logits"][:, :count]) < MODEL_ERROR[torch.bfloat16]


@pytest.mark.parametrize("name", NAMES)
def test_samples_survive_saving(name, tmp_path):
    model = load_sample(name)
    model.save_pretrained(tmp_path / name, max_shard_size="100KB")
    assert_same_weights(load_sample(name, folder=tmp_path), model)


@pytest.mark.filterwarnings("ignore:Stock transformers cannot open Model Optimizer")
@pytest.mark.parametrize("name", [name for name in NAMES if "fp4" in name])
def test_fp4_is_as_small_in_memory_as_in_its_file_and_is_written_as_it_came(name, tmp_path):
    model = load_sample(name, dtype="auto", check=False)
    assert qbackend.report(model).to_dict()["bytes"] <= 1.05 * (SAMPLES / name / "model.safetensors").stat().st_size
    model.save_pretrained(tmp_path)
    original, saved = (load_file(folder / "model.safetensors") for folder in (SAMPLES / name, tmp_path))
    assert saved.keys() == {key for key in original if ".input_" not in key.replace("input_layernorm", "")}
    assert all(same_bits(tensor.flatten(), original[key].flatten()) for key, tensor in saved.items())


@pytest.mark.slow
@pytest.mark.skipif(not compat.IS_V5, reason="needs the readers of transformers 5")
@pytest.mark.parametrize("name", ["ct-mxfp4", "ct-nvfp4", "mxfp4-gptoss-moe"])
def test_stock_transformers_opens_the_fp4_that_is_written(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    load_sample(name).save_pretrained(tmp_path)
    expected = load_file(SAMPLES / name / "expected.safetensors")
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if "gptoss" in name else {}
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    found = logits(stock.float() if options else stock, expected["input_ids"])  # in bfloat16, a router could differ
    assert relative_error(found, expected["logits"]) < MODEL_ERROR[torch.bfloat16]


def test_model_optimizers_older_checkpoints_have_their_settings_in_a_file_of_their_own(tmp_path):
    folder = shutil.copytree(SAMPLES / "modelopt-nvfp4", tmp_path / "modelopt-nvfp4")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_weights(load_sample("modelopt-nvfp4", folder=tmp_path), load_sample("modelopt-nvfp4"))
    qbackend.load(tiny_model("llama"), device="cpu").save_pretrained(folder)
    assert not (folder / "hf_quant_config.json").exists()


UP = "model.layers.1.mlp.up_proj"
STACK = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("ct-mxfp4", f"{UP}.weight_scale", lambda x: x[:, 1:], "weight_scale' in model.safetensors has shape"),
        ("ct-mxfp4", f"{UP}.weight_scale", lambda x: x | 255, "up_proj' in model.safetensors are damaged: a scale"),
        ("ct-mxfp4", f"{UP}.weight_packed", lambda x: x[:, 1:], "weight_packed' in model.safetensors has 126 columns"),
        ("ct-nvfp4", f"{UP}.weight_global_scale", torch.zeros_like, "global_scale' in model.safetensors is 0.0"),
        ("ct-nvfp4", f"{UP}.weight_global_scale", None, "global_scale' in model.safetensors is missing"),
        ("modelopt-nvfp4", f"{UP}.weight_scale_2", None, "weight_scale_2' in model.safetensors is missing"),
        ("modelopt-nvfp4", f"{UP}.weight_scale", lambda x: x.float(), "weight_scale' in model.safetensors is torch"),
        ("modelopt-fp8", f"{UP}.pre_quant_scale", lambda _: torch.ones(128), "pre_quant_scale' in model.safetensors"),
        ("mxfp4-gptoss-moe", f"{STACK}_scales", None, "gate_up_proj_scales' in model.safetensors is missing"),
        ("mxfp4-gptoss-moe", f"{STACK}_scales", lambda x: x[1:], "gate_up_proj_scales' in model.safetensors has shape"),
        ("mxfp4-gptoss-moe", f"{STACK}_scales", lambda x: x | 255, "0.gate_proj' in model.safetensors are damaged"),
    ],
)
def test_damaged_fp4_is_refused_by_file_and_tensor(name, key, change, message, tmp_path):
    path = shutil.copytree(SAMPLES / name, tmp_path / name) / "model.safetensors"
    tensors = load_file(SAMPLES / name / "model.safetensors")
    original = tensors.pop(key, None)
    save_file(tensors | ({key: change(original).contiguous()} if change else {}), path)
    with pytest.raises(qbackend.CheckpointError, match=message):
        qbackend.load(path.parent, device="cpu", check=False)


@pytest.mark.slow
def test_double_quantized_nf4_is_smaller_in_memory_and_takes_a_state_dict_with_float32_scales():
    plain, double = (
        qbackend.load(tiny_model("llama"), qbackend.NF4(double_quant=each), "cpu") for each in (False, True)
    )
    sizes = [sum(tensor.nbytes for tensor in model.model.layers.buffers()) for model in (plain, double)]
    assert sizes[1] < 0.96 * sizes[0]
    double.load_state_dict(plain.state_dict())
    assert torch.equal(logits(double, tokens()), logits(plain, tokens()))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "bert", "t5", "mixtral", "qwen3moe"])
@pytest.mark.parametrize(
    "quantizer",
    [
        qbackend.NF4(),
        qbackend.NF4(128, double_quant=True),
        qbackend.Int8GPTQ(),
        qbackend.FP8(),
        qbackend.FP8("tensor"),
        qbackend.FP8("block"),
    ],
    ids=repr,
)
def test_what_is_written_reloads_exactly(kind, quantizer, tmp_path):
    model = qbackend.load(
        tiny_model(kind), quantizer, "cpu", calibration=tokens(8, 32) if quantizer.needs_calibration else None
    )
    model.save_pretrained(tmp_path / "first")
    reloaded = qbackend.load(tmp_path / "first", device="cpu")
    assert_same_weights(reloaded, model)
    assert torch.equal(logits(reloaded, tokens()), logits(model, tokens()))
    reloaded.save_pretrained(tmp_path / "second")
    assert files_in(tmp_path / "second")["model.safetensors"] == files_in(tmp_path / "first")["model.safetensors"]


def test_saving_gives_the_same_bytes_after_running_and_moving(tmp_path, device):
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu")
    model.save_pretrained(tmp_path / "before")
    model.to(device).generate(tokens().to(device), max_new_tokens=3)
    model.save_pretrained(tmp_path / "after")
    assert files_in(tmp_path / "after") == files_in(tmp_path / "before")


def test_gptq_is_written_as_vllm_needs_it(tmp_path):
    qbackend.load(tiny_model("llama"), "int8", "cpu", calibration=tokens(8, 32)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config == json.loads((tmp_path / "quantize_config.json").read_text())
    wanted = {
        "bits": 8,
        "group_size": 64,
        "sym": True,
        "desc_act": False,
        "format": "gptq",
        "checkpoint_format": "gptq",
    }
    assert config.items() >= wanted.items()
    assert "dynamic" not in config
    tensors = load_file(tmp_path / "model.safetensors")
    assert (tensors["model.layers.0.mlp.up_proj.qzeros"] == 0x7F7F7F7F).all()
    assert tensors["model.layers.0.mlp.up_proj.scales"].dtype == torch.float16


def test_a_new_save_replaces_the_old_checkpoint_and_nothing_else(tmp_path):
    qbackend.load(tiny_model("llama"), "int8", "cpu", calibration=tokens(8, 32)).save_pretrained(
        tmp_path, max_shard_size="50KB"
    )
    (tmp_path / "notes.txt").write_text("mine")
    reader = qbackend.load(tmp_path, device="cpu")
    before = logits(reader, tokens())
    qbackend.load(tiny_model("llama"), "nf4", "cpu").save_pretrained(tmp_path)
    assert set(files_in(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert torch.equal(logits(reader, tokens()), before)


@pytest.mark.parametrize("failing_move", range(6))
def test_an_interrupted_save_leaves_the_old_checkpoint(tmp_path, monkeypatch, failing_move):
    tiny_model("llama").save_pretrained(tmp_path)
    before, model, moves, replace = (
        files_in(tmp_path),
        qbackend.load(tmp_path, "nf4", "cpu"),
        iter(range(99)),
        Path.replace,
    )

    def interrupted(source, target):
        if next(moves) == failing_move:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.save_pretrained(tmp_path)
    assert files_in(tmp_path) == before


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    tiny_model("llama").save_pretrained(tmp_path)
    before, model, limits = (
        files_in(tmp_path),
        qbackend.load(tmp_path, "nf4", "cpu"),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(qbackend.CheckpointError, match="unchanged"):
            model.save_pretrained(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(tmp_path) == before


def test_another_quant_than_the_checkpoints_is_an_error():
    assert qbackend.report(qbackend.load(SAMPLES / "gptq-int8", "int8", "cpu")).to_dict()["quant"] == "int8, as stored"
    with pytest.raises(qbackend.OptionError, match="already quantized, as int8 and not nf4"):
        qbackend.load(SAMPLES / "gptq-int8", "nf4", "cpu")
