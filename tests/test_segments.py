"""A model that is split by blocks runs in the fused step, a segment on each device."""

import copy
import warnings

import pytest
import torch
import transformers
from helpers import MODEL_ERROR, calls, dequantized_model, kept_sessions, logits, needs_gpu, relative_error, tokens
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.generation.families import in_family
from qbackend.utils import compat


def assert_a_split_is_fused_and_right(kind, device, dtype):
    torch.manual_seed(0)
    dense = tiny_stock_model(kind, hidden_size=128) if hasattr(transformers, kind) else None
    if dense is None or not in_family(dense):
        pytest.skip("this release of transformers has no fused step for the class")
    options = {"dtype": dtype, "context": 64}
    whole = qbackend.plan(dense, "nf4", device, **options).to_dict()["devices"][device]["total"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        model = qbackend.load(copy.deepcopy(dense), "nf4", [device, "cpu"], max_memory={device: whole - 1}, **options)
    stock = dequantized_model(dense.to(model.dtype), model)

    text, cache = tokens(2, 0).to(device), compat.new_cache(model.config)
    scored = {"max_new_tokens": 5, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    for turn in tokens(2, 30).to(device).split(10, dim=1):
        result = model.generate(torch.cat([text, turn], dim=1), **scored, **{compat.CACHE: cache})
        text = result.sequences
        expected = logits(stock, text)
        assert relative_error(torch.stack(result.logits, dim=1), expected[:, -6:-1]) < MODEL_ERROR[model.dtype]
    assert calls(model) == {"fused": 3, "static": 0, "stock": 0, "last_fallback": None}
    (session,) = kept_sessions(model)
    assert [str(segment.device) for segment in session.step.segments] == [device, "cpu", device]

    # The modules go on from the same cache, each layer's part of which is on that layer's device.
    with pytest.warns(qbackend.SlowPathWarning):
        by_modules = logits(model, text[:, -1:], output_hidden_states=True, **{compat.CACHE: cache})
    assert relative_error(by_modules, expected[:, -1:]) < MODEL_ERROR[model.dtype]


@needs_gpu
@pytest.mark.parametrize("kind", ["Qwen2ForCausalLM", "Gemma3ForCausalLM", "Qwen3_5ForCausalLM"])
def test_a_split_over_cuda_and_the_cpu(kind):
    assert_a_split_is_fused_and_right(kind, "cuda:0", "bfloat16")
