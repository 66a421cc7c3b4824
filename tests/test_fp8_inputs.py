"""The checks of a fused step whose layers round their inputs to FP8 pass honest rounding, and nothing else."""

import warnings
from dataclasses import replace

import pytest
import torch
from helpers import calls, needs_gpu, tiny_model, tokens

import qbackend
from qbackend.conformance import sublayers
from qbackend.core.registry import registry
from qbackend.generation.verify import step as verify_step
from qbackend.plugin import PackedLinear, PortableOperations

HOST = torch.device("cpu")


class Jittered(PortableOperations):
    """Its norms are off in the last places, as another order of sums would leave them."""

    def norm(self, x, norm):
        wobble = torch.arange(x.shape[1]) % 3 - 1
        return (super().norm(x, norm) * (1 + 2**-14 * wobble)).to(x.dtype)


class Unrounded(PortableOperations):
    def linear(self, x, layers, add=None):
        plain = [
            replace(layer, spec=replace(layer.spec, fp8_inputs=False)) if isinstance(layer, PackedLinear) else layer
            for layer in layers
        ]
        return super().linear(x, plain, add)


class WrongActivation(PortableOperations):
    def activated(self, x, layers, activation, gated):
        return super().activated(x, layers, "relu", gated)


def use(operations, monkeypatch):
    monkeypatch.setattr(registry().backend("cpu"), "operations", lambda *_: operations())


def fused_step(dense):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = qbackend.load(dense, qbackend.FP8(activations=True), HOST, dtype="float32")
    return qbackend.report(model).to_dict()["fused_step"]


def test_the_load_check_follows_inputs_that_rounding_tips(monkeypatch):
    use(Jittered, monkeypatch)
    assert fused_step(tiny_model("llama", hidden_size=256))["on"]
    monkeypatch.setattr(verify_step, "following_inputs", lambda operations, _: operations)
    assert "is off by" in fused_step(tiny_model("llama", hidden_size=256))["reason"]


@pytest.mark.parametrize("operations", [Unrounded, WrongActivation])
def test_both_checks_catch_wrong_operations(operations, monkeypatch):
    use(operations, monkeypatch)
    assert "is off by" in fused_step(tiny_model("llama"))["reason"]
    with pytest.raises(Exception, match="the error is"):
        sublayers.matches_portable("mlp_fp8_inputs", HOST, torch.float32)


@pytest.mark.parametrize("name", sublayers.FP8_INPUTS)
def test_the_conformance_cases_follow_inputs_that_rounding_tips(name, monkeypatch):
    use(Jittered, monkeypatch)
    sublayers.matches_portable(name, HOST, torch.float32)
    monkeypatch.setattr(sublayers, "following_inputs", lambda operations, _: operations)
    with pytest.raises(Exception, match="the error is"):
        sublayers.matches_portable(name, HOST, torch.float32)


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cuda_generates_in_the_fused_step(dtype):
    model = qbackend.load(tiny_model("llama", hidden_size=128), qbackend.FP8(activations=True), "cuda:0", dtype=dtype)
    assert qbackend.report(model).to_dict()["fused_step"]["on"]
    before = calls(model)
    model.generate(tokens().cuda(), max_new_tokens=4)
    assert calls(model) == before | {"fused": before["fused"] + 1}
