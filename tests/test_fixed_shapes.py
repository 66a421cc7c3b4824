"""Generation at fixed shapes, which CUDA captures in a graph. Here the CPU is told to use it too."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from helpers import MODEL_ERROR, decoded_twin, logits, relative_error, tiny_model, tokens
from test_ecosystem import with_lora

import qbackend
from qbackend.backends.cpu import CpuBackend
from qbackend.decoding.architectures import DESCRIBERS
from qbackend.decoding.static import StaticSession

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def cpu_with_buckets(monkeypatch):
    monkeypatch.setattr(CpuBackend, "prompt_bucket", lambda _, count: -(-count // 16) * 16)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("gpt2", "float16"), ("opt", "bfloat16"), ("gemma2", "bfloat16"), ("mixtral", "float32")]
)
def test_each_step_gives_the_stock_logits(kind, dtype, device, monkeypatch):
    monkeypatch.delitem(DESCRIBERS, "MixtralForCausalLM")  # as for a mixture that the fused step does not cover
    model = qbackend.load(tiny_model(kind), "nf4", device, dtype=dtype)
    twin, facts = decoded_twin(tiny_model(kind), model), qbackend.report(model).to_dict()["fixed_shapes"]
    if not facts["on"]:
        pytest.skip(f"with this transformers, {facts['reason']}")
    assert facts["captured"] or device.type != "cuda"
    steps, advance = [], StaticSession.advance
    monkeypatch.setattr(StaticSession, "advance", lambda *args: steps.append(found := advance(*args).clone()) or found)
    for length in (13, 10):  # the second reuses the first one's recording
        steps.clear()
        mask = (torch.arange(length + 11) >= torch.tensor([[0], [4]])).long()
        inputs = {"attention_mask": mask[:, :length].to(device), "max_new_tokens": 12, "eos_token_id": None}
        text = model.generate(tokens(2, length).to(device), **inputs)
        expected = logits(twin, text[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
        assert relative_error(torch.stack(steps, dim=1), expected[:, length:]) < MODEL_ERROR[model.dtype]


def test_what_does_not_fit_takes_the_ordinary_path():
    model = qbackend.load(tiny_model("gpt2"), "nf4", "cpu")
    twin, options = decoded_twin(tiny_model("gpt2"), model), {"max_new_tokens": 9, "eos_token_id": None}
    assert StaticSession.capacity_for(model, 119, 128) is None
    assert torch.equal(model.generate(tokens(1, 119), **options), twin.generate(tokens(1, 119), **options))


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
    assert not torch.equal(adapted.generate(**options), plain)
    with adapted.disable_adapter():
        assert torch.equal(adapted.generate(**options), plain)
