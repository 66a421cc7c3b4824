"""A caller's cache is continued in place, and whatever else is done to it gives what stock transformers gives."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import MODEL_ERROR, calls, dequantized_model, kept_sessions, logits, relative_error, tiny_model, tokens
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.generation.cache_bridge import CacheBridge
from qbackend.generation.engine import Engine
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.session_pool import KEPT_CONVERSATIONS
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::qbackend.SlowPathWarning")
SAME = 1e-4
# The end token never comes. Prompt lookup in transformers 4.55 fails without one.
GREEDY = {"eos_token_id": None if compat.IS_V5 else 10**6, "do_sample": False}
KINDS = ["LlamaForCausalLM", *["Gemma3ForCausalLM", "Gemma4ForCausalLM", "Qwen3_5ForCausalLM"] * compat.IS_V5]


def load_pair(kind):
    torch.manual_seed(0)
    dense = tiny_stock_model(kind, sliding_window=8) if "Gemma" in kind else tiny_stock_model(kind)
    model = qbackend.load(copy.deepcopy(dense), "nf4", "cpu", dtype="float32")
    return model, dequantized_model(dense, model)


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    return load_pair(request.param)


@pytest.fixture(scope="module")
def llamas():
    return load_pair("LlamaForCausalLM")


@pytest.fixture
def copies():
    """The calls that copy tokens between a session and a cache."""
    seen = []
    with (
        mock.patch.object(CacheBridge, "read", noting(CacheBridge.read, seen)),
        mock.patch.object(CacheBridge, "write", noting(CacheBridge.write, seen)),
    ):
        yield seen


def noting(method, seen):
    return lambda *args, **kwargs: seen.append(method.__name__) or method(*args, **kwargs)


def step(model, ids, cache, **inputs):
    return logits(model, ids, **inputs, **{compat.CACHE: cache})


def converse(model, turns, mask=None):
    text, cache = turns[0][:, :0], compat.new_cache(model.config)
    for turn in turns:
        text = torch.cat([text, turn], dim=1)
        padding = {} if mask is None else {"attention_mask": F.pad(mask, (0, text.shape[1] - mask.shape[1]), value=1)}
        text = model.generate(text, max_new_tokens=6, **padding, **GREEDY, **{compat.CACHE: cache})
    return text, cache


@pytest.mark.parametrize("padding", [0, 5])
def test_a_conversation_is_continued_in_place(pair, padding, copies):
    (model, stock), turns = pair, tokens(2, 33).split([12, 1, 20], dim=1)
    mask = (torch.arange(12) >= torch.tensor([[0], [padding]])).long()
    before, copies[:] = calls(model), []
    text, cache = converse(model, turns, mask)
    assert not copies
    assert calls(model) == before | {"fused": before["fused"] + 3}
    expected, stock_cache = converse(stock, turns, mask)
    assert torch.equal(text, expected)
    assert type(cache) is transformers.DynamicCache
    assert cache.get_seq_length() == stock_cache.get_seq_length()
    inputs = {"attention_mask": F.pad(mask, (0, text.shape[1] - 12), value=1)}
    assert relative_error(*(step(stock, text[:, -1:], one, **inputs) for one in (cache, stock_cache))) < SAME


def test_a_second_turn_has_the_bits_of_one_long_prompt(device, copies):
    model = qbackend.load(tiny_model("llama"), "nf4", device, dtype="bfloat16", batch_invariant=True)
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True, **GREEDY}
    copies.clear()
    first = model.generate(tokens(1, 200).to(device), **options)
    prompt = torch.cat([first.sequences, tokens(1, 30).to(device)], dim=1)
    second = model.generate(prompt, **options, **{compat.CACHE: first[compat.CACHE]})
    assert not copies
    assert torch.equal(torch.stack(second.logits), torch.stack(model.generate(prompt, **options).logits))
    assert calls(model) == {"fused": 3, "static": 0, "stock": 0, "last_fallback": None}


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"eos_token_id": [3, 4, 5], "num_return_sequences": 2}])
def test_beams_are_reordered_in_place(pair, options, copies):
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    before, copies[:], results = calls(pair[0]), [], []
    for model in pair:
        torch.manual_seed(1)
        results.append(model.generate(tokens(2, 12), attention_mask=mask, num_beams=3, max_new_tokens=20, **options))
    assert torch.equal(*results)
    assert not copies
    assert calls(pair[0])["stock"] == before["stock"]


def test_copies_of_a_prompt_are_run_once(pair, monkeypatch):
    monkeypatch.setattr("qbackend.generation.session.PREFILL_TOKENS", 5 * 17)
    monkeypatch.setattr("qbackend.generation.session.MOST_DRAFT_TOKENS", 1)
    rows = [0, 0, 1, 1, 1]
    ids, mask = tokens(2, 40)[rows], (torch.arange(40) >= torch.tensor([[0], [20]])).long()[rows]
    caches = [compat.new_cache(model.config) for model in pair]
    with mock.patch.object(FusedStep, "hidden", autospec=True, side_effect=FusedStep.hidden) as hidden:
        outputs = [step(model, ids, cache, attention_mask=mask) for model, cache in zip(pair, caches, strict=True)]
    assert sum(len(call.args[1].tokens) for call in hidden.call_args_list) == 2 * 40
    assert relative_error(*(output[mask == 1] for output in outputs)) < SAME
    longer = {"attention_mask": F.pad(mask, (0, 1), value=1)}
    last = [step(model, tokens(5, 1), cache, **longer) for model, cache in zip(pair, caches, strict=True)]
    assert relative_error(*last) < SAME


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("drafter", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_are_verified_and_rolled_back_in_place(kind, drafter, copies):
    (model, stock), ids = load_pair(kind), tokens(1, 6).repeat(1, 4)
    options = {drafter: 4 if drafter == "prompt_lookup_num_tokens" else tiny_stock_model("LlamaForCausalLM")}
    copies.clear()
    text = model.generate(ids, max_new_tokens=30, **options, **GREEDY)
    assert torch.equal(text, stock.generate(ids, max_new_tokens=30, **GREEDY))
    assert not copies
    assert calls(model)["stock"] == 0


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 4}, {"prompt_lookup_num_tokens": 4, "do_sample": True, "top_k": 1}],
    ids=["beams", "lookup"],
)
def test_searches_give_the_tokens_of_a_run_that_copies_the_cache(device, options, monkeypatch):
    model = qbackend.load(tiny_model("llama"), "nf4", device, dtype="bfloat16", batch_invariant=True)
    ids = tokens(1, 6).repeat(1, 4).to(device)
    torch.manual_seed(1)
    text = model.generate(ids, max_new_tokens=150, **GREEDY | options)
    model.register_forward_hook(lambda _, __, output: list(output[compat.CACHE]) and None)
    torch.manual_seed(1)
    assert torch.equal(model.generate(ids, max_new_tokens=150, **GREEDY | options), text)
    assert calls(model)["stock"] == 0


def test_a_step_that_started_before_an_edit_was_noticed_is_taken_back(plugins, monkeypatch):
    monkeypatch.setattr(plugins.backends["cpu"], "runs_ahead", True)
    pair = load_pair("LlamaForCausalLM")
    caches = [compat.new_cache(model.config) for model in pair]
    edits = [
        lambda model: None,
        lambda model: model.model.rotary_emb.inv_freq.data.mul_(3),
        lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight.data * -2),
        lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 3),
    ]
    with (
        mock.patch.object(Engine, "read_constants_now", autospec=True, side_effect=Engine.read_constants_now) as early,
        pytest.warns(qbackend.SlowPathWarning, match="hooks"),
    ):
        for edit, ids in zip(edits, tokens(1, 12).split(3, dim=1), strict=True):
            list(map(edit, pair))
            for token in ids.split(1, dim=1):
                assert relative_error(*map(step, pair, [token] * 2, caches)) < SAME
    assert early.call_count == 9


def test_an_own_loop_copies_its_cache_once(pair, copies):
    model, stock = pair
    ids = tokens(1, 160)
    with torch.no_grad():
        cache = model(ids[:, :10], use_cache=True)[compat.CACHE]
    copies.clear()
    actual = torch.cat([step(model, token, cache) for token in ids[:, 10:].split(1, dim=1)], dim=1)
    assert copies == ["read"]
    assert relative_error(actual, logits(stock, ids)[:, 10:]) < SAME


def random_edit(rng, cache):
    """What a caller may do to a cache of two sequences, as a function that returns the cache to go on with."""
    count, order = rng.randint(1, 3), torch.tensor([rng.randint(0, 1), rng.randint(0, 1)])
    attention = [index for index, layer in enumerate(cache.layers) if "Dynamic" in type(layer).__name__]

    def negate_values(one):
        one.layers[attention[0]].values = -one.layers[attention[0]].values

    def negate_keys_in_place(one):
        one.layers[attention[-1]].keys.neg_()

    edits = [
        lambda one: one.reorder_cache(order),
        lambda one: one.layers[attention[0]].reorder_cache(order),
        copy.deepcopy,
        lambda one: pickle.loads(pickle.dumps(one)),
        negate_values,
        negate_keys_in_place,
        *[lambda one: None] * 3,
    ]
    if all(type(layer).__name__ in ("DynamicLayer", "DummyLayer") for layer in cache.layers):
        edits += [lambda one: one.crop(-count), lambda one: one.batch_select_indices(order)] * 2
    edit = rng.choice(edits)
    return lambda one: edit(one) or one


@pytest.mark.parametrize("seed", range(4))
def test_any_series_of_edits_and_steps_matches_stock(pair, seed):
    rng = random.Random(seed)
    is_recurrent = "linear_attention" in (getattr(pair[0].config, "layer_types", None) or ())
    # One made without a config keeps the tokens that a window has passed, so it can roll back.
    keeps_all = seed % 2 and not is_recurrent
    caches = [transformers.DynamicCache() if keeps_all else compat.new_cache(pair[0].config) for _ in pair]
    before = calls(pair[0])["stock"]
    for count in (20, *(rng.choice([1, 1, 1, 2, 5]) for _ in range(25))):
        ids = torch.randint(100, (2, count))
        assert relative_error(*(step(model, ids, cache) for model, cache in zip(pair, caches, strict=True))) < SAME
        caches = list(map(random_edit(rng, caches[1]), caches))
        assert caches[0].get_seq_length() == caches[1].get_seq_length()
    assert calls(pair[0])["stock"] == before


def test_what_a_caller_holds_of_a_cache_never_changes_or_goes_stale(llamas):
    model, cache = llamas[0], compat.new_cache(llamas[0].config)
    step(model, tokens(1, 9), cache)
    layer = cache.layers[1]
    keys = layer.keys
    before = keys.clone()
    cache.crop(-4)
    step(model, tokens(1, 9).flip(1), cache)
    assert torch.equal(keys, before)
    assert layer.keys.shape[2] == 14


def test_a_token_that_was_masked_can_be_shown_again(llamas):
    ids, outputs = tokens(1, 12), []
    for model in llamas:
        cache = compat.new_cache(model.config)
        step(model, ids[:, :10], cache)
        step(model, ids[:, 10:11], cache, attention_mask=(torch.arange(11) % 3 != 0)[None].long())
        outputs.append(step(model, ids[:, 11:], cache))
    assert relative_error(*outputs) < SAME


def test_more_conversations_than_sessions_take_turns_on_several_threads(device):
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    model = qbackend.load(tiny_model("llama"), "nf4", device, dtype=dtype)
    texts = torch.randint(100, (2 * KEPT_CONVERSATIONS + 1, 1, 12))
    caches = [compat.new_cache(model.config) for _ in texts]
    with ThreadPoolExecutor(3) as pool:
        for column in range(12):
            last = list(pool.map(step, [model] * len(texts), texts[:, :, column, None], caches))
    assert len(kept_sessions(model)) <= KEPT_CONVERSATIONS + 3
    expected = logits(dequantized_model(tiny_model("llama"), model), texts[:, 0])[:, -1:]
    assert relative_error(torch.cat(last), expected) < MODEL_ERROR[dtype]


def test_a_cache_that_is_read_or_interrupted_during_a_generation_stays_whole(llamas):
    (model, stock), cache = llamas, compat.new_cache(llamas[0].config)
    text = model.generate(tokens(1, 8), max_new_tokens=3, **GREEDY, **{compat.CACHE: cache})
    seen = []

    def look_then_stop(ids, scores):
        seen.append(ids)
        assert cache.layers[0].keys.shape[2] == cache.get_seq_length() == ids.shape[1]
        if len(seen) == 4:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        model.generate(text, max_new_tokens=9, logits_processor=[look_then_stop], **GREEDY, **{compat.CACHE: cache})
    assert cache.get_seq_length() == seen[-1].shape[1]
    longer = torch.cat([seen[-1], tokens(1, 2)], dim=1)
    assert relative_error(step(model, longer[:, -2:], cache), logits(stock, longer)[:, -2:]) < SAME


def test_a_cache_outlives_its_model_without_keeping_its_weights():
    model, stock = load_pair("LlamaForCausalLM")
    text, cache = converse(model, [tokens(1, 8)])
    weight = weakref.ref(model.lm_head.weight)
    gc.collect()
    del model
    assert weight() is None
    assert relative_error(step(stock, text[:, -1:], cache), logits(stock, text)[:, -1:]) < SAME


def test_release_frees_the_sessions_and_leaves_caches_their_tokens(llamas):
    model, stock = llamas
    text, cache = converse(model, [tokens(1, 8)])
    model.generate(text, max_new_tokens=2)
    states = [weakref.ref(session.states) for session in kept_sessions(model)]
    assert len(states) >= 2
    qbackend.release(model)
    assert all(reference() is None for reference in states)
    assert relative_error(step(model, text[:, -1:], cache), logits(stock, text)[:, -1:]) < SAME
    with pytest.raises(qbackend.OptionError, match="takes a model"):
        qbackend.release("llama")
