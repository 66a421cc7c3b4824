"""Experts in host memory, with the most used cached on the accelerator. simulated/cases/offload.py runs these too."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from helpers import calls, logits, needs_gpu, tokens
from offline_triton import compiling_for, interpret, spilled_bytes
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.backends.cuda.expert_cache import CudaExpertFetcher
from qbackend.core.registry import registry
from qbackend.generation.families import in_family
from qbackend.plugin import ExpertCache, ExpertFetcher

HOST = torch.device("cpu")
SHARED_EXPERT = "Qwen2MoeForCausalLM"
CACHES = [(SHARED_EXPERT, 0), (SHARED_EXPERT, 3), ("GptOssForCausalLM", 1)]  # GPT-OSS's experts have biases
NUM_EXPERTS = 8
SCORED = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}


def new_cache(fetcher, num_experts, num_slots):
    """Its tensors are wider than one block of the CUDA kernel, narrower, and of an odd number of bytes."""
    generator = torch.Generator().manual_seed(0)
    host = [
        torch.randint(256, (num_experts, 3, 6016), dtype=torch.uint8, generator=generator),
        torch.randn(num_experts, 10, generator=generator),
        torch.randint(256, (num_experts, 7), dtype=torch.uint8, generator=generator),
    ]
    device = fetcher.device
    host = [registry().backend(device.type).pin(tensor, device) for tensor in host]
    return ExpertCache(fetcher, host, [torch.zeros_like(tensor, device=device) for tensor in host], num_slots)


def skewed_choices(num_experts, steps):
    """Three experts for each token, mostly for one token at a time. The favourites change halfway."""
    generator = torch.Generator().manual_seed(0)
    popularity = 1 / torch.arange(1, num_experts + 1) ** 1.5
    for step in range(steps):
        weights = popularity if step < steps // 2 else popularity.flip(0)
        yield torch.multinomial(weights.expand((1, 1, 2, 1, 11)[step % 5], -1), 3, generator=generator)


def assert_fetches_as_the_reference(fetcher, steps):
    for num_experts, num_slots in ((13, 4), (8, 0), (8, 8), (6, 1)):
        cache = new_cache(fetcher, num_experts, num_slots)
        reference = new_cache(ExpertFetcher(HOST), num_experts, num_slots)
        for chosen in skewed_choices(num_experts, steps):
            for staged in cache.staged:
                staged.zero_()
            cache.fetch(chosen.to(fetcher.device))
            reference.fetch(chosen)
            for staged, host in zip(cache.staged, cache.host, strict=True):
                assert torch.equal(staged.cpu()[chosen], host[chosen])
            for name in ("slot_of", "scores", "counts"):
                assert torch.equal(getattr(cache, name).cpu(), getattr(reference, name)), name
        slots = reference.slot_of[reference.slot_of >= 0]
        assert sorted(slots.tolist()) == list(range(num_slots))


def test_the_chosen_experts_are_staged_whatever_is_cached():
    assert_fetches_as_the_reference(ExpertFetcher(HOST), steps=60)


def test_the_cache_follows_the_most_used_experts():
    cache = new_cache(ExpertFetcher(HOST), num_experts=32, num_slots=8)
    for chosen in skewed_choices(32, steps=400):
        cache.fetch(chosen)
    assert (cache.slot_of[-4:] >= 0).all() and (cache.slot_of[:4] < 0).all()
    hits, misses = cache.counts.sum(1).tolist()
    assert hits > misses  # even routing would give a third as many


def test_a_hit_does_not_read_the_host_and_an_interrupt_empties_the_cache():
    cache = new_cache(ExpertFetcher(HOST), num_experts=4, num_slots=1)
    cache.fetch(torch.tensor([[2]]))
    original = cache.host[1][2].clone()
    cache.host[1].zero_()
    cache.fetch(torch.tensor([[2]]))
    assert torch.equal(cache.staged[1][2], original)
    cache.host = cache.host[:1]  # so that copying fails, once a slot has been assigned
    with pytest.raises(ValueError, match="zip"):
        cache.fetch(torch.tensor([[3]]))
    assert (cache.slot_of < 0).all()


def check_the_cuda_kernels():
    assert_fetches_as_the_reference(CudaExpertFetcher(HOST), steps=10)


@pytest.mark.slow
def test_the_cuda_kernels_are_right_when_interpreted():
    pytest.importorskip("triton")
    interpret("test_expert_cache", "check_the_cuda_kernels()")


@pytest.mark.parametrize("target", [75, 90, "gfx90a"])
def test_the_cuda_kernels_compile_to_wide_loads(target):
    pytest.importorskip("triton")
    cache = new_cache(CudaExpertFetcher(HOST), num_experts=128, num_slots=4)
    with compiling_for(target) as programs:
        cache.fetch(torch.arange(8)[None])
    assert [program.name for program in programs] == ["assign_slots", "copy_experts"]
    assert not any(map(spilled_bytes, programs))
    language, wide_load = ("amdgcn", "load_dwordx4") if target == "gfx90a" else ("ptx", "ld.global.v4.b32")
    assert wide_load in programs[1].asm[language]


@needs_gpu
def test_the_cuda_kernels_are_right_on_a_gpu():
    assert_fetches_as_the_reference(CudaExpertFetcher(torch.device("cuda", 0)), steps=200)


def mixture(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 2}
    counts = {"num_experts": NUM_EXPERTS, "num_local_experts": NUM_EXPERTS, "num_experts_per_tok": 2}
    sizes["layer_types"] = ["full_attention"] * 2
    model = tiny_stock_model(kind, **sizes, **counts) if hasattr(transformers, kind) else None
    if model is None or not in_family(model):
        pytest.skip("this release of transformers has no fused step for the class")
    return model


def load_with_slots(dense, device, dtype, num_slots, check=True):
    """With the largest budget at which the plan caches so many experts of each layer."""
    options = {"quant": "nf4", "device": [device, "cpu"], "dtype": dtype, "context": 64, "check": check}
    budget = qbackend.plan(dense, **options).to_dict()["devices"][device]["total"] - 1
    while True:
        plan = qbackend.plan(dense, max_memory={device: budget}, **options).to_dict()
        if max(plan["cached_experts"].values()) <= num_slots:
            break
        budget = plan["devices"][device]["total"] - 2
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        model = qbackend.load(copy.deepcopy(dense), max_memory={device: budget}, **options)
    summary = qbackend.report(model).to_dict()["expert_cache"]
    assert summary["cached_share"] == num_slots / NUM_EXPERTS
    assert summary["bytes"] == plan["devices"][device]["expert_cache"]
    assert sum(tensor.nbytes for tensor in model.buffers() if tensor.is_cpu) == plan["devices"]["cpu"]["weights"]
    return model


def generated(model, ids):
    return torch.stack(model.generate(ids.to(model.device), **SCORED).logits).cpu()


def assert_the_cache_does_not_show(kind, num_slots, device, dtype):
    dense = mixture(kind)
    whole = qbackend.load(copy.deepcopy(dense), "nf4", device, dtype=dtype, check=False)
    prompts = [tokens(1, 3), tokens(2, 20)]
    expected = [generated(whole, ids) for ids in prompts]
    model = load_with_slots(dense, device, dtype, num_slots)
    assert {parameter.device for parameter in model.parameters()} == {torch.device(device)}
    for index in (0, 1, 0):
        assert torch.equal(generated(model, prompts[index]), expected[index])
    with ThreadPoolExecutor(2) as threads:
        assert all(map(torch.equal, threads.map(generated, [model] * 2, prompts), expected))
    assert calls(model) == {"fused": 5, "static": 0, "stock": 0, "last_fallback": None}
    summary = qbackend.report(model).to_dict()["expert_cache"]
    assert summary["misses"] > 0 and (summary["hits"] > 0) == (num_slots > 0)


def assert_it_acts_as_the_whole_model(device, dtype, folder):
    dense = mixture(SHARED_EXPERT)
    whole = qbackend.load(copy.deepcopy(dense), "nf4", device, dtype=dtype, check=False)
    model = load_with_slots(dense, device, dtype, num_slots=2, check=False)
    ids = tokens(1, 4).to(device)
    assert "expert cache" in str(qbackend.report(model))

    def gradient(model):
        inputs = model.get_input_embeddings()(ids).requires_grad_()
        model(inputs_embeds=inputs).logits.float().square().mean().backward()
        return inputs.grad.cpu()

    with pytest.warns(qbackend.SlowPathWarning):
        assert torch.equal(*(logits(one, ids, output_hidden_states=True) for one in (model, whole)))
        assert torch.equal(gradient(model), gradient(whole))
    assert torch.equal(*(one.model.layers[0].mlp.experts.down_proj.clone().cpu() for one in (model, whole)))

    for name, one in (("offloaded", model), ("whole", whole)):
        one.save_pretrained(folder / name)
    assert len({(folder / name / "model.safetensors").read_bytes() for name in ("offloaded", "whole")}) == 1

    expected = generated(whole, ids)
    assert torch.equal(generated(model.to(device), ids), expected)
    copies = [copy.deepcopy(model), *([pickle.loads(pickle.dumps(model))] if device.startswith("cuda") else [])]
    for one in copies:
        assert torch.equal(generated(one, ids), expected) and calls(one)["fused"] == 1

    # New weights replace the cached ones too.
    state = {name: tensor * 2 if "stack.scales" in name else tensor for name, tensor in model.state_dict().items()}
    assert all(tensor.is_cpu for name, tensor in state.items() if "_stack." in name)
    for one in (model, whole):
        one.load_state_dict(state)
    assert torch.equal(generated(model, ids), generated(whole, ids))
    assert not torch.equal(generated(model, ids), expected)
    assert qbackend.report(model).to_dict()["expert_cache"]["hits"] > 0

    assert torch.equal(generated(model.to("cpu"), ids), generated(whole.to("cpu"), ids))
    assert qbackend.report(model).to_dict()["expert_cache"] is None


@needs_gpu
@pytest.mark.parametrize(("kind", "num_slots"), CACHES)
def test_the_cache_does_not_show_on_cuda(kind, num_slots):
    assert_the_cache_does_not_show(kind, num_slots, "cuda:0", "bfloat16")


@needs_gpu
def test_it_acts_as_the_whole_model_on_cuda(tmp_path):
    assert_it_acts_as_the_whole_model("cuda:0", "bfloat16", tmp_path)
