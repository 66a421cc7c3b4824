import json

import pytest
import torch
from helpers import decoded_twin, tiny_model, tokens

import qbackend
from qbackend.comparison import Comparison
from qbackend.traces import Trace


def load(device="cpu", dtype="float32"):
    return qbackend.load(tiny_model("qwen2", num_hidden_layers=6), "nf4", device, dtype=dtype)


def test_devices_and_dtypes_agree_within_rounding(device):
    found = qbackend.compare(load(), load(device, "bfloat16"), tokens(4, 64)).to_dict()
    assert found["agree"]
    assert found["top_token_agreement"] > 0.9
    assert all(flip["near_tie"] for flip in found["different_tokens"])
    assert [block["devices"] for block in found["blocks"]] == [["cpu", str(device)]] * 6


@pytest.mark.parametrize("factor", [-1, torch.nan])
def test_the_first_block_that_diverges_is_named(factor):
    broken = load()
    broken.model.layers[3].mlp.register_forward_hook(lambda _, x, y: y * factor)
    result = qbackend.compare(decoded_twin(tiny_model("qwen2", num_hidden_layers=6), broken), broken)
    found = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert found["first_divergence"]["name"] == "model.layers.3"
    assert not found["agree"]
    assert not all(flip["near_tie"] for flip in found["different_tokens"])
    assert "model.layers.3 on cpu / cpu" in str(result)


def test_a_near_tie_is_told_from_a_fault():
    def trace(*rows):
        return Trace(tokens(1, 2), {}, torch.tensor([rows]), {"dtype": "bfloat16", "devices": {}})

    found = Comparison(trace([9.0, 8.9, 0], [9, 5, 0]), trace([8.9, 9.0, 0], [5, 9, 0])).to_dict()
    assert [flip["near_tie"] for flip in found["different_tokens"]] == [True, False]


def test_quantization_loss_is_not_called_a_fault():
    assert "quantization loss" in str(qbackend.compare(tiny_model("qwen2", num_hidden_layers=6), load()))


def test_a_saved_trace_stands_in_for_a_model(tmp_path):
    qbackend.save_trace(load(), tmp_path / "trace", tokens(1, 9))
    assert qbackend.compare(load(), tmp_path / "trace").to_dict()["logit_error"] == 0
    with pytest.raises(qbackend.OptionError, match="cannot be compared"):
        qbackend.compare(tiny_model("qwen2"), tmp_path / "trace")
    (tmp_path / "trace").write_text("not a trace")
    with pytest.raises(qbackend.CheckpointError, match="is not a trace"):
        qbackend.compare(load(), tmp_path / "trace")


def load_experts(kind, dtype):
    return qbackend.load(tiny_model(kind, num_hidden_layers=4), "nf4", "cpu", dtype=dtype)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3moe"])
def test_a_router_that_rounding_tips_is_no_fault(kind, tmp_path):
    rounded, exact, ids = load_experts(kind, "bfloat16"), load_experts(kind, "float32"), tokens(4, 64)
    assert not Comparison(Trace.of(rounded, ids), Trace.of(exact, ids)).to_dict()["agree"]
    assert qbackend.compare(rounded, exact, ids).to_dict()["agree"]
    qbackend.save_trace(rounded, tmp_path / "trace", ids)
    assert qbackend.compare(exact, tmp_path / "trace").to_dict()["agree"]


@pytest.mark.parametrize("part", [0, 1, 2])
def test_a_wrong_router_is_a_fault(part):
    def spoil(_, __, route):
        if isinstance(route, torch.Tensor):  # transformers 4 gives scores alone
            return route.flip(-1)
        scores, weights, choices = route
        mirrored = scores.flip(-1), weights, 7 - choices
        return [mirrored, (scores, weights / 4, choices), (scores, weights, (choices + 1) % 8)][part]

    broken = load_experts("qwen3moe", "bfloat16")
    broken.model.layers[0].mlp.gate.register_forward_hook(spoil)
    found = qbackend.compare(load_experts("qwen3moe", "bfloat16"), broken, tokens(4, 64)).to_dict()
    assert found["first_divergence"]["name"] == "model.layers.0"
