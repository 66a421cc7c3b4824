"""The whole-model check: healthy models pass, damaged ones do not, and tracing disturbs nobody."""

import gc
import threading
import warnings
import weakref
from types import MethodType

import pytest
import torch
import transformers
from helpers import logits, tiny_model, tokens

import qbackend
from qbackend.checks.blocks import check_blocks, trace_blocks
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.private_copy import map_tensors
from qbackend.nn.tree import quantized_layers

FP8_ACTIVATIONS = qbackend.FP8(activations=True)


def load(kind="llama", quant="nf4", **options):
    return qbackend.load(tiny_model(kind), quant, "cpu", dtype="float32", **options)


@pytest.mark.parametrize("kind", ["llama", "qwen3moe"])
def test_fp8_activations_that_rounding_tips_pass_in_float32(kind):
    trace = trace_blocks(load(kind, FP8_ACTIVATIONS), tokens(8, 128))
    assert max(check_blocks(trace, True).values()) < 1e-5
    for call in trace.calls():
        call.layer_inputs.clear()
    # Left to round for itself, the reference does tip some of these activations.
    assert max((call.reference(torch.float32) - call.output).abs().max() for call in trace.calls()) > 1e-3


@pytest.mark.parametrize("layer", ["q_proj", "up_proj"])
def test_following_fp8_activations_hides_no_fault_before_them(layer, monkeypatch):
    forward = QuantizedLinear.forward
    monkeypatch.setattr(
        QuantizedLinear, "forward", lambda self, x: forward(self, x) * (1.02 if layer in self.name else 1)
    )
    with pytest.raises(qbackend.ConsistencyError, match=r"Block 'model\.layers\.0' on cpu is off"):
        load(quant=FP8_ACTIVATIONS)


@pytest.mark.parametrize("damage", ["zero head", "bias alone", "equal rows"])
def test_constant_logits_do_not_pass(damage):
    model = tiny_model("qwen2")
    model.lm_head.weight.data.fill_(1 if damage == "equal rows" else 0)
    if damage == "bias alone":
        model.lm_head.bias = torch.nn.Parameter(torch.randn(model.config.vocab_size))
    with pytest.raises(qbackend.ConsistencyError, match="is constant"):
        qbackend.load(model, "nf4", "cpu")


def test_a_classifier_with_an_untrained_head_passes():
    model = transformers.Qwen2ForSequenceClassification(tiny_model("qwen2").config)
    model.score.weight.data.zero_()
    assert qbackend.report(qbackend.load(model, "nf4", "cpu")).to_dict()["check"]["passed"]


def test_each_kind_of_block_is_checked():
    model = qbackend.load(tiny_model("qwen3moe", num_hidden_layers=5, mlp_only_layers=[2, 3]), "nf4", "cpu")
    assert list(qbackend.report(model).to_dict()["check"]["blocks"]) == [f"model.layers.{at}" for at in (0, 2, 4)]


def test_a_cache_among_a_blocks_arguments_is_copied_as_it_stood():
    cache, keys = transformers.DynamicCache(), torch.ones(1, 1, 3, 4)
    cache.update(keys, keys, 0)
    copied = map_tensors(torch.clone, {"cache": cache})["cache"]
    cache.update(keys, keys, 0)
    assert (copied.get_seq_length(), cache.get_seq_length()) == (3, 6)


def test_a_trace_and_another_threads_call_do_not_see_each_other():
    model = load()
    expected = trace_blocks(model)
    filters, seen = list(warnings.filters), {}

    def other_caller():
        seen["logits"] = logits(model, tokens(3, 7))
        seen["hooks"] = sum(len(x._forward_hooks) + len(x._forward_pre_hooks) for x in model.modules())
        seen["filters"] = list(warnings.filters)

    def interrupt(*_):
        if threading.current_thread() is threading.main_thread() and not seen:
            thread = threading.Thread(target=other_caller)
            thread.start()
            thread.join()

    model.model.layers[1].mlp.register_forward_hook(interrupt)
    trace = trace_blocks(model)
    assert (seen["hooks"], seen["filters"]) == (1, filters)
    assert torch.equal(seen["logits"], logits(model, tokens(3, 7)))
    assert [call.output.tolist() for call in trace.calls()] == [call.output.tolist() for call in expected.calls()]


def test_a_trace_runs_the_models_own_hooks_and_patches():
    model = load()
    first, second = model.model.layers
    hooked = []
    first.register_forward_pre_hook(lambda module, args, kwargs: hooked.append(module), with_kwargs=True)
    first.mlp.forward = lambda x: x * 0.5
    second.forward = MethodType(lambda self, *args, **kwargs: type(self).forward(self, *args, **kwargs), second)
    model.model.forward = MethodType(type(model.model).forward, model.model)
    trace = trace_blocks(model, tokens())
    assert hooked == [first]
    assert len(trace.calls()) == 2
    assert torch.equal(trace.output, logits(model, tokens()))


def test_a_trace_keeps_no_weight_alive():
    model = load(check=False)
    weight = weakref.ref(next(iter(quantized_layers(model)["model.layers.0.mlp.up_proj"].packed.values())))
    gc.collect()
    gc.disable()
    try:
        check_blocks(trace_blocks(model), True)
        del model
        assert weight() is None
    finally:
        gc.enable()
