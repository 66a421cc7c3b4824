"""What each release saved must open in every later one, with the same results.

Each folder of tests/released/VERSION/ is a checkpoint that the release wrote, with the float32 logits that it gave
(expected.safetensors). Some also hold the model's state dict and a trace from `save_trace`. Never regenerate them.
"""

import json
from pathlib import Path

import pytest
import torch
from helpers import MODEL_ERROR, logits, relative_error, tiny_model
from safetensors.torch import load_file

import qbackend
from qbackend.utils import compat

RELEASED = Path(__file__).parent / "released"


def folders_with(filename):
    folders = [path.parent for path in sorted(RELEASED.glob(f"*/*/{filename}"))]
    assert folders
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: f"{folder.parent.name}/{folder.name}")


def load(folder, device="cpu"):
    if not compat.IS_V5 and folder.name.startswith("qwen3moe"):
        pytest.skip("transformers 4 does not read num_local_experts, so the release could not open this there either")
    return qbackend.load(folder, device=device, dtype="float32")


def logit_error(model, folder):
    expected = load_file(folder / "expected.safetensors")
    return relative_error(logits(model, expected["input_ids"]), expected["logits"])


def quantization_config(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


@folders_with("model.safetensors")
def test_a_checkpoint_gives_the_same_logits_and_is_saved_again_unchanged(folder, device, tmp_path):
    model = load(folder, device)
    assert logit_error(model, folder) < MODEL_ERROR[torch.float32]

    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
    assert quantization_config(tmp_path) == quantization_config(folder)


@folders_with("state_dict.st")
def test_a_state_dict_restores_the_same_logits(folder):
    model = load(folder)
    model.load_state_dict({key: torch.ones_like(tensor) for key, tensor in model.state_dict().items()})
    assert logit_error(model, folder) > 0.1

    model.load_state_dict(load_file(folder / "state_dict.st"))
    assert logit_error(model, folder) < MODEL_ERROR[torch.float32]


@folders_with("trace.st")
def test_a_trace_agrees_with_its_model(folder):
    comparison = qbackend.compare(folder / "trace.st", load(folder)).to_dict()
    assert comparison["agree"]
    assert comparison["same_quantization"]
    assert comparison["logit_error"] < MODEL_ERROR[torch.float32]


def test_a_preset_means_the_same():
    preset = RELEASED / "0.1.0" / "preset.yaml"
    from_preset = qbackend.plan(tiny_model("llama"), preset=preset, device="cpu")
    from_arguments = qbackend.plan(
        tiny_model("llama"), quant=qbackend.NF4(double_quant=True), skip=["o_proj"], context=512, device="cpu"
    )
    assert from_preset.placement.quantizer == qbackend.NF4(double_quant=True)
    assert from_preset.placement.layers == from_arguments.placement.layers
    assert from_preset.placement.context == 512
