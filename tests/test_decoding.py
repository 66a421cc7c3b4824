"""The fused step and its generation loop, against transformers' own."""

import copy
import gc
import pickle
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from helpers import FUSED, MODEL_ERROR, calls, dequantized_model, logits, relative_error, tiny_model, tokens

import qbackend
from qbackend.generation import session
from qbackend.nn.state import state_of
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SCORED = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True, "eos_token_id": None}


def left_padded(sequences=3, count=20):
    mask = (torch.arange(count) >= 7 * torch.arange(sequences)[:, None] % count).long()
    return tokens(sequences, count) * mask, mask


def positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def load_fused(kind, device, dtype=torch.bfloat16, **options):
    model = qbackend.load(tiny_model(kind).to(dtype), "nf4", device, dtype=dtype, **options)
    assert qbackend.report(model).to_dict()["fused_step"] == {"on": True, "reason": None}
    return model


@pytest.fixture(scope="module")
def pair():
    """A float32 model and its stock twin, close enough to choose the same tokens."""
    model = load_fused("qwen2", "cpu", torch.float32)
    return model, dequantized_model(tiny_model("qwen2"), model)


@pytest.mark.parametrize("kind", FUSED)
def test_generated_logits_are_those_of_the_stock_model(kind, device):
    model, (ids, mask) = load_fused(kind, device), left_padded()
    result = model.generate(ids.to(device), attention_mask=mask.to(device), max_new_tokens=20, **SCORED)
    whole = torch.cat([mask, torch.ones(3, 19, dtype=torch.long)], dim=1)
    twin = dequantized_model(tiny_model(kind).bfloat16(), model)
    expected = logits(twin, result.sequences[:, :-1], attention_mask=whole, position_ids=positions(whole))[:, 19:]
    assert relative_error(torch.stack(result.logits, dim=1), expected) < MODEL_ERROR[torch.bfloat16]


@pytest.mark.parametrize(("sequences", "count"), [(1, 2200), (5, 1100), (110, 270), (270, 70)])
def test_attention_is_right_however_many_share_a_tokens_keys(sequences, count, device):
    dense = tiny_model("llama", max_position_embeddings=4096).half()
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    model, (ids, mask) = qbackend.load(copy.deepcopy(dense), "nf4", device, dtype=dtype), left_padded(sequences, count)
    result = model.generate(ids.to(device), attention_mask=mask.to(device), max_new_tokens=2, **SCORED)
    whole = torch.cat([mask, mask[:, -1:]], dim=1)
    inputs = {"attention_mask": whole, "position_ids": positions(whole)}
    expected = logits(dequantized_model(dense, model), result.sequences[:, :-1], **inputs)[:, -1]
    assert relative_error(result.logits[1], expected) < MODEL_ERROR[dtype]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gptneo", *["qwen3moe"] * compat.IS_V5])
def test_bits_are_the_same_alone_padded_cached_or_not(kind, device):
    model, (ids, mask) = load_fused(kind, device, batch_invariant=True), left_padded(19, 150)
    result = model.generate(ids.to(device), attention_mask=mask.to(device), max_new_tokens=6, **SCORED)
    batched = torch.stack(result.logits, dim=1).cpu()
    for row in (0, 5, 18):
        text = result.sequences[row, int((mask[row] == 0).sum()) : -1][None]
        assert torch.equal(logits(model, text, use_cache=False)[0, -6:], batched[row])
        cache = compat.new_cache(model.config)
        steps = [
            logits(model, part, **{compat.CACHE: cache})[0, -1] for part in (text[:, :-5], *text[:, -5:].split(1, 1))
        ]
        assert torch.equal(torch.stack(steps), batched[row])


@pytest.mark.parametrize("kind", ["gpt2", "gptneo"])
def test_gpt_2_and_gpt_neo_are_fused_and_invariant_on_the_cpu(kind):
    # transformers 4.55 leaves that scaling out of its default attention, and the load check rightly objects.
    settings = {"hidden_size": 128, "initializer_range": 0.08, "scale_attn_by_inverse_layer_idx": compat.IS_V5}
    model, (ids, mask) = qbackend.load(tiny_model(kind, **settings), "nf4", "cpu", batch_invariant=True), left_padded()
    twin, options = (
        dequantized_model(tiny_model(kind, **settings), model),
        {"attention_mask": mask, "max_new_tokens": 20, **SCORED},
    )
    ours, stock = (one.generate(ids, **options) for one in (model, twin))
    assert relative_error(torch.stack(ours.logits), torch.stack(stock.logits)) < MODEL_ERROR[torch.float32]
    assert torch.equal(
        logits(model, ours.sequences[1:2, 7:-1], use_cache=False)[0, -20:], torch.stack(ours.logits)[:, 1]
    )


def test_invariance_is_refused_where_it_cannot_be_promised():
    with pytest.raises(qbackend.OptionError, match="cannot be promised for OPTForCausalLM"):
        qbackend.load(tiny_model("opt"), "nf4", "cpu", batch_invariant=True)
    with pytest.warns(RuntimeWarning, match="batch_invariant does not hold"):
        load_fused("llama", "cpu", batch_invariant=True)(tokens(), output_hidden_states=True)


def test_cpu_logits_do_not_depend_on_the_thread_count():
    model, threads = load_fused("llama", "cpu"), torch.get_num_threads()
    shared = logits(model, tokens(3, 300))
    torch.set_num_threads(1)
    try:
        assert torch.equal(logits(model, tokens(3, 300)), shared)
    finally:
        torch.set_num_threads(threads)


def test_a_long_answer_grows_the_cache_and_a_long_prompt_goes_in_chunks(device, monkeypatch):
    model, ids = load_fused("llama", device, batch_invariant=True), tokens(2, 100).to(device)
    expected = model.generate(ids, max_new_tokens=200, eos_token_id=None)
    monkeypatch.setattr(session, "ROOM_AHEAD", 8)
    monkeypatch.setattr(session, "PREFILL_TOKENS", 66)
    assert torch.equal(copy.deepcopy(model).generate(ids, max_new_tokens=200, eos_token_id=None), expected)


def test_short_prompts_share_a_recording(device, monkeypatch):
    def first_logits(model, count):
        ids, mask = (x.to(device) for x in left_padded(2, count))
        return torch.stack(model.generate(ids, attention_mask=mask, max_length=100, **SCORED).logits[:2])

    model, lengths = load_fused("llama", device, batch_invariant=True), (20, 32, 17, 40, 25, 64, 9)
    operations = type(state_of(model).engine.paths_for(model).step.operations)
    monkeypatch.setattr(operations, "recorded_prompt_rows", 0)
    expected = [first_logits(model, count) for count in lengths]
    monkeypatch.setattr(operations, "recorded_prompt_rows", 512)
    with mock.patch.object(operations, "record", autospec=True, side_effect=operations.record) as record:
        for count, wanted in zip(lengths, expected, strict=True):
            with torch.inference_mode(count % 2 == 0):
                assert torch.equal(first_logits(model, count), wanted)
    assert record.call_count == 2


def test_long_context_attention(device):
    model, ids = load_fused("llama", device), tokens(1, 1300)
    result = model.generate(ids.to(device), max_new_tokens=3, **SCORED)
    expected = logits(dequantized_model(tiny_model("llama").bfloat16(), model), result.sequences[:, :-1])[:, -3:]
    assert relative_error(torch.stack(result.logits, dim=1), expected) < MODEL_ERROR[torch.bfloat16]


def test_threads_never_mix_their_tokens(device):
    model, prompts = load_fused("llama", device), [tokens(1, count).to(device) for count in range(5, 13)]

    def answer(ids):
        return model.generate(ids, max_new_tokens=24, eos_token_id=None).tolist()

    expected = list(map(answer, prompts))
    model = copy.deepcopy(model)  # so that the threads also race to build its paths
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == expected
    assert calls(model) == {"fused": 8, "static": 0, "stock": 0, "last_fallback": None}


@pytest.mark.parametrize(
    ("options", "fallback"),
    [
        ({}, None),
        ({"eos_token_id": list(range(40))}, None),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, None),
        ({"do_sample": True, "top_k": 0, "top_p": 0.9, "temperature": 0.7}, None),
        ({"do_sample": True, "top_k": 0, "top_p": 0.01}, None),
        ({"do_sample": True, "top_k": 0, "top_p": 0.5, "suppress_tokens": list(range(99))}, None),
        ({"do_sample": True, "top_k": 0, "num_return_sequences": 2}, None),
        ({"use_cache": False}, None),
        ({"stopping_criteria": [transformers.MaxLengthCriteria(60)]}, None),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_options_mean_what_they_do_in_transformers(pair, options, fallback):
    ids, mask = left_padded()
    before = calls(pair[0])
    results = []
    for model in pair:
        torch.manual_seed(1)
        result = model.generate(ids, attention_mask=mask, max_new_tokens=16, **options)
        results.append(getattr(result, "sequences", result))
    assert torch.equal(*results)
    if fallback:
        assert fallback in calls(pair[0])["last_fallback"]
    else:
        assert calls(pair[0]) == before | {"fused": before["fused"] + 1}


@pytest.mark.parametrize("top_k", [1, 20, 150])
def test_the_sampling_shortlist_keeps_the_distribution(pair, top_k):
    options = {"do_sample": True, "top_k": top_k, "top_p": 0.8, "temperature": 0.9, "max_new_tokens": 1, **SCORED}
    ours, stock = (model.generate(tokens(1).expand(2000, -1)[:, :3], **options) for model in pair)
    torch.testing.assert_close(ours.scores[0], stock.scores[0], atol=1e-4, rtol=0)
    shares = ours.sequences[:, -1].bincount(minlength=stock.scores[0].shape[1]) / 2000
    assert (shares - stock.scores[0][0].softmax(0)).abs().max() < 0.04


def test_top_p_draws_the_tokens_of_transformers_own_warper(device):
    model, texts = load_fused("llama", device), []
    options = {"do_sample": True, "top_k": 0, "top_p": 0.7, "max_new_tokens": 30, "return_dict_in_generate": True}
    for needs_the_warper in (False, True):
        torch.manual_seed(1)
        texts.append(model.generate(tokens(4).to(device), output_scores=needs_the_warper, **options).sequences)
    assert torch.equal(*texts)


def test_sampling_from_nan_is_an_error(pair):
    with pytest.raises(RuntimeError, match="NaN"):
        pair[0].generate(tokens(), do_sample=True, top_k=0, top_p=0.9, logits_processor=[lambda _, x: x * torch.nan])


def test_a_streamer_gets_the_prompt_then_each_token(device):
    class Collector(list):
        def put(self, ids):
            self.append(ids.flatten().tolist())

        def end(self):
            self.append("end")

    seen, ids = Collector(), tokens(1, 4).to(device)
    stop_at_nine = transformers.StoppingCriteriaList([lambda ids, _: ids[:, 0] * 0 + ids.shape[1] >= 9])
    model = load_fused("llama", device)
    output = model.generate(ids, max_new_tokens=30, streamer=seen, stopping_criteria=stop_at_nine)
    assert calls(model) == {"fused": 1, "static": 0, "stock": 0, "last_fallback": None}
    assert seen == [ids[0].tolist(), *([token] for token in output[0, 4:].tolist()), "end"]
    assert output.shape[1] == 9


@pytest.mark.parametrize("own_cache", [False, True])
def test_generation_continues_from_its_cache(pair, own_cache):
    (model, twin), (ids, mask) = pair, left_padded()
    options = {"max_new_tokens": 5, "eos_token_id": None}
    if own_cache:
        cache = compat.new_cache(model.config)
        first = model.generate(ids, attention_mask=mask, **options, **{compat.CACHE: cache})
    else:
        result = model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)
        first, cache = result.sequences, result[compat.CACHE]
    assert cache.get_seq_length() == 24
    longer = {"attention_mask": torch.cat([mask, torch.ones(3, 5, dtype=torch.long)], dim=1), **options}
    expected = twin.generate(first, **longer)
    for reader in pair:
        assert torch.equal(reader.generate(first, **longer, **{compat.CACHE: copy.deepcopy(cache)}), expected)


@pytest.mark.parametrize("mask", [[1] * 5 + [0] * 3, [1, 0, 1, 1, 0, 0, 1, 1]], ids=["right", "holes"])
def test_any_mask_gives_the_stock_logits(pair, mask):
    ours, stock = (logits(model, tokens(1, 8), attention_mask=torch.tensor([mask])) for model in pair)
    assert relative_error(ours, stock) < MODEL_ERROR[torch.float32]


def test_past_a_sliding_window_the_modules_take_over():
    model = load_fused("mistral", "cpu", torch.float32)
    twin, ids = dequantized_model(tiny_model("mistral"), model), tokens(1, 40)
    options = {"max_new_tokens": 30, "eos_token_id": None}
    assert torch.equal(model.generate(ids, **options), twin.generate(ids, **options))


def test_hooks_and_edits_after_loading_take_effect():
    model = load_fused("llama", "cpu", torch.float32)
    twin, before = dequantized_model(tiny_model("llama"), model), logits(model, tokens())
    handles = [one.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y * 3) for one in (model, twin)]
    assert relative_error(logits(model, tokens()), logits(twin, tokens())) < MODEL_ERROR[torch.float32]
    assert "hooks" in qbackend.report(model).to_dict()["fused_step"]["reason"]
    for handle in handles:
        handle.remove()
    assert torch.equal(logits(model, tokens()), before)

    for one in (model, twin):
        one.model.norm.weight = torch.nn.Parameter(one.model.norm.weight * 2, False)
        one.model.layers[1].mlp.up_proj = torch.nn.Sequential(one.model.layers[1].mlp.up_proj, torch.nn.Tanh()).eval()
    assert relative_error(logits(model, tokens()), logits(twin, tokens())) < MODEL_ERROR[torch.float32]


def test_bad_token_ids_raise_as_they_do_in_transformers(pair):
    for bad in (-1, 10**6):
        with pytest.raises(IndexError):
            pair[0](torch.tensor([[3, bad]]))
    with pytest.raises(qbackend.OptionError, match=r"input_ids\[None\]"):
        pair[0].generate(tokens()[0])


def test_memory_stays_flat_over_many_generations(device):
    def held():
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta]
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())

    model, sizes = load_fused("llama", device), []
    for half in (torch.rand(2, 250, 3) * torch.tensor([4, 200, 8])).int().add(1).tolist():
        for batch, prompt, new in (*half, (7, 3, 2)):  # the last one's cache is kept
            model.generate(tokens(batch, prompt).to(device), max_new_tokens=new)
        sizes.append(held())
    assert sizes[0] == sizes[1]


def test_ctrl_c_stops_generation_and_leaves_the_model_whole(device):
    model, ids, lengths = load_fused("llama", device), tokens(1).to(device), []
    expected = model.generate(ids, max_new_tokens=8)

    def interrupt(text, scores):
        lengths.append(text.shape[1])
        if len(lengths) == 3:
            signal.raise_signal(signal.SIGINT)
        return scores

    with pytest.raises(KeyboardInterrupt):
        model.generate(ids, max_new_tokens=1000, eos_token_id=None, logits_processor=[interrupt])
    assert len(lengths) == 3
    assert torch.equal(model.generate(ids, max_new_tokens=8), expected)


def test_copies_work_alone_and_a_deleted_model_is_freed_at_once(device):
    model, ids = load_fused("llama", device), tokens().to(device)
    with torch.inference_mode():
        expected = model.generate(ids, max_new_tokens=4)
    assert torch.equal(model.generate(ids, max_new_tokens=4), expected)
    copies, weight = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], weakref.ref(model.lm_head.weight)
    gc.collect()
    del model
    assert weight() is None
    assert all(torch.equal(one.generate(ids, max_new_tokens=4), expected) for one in copies)
