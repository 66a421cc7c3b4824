"""A fast path runs only when it is known to cover a call. Otherwise the stock forward does, and the user is told."""

import copy
import functools
import itertools
import threading
import warnings
from unittest import mock

import pytest
import torch
import transformers
from helpers import MODEL_ERROR, calls, dequantized_model, logits, relative_error, tiny_model, tokens
from tiny_configs import tiny_stock_model
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.mistral import modeling_mistral

import qbackend
from qbackend.backends.cpu.kernel import VectorKernel
from qbackend.generation import engine
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::qbackend.SlowPathWarning")
SAME = MODEL_ERROR[torch.float32]
only_v5 = pytest.mark.skipif(not compat.IS_V5, reason="transformers 4.55 does not have it")


def load_pair(kind="mistral", check=True, **changes):
    model = qbackend.load(tiny_model(kind, **changes), "nf4", "cpu", dtype="float32", check=check)
    assert qbackend.report(model).to_dict()["fused_step"]["on"]
    return model, dequantized_model(tiny_model(kind, **changes), model)


ARGUMENTS = {
    "fractional positions": {"position_ids": torch.arange(16)[None] / 2, "attention_mask": torch.ones(2, 16)},
    "packed sequences": {"position_ids": torch.arange(16).expand(2, 16) % 8, "use_cache": False},
    "not causal": {"is_causal": False},
    "an unknown flag that is false": {"a_flag_of_a_later_release": False},
    "a cache position of one's own": {"cache_position": torch.arange(0, 32, 2)},
    "chosen logits": {"logits_to_keep": torch.tensor([3, 1])},
    "a four-dimensional mask": {"attention_mask": torch.zeros(2, 1, 16, 16)},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_that_is_not_covered_goes_to_the_modules(name):
    model, twin = load_pair()
    with pytest.warns(qbackend.SlowPathWarning):
        found = logits(model, tokens(), **ARGUMENTS[name])
    assert relative_error(found, logits(twin, tokens(), **ARGUMENTS[name])) < SAME
    assert (calls(model)["fused"], calls(model)["stock"]) == (0, 1)


def setting(path, value):
    def edit(model):
        owner, _, name = path.rpartition(".")
        setattr(functools.reduce(getattr, owner.split("."), model), name, value)

    return edit


# Each is the kind of model, the edit, and whether the fused step follows it.
EDITS = {
    "window": ("mistral", setting("config.sliding_window", 4), True),
    "fewer blocks": ("mistral", setting("config.num_hidden_layers", 1), True),
    "not causal": ("mistral", setting("config.is_causal", False), False),
    "attention scale": ("mistral", setting("model.layers.1.self_attn.scaling", 1.0), True),
    "norm epsilon": ("mistral", setting("model.norm.variance_epsilon", 3.0), True),
    "rotary gain": ("mistral", setting("model.rotary_emb.attention_scaling", 1.5), True),
    "frequencies in place": ("mistral", lambda model: model.model.rotary_emb.inv_freq.data.div_(4), True),
    "activation": ("mistral", setting("model.layers.0.mlp.act_fn", transformers.activations.ACT2FN["gelu_new"]), True),
    "an unknown activation": ("mistral", setting("model.layers.0.mlp.act_fn", torch.nn.Mish()), False),
    "embedding norm": ("mistral", setting("model.embed_tokens.max_norm", 0.1), False),
    "blocks swapped": ("mistral", lambda model: model.model.layers.insert(0, model.model.layers.pop(1)), False),
    "a setting that nothing follows": ("qwen2", setting("model.layers.0.self_attn.layer_idx", 1), False),
    "a harmless setting": ("mistral", setting("config.pad_token_id", 7), True),
}
if compat.IS_V5:
    EDITS["experts for each token"] = ("mixtral", setting("model.layers.0.mlp.gate.top_k", 1), True)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_after_loading_takes_effect(name, check):
    kind, edit, stays_fused = EDITS[name]
    model, twin = load_pair(kind, check)
    model(tokens())
    for one in (model, twin):
        edit(one)
        one.eval()
    assert relative_error(*(logits(one, tokens(), use_cache=False) for one in (model, twin))) < SAME
    assert calls(model)["fused"] == 1 + stays_fused


@pytest.mark.parametrize("target", ["MistralMLP.forward", "rotate_half"])
def test_a_process_wide_patch_takes_effect_and_its_removal_too(target):
    model, twin = load_pair(check=False)
    owner, _, name = target.rpartition(".")
    owner = getattr(modeling_mistral, owner, modeling_mistral)
    stock = getattr(owner, name)
    with mock.patch.object(owner, name, functools.wraps(stock)(lambda *args: -stock(*args))):
        assert relative_error(logits(model, tokens()), logits(twin, tokens())) < SAME
        assert f"{target} is patched" in calls(model)["last_fallback"]
    assert relative_error(logits(model, tokens()), logits(twin, tokens())) < SAME
    assert (calls(model)["fused"], calls(model)["stock"]) == (1, 1)


@pytest.mark.parametrize("name", ["counted", "sdpa"])
def test_a_registered_attention_function_is_called(name, monkeypatch):
    counted = mock.Mock(side_effect=sdpa_attention_forward)
    model, _ = load_pair()
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, counted)
    model.config._attn_implementation = name
    model.generate(tokens(), max_new_tokens=3, eos_token_id=None)
    assert counted.call_count >= 3 * 2
    assert name in calls(model)["last_fallback"]


def test_an_override_of_the_loops_inputs_is_called():
    model, twin = load_pair()
    for one in (model, twin):
        stock = one.prepare_inputs_for_generation
        one.prepare_inputs_for_generation = functools.wraps(stock)(
            lambda ids, *args, stock=stock, **kwargs: stock(ids // 2, *args, **kwargs)
        )
    assert torch.equal(*(one.generate(tokens(), max_new_tokens=6) for one in (model, twin)))


def test_a_cache_that_needs_gradients_gets_them():
    gradients = []
    for model in load_pair():
        cache = model(tokens())[compat.CACHE]
        values = cache.layers[1].values.requires_grad_()
        model(tokens(2, 3), **{compat.CACHE: cache}).logits.square().sum().backward()
        gradients.append(values.grad.flatten())
    assert relative_error(*gradients) < 1e-4


def test_a_far_position_takes_little_more_memory_than_its_rotary_table():
    model, twin = load_pair("llama")
    positions = torch.arange(16)[None] + 100_000
    with torch.profiler.profile(profile_memory=True) as profile:
        found = logits(model, tokens(), position_ids=positions)
    table_bytes = 100_352 * 32 * 4
    assert sum(event.cpu_memory_usage > table_bytes / 4 for event in profile.events() if not event.cpu_parent) == 1
    in_order = sorted(profile.events(), key=lambda event: event.time_range.start)
    peak = max(itertools.accumulate(event.self_cpu_memory_usage for event in in_order))
    assert table_bytes < peak < 1.9 * table_bytes, peak / table_bytes
    assert relative_error(found, logits(twin, tokens(), position_ids=positions)) < SAME


@pytest.mark.parametrize("cast", [torch.float64, "meta"])
def test_a_refused_cast_changes_nothing(cast):
    model, _ = load_pair()
    before = logits(model, tokens())
    with pytest.raises(qbackend.OptionError):
        model.to(cast)
    assert torch.equal(logits(model, tokens()), before)


def test_each_reason_is_warned_of_once_and_every_call_is_counted():
    model, _ = load_pair()
    assert calls(model) == {"fused": 0, "static": 0, "stock": 0, "last_fallback": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model.generate(tokens(), max_new_tokens=4)
            model(tokens(), output_hidden_states=True)
            model(tokens(), labels=tokens())
    assert [str(warning.message) for warning in caught if warning.category is qbackend.SlowPathWarning] == [
        "This call takes a slower path, because the call passes output_hidden_states=.",
        "This call takes a slower path, because the call passes labels=.",
    ]
    assert calls(model) == {"fused": 2, "static": 0, "stock": 4, "last_fallback": "the call passes labels="}
    assert "2 fused, 0 static, 4 stock" in str(qbackend.report(model))


@pytest.mark.filterwarnings("error::qbackend.SlowPathWarning")
def test_what_no_faster_path_could_do_is_not_warned_of():
    model, _ = load_pair()
    model(tokens(8, 40), labels=tokens(8, 40))
    model.train()(tokens())
    qbackend.load(tiny_model("bert"), "nf4", "cpu")(tokens())
    qbackend.load(tiny_model("t5"), "nf4", "cpu").generate(tokens(), max_new_tokens=2)
    assert calls(model)["stock"] == 2


def test_a_model_without_a_fused_step_says_so_when_it_generates():
    model = qbackend.load(tiny_model("opt"), "nf4", "cpu")
    with pytest.warns(qbackend.SlowPathWarning, match="does not support OPTForCausalLM"):
        model.generate(tokens(), max_new_tokens=2)


def test_the_portable_kernel_is_warned_of(plugins, monkeypatch):
    plugins.kernels.pop("bitsandbytes", None)
    monkeypatch.setattr(VectorKernel, "refusal", lambda *_: "needs another processor")
    with pytest.warns(qbackend.SlowPathWarning, match="14 layers run on the portable kernel.*needs another processor"):
        qbackend.load(tiny_model("llama"), "nf4", "cpu")


@only_v5
def test_experts_that_stay_dense_are_warned_of():
    with pytest.warns(qbackend.SlowPathWarning, match="experts .* stay dense"):
        qbackend.load(tiny_stock_model("DbrxForCausalLM"), "nf4", "cpu")


def test_a_report_runs_nothing(monkeypatch):
    model = copy.deepcopy(load_pair()[0])
    monkeypatch.setattr(engine, "trace_blocks", None)
    facts = qbackend.report(model).to_dict()
    assert facts["fused_step"]["on"]
    assert facts["check"]["decoding_error"] is None


def test_switching_between_two_settings_checks_each_once():
    model, _ = load_pair()
    with mock.patch.object(engine, "check_fused_step", side_effect=engine.check_fused_step) as check:
        for count in (1, 2, 1, 2, 1):
            model.config.num_hidden_layers = count
            model(tokens())
    assert check.call_count == 1


@pytest.mark.skipif(not compat.IS_V5, reason="it records hidden states by patching the modules, for every thread")
def test_checking_again_does_not_disturb_another_thread():
    model, twin = load_pair()
    expected = logits(twin, tokens(2, 40))
    stop = threading.Event()
    errors = []

    def call_the_modules():
        while not stop.is_set():
            errors.append(relative_error(logits(model, tokens(2, 40), output_hidden_states=True), expected))

    thread = threading.Thread(target=call_the_modules)
    thread.start()
    try:
        for _ in range(5):
            model.to(model.device).generate(tokens(), max_new_tokens=2)
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert max(errors) < SAME
    assert calls(model)["fused"] == 5


@only_v5
def test_a_release_that_renames_the_loop_costs_speed_and_a_warning(monkeypatch):
    expected = load_pair()[0].generate(tokens(), max_new_tokens=4)
    stock_loop = getattr(transformers.GenerationMixin, compat.SAMPLE_METHOD)
    monkeypatch.setattr(transformers.GenerationMixin, "_renamed", stock_loop, raising=False)
    monkeypatch.setitem(transformers.generation.utils.GENERATION_MODES_MAPPING, "greedy_search", "_renamed")
    with pytest.warns(RuntimeWarning, match="generation loop failed its check.*it is never called"):
        model, _ = load_pair()
    assert not qbackend.report(model).to_dict()["generation_loop"]["on"]
    with pytest.warns(qbackend.SlowPathWarning, match="generation loop failed its check"):
        assert torch.equal(model.generate(tokens(), max_new_tokens=4), expected)


def test_a_release_that_drops_a_private_name_costs_speed_and_a_warning(monkeypatch):
    expected = load_pair()[0].generate(tokens(), max_new_tokens=4)
    monkeypatch.setattr(compat, "pad_token", lambda config: config.a_name_that_is_gone)
    with pytest.warns(RuntimeWarning, match="generation loop failed its check.*a_name_that_is_gone"):
        model, _ = load_pair()
    assert torch.equal(model.generate(tokens(), max_new_tokens=4), expected)
