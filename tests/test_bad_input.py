"""Mistakes get a short error that names the cause, and change nothing."""

import copy
import json
import pickle
import random
import shutil

import pytest
import torch
from helpers import logits, tiny_model, tokens
from safetensors.torch import load_file, save_file
from test_formats import NAMES, SAMPLES, load_sample

import qbackend
from qbackend import BackendUnavailableError, CheckpointError, OptionError
from qbackend.checkpoints.random_init import RandomWeights


@pytest.fixture
def folder(tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_tensors(folder, edit, name="model.safetensors"):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    edit(tensors)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / name, {"format": "pt"})


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"quant": "nf5"}, OptionError, "Unknown quantizer 'nf5'. Did you mean 'nf4'"),
        ({"quant": qbackend.NF4}, OptionError, "Unknown quantizer"),
        ({"device": "gpu"}, OptionError, "Unknown device 'gpu'"),
        ({"device": "cpu:x"}, OptionError, "is not a device"),
        ({"device": []}, OptionError, "empty list"),
        ({"device": ["cpu", "cpu"]}, OptionError, "twice"),
        ({"device": "cuda:99"}, BackendUnavailableError, "'cuda:99' is not available"),
        ({"device": "hpu"}, BackendUnavailableError, "'hpu' is not available.*fallback='cpu'"),
        ({"fallback": "cuda"}, OptionError, "fallback must be"),
        ({"dtype": torch.float64}, OptionError, "Unknown dtype 'float64'"),
        ({"check": "some"}, OptionError, "check must be"),
        ({"context": 0}, OptionError, "context must be"),
        ({"context": 10**400}, OptionError, "context must be"),
        ({"preset": ["vllm"]}, OptionError, "preset must be"),
        ({"preset": "p" * 300}, OptionError, "Unknown preset"),
        ({"preset": "~no-such-user/preset.yaml"}, OptionError, "Unknown preset"),
        ({"trust_remote_code": "false"}, OptionError, "trust_remote_code must be True or False"),
        ({"local_files_only": "false"}, OptionError, "local_files_only must be True or False"),
        ({"gguf_file": "model.gguf"}, CheckpointError, "'model.gguf' of .* is missing"),
        ({"gguf_file": 4}, OptionError, "gguf_file must be"),
        ({"load_in_8bit": True}, OptionError, "Use quant= instead"),
        ({"adapter": True}, CheckpointError, "needs adapter_config.json"),
        ({"max_memory": {"cpu": "lots"}}, OptionError, "not a size"),
        ({"max_memory": {"cuda:7": 1}}, OptionError, "max_memory names"),
        ({"skip": ["o_prj"]}, OptionError, "'o_prj' matches no linear layer.*o_proj"),
        ({"skip": "*"}, OptionError, "no linear layer left"),
        ({"calibraton": "auto"}, OptionError, "Unknown option 'calibraton'. Did you mean 'calibration'"),
        ({"device_map": "auto"}, OptionError, "device_map= and device= set the same thing"),
        ({"calibration": tokens(1, 8)}, OptionError, "has 8 tokens"),
        ({"calibration": tokens(8, 64) + 500}, OptionError, "from 0 to 202"),
        ({"calibration": "no-such-file.txt"}, OptionError, "Cannot read 'no-such-file.txt'"),
        ({"calibration": ["some text"]}, OptionError, "tokenizer.*token ids"),
        ({"calibration": 5}, OptionError, "calibration must be"),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_bad_arguments(folder, options, kind, message):
    with pytest.raises(kind, match=message):
        qbackend.load(folder, **{"quant": "nf4", "device": "cpu", **options})


def test_a_missing_device_becomes_the_cpu_only_on_request(folder):
    with pytest.warns(RuntimeWarning, match="'hpu' is not available.*Running on the CPU"):
        model = qbackend.load(folder, "nf4", "hpu", fallback="cpu")
    assert qbackend.report(model).to_dict()["reasons"]["device"].startswith("fallback")


def test_things_that_are_no_model(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "q4.gguf").write_bytes(b"GGUF")
    cases = {
        tmp_path / "empty": "no config.json",
        tmp_path: "holds GGUF files",
        tmp_path / "llama": "q4.gguf is damaged",
        tmp_path / "llama" / "q8.gguf": "There is no file",
        "a" * 300: "neither",
        "~no-such-user/model": "neither",
        tmp_path / "file": "is a file",
        tmp_path / "gone": "neither a folder",
        "a/b": "neither",
    }
    for name, message in cases.items():
        with pytest.raises(CheckpointError, match=message):
            qbackend.load(name, "nf4", local_files_only=True)
    for thing, message in [(3, "must be a hub id"), (torch.nn.Linear(4, 4), "lone layer")]:
        with pytest.raises(OptionError, match=message):
            qbackend.load(thing, "nf4")


@pytest.mark.parametrize("quant", ["nf4", "int8", "fp8"])
@pytest.mark.parametrize(
    "name", ["model.layers.1.mlp.down_proj.weight", "model.layers.1.self_attn.k_proj.bias", "model.norm.weight"]
)
def test_nan_weights_are_named_and_the_module_is_left_as_it_was(name, quant):
    model = tiny_model("qwen2").train()
    model.get_parameter(name).data.view(-1)[3] = torch.nan
    modules, tensors, kind = list(model.modules()), list(model.parameters()), type(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=f"'{name}' holds NaN"):
        qbackend.load(model, quant, "cpu", dtype="bfloat16")
    assert list(model.modules()) == modules
    assert list(map(id, model.parameters())) == list(map(id, tensors))
    assert type(model) is kind
    assert all(module.training for module in modules)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


class WritesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_file_loads_but_its_pickle_never_runs(folder):
    expected = logits(qbackend.load(folder, "nf4", "cpu"), tokens())
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert torch.equal(logits(qbackend.load(folder, "nf4", "cpu"), tokens()), expected)
    for write in (torch.save, lambda value, path: path.write_bytes(pickle.dumps(value, protocol=2))):
        write({"weight": WritesAFile(folder / "ran")}, folder / "pytorch_model.bin")
        with pytest.raises(CheckpointError, match="runs no pickled code"):
            qbackend.load(folder, "nf4", "cpu")
    assert not (folder / "ran").exists()


def test_remote_code_runs_only_when_trusted(folder):
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(folder / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.Qwen2Config):\n    model_type = 'own'\n"
        "class Own(transformers.Qwen2ForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_json(folder / "config.json", lambda c: c.update(model_type="own", architectures=["Own"], auto_map=classes))
    with pytest.raises(CheckpointError, match="trust_remote_code=True"):
        qbackend.load(folder, "nf4", "cpu")
    assert not (folder / "ran").exists()
    assert type(qbackend.load(folder, "nf4", "cpu", trust_remote_code=True)).__name__ == "Own"


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("sample", "edit", "message"),
    [
        (None, lambda t: t.pop(f"{UP}.weight"), f"lacks tensor '{UP}.weight'"),
        (None, lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"][:-1]}), f"'{UP}.weight'.*shape"),
        (None, lambda t: t.update({f"{UP}.weight_scale": torch.ones(1)}), f"'{UP}.weight_scale'.*no place"),
        (None, lambda t: t.update({"model.layers.2.mlp.up_proj.weight": torch.ones(2, 2)}), "layers.2.*no place"),
        (
            None,
            lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].to(torch.float8_e4m3fn)}),
            "names no quantization",
        ),
        ("bnb-nf4", lambda t: t.pop(f"{UP}.weight.absmax"), "absmax' in model.safetensors is missing"),
        ("bnb-nf4", lambda t: t[f"{UP}.weight.absmax"].fill_(torch.inf), f"'{UP}'.*scale is NaN or infinite"),
        ("bnb-nf4", lambda t: t[f"{UP}.weight.quant_map"].mul_(2), "is not the nf4 table"),
        ("gptq-int8", lambda t: t[f"{UP}.g_idx"].add_(1), "g_idx.*outside 0 to 1"),
        ("gptq-int8", lambda t: t[f"{UP}.g_idx"][:5].fill_(1), "g_idx.*unequal size"),
        ("gptq-int8", lambda t: t[f"{UP}.qzeros"].add_(0x01010101), "mislabelled"),
        ("gptq-int8", lambda t: t.update({f"{UP}.bias": torch.ones(384)}), f"'{UP}.bias'.*no place"),
        ("ct-fp8-dynamic", lambda t: t[f"{UP}.weight"].view(torch.uint8)[0].fill_(0x7F), "FP8 code is NaN"),
        ("ct-fp8-dynamic", lambda t: t.pop(f"{UP}.weight_scale"), f"'{UP}.weight'.*names no quantization"),
        ("ct-w8a16", lambda t: t[f"{UP}.weight_shape"].mul_(2**20), "weight_packed.*has shape"),
        ("fp8-block", lambda t: t.update({f"{UP}.weight_scale_inv": torch.ones(2, 2)}), "weight_scale_inv.*has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_tensors_are_named(folder, sample, edit, message):
    if sample:
        folder = shutil.copytree(SAMPLES / sample, folder.parent / sample)
    edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=message):
        qbackend.load(folder, None if sample else "nf4", "cpu")


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        ("gptq-int8", {"quant_method": "hqq"}, "quant_method 'hqq'"),
        ("gptq-int8", {"format": "marlin"}, "format='marlin'"),
        ("gptq-int8", {"bits": 3}, "bits=3"),
        ("gptq-int8", {"format": "gptq_v2"}, "disagree"),
        ("awq-gemm", {"version": "gemv"}, "version='gemv'"),
        ("ct-w8a16", {"transform_config": {"rotate": 1}}, "transform_config"),
        ("ct-w8a16", {"format": "mxfp8-quantized"}, "mxfp8"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
        ("bnb-nf4", {"quant_method": "gptq", "load_in_4bit": False, "bits": 4}, "no tensor is stored that way"),
    ],
)
def test_variants_that_cannot_be_read_are_refused_by_name(tmp_path, sample, change, message):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / sample)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(CheckpointError, match=message):
        qbackend.load(folder, device="cpu")


def test_damaged_files(folder):
    data = (folder / "model.safetensors").read_bytes()
    for size in (0, 5, len(data) // 2, len(data) - 1):
        (folder / "model.safetensors").write_bytes(data[:size])
        with pytest.raises(CheckpointError, match=r"model\.safetensors is damaged"):
            qbackend.load(folder, "nf4", "cpu")
    (folder / "model.safetensors").unlink()
    (folder.parent / "outside.safetensors").write_bytes(data)
    for shard, message in [("../outside.safetensors", "outside the checkpoint"), ("gone.safetensors", "missing")]:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"model.norm.weight": shard}}))
        with pytest.raises(CheckpointError, match=message):
            qbackend.load(folder, "nf4", "cpu")
    (folder / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match="not valid JSON"):
        qbackend.load(folder, "nf4", "cpu")


@pytest.mark.parametrize(
    ("change", "message"), [({"num_hidden_layers": 10**9}, "limit"), ({"intermediate_size": 2**19}, "files hold")]
)
def test_a_config_cannot_cause_a_huge_allocation(tmp_path, change, message):
    folder = shutil.copytree(SAMPLES / "bnb-nf4", tmp_path / "sample")
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(CheckpointError, match=message):
        qbackend.load(folder, device="cpu")


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("t5", {"num_decoder_layers": 10**9}, "num_decoder_layers=1000000000. The limit"),
        ("gpt2", {"n_layer": 10**9}, "n_layer=1000000000. The limit"),
        ("llama", {"vision_config": {"depth": 10**9}}, "depth=1000000000. The limit"),
        ("mixtral", {"num_hidden_layers": 2000, "num_local_experts": 2000}, "experts in all"),
        ("mixtral", {"num_local_experts": 0}, "but 0 experts"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok=5, but 4 experts"),
        ("llama", {"architectures": ["BertModel"]}, "cannot build"),
        ("llama", {"text_config": {}}, "Cannot read the config"),
        ("llama", {"sliding_window": "wide"}, "sliding_window='wide'"),
    ],
    ids=str,
)
def test_impossible_configs_are_refused_before_the_weights_are_looked_for(tmp_path, kind, change, message):
    tiny_model(kind).config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(change))
    with pytest.raises(CheckpointError, match=message):
        qbackend.plan(tmp_path, "nf4", "cpu")


def test_a_shape_for_random_weights_has_the_same_limits(folder):
    edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=10**9))
    with pytest.raises(CheckpointError, match="The limit"):
        RandomWeights(folder / "config.json", torch.device("cpu"))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / "model.safetensors").unlink()
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n")
    with pytest.raises(CheckpointError, match=f"{name} is a Git LFS pointer"):
        qbackend.load(folder, "nf4", "cpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('quant: {name: fp8, activations: "false"}', "activations.*True or False"),
        ('quant: {name: nf4, double_quant: "no"}', "double_quant.*True or False"),
        ("quant: {name: int8, group_size: 64.0}", "group_size.*whole number"),
        ('quantize_head: "false"', "quantize_head must be"),
        ("context: 2031-14-01", "Cannot read the preset"),
    ],
)
def test_bad_presets(folder, text, message):
    (folder / "preset.yaml").write_text(text)
    with pytest.raises(OptionError, match=message):
        qbackend.plan(folder, preset=folder / "preset.yaml")


@pytest.mark.parametrize(
    ("quantizer", "name", "value"),
    [
        (qbackend.FP8, "activations", "false"),
        (qbackend.NF4, "double_quant", "false"),
        (qbackend.NF4, "block_size", 64.0),
        (qbackend.Int8GPTQ, "activation_order", "false"),
        (qbackend.Int8GPTQ, "group_size", 64.0),
        (qbackend.Int8GPTQ, "damping", True),
    ],
)
def test_wrongly_typed_settings_of_quantizers(quantizer, name, value):
    with pytest.raises(OptionError, match=f"{name} must be"):
        quantizer(**{name: value})


DAMAGE = [
    lambda tensors, key: tensors.pop(key),
    lambda tensors, key: tensors.update({f"{key}_": tensors.pop(key)}),
    lambda tensors, key: tensors.update({key: tensors[key].flatten()[:0]}),
    lambda tensors, key: tensors.update({key: torch.atleast_1d(tensors[key])[:-1]}),
    lambda tensors, key: tensors.update({key: torch.stack([tensors[key]] * 2)}),
    lambda tensors, key: tensors.update({key: tensors[key].to(torch.bool)}),
]


@pytest.mark.parametrize("name", NAMES)
def test_fuzzed_checkpoints_are_refused_or_unchanged(name, tmp_path):
    draw, expected = random.Random(name), logits(load_sample(name), tokens())
    keys = sorted(load_file(SAMPLES / name / "model.safetensors"))
    for damage in DAMAGE * 2:
        key = draw.choice(keys)
        folder = shutil.copytree(SAMPLES / name, tmp_path / name, dirs_exist_ok=True)
        edit_tensors(folder, lambda tensors, damage=damage, key=key: damage(tensors, key))
        try:
            model = load_sample(name, folder=tmp_path)
        except CheckpointError:
            continue
        assert torch.equal(logits(model, tokens()), expected), key
