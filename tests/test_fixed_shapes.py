"""Generation at fixed shapes, which CUDA captures in a graph. Here the CPU is told to use it too."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import MODEL_ERROR, calls, dequantized_model, logits, relative_error, tiny_model, tokens
from test_ecosystem import with_lora

import qbackend
from qbackend.backends.cpu import CpuBackend
from qbackend.generation.families import FAMILIES
from qbackend.generation.static_graph import StaticSession
from qbackend.nn.portable_recurrence import DeltaInputs, run_in_chunks, run_in_order
from qbackend.utils import compat

V5_ONLY = [("gpt2", "float16"), ("mixtral", "float32")]  # transformers 4.55 gives these no static cache
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def cpu_with_buckets(monkeypatch):
    monkeypatch.setattr(CpuBackend, "prompt_bucket", lambda _, count: -(-count // 16) * 16)
    for name in ("Gemma2ForCausalLM", "GPT2LMHeadModel", "GptOssForCausalLM", "MixtralForCausalLM", "Phi3ForCausalLM"):
        monkeypatch.delitem(FAMILIES, name)  # as for similar classes that the fused step does not support


@pytest.mark.parametrize(
    ("kind", "dtype"), [("opt", "bfloat16"), ("gemma2", "bfloat16"), *(V5_ONLY if compat.IS_V5 else [])]
)
def test_each_step_gives_the_stock_logits(kind, dtype, device, monkeypatch):
    model = qbackend.load(tiny_model(kind), "nf4", device, dtype=dtype)
    twin, facts = dequantized_model(tiny_model(kind), model), qbackend.report(model).to_dict()["fixed_shapes"]
    assert facts == {"on": True, "captured": True, "reason": None}
    steps, advance = [], StaticSession.advance
    monkeypatch.setattr(StaticSession, "advance", lambda *args: steps.append(found := advance(*args).clone()) or found)
    for length in (13, 10):  # the second reuses the first one's recording
        steps.clear()
        mask = (torch.arange(length + 11) >= torch.tensor([[0], [4]])).long()
        inputs = {"attention_mask": mask[:, :length].to(device), "max_new_tokens": 12, "eos_token_id": None}
        text = model.generate(tokens(2, length).to(device), **inputs)
        expected = logits(twin, text[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
        assert relative_error(torch.stack(steps, dim=1), expected[:, length:]) < MODEL_ERROR[model.dtype]
    assert calls(model) == {"fused": 0, "static": 2, "stock": 0, "last_fallback": None}


def load_with_twin(kind, **changes):
    model = qbackend.load(tiny_model(kind, **changes), "nf4", "cpu", dtype="float32")
    assert qbackend.report(model).to_dict()["fixed_shapes"]["on"]
    return model, dequantized_model(tiny_model(kind, **changes), model)


def test_what_does_not_fit_takes_the_ordinary_path():
    model, twin = load_with_twin("opt", max_position_embeddings=128)
    options = {"max_new_tokens": 9, "eos_token_id": None}
    with pytest.warns(qbackend.SlowPathWarning, match="may pass the model's 128 positions"):
        assert torch.equal(model.generate(tokens(1, 119), **options), twin.generate(tokens(1, 119), **options))


def test_the_cache_is_sized_for_the_callers_own_length_criterion():
    model, twin = load_with_twin("opt")
    options = {"stopping_criteria": [transformers.MaxLengthCriteria(150)], "eos_token_id": None}
    assert torch.equal(model.generate(tokens(1), **options), twin.generate(tokens(1), **options))
    assert calls(model)["static"] == 1


@pytest.mark.skipif(not compat.IS_V5, reason="the settings have other names there")
def test_a_generation_that_crosses_longropes_switch_rebuilds_its_cache():
    factors = {"short_factor": [1.0] * 24, "long_factor": [8.0] * 24, "factor": 64.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5, **factors}
    model, twin = load_with_twin("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    for prompt, new, static in ((16, 10, 1), (40, 10, 2), (16, 30, 2)):
        options = {"max_new_tokens": new, "eos_token_id": None}
        assert torch.equal(model.generate(tokens(1, prompt), **options), twin.generate(tokens(1, prompt), **options))
        assert calls(model)["static"] == static


@pytest.mark.skipif(not compat.IS_V5, reason="its own cache has no window")
def test_a_window_that_only_transformers_cache_applies_fails_the_check(monkeypatch):
    monkeypatch.delitem(FAMILIES, "LlamaForCausalLM")
    with pytest.warns(RuntimeWarning, match="static cache failed its check.*self_attn"):
        model = qbackend.load(tiny_model("llama", sliding_window=200), "nf4", "cpu")
    assert not qbackend.report(model).to_dict()["fixed_shapes"]["on"]


def test_a_capture_that_replays_nothing_fails_the_check(monkeypatch):
    monkeypatch.setattr(CpuBackend, "capture", lambda _, __, work: work().clone)
    with pytest.warns(RuntimeWarning, match="The captured step is off"):
        model = qbackend.load(tiny_model("opt"), "nf4", "cpu")
    assert not qbackend.report(model).to_dict()["fixed_shapes"]["on"]


@pytest.mark.skipif(not compat.IS_V5, reason="it has no static cache there")
def test_a_deep_model_with_near_tied_routers_passes_the_check(device):
    config = transformers.GptOssConfig(
        vocab_size=203, hidden_size=128, intermediate_size=64, num_hidden_layers=24, num_attention_heads=4,
        num_key_value_heads=2, head_dim=32, num_local_experts=16, sliding_window=16, initializer_range=0.2,
    )  # fmt: skip
    model = qbackend.load(transformers.GptOssForCausalLM(config), "nf4", device, dtype="bfloat16")
    assert qbackend.report(model).to_dict()["fixed_shapes"]["on"]


def test_a_recording_is_not_kept_when_an_adapter_is_switched(device, monkeypatch):
    def capture(_, __, work):
        """Like a graph, it keeps to the branches that Python took when it was made."""
        flags = [(x, x._disable_adapters) for x in model.modules() if "_disable_adapters" in vars(x)]

        def replay():
            with ExitStack() as stack:
                for layer, flag in flags:
                    stack.enter_context(mock.patch.object(layer, "_disable_adapters", flag))
                return work()

        return replay

    monkeypatch.setattr(CpuBackend, "capture", capture)
    model = tiny_model("llama")
    qbackend.load(model, "nf4", device, dtype="float32")
    options = {"inputs": tokens().to(device), "max_new_tokens": 8}
    plain, adapted = model.generate(**options), with_lora(model)
    with_adapter = adapted.generate(**options)
    assert not torch.equal(with_adapter, plain)
    with adapted.disable_adapter():
        assert torch.equal(adapted.generate(**options), plain)
    assert torch.equal(adapted.generate(**options), with_adapter)


@pytest.mark.parametrize("length", [2, 32, 75])
@pytest.mark.parametrize("keys", ["random", "equal"])
@pytest.mark.parametrize("rate", [0.0, 0.1, 300.0])
def test_the_delta_rule_in_chunks_is_the_one_in_order(length, keys, rate):
    query, key = F.normalize(torch.randn(2, 2, length if keys == "random" else 1, 3, 8), dim=-1).expand(
        -1, -1, length, -1, -1
    )
    rates = rate * torch.rand(2, length, 3, 1) ** 8
    inputs = DeltaInputs(query, key, torch.randn(2, length, 3, 5), rates, torch.rand(2, length, 3, 1) ** 0.1)
    states = torch.randn(2, 3, 8, 5).repeat(2, 1, 1, 1, 1)
    torch.testing.assert_close(run_in_chunks(inputs, states[0]), run_in_order(inputs, states[1]))
    torch.testing.assert_close(states[0], states[1])
