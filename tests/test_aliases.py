"""`load` takes the arguments of `from_pretrained` whose meaning is plain, and refuses the others."""

import pytest
import torch
import transformers
from helpers import logits, tiny_model, tokens

import qbackend
from qbackend import BackendUnavailableError, CheckpointError, OptionError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model("mistral").save_pretrained(path)
    return path


def placement(folder, **options):
    return qbackend.plan(folder, "nf4", **options).placement


def test_a_device_map_that_names_one_device_is_that_device(folder, device):
    index = -1 if device.type == "cpu" else device.index
    for device_map in (str(device), device, index, {"": index}, {"model": device, "lm_head": str(device)}):
        assert placement(folder, device_map=device_map).home == device
    assert placement(folder, device=index).home == device
    assert placement(folder, device=[index]).home == device
    assert placement(folder, device_map="auto").reasons["device"].startswith("the best available")


def test_torch_dtype_is_the_compute_dtype_and_wins_over_a_preset(folder, tmp_path):
    (tmp_path / "preset.yaml").write_text("dtype: float16")
    options = {"torch_dtype": torch.bfloat16, "low_cpu_mem_usage": True, "preset": tmp_path / "preset.yaml"}
    assert placement(folder, **options).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"device_map": "balanced"}, OptionError, "no device_map='balanced'"),
        ({"device_map": {"": "disk"}}, OptionError, "no device_map='disk'"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, OptionError, "places the modules itself"),
        ({"device_map": ["cpu"]}, OptionError, "no device_map="),
        ({"device": 99}, BackendUnavailableError, ":99' is not available"),
        ({"device": -2}, OptionError, "-2 is not a device"),
        ({"device": True}, OptionError, "True is not a device"),
        ({"torch_dtype": "auto", "dtype": "float32"}, OptionError, "Pass only one"),
        ({"low_cpu_mem_usage": "no"}, OptionError, "must be True or False"),
        ({"config": {}}, OptionError, "config must be"),
        ({"config": transformers.MistralConfig(), "no_field": 1}, OptionError, "Unknown option 'no_field'"),
        ({"offload_folder": "offload"}, OptionError, "Unknown option 'offload_folder'"),
    ],
)
def test_what_is_not_plain_is_refused(folder, options, kind, message):
    with pytest.raises(kind, match=message):
        placement(folder, **options)


def test_use_safetensors_chooses_the_file(tmp_path):
    def load(model, **options):
        return logits(qbackend.load(model, "nf4", "cpu", check=False, **options), tokens())

    other = tiny_model("mistral", initializer_range=0.1)
    tiny_model("mistral").save_pretrained(tmp_path)
    torch.save(other.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(load(tmp_path, use_safetensors=False), load(other))
    assert torch.equal(load(tmp_path, use_safetensors=True), load(tiny_model("mistral")))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="use_safetensors=True"):
        load(tmp_path, use_safetensors=True)


def test_a_config_replaces_the_checkpoints_and_is_not_changed(folder, tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder, sliding_window=4)
    config.save_pretrained(tmp_path)
    before = config.to_dict()
    for given in (config, tmp_path):
        options = {"config": given, "rms_norm_eps": 0.5, "attn_implementation": "eager"}
        loaded = qbackend.load(folder, "nf4", "cpu", check=False, **options).config
        assert (loaded.sliding_window, loaded.rms_norm_eps, loaded._attn_implementation) == (4, 0.5, "eager")
    assert config.to_dict() == before
