"""A quantized layer behaves as a linear one does, wherever that can be right."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import random_weight, relative_error

import qbackend
from qbackend.checks.kernels import KernelChecker
from qbackend.core.weights import input_scales, round_inputs
from qbackend.plugin import QuantizedLinear


@pytest.fixture
def pair(device):
    """A layer with a column order, and its dense weight."""
    weight = replace(random_weight("int8", 24, 256), order=torch.randperm(256, dtype=torch.int32))
    return QuantizedLinear(
        "layer", weight, torch.randn(24), device, torch.float32, KernelChecker()
    ), weight.decode().to(device)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_input_and_the_bias(pair, compiled):
    layer, dense = pair
    x = torch.randn(2, 3, 256, device=dense.device, requires_grad=True)
    layer.bias.requires_grad_()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    ours, theirs = (
        torch.autograd.grad(y.relu_().square().sum(), [x, layer.bias])
        for y in (call(x), F.linear(x, dense, layer.bias))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_the_weight_reads_as_the_dense_one_and_refuses_writes(pair):
    layer, dense = pair
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == (dense.shape, dense.dtype, dense.device)
    assert torch.equal(layer.weight * 1, dense)
    writes = [
        lambda: layer.weight.add_(1),
        lambda: layer.weight.data.zero_(),
        lambda: layer.weight.detach().zero_(),
        lambda: setattr(layer.weight, "data", dense),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: torch.add(dense, 1, out=layer.weight),
        lambda: setattr(layer, "weight", torch.nn.Parameter(dense)),
    ]
    for write in writes:
        with pytest.raises(qbackend.QBackendError, match="cannot be changed"):
            write()


def test_wrong_inputs_are_refused_and_autocast_is_followed(pair):
    layer, dense = pair
    x = torch.randn(3, 256, device=dense.device)
    for wrong in (x[:, :-1], x.half(), x.to("meta")):
        with pytest.raises(qbackend.OptionError, match=r"'layer' takes torch.float32 \[..., 256\]"):
            layer(wrong)
    with torch.autocast(dense.device.type, torch.bfloat16):
        found = layer(x.bfloat16())
    assert relative_error(found, F.linear(x, dense, layer.bias)) < 0.01
    layer.bias = torch.nn.Parameter(torch.ones(3, device=dense.device))
    with pytest.raises(qbackend.OptionError, match="bias"):
        layer(x)


def test_state_dicts_round_trip_and_are_validated(pair):
    layer, dense = pair
    other, state = copy.deepcopy(layer), layer.state_dict()
    other.load_state_dict(state | {"scales": state["scales"] * 2})
    assert torch.equal(other.weight * 1, dense * 2)
    for change, message in [
        ({"order": state["order"] * 2}, "not a permutation"),
        ({"codes": state["codes"][1:]}, "codes must be"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            other.load_state_dict(state | change)


def test_any_module_converts_with_its_shared_layers_and_hooks():
    shared, attention = torch.nn.Linear(32, 32), torch.nn.MultiheadAttention(32, 4)
    model, seen = torch.nn.Sequential(shared, torch.nn.ReLU(), shared), []
    shared.register_forward_hook(lambda *_: seen.append(1))
    x = torch.randn(500, 32)
    expected = model(x), attention(x, x, x)[0]
    qbackend.load(model, "int8", "cpu", calibration=[x])
    qbackend.load(attention, "fp8", "cpu")  # reads out_proj.weight itself
    seen.clear()
    assert model[0] is model[2]
    assert isinstance(model[0], QuantizedLinear)
    assert relative_error(model(x), expected[0]) < 0.02
    assert seen == [1, 1]
    assert 0 < relative_error(attention(x, x, x)[0], expected[1]) < 0.06


def test_fp8_inputs_are_rounded_as_the_dtype_rounds_them(device):
    x = torch.randn(64, 4096) * torch.randn(64, 4096).mul(3).exp()
    scales = input_scales(x)
    assert torch.equal(
        round_inputs(x.to(device)).cpu(), (x * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales
    )


def test_a_wrong_to_dense_gives_no_gradient(monkeypatch):
    layer = QuantizedLinear(
        "layer", random_weight("nf4", 25, 192), None, torch.device("cpu"), torch.float32, KernelChecker()
    )
    monkeypatch.setattr(type(layer.choice.kernel), "to_dense", lambda *_: torch.zeros(25, 192))
    with pytest.raises(qbackend.ConsistencyError, match="weights wrongly"):
        layer(torch.ones(192, requires_grad=True)).sum().backward()
