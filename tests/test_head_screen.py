"""A screened head reads few of its rows, and leads to the very tokens that the full head does."""

import random

import pytest
import torch
import transformers
from helpers import tiny_model, tokens
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.generation import head_screen
from qbackend.generation.head_screen import ScreenKeeper, exact_logits
from qbackend.nn.state import state_of
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::qbackend.SlowPathWarning")
VOCABULARY = 2003
GREEDY = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None}
CHOICES = [
    {"do_sample": False},
    {"do_sample": False, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"do_sample": False, "repetition_penalty": 0.7, "sequence_bias": [[[7], 0.3]]},
    {"do_sample": False, "suppress_tokens": list(range(0, VOCABULARY, 2))},
    {"do_sample": True, "top_k": 5},
    {"do_sample": True, "top_k": 20, "top_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.1},
]


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr(head_screen, "SMALLEST_HEAD", 0)


def load(dense=None, **options):
    return qbackend.load(dense or tiny_model("llama", vocab_size=VOCABULARY), "nf4", "cpu", **options)


def screening(model):
    return qbackend.report(model).to_dict()["head_screen"]


def with_full_head(model, ids, **options):
    return model.generate(ids, return_dict_in_generate=True, output_logits=True, **options).sequences


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "Gemma2ForCausalLM", "Qwen3_5ForCausalLM"])
def test_it_chooses_the_tokens_of_the_full_head(kind, dtype):
    if not hasattr(transformers, kind) or (kind != "LlamaForCausalLM" and not compat.IS_V5):
        pytest.skip("needs transformers 5")
    model = load(tiny_stock_model(kind, vocab_size=VOCABULARY), dtype=dtype)
    for seed in range(12):
        ids = torch.tensor([random.Random(seed).choices(range(3, 9), k=12)])
        options = GREEDY | CHOICES[seed % len(CHOICES)]
        torch.manual_seed(seed)
        expected = with_full_head(model, ids, **options)
        before = screening(model)["tokens"]
        torch.manual_seed(seed)
        assert torch.equal(model.generate(ids, **options), expected), seed
        assert screening(model)["tokens"] > before
    assert screening(model)["rows_share"] < 0.6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bounds_hold_for_inputs_that_line_up_with_a_rows_error(dtype):
    dense = tiny_model("llama", vocab_size=VOCABULARY)
    with torch.no_grad():
        dense.lm_head.weight.mul_(torch.randn(VOCABULARY, 1).exp()).add_(0.05)
        dense.lm_head.weight[:2] = torch.tensor([[0.0], [1e-9]])
        dense.model.norm.weight.copy_(torch.randn_like(dense.model.norm.weight).exp())
    model = load(dense, dtype=dtype)
    step = state_of(model).engine.paths_for(model).step
    screen = ScreenKeeper().current(step, check=True)
    copy = screen._copy
    errors = (model.lm_head.weight - screen._mean_row) * screen._column_scales
    errors -= copy.kernel.restore(copy.packed, copy.spec).decode()
    for row in range(2, 40):
        hidden = errors[row : row + 1] * screen._column_scales / model.model.norm.weight * 1e3
        x, estimates = screen.run(step, hidden.to(dtype))
        room = screen.bounds(step, x, estimates) - exact_logits(step, x)
        assert room.min() >= 0
        assert room[0, row] < 0.4 * screen._radii[row] * (x / screen._column_scales).norm()  # so the test is a hard one


def test_tied_rows_give_the_same_samples():
    dense = tiny_model("llama", vocab_size=VOCABULARY)
    with torch.no_grad():
        dense.lm_head.weight[1000:2000] = dense.lm_head.weight[:1000]
    model = load(dense, dtype="bfloat16")
    options = GREEDY | {"do_sample": True, "top_k": 9, "max_new_tokens": 60}
    torch.manual_seed(1)
    expected = with_full_head(model, tokens(1), **options)
    torch.manual_seed(1)
    assert torch.equal(model.generate(tokens(1), **options), expected)
    assert screening(model)["tokens"] == 59


def test_a_write_to_the_heads_data_is_noticed():
    model = load(dtype="float32")
    before = model.generate(tokens(1), **GREEDY)
    model.lm_head.weight.data[1234] = 3 * model.lm_head.weight.data[before[0, -8]]
    after = model.generate(tokens(1), **GREEDY)
    assert torch.equal(after, with_full_head(model, tokens(1), **GREEDY))
    assert 1234 in after[0, -15:]
    assert screening(model)["tokens"] == 30


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": [lambda ids, scores: -scores]},
        {"do_sample": True, "top_k": None, "top_p": 0.9},
        {"renormalize_logits": True},
        {"return_dict_in_generate": True, "output_scores": True},
        {"max_new_tokens": 3},
    ],
)
def test_a_call_that_needs_every_logit_or_few_tokens_gets_the_full_head(options):
    model = load()
    model.generate(tokens(1), **GREEDY | options)
    assert screening(model) == {"on": True, "reason": None, "bytes": 0, "tokens": 0, "rows_share": None}


def test_it_gives_way_when_it_prunes_too_little():
    model = load()
    options = GREEDY | {"do_sample": True, "top_k": 1500, "max_new_tokens": 40}
    model.generate(tokens(1), **options)
    assert screening(model)["rows_share"] == 1
    assert screening(model)["tokens"] < 8


def test_a_screen_whose_bounds_are_wrong_is_turned_off(monkeypatch):
    monkeypatch.setattr(head_screen, "KERNEL_ERROR", -0.05)
    model = load()
    with pytest.warns(RuntimeWarning, match="screened head failed its check.*above its bound"):
        output = model.generate(tokens(1), **GREEDY)
    assert torch.equal(output, with_full_head(model, tokens(1), **GREEDY))
    assert torch.equal(output, model.generate(tokens(1), **GREEDY))
    assert (screening(model)["on"], screening(model)["tokens"]) == (False, 0)


def test_the_plan_counts_it_and_leaves_it_out_when_memory_is_short():
    dense = tiny_model("llama", vocab_size=VOCABULARY)
    roomy = qbackend.plan(dense, "nf4", "cpu").to_dict()
    budget = {"cpu": roomy["devices"]["cpu"]["total"] - 100}
    tight = qbackend.plan(dense, "nf4", "cpu", max_memory=budget).to_dict()
    assert tight["head_screen"] == {"bytes": 0, "reason": "memory is short"}
    planned = roomy["head_screen"]["bytes"]
    assert roomy["devices"]["cpu"]["workspace"] - tight["devices"]["cpu"]["workspace"] == planned

    model = load(dense, max_memory=budget)
    model.generate(tokens(1), **GREEDY)
    assert (screening(model)["reason"], screening(model)["tokens"]) == ("memory is short", 0)
    model = load()
    model.generate(tokens(1), **GREEDY)
    assert screening(model)["bytes"] == pytest.approx(planned, rel=0.05)
    qbackend.release(model)
    assert screening(model)["bytes"] == 0
