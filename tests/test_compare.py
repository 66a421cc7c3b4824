import copy
import json

import pytest
import torch
import transformers
from helpers import dequantized_model, tiny_model, tokens
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qbackend
from qbackend.backends.cpu.operations import CpuOperations
from qbackend.tools.compare import Comparison
from qbackend.tools.trace_file import TRACE_FORMAT, Trace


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
    result = qbackend.compare(dequantized_model(tiny_model("qwen2", num_hidden_layers=6), broken), broken)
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


def saved(model, path, ids=None):
    qbackend.save_trace(model, path, tokens(2, 24) if ids is None else ids)
    return path


def saved_as_first_released(model, path):
    """A trace with only what the first release wrote: tokens, logits, block outputs and three facts."""
    with safe_open(saved(model, path), "pt") as file:
        facts = json.loads(file.metadata()[TRACE_FORMAT])
    tensors = {key: x.clone() for key, x in load_file(path).items() if key.startswith(("tokens", "logits", "block."))}
    save_file(tensors, path, {TRACE_FORMAT: json.dumps({key: facts[key] for key in ("dtype", "quant", "devices")})})
    return path


def load_magnifier(dtype):
    """A healthy model whose last block has attention so sharp that it magnifies the rounding before it."""
    dense = tiny_model("llama", num_hidden_layers=12)
    attention = dense.model.layers[-1].self_attn
    attention.q_proj.weight.data *= 30
    attention.o_proj.weight.data *= 16
    return qbackend.load(dense.bfloat16(), "nf4", "cpu", dtype=dtype)


def test_rounding_that_a_block_magnifies_is_no_fault(tmp_path):
    exact, rounded = load_magnifier("float32"), load_magnifier("bfloat16")
    old = [saved_as_first_released(exact, tmp_path / "a"), saved_as_first_released(rounded, tmp_path / "b")]
    new = [saved(exact, tmp_path / "c"), saved(rounded, tmp_path / "d")]

    blind = qbackend.compare(*old)
    assert blind.to_dict()["first_divergence"]["name"] == "model.layers.11"
    assert not blind.to_dict()["conclusive"]
    assert "a fault" not in str(blind)

    for sides in ((exact, rounded), (rounded, exact), (exact, old[1]), (old[0], rounded), new, (old[0], new[1])):
        assert qbackend.compare(*sides, tokens(2, 24)).to_dict()["agree"]


@pytest.mark.parametrize("form", ["model", "new trace", "old trace"])
@pytest.mark.parametrize("broken_side", [0, 1])
def test_a_faulty_block_is_named_and_no_later_one_is_blamed(form, broken_side, tmp_path):
    sides = [load(dtype="bfloat16"), load(dtype="bfloat16")]
    sides[broken_side].model.layers[2].mlp.register_forward_hook(lambda _, x, y: y * 0.7)
    if form != "model":
        sides[0] = (saved if form == "new trace" else saved_as_first_released)(sides[0], tmp_path / "trace")
    found = qbackend.compare(*sides, tokens(2, 24)).to_dict()
    assert [block["name"] for block in found["blocks"] if block["diverges"]] == ["model.layers.2"]
    assert (found["agree"], found["conclusive"], found["same_inputs"]) == (False, True, True)


def test_two_saved_traces_show_an_erratic_block(tmp_path):
    broken = load(dtype="bfloat16")
    broken.model.layers[2].mlp.register_forward_hook(lambda _, x, y: y * (1 + torch.randn_like(y)))
    found = qbackend.compare(saved(load(), tmp_path / "a"), saved(broken, tmp_path / "b")).to_dict()
    assert found["first_divergence"]["name"] == "model.layers.2"
    assert (found["conclusive"], found["same_inputs"]) == (True, False)


@pytest.mark.parametrize("broken_side", [0, 1])
def test_a_faulty_head_is_named(broken_side):
    sides = [load(dtype="bfloat16"), load(dtype="bfloat16")]
    sides[broken_side].lm_head.weight.data *= 1.1  # which changes no top token
    assert qbackend.compare(*sides).to_dict()["first_divergence"]["name"] == "output head"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_faulty_fused_step_is_named(dtype, monkeypatch, tmp_path):
    healthy = saved(load(), tmp_path / "healthy")
    model = load(dtype=dtype)
    activated = CpuOperations.activated
    monkeypatch.setattr(
        CpuOperations, "activated", lambda self, x, layers, *rest: activated(self, x, layers[::-1], *rest)
    )
    broken = saved(model, tmp_path / "broken")
    for sides in ((healthy, model), (broken, healthy)):
        assert qbackend.compare(*sides).to_dict()["first_divergence"]["name"] == "fused step"


def test_fp8_activations_that_rounding_tips_are_no_fault(tmp_path):
    def load_fp8(nudge):
        dense = tiny_model("qwen2", num_hidden_layers=4)
        dense.model.embed_tokens.weight.data *= 1 + nudge * torch.randn_like(dense.model.embed_tokens.weight)
        return qbackend.load(dense, qbackend.FP8(activations=True), "cpu", dtype="float32")

    first, second = saved(load_fp8(0), tmp_path / "first"), load_fp8(1e-5)
    assert qbackend.compare(first, second).to_dict()["agree"]
    assert not qbackend.compare(first, saved(second, tmp_path / "second")).to_dict()["conclusive"]


def test_an_encoder_and_a_decoder_are_each_fed(device):
    exact = qbackend.load(tiny_model("t5"), "nf4", "cpu", dtype="float32")
    assert qbackend.compare(exact, qbackend.load(tiny_model("t5"), "nf4", device, dtype="bfloat16")).to_dict()["agree"]


def test_a_block_that_runs_several_times():
    config = transformers.AlbertConfig(
        vocab_size=203, hidden_size=64, num_attention_heads=2, intermediate_size=64, num_hidden_layers=3
    )
    dense = transformers.AlbertForMaskedLM(config).eval()
    exact, rounded = (qbackend.load(copy.deepcopy(dense), "nf4", "cpu", dtype=x) for x in ("float32", "bfloat16"))
    assert qbackend.compare(exact, rounded).to_dict()["agree"]
