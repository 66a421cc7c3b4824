"""Drafts change how many steps a generation takes, and nothing that a caller can see."""

import copy
import dataclasses
import random
from unittest import mock

import pytest
import torch
import transformers
from helpers import calls, kept_sessions, tiny_model, tokens
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.backends.cpu.operations import CpuOperations
from qbackend.generation.drafters import ContextDrafter
from qbackend.generation.row_cost import RowCost
from qbackend.generation.session import Session
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::qbackend.SlowPathWarning")
GREEDY = {"eos_token_id": None, "do_sample": False}
KINDS = {
    "llama": lambda: tiny_model("llama"),
    "window": lambda: tiny_model("mistral", sliding_window=12),
    "experts": lambda: tiny_model("qwen3moe"),
    "learned positions": lambda: tiny_stock_model("GPT2LMHeadModel"),
}


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    """So that drafts are long, and do not depend on the clock."""
    monkeypatch.setattr(RowCost, "value", 0.02)


def speculation(model):
    return qbackend.report(model).to_dict()["speculation"]


def load_pair(dense, device="cpu", **options):
    options = {"dtype": "bfloat16", "batch_invariant": True} | options
    return [qbackend.load(copy.deepcopy(dense), "nf4", device, speculate=on, **options) for on in (True, False)]


class Witness:
    """Notes every call that a logits processor, a stopping criterion and a streamer get."""

    def __init__(self, stop_at):
        self.seen = []
        self._stop_at = stop_at

    def process(self, ids, scores):
        self.seen.append(("process", ids.tolist(), scores.tolist()))
        return scores

    def stop(self, ids, scores, **kwargs):
        self.seen.append(("stop", ids.tolist()))
        return torch.full((1,), ids.shape[1] >= self._stop_at, device=ids.device)

    def put(self, tokens):
        self.seen.append(("put", tokens.tolist()))

    def end(self):
        self.seen.append(("end",))


def random_call(rng, vocabulary):
    """A prompt and options, over so few tokens that the text repeats itself."""
    alphabet = rng.randint(2, 6)
    ids = torch.tensor([[rng.randrange(alphabet) for _ in range(rng.randint(2, 30))]])
    mask = torch.ones_like(ids)
    mask[:, : rng.choice([0, 0, 1])] = 0
    options = {"max_new_tokens": rng.randint(1, 40), "suppress_tokens": list(range(alphabet, vocabulary))}
    options |= rng.choice(
        [
            {"do_sample": False},
            {"do_sample": False, "repetition_penalty": 1.3},
            {"do_sample": False, "no_repeat_ngram_size": 9},
            {"do_sample": True, "top_k": 2},
            {"do_sample": True, "top_k": None, "top_p": 0.6, "temperature": 0.3},
            {"do_sample": True, "top_k": None},
        ]
    )
    return ids, mask, options


def two_turns(model, ids, mask, options, seed, stop_at):
    """All that a caller sees of a call, and of another that continues its cache."""
    torch.manual_seed(seed)
    witness = Witness(stop_at)
    cache = compat.new_cache(model.config)
    text = ids.to(model.device)
    scores = []
    for _ in range(2):
        output = model.generate(
            text,
            attention_mask=torch.nn.functional.pad(mask, (0, text.shape[1] - mask.shape[1]), value=1).to(text.device),
            eos_token_id=None,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
            logits_processor=transformers.LogitsProcessorList([witness.process]),
            stopping_criteria=transformers.StoppingCriteriaList([witness.stop]),
            streamer=witness,
            **options,
            **{compat.CACHE: cache},
        )
        text = torch.cat([output.sequences, text[:, -2:]], dim=1)
        scores += [row.tolist() for row in output.scores]
    cached = [tensor.tolist() for tensor in compat.cached_tensors(cache)]
    return text.tolist(), scores, cached, witness.seen, torch.rand(1, device=model.device).item()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_drafts_change_nothing_that_a_caller_sees(kind, runs_ahead, device, plugins, monkeypatch):
    if kind == "experts" and not compat.IS_V5:
        pytest.skip("experts are fused with transformers 5")
    monkeypatch.setattr(plugins.backends[device.type], "runs_ahead", runs_ahead)
    on, off = load_pair(KINDS[kind](), device, kv_cache="fp8" if runs_ahead and kind == "llama" else "auto")
    for seed in range(12):
        rng = random.Random(f"{kind} {runs_ahead} {seed}")
        call = (*random_call(rng, on.config.vocab_size), seed, rng.choice([10**6, rng.randint(5, 60)]))
        assert two_turns(on, *call) == two_turns(off, *call), seed
    assert speculation(on)["drafted"] > speculation(on)["accepted"] > 30
    assert speculation(off) == {"on": False, "reason": "speculate=False", "drafted": 0, "accepted": 0}
    assert calls(on)["stock"] == 0


def repeat(model, length, new):
    """Generate a text that is all one token."""
    ids = torch.full((1, length), 5)
    others = [token for token in range(model.config.vocab_size) if token != 5]
    options = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, suppress_tokens=others, **options
    )
    return torch.stack(output.logits)


def test_an_accepted_guess_takes_no_step():
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu")
    with (
        mock.patch.object(Session, "advance", autospec=True, side_effect=Session.advance) as advance,
        mock.patch.object(Session, "run_draft", autospec=True, side_effect=Session.run_draft) as run_draft,
    ):
        repeat(model, length=30, new=65)
    assert (advance.call_count, run_draft.call_count, speculation(model)["accepted"]) == (0, 4, 60)


def test_a_draft_stops_at_the_last_learned_position():
    on, off = load_pair(tiny_stock_model("GPT2LMHeadModel", n_positions=40))
    assert torch.equal(repeat(on, length=30, new=10), repeat(off, length=30, new=10))
    assert speculation(on)["accepted"]


@pytest.mark.parametrize(("length", "new", "has_drafts"), [(8, 16, True), (24, 16, False), (40, 16, True)])
def test_drafts_keep_to_one_side_of_longropes_switch(length, new, has_drafts):
    dense = tiny_model("phi3")
    factors = dense.config.hidden_size // dense.config.num_attention_heads // 2
    rope = {"type": "longrope", "short_factor": [1.0] * factors, "long_factor": [3.0] * factors}
    on, off = load_pair(tiny_model("phi3", original_max_position_embeddings=32, rope_scaling=rope))
    assert torch.equal(repeat(on, length, new), repeat(off, length, new))
    assert bool(speculation(on)["accepted"]) == has_drafts


@pytest.mark.skipif(not compat.IS_V5, reason="needs transformers 5")
def test_a_recurrent_model_says_why_it_does_not_speculate():
    model = qbackend.load(tiny_stock_model("Qwen3_5ForCausalLM"), "nf4", "cpu")
    repeat(model, length=30, new=8)
    reason = "recurrent layers cannot take a wrong guess back"
    assert speculation(model) == {"on": False, "reason": reason, "drafted": 0, "accepted": 0}


def test_a_step_that_is_not_batch_invariant_does_not_speculate(monkeypatch):
    monkeypatch.setattr(CpuOperations, "batch_invariant", False)
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu")
    repeat(model, length=30, new=8)
    assert "not batch-invariant" in speculation(model)["reason"]
    assert speculation(model)["drafted"] == 0


def test_the_load_check_turns_off_drafts_that_would_change_a_bit(monkeypatch):
    norm = CpuOperations.norm

    def nudged(self, x, settings):
        return norm(self, x, settings if len(x) == 1 else dataclasses.replace(settings, eps=settings.eps * 1.001))

    monkeypatch.setattr(CpuOperations, "norm", nudged)
    with pytest.warns(RuntimeWarning, match="Speculative decoding failed its check"):
        model = qbackend.load(tiny_model("llama"), "nf4", "cpu", dtype="float32")
    repeat(model, length=30, new=8)
    assert (speculation(model)["on"], speculation(model)["drafted"]) == (False, 0)
    assert calls(model)["fused"] == 1


def test_one_request_never_feeds_the_drafts_of_another():
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu")
    text = torch.randperm(100)[None, :40]

    def drafts_for(prompt_length):
        def follow_the_text(ids, scores):
            return torch.zeros_like(scores).scatter_(1, text[:, ids.shape[1], None], 1.0)

        model.generate(text[:, :prompt_length], max_length=40, logits_processor=[follow_the_text], eos_token_id=None)
        return speculation(model)["drafted"]

    assert [drafts_for(30), drafts_for(3)] == [0, 0]


@pytest.mark.skipif(not compat.IS_V5, reason="transformers 4 makes its drafter before it calls the loop")
@pytest.mark.parametrize("seed", range(3))
def test_prompt_lookup_saves_steps_and_changes_nothing_else(device, seed):
    model = qbackend.load(tiny_model("llama"), "nf4", device, dtype="bfloat16", batch_invariant=True, speculate=False)
    ids = torch.randint(4, 9, (1, 40), generator=torch.Generator().manual_seed(seed)).to(device)
    options = {"max_new_tokens": 60, "return_dict_in_generate": True, "output_scores": True, **GREEDY}
    options["suppress_tokens"] = list(range(4, model.config.vocab_size))  # so that the text repeats itself
    plain = model.generate(ids, **options)
    drafted = model.generate(ids, prompt_lookup_num_tokens=2 + 4 * seed, **options)
    assert speculation(model)["accepted"] > 5
    assert torch.equal(torch.stack(drafted.scores), torch.stack(plain.scores))
    assert torch.equal(*(result[compat.CACHE].layers[-1].keys for result in (drafted, plain)))
    assert calls(model) == {"fused": 2, "static": 0, "stock": 0, "last_fallback": None}


@pytest.mark.skipif(not compat.IS_V5, reason="transformers 4 makes its drafter before it calls the loop")
@pytest.mark.parametrize(("quant", "steps"), [("nf4", range(5, 14)), ("fp8", range(14, 70)), (None, range(70, 81))])
def test_an_assistant_saves_steps_as_far_as_it_agrees_and_changes_no_token(device, quant, steps):
    options = {"dtype": "bfloat16", "batch_invariant": True, "speculate": False}
    model = qbackend.load(tiny_model("llama", initializer_range=0.1), "nf4", device, **options)
    dense = tiny_model("llama", initializer_range=0.1) if quant else tiny_model("qwen3", initializer_range=0.1)
    assistant = qbackend.load(dense, quant or "nf4", device, **options)
    ids = tokens(1, 20).to(device)
    plain = model.generate(ids, max_new_tokens=80, **GREEDY)
    with mock.patch.object(Session, "extend", autospec=True, side_effect=Session.extend) as extend:
        assert torch.equal(model.generate(ids, max_new_tokens=80, assistant_model=assistant, **GREEDY), plain)
    assert 80 - speculation(model)["accepted"] in steps
    assert (
        quant or sum(call.args[0] in kept_sessions(assistant) for call in extend.call_args_list) < 12
    )  # one that is always wrong is seldom asked
    assert (calls(model)["fused"], calls(assistant)["fused"]) == (2, 1)


def test_copies_keep_the_choice_and_bad_values_are_refused():
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu", speculate=False)
    assert speculation(copy.deepcopy(model))["reason"] == "speculate=False"
    with pytest.raises(qbackend.OptionError, match="speculate must be True or False"):
        qbackend.load(tiny_model("llama"), "nf4", "cpu", speculate="no")


def test_drafts_are_longer_after_longer_matches_and_for_cheaper_rows():
    passage = list(range(100, 160))
    lengths = [
        [len(ContextDrafter(passage + passage[:seen]).draft(cost)) for seen in (1, 4, 20)] for cost in (0.4, 0.1)
    ]
    assert lengths[0][0] == 0
    assert lengths[1][0] < lengths[1][1] < lengths[1][2]
    assert lengths[0][2] < lengths[1][2]
    assert ContextDrafter(passage + passage[:20]).draft(0.02) == passage[20:35]
    assert ContextDrafter(passage + passage[:20]).draft(1.0) == []


def test_a_drafter_whose_guesses_all_fail_stops_drafting():
    rng = random.Random(0)
    drafter = ContextDrafter([rng.randrange(6) for _ in range(50)])
    drafted = []
    for _ in range(300):
        drafted.append(len(drafter.draft(0.15)))
        guess = drafter.draft(1e-9)[:1]
        drafter.append(rng.choice([token for token in range(6) if token not in guess]))
    assert sum(drafted[:50]) > 0
    assert sum(drafted[50:]) == 0


@pytest.mark.parametrize("cost", [0.03, 0.6])
def test_the_cost_of_a_row_is_learned_despite_an_interruption(cost, monkeypatch):
    monkeypatch.undo()
    timer = RowCost()
    for rows, pause in [(1, 0), (1, 5), (1, 0), (2, 5), *[(4, 0), (1, 0)] * 30]:
        timer.note(rows, 1 + cost * (rows - 1) + pause)
    assert timer.value == pytest.approx(cost, abs=0.02)
