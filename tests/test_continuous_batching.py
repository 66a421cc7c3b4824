"""transformers' continuous batching over the fused step, against `generate()` for each request alone."""

import contextlib
import copy
import warnings

import pytest
import torch
import transformers
from helpers import calls, dequantized_model, needs_gpu, tiny_model
from test_families import LONG_ROPE, fused_and_stock, rope

import qbackend
from qbackend.errors import SlowPathWarning
from qbackend.generation import engine
from qbackend.generation.fused_step import FusedStep
from qbackend.nn.state import state_of
from qbackend.utils import compat

if not compat.IS_V5:
    pytest.skip("continuous batching runs the modules with transformers 4", allow_module_level=True)

from qbackend.generation.batching.paged_step import PagedStep
from qbackend.generation.verify import batching as verify_batching
from qbackend.utils import batching_compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::qbackend.errors.SlowPathWarning")
both_modes = pytest.mark.parametrize("runs_ahead", [False, True], ids=["in_turn", "ahead"])
NEW_TOKENS = 12
LIVELY = {"initializer_range": 0.08, "tie_word_embeddings": False}  # so that the tokens depend on the whole context


@pytest.fixture(autouse=True)
def quick_stop(monkeypatch):
    """`stop` collects garbage, which takes longer than these tests' work."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def load_llama(device="cpu", dtype=torch.float32, **options):
    dense = tiny_model("llama", **LIVELY)
    model = qbackend.load(copy.deepcopy(dense), "nf4", device, dtype=dtype, **options)
    return model, dequantized_model(dense, model)


@pytest.fixture(scope="module")
def llama():
    return load_llama()


def prompts(lengths=(19, 1, 8, 30, 5, 13)):
    """The last two start as the first does, and one of them is exactly some of its pages."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randint(5, 120, (length,), generator=generator).tolist() for length in lengths]
    return [*drawn, drawn[0][:16], [*drawn[0][:13], 7, 8]]


def settings(**changes):
    return transformers.GenerationConfig(**{"max_new_tokens": NEW_TOKENS, "eos_token_id": -1} | changes)


def batching(page_size=4, **changes):
    options = {batching_compat.PAGE_SIZE: page_size, "num_blocks": 128, "max_batch_tokens": 16}
    return transformers.ContinuousBatchingConfig(**options | changes)


def alone(model, requests, new_tokens=NEW_TOKENS):
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None}
    outputs = [model.generate(torch.tensor([ids], device=model.device), **options) for ids in requests]
    return [output[0, len(ids) :].tolist() for ids, output in zip(requests, outputs, strict=True)]


@contextlib.contextmanager
def only_fused(model):
    before = calls(model)
    yield
    assert calls(model)["fused"] > before["fused"]
    assert calls(model)["stock"] == before["stock"]


def together(model, requests, config=None, generation=None, **options):
    with only_fused(model):
        results = model.generate_batch(requests, generation or settings(), config, progress_bar=False, **options)
    assert [result.error for result in results.values()] == [None] * len(results)
    return [result.generated_tokens for result in results.values()]


def answers(manager, requests, **options):
    """The results of requests to a running manager, in order."""
    ids = [manager.add_request(request, **options) for request in requests]
    results = {result.request_id: result for result in (manager.get_result(timeout=60) for _ in ids)}
    return [results[request_id] for request_id in ids]


def spy(monkeypatch, owner, name):
    """The arguments of each call."""
    seen = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (seen.append(args), original(*args, **kwargs))[1])
    return seen


def test_default_arguments_give_the_stock_tokens_and_leave_the_model_as_it_was(llama, monkeypatch):
    model, stock = llama
    checks = spy(monkeypatch, engine, "_check_step")
    recordings = spy(monkeypatch, FusedStep, "record")
    heads = spy(monkeypatch, FusedStep, "logits")
    requests = prompts((19, 300, 5))
    monkeypatch.setattr(model.generation_config, "eos_token_id", None)
    with only_fused(model):
        results = model.generate_batch(requests, max_new_tokens=NEW_TOKENS)
    assert recordings
    assert sum(len(hidden) for _, hidden in heads) == len(requests) * NEW_TOKENS
    assert model.generation_config.eos_token_id is None
    expected = alone(stock, requests)
    assert [result.generated_tokens for result in results.values()] == expected
    with only_fused(model):
        assert alone(model, requests) == expected
    assert not checks


def test_other_models_keep_transformers_own_manager(llama):
    model, stock = llama
    assert isinstance(model.init_continuous_batching(), batching_compat.Manager)
    assert type(copy.deepcopy(stock).init_continuous_batching()).__module__.startswith("transformers.")


@both_modes
@pytest.mark.parametrize("scheduler", ["fifo", "prefill_first"])
def test_chunks_and_shared_prefixes(llama, monkeypatch, runs_ahead, scheduler):
    model, stock = llama
    steps = spy(monkeypatch, PagedStep, "run")
    config = batching(use_async_batching=runs_ahead, scheduler_type=scheduler, max_requests_per_batch=3)
    assert together(model, prompts(), config) == alone(stock, prompts())
    chunks = [chunk for _, step_chunks, _ in steps for chunk in step_chunks]
    first_chunks = {chunk.request.request_id: chunk for chunk in reversed(chunks)}
    assert any(chunk.start for chunk in first_chunks.values())
    assert not all(chunk.wants_token for chunk in chunks)
    assert any(carried is not None for _, _, carried in steps) == runs_ahead


@both_modes
def test_a_full_cache_preempts_requests(llama, monkeypatch, runs_ahead):
    model, stock = llama
    requeued = spy(monkeypatch, batching_compat.RequestState, "create_equivalent_initial_request")
    config = batching(num_blocks=18, safety_margin=0.0, use_async_batching=runs_ahead)
    assert together(model, prompts(), config) == alone(stock, prompts())
    assert any(request.generated_tokens and request.initial_tokens in prompts() for (request,) in requeued)


@needs_gpu
@both_modes
def test_a_full_cache_on_cuda_is_offloaded(monkeypatch, runs_ahead):
    model, _ = load_llama("cuda", torch.bfloat16, batch_invariant=True)
    offloading = transformers.generation.continuous_batching.offloading_manager.OffloadingManager
    offloaded = spy(monkeypatch, offloading, "_offload_to_cpu")
    config = batching(num_blocks=18, safety_margin=0.0, cpu_offload_space=0.01, use_async_batching=runs_ahead)
    assert together(model, prompts(), config) == alone(model, prompts())
    assert offloaded


def test_batch_invariance_gives_each_request_its_own_tokens(device):
    model, _ = load_llama(device, torch.bfloat16, batch_invariant=True)
    requests = prompts((19, 1, 300, 70, *range(20, 40)))
    expected = alone(model, requests)
    assert together(model, requests) == expected
    assert (
        together(model, requests, batching(max_batch_tokens=48, num_blocks=256, max_requests_per_batch=5)) == expected
    )


def test_padded_recordings_give_the_same_tokens(llama, monkeypatch):
    model, stock = llama
    monkeypatch.setattr(state_of(model).engine.paths_for(model).step.operations, "recorded_prompt_rows", 512)
    recordings = spy(monkeypatch, FusedStep, "record")
    assert together(model, prompts(), batching(use_async_batching=True)) == alone(stock, prompts())
    assert {batch.longest > 1 for _, batch, _, _ in recordings} == {False, True}


def test_a_request_can_outgrow_the_block_table(llama, monkeypatch):
    model, stock = llama
    monkeypatch.setattr("qbackend.generation.batching.paged_step.LEAST_ROOM", 4)
    assert together(model, [[5, 6]], batching(), settings(max_new_tokens=40)) == alone(stock, [[5, 6]], 40)


@both_modes
def test_sampling_forks_and_reports_log_probabilities(llama, runs_ahead):
    model, stock = llama
    generation = settings(do_sample=True, temperature=0.7, top_k=5, num_return_sequences=3)
    config = batching(return_logprobs=True, seed=0, use_async_batching=runs_ahead)
    with only_fused(model), model.continuous_batching_context_manager(generation, True, None, config) as manager:
        manager.add_requests(prompts()[:3])
        results = [manager.get_result(timeout=60) for _ in range(9)]
    assert len({tuple(result.generated_tokens) for result in results}) == 9
    for result in results:
        ids = torch.tensor([[*result.prompt_ids, *result.generated_tokens]])
        scores = stock(ids[:, :-1]).logits[0, -NEW_TOKENS:] / 0.7
        scores = scores.masked_fill(scores < scores.topk(5).values[:, -1:], -torch.inf)
        expected = scores.log_softmax(-1).gather(1, ids[0, -NEW_TOKENS:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=1e-4, rtol=0)


def test_each_request_has_its_own_sampling_settings(device):
    model, _ = load_llama(device, torch.bfloat16, batch_invariant=True)
    generation = settings(do_sample=True, temperature=2.0, top_k=50)
    config = batching(per_request_processors=True, seed=0)
    with only_fused(model), model.continuous_batching_context_manager(generation, True, None, config) as manager:
        for index, ids in enumerate(prompts()):
            manager.add_request(ids, str(index), top_k=50 if index % 2 else 1)
        results = sorted((manager.get_result(timeout=60) for _ in prompts()), key=lambda result: result.request_id)
    is_greedy = [result.generated_tokens == own for result, own in zip(results, alone(model, prompts()), strict=True)]
    assert is_greedy == [True, False] * 4


@pytest.mark.parametrize(
    "case",
    ["MistralForCausalLM-unusual", "Gemma3ForCausalLM-unusual", "Gemma4ForCausalLM-wide_heads"],
)
def test_windows_and_shared_caches(case, device):
    on_cpu = device.type == "cpu"
    dtype = torch.float32 if on_cpu else torch.float16
    model, stock = fused_and_stock(case, device, dtype, options={"batch_invariant": True})
    assert together(model, prompts(), batching()) == alone(stock if on_cpu else model, prompts())


@both_modes
@pytest.mark.parametrize("case", ["Phi3ForCausalLM-usual", "LlamaForCausalLM-usual"])
def test_each_request_switches_longrope_for_itself(case, runs_ahead):
    longrope = copy.deepcopy(LONG_ROPE)
    if case.startswith("Llama"):
        factors = {"short_factor": [1.0] * 16, "long_factor": [2.0 + index for index in range(16)]}
        longrope["rope_parameters"] |= {"partial_rotary_factor": 1.0, **factors}
    model, _ = fused_and_stock(case, head_dim=32, **longrope)
    requests = prompts((19, 3, 24, 25, 30))
    requests.append([*requests[0], *range(10, 20)])
    assert together(model, requests, batching(use_async_batching=runs_ahead)) == alone(model, requests)


@both_modes
def test_a_request_that_cannot_be_computed_fails_alone(runs_ahead):
    model, stock = fused_and_stock("GPT2LMHeadModel-usual", n_positions=32)
    fitting = [*range(5, 26)]  # its last token comes from the last position
    requests = [[], [5, 10**6], [5, -1], [5] * 33, [*fitting, 9], fitting]
    config = batching(use_async_batching=runs_ahead)
    with model.continuous_batching_context_manager(settings(), True, None, config) as manager:
        *failed, finished = answers(manager, requests)
    causes = ["is empty", "token id outside", "token id outside", "past the 32 tokens", "past the 32 tokens"]
    assert [cause in result.error for cause, result in zip(causes, failed, strict=True)] == [True] * 5
    assert len(failed[-1].generated_tokens) == NEW_TOKENS - 1
    assert [finished.generated_tokens] == alone(stock, [fitting])


def test_cancelling_a_request_in_flight_spares_the_others(llama, monkeypatch):
    model, stock = llama
    run = PagedStep.run

    def cancel_as_a_page_fills(self, chunks, carried):
        if any(chunk.request.request_id == "cancelled" and chunk.start == 7 for chunk in chunks):
            manager.cancel_request("cancelled")
        return run(self, chunks, carried)

    monkeypatch.setattr(PagedStep, "run", cancel_as_a_page_fills)
    config = batching(use_async_batching=True)
    with model.continuous_batching_context_manager(settings(), True, None, config) as manager:
        manager.add_request([9, 8, 7], "cancelled")
        results = answers(manager, prompts())
    assert [result.generated_tokens for result in results] == alone(stock, prompts())


def test_switching_adapters_takes_effect_at_once_and_reuses_no_prefix():
    peft = pytest.importorskip("peft")
    model, stock = load_llama()
    lora = {"r": 4, "target_modules": ["q_proj", "k_proj", "v_proj", "down_proj"], "init_lora_weights": False}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**lora)).eval()
    twin = peft.get_peft_model(copy.deepcopy(stock), peft.LoraConfig(**lora)).eval()
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(adapted))
    with only_fused(model), adapted.continuous_batching_context_manager(settings(), True, None, batching()) as manager:
        with_adapter = [result.generated_tokens for result in answers(manager, prompts())]
        with adapted.disable_adapter():
            without = [result.generated_tokens for result in answers(manager, prompts())]
    assert with_adapter == alone(twin, prompts())
    assert without == alone(stock, prompts())
    assert with_adapter != without


def test_a_hook_under_a_running_manager_fails_requests_until_it_is_removed(llama):
    model, stock = llama
    with model.continuous_batching_context_manager(settings(), True, None, batching()) as manager:
        with model.model.norm.register_forward_hook(lambda *_: None):
            (refused,) = answers(manager, [[5, 6]])
        (finished,) = answers(manager, [[5, 6]])
    assert "model.norm has forward hooks" in refused.error
    assert [finished.generated_tokens] == alone(stock, [[5, 6]])


def test_an_edit_during_a_pause_reaches_the_next_step(llama, monkeypatch):
    if not hasattr(transformers.ContinuousBatchingManager, "pause"):
        pytest.skip("this transformers cannot pause")
    model, _ = llama
    monkeypatch.setattr("qbackend.generation.batching.worker.EDIT_INTERVAL", 3600)
    with model.continuous_batching_context_manager(settings(), True, None, batching()) as manager:
        manager.add_request([5, 6], max_new_tokens=400, streaming=True)
        result = manager.get_result(timeout=60)
        with manager.pause():
            hook = model.model.norm.register_forward_hook(lambda *_: None)
        with hook:
            while not result.is_finished():
                result = manager.get_result(timeout=60)
    assert "model.norm has forward hooks" in result.error


def test_a_persistent_manager_keeps_its_cache_until_that_is_too_small():
    model, stock = load_llama()
    config = batching(num_blocks=None)
    processors = []
    for requests in ([[5, 6]], [[7, 8]], [[*range(5, 100)]]):
        assert together(model, requests, config, persistent_manager=True) == alone(stock, requests)
        processors.append(batching_compat.kept_manager(model).batch_processor)
    assert processors[0] is processors[1] is not processors[2]


def test_an_fp8_cache_gives_way_to_a_plain_one():
    model, stock = load_llama(kv_cache="fp8")
    with pytest.warns(RuntimeWarning, match="does not hold FP8"):
        assert together(model, prompts(), batching()) == alone(stock, prompts())
    assert "FP8" in calls(model)["last_fallback"]


def assert_runs_the_modules(model, stock, reason, config=None):
    requests = prompts()[:2]
    before = calls(model)
    with pytest.warns(SlowPathWarning, match=reason) as caught:
        results = model.generate_batch(requests, settings(), config or batching(), progress_bar=False)
    assert sum(warning.category is SlowPathWarning for warning in caught) == 1
    assert [result.generated_tokens for result in results.values()] == alone(stock, requests)
    assert calls(model)["fused"] == before["fused"]
    assert calls(model)["stock"] > before["stock"]
    assert reason in calls(model)["last_fallback"]


def test_what_is_not_covered_runs_the_modules_and_says_why(monkeypatch):
    model, stock = load_llama()
    checks = spy(monkeypatch, engine, "_check_step")
    with model.model.norm.register_forward_hook(lambda *_: None):
        assert_runs_the_modules(model, stock, "model.norm has forward hooks")
    assert_runs_the_modules(model, stock, "the page size is 6", batching(page_size=6))
    with only_fused(model):
        alone(model, [[5, 6]])
    assert not checks


def test_requests_that_may_pass_a_dynamic_rotary_embedding_run_the_modules():
    model, _ = fused_and_stock(
        "LlamaForCausalLM-usual", max_position_embeddings=32, **rope(rope_type="dynamic", factor=2.0)
    )
    with pytest.warns(SlowPathWarning, match="may pass the 32 tokens"):
        results = model.generate_batch(prompts(), settings(), batching(), progress_bar=False)
    assert {len(result.generated_tokens) for result in results.values()} == {NEW_TOKENS}


def test_recurrent_models_are_left_to_transformers():
    model, _ = fused_and_stock("Lfm2ForCausalLM-convolutions")
    with warnings.catch_warnings(record=True, action="always") as caught, contextlib.suppress(ValueError):
        model.init_continuous_batching()  # some releases refuse such layers here, and some later
    assert any("holds no recurrent states" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("change", ["layout", "renamed"])
def test_a_changed_transformers_is_noticed(monkeypatch, change):
    model, stock = load_llama()
    monkeypatch.setattr(verify_batching, "_scheduler_failures", {})
    pages_and_tables = batching_compat._Cache.pages_and_tables

    def changed(cache, page_size):
        pages, tables = pages_and_tables(cache, page_size)
        if change == "renamed":
            return pages, cache.page_tables
        return [(keys.roll(0), values) for keys, values in pages], tables  # keys that transformers does not copy

    monkeypatch.setattr(batching_compat._Cache, "pages_and_tables", changed)
    assert_runs_the_modules(model, stock, "failed its check with transformers")


def test_attention_that_misreads_pages_is_noticed(monkeypatch):
    model, stock = load_llama()
    operations = state_of(model).engine.paths_for(model).step.operations
    attend = operations.attend

    def one_page_for_all(inputs, attention, cache, rotary, batch):
        if cache.block_table is not None:
            cache.block_table.zero_()
        return attend(inputs, attention, cache, rotary, batch)

    monkeypatch.setattr(operations, "attend", one_page_for_all)
    assert_runs_the_modules(model, stock, "attention over a paged cache failed its check")
