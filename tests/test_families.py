"""Every class that the fused step is trusted with, against stock transformers on the same weights."""

import copy
import dataclasses
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import MODEL_ERROR, calls, dequantized_model, kept_sessions, logits, relative_error, state_bytes
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.core.fused_ops import NotCoveredError, Operations
from qbackend.core.model_spec import MLP, ExpertGroups
from qbackend.generation import session
from qbackend.generation.coverage import describe
from qbackend.generation.families import FAMILIES, IN_TRANSFORMERS_4
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.reader.experts import ExpertsReader
from qbackend.nn.lazy import LazyParameter
from qbackend.nn.portable_ops import PortableOperations
from qbackend.nn.state import state_of
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CLASSES = sorted(name for name in (FAMILIES if compat.IS_V5 else IN_TRANSFORMERS_4) if hasattr(transformers, name))
LOGIT_ERROR = 1e-4  # float32 rounding, through four blocks
SCORED = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False, "eos_token_id": None}

SHAPES = {
    "hidden_size": 128,
    "n_embd": 128,
    "num_attention_heads": 4,
    "n_head": 4,
    "num_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "initializer_range": 0.08,  # so that attention is far from even, and a wrong rotation shows
}
# A value that is no class's default, for each setting that changes what a forward computes.
UNUSUAL = SHAPES | {
    "attention_bias": True,
    "attention_multiplier": 0.3,
    "attn_logit_softcapping": 1.5,
    "clip_qkv": 1.2,
    "conv_L_cache": 4,
    "embedding_multiplier": 3.0,
    "final_logit_softcapping": 2.0,
    "layer_norm_eps": 1e-2,
    "layer_norm_epsilon": 1e-2,
    "linear_conv_kernel_dim": 3,
    "logit_scale": 0.4,
    "logits_scaling": 3.0,
    "max_window_layers": 2,
    "mlp_bias": True,
    "n_shared_experts": 2,
    "no_rope_layer_interval": 2,
    "norm_eps": 1e-2,
    "norm_topk_prob": True,
    "query_pre_attn_scalar": 20,
    "residual_multiplier": 0.6,
    "rms_norm_eps": 1e-2,
    "rope_interleave": False,
    "routed_scaling_factor": 1.7,
    "scale_attn_by_inverse_layer_idx": True,
    "sliding_window": 8,
    "swiglu_alpha": 1.1,
    "swiglu_limit": 0.8,
    "use_bias": True,
    "use_parallel_residual": False,
    "use_qkv_bias": True,
    "use_sliding_window": True,
}


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"} | parameters}


LONG_ROPE = rope(
    rope_type="longrope",
    partial_rotary_factor=0.75,
    short_factor=[1 + index / 10 for index in range(12)],
    long_factor=[2.0 + index for index in range(12)],
    original_max_position_embeddings=24,
) | {"original_max_position_embeddings": 24}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
GROUPS = {"n_routed_experts": 12, "num_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
# Batch invariance on CUDA needs multiples of 64.
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 24}
LATENT_CLASSES = ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM")
DEEPSEEK_YARN = rope(rope_type="yarn", factor=16.0, original_max_position_embeddings=16, mscale=1.2, mscale_all_dim=0.7)
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
# What only some classes can be set to.
SPECIAL = {
    "DeepseekV2ForCausalLM-groups": GROUPS
    | DEEPSEEK_YARN
    | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0, "q_lora_rank": None},
    "DeepseekV3ForCausalLM-groups": GROUPS | DEEPSEEK_YARN,
    "Dots1ForCausalLM-groups": GROUPS,
    "ExaoneMoeForCausalLM-groups": GROUPS,
    "Gemma2ForCausalLM-softcap": UNUSUAL | {"attn_implementation": "eager"},
    "Gemma3ForCausalLM-linear_rope": {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        }
    },
    "Gemma4ForCausalLM-experts": GEMMA_EXPERTS | {"hidden_size_per_layer_input": 64},
    "Gemma4ForCausalLM-key_is_value": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "Gemma4ForCausalLM-wide_heads": {
        "head_dim": 256,
        "global_head_dim": 512,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64,  # batch invariance on CUDA needs a multiple of 64
    },
    "Gemma4ForConditionalGeneration-experts": UNUSUAL | GEMMA_EXPERTS,
    "Glm4MoeForCausalLM-groups": GROUPS | {"norm_topk_prob": False, "use_qk_norm": True, "hidden_act": "gelu"},
    "Glm4MoeLiteForCausalLM-groups": GROUPS,
    "GPTNeoXForCausalLM-half_rotated": rope(partial_rotary_factor=0.5),
    "HyperCLOVAXForCausalLM-no_post_norm": {"use_post_norm": False},
    "Lfm2ForCausalLM-convolutions": UNUSUAL | CONVOLUTIONS,
    "Lfm3ForCausalLM-gated": CONVOLUTIONS | {"use_attention_gate": True, "use_sandwich_norm": True},
    "LlamaForCausalLM-heads_of_96": {"head_dim": 96, "num_key_value_heads": 1},
    "LlamaForCausalLM-yarn": rope(rope_type="yarn", factor=16.0, original_max_position_embeddings=16),
    "Ministral3ForCausalLM-temperature": rope(
        rope_type="yarn", factor=32.0, original_max_position_embeddings=8, llama_4_scaling_beta=0.5
    ),
    "Phi3ForCausalLM-partly_rotated": rope(partial_rotary_factor=0.75),
    "Qwen3_5ForCausalLM-wide_heads": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "SolarOpenForCausalLM-groups": GROUPS,
    "StableLmForCausalLM-parallel": {"use_parallel_residual": True},
}
CASES = {f"{name}-usual": SHAPES for name in CLASSES} | {f"{name}-unusual": UNUSUAL for name in CLASSES}
CASES["GPT2LMHeadModel-eager"] = UNUSUAL | {"attn_implementation": "eager", "scale_attn_weights": False}
CASES |= {case: SHAPES | settings for case, settings in SPECIAL.items() if compat.IS_V5}
CASES |= {case: LATENT | CASES[case] | {"num_key_value_heads": 4} for case in CASES if case.startswith(LATENT_CLASSES)}
# One class for each kind of sublayer and of state.
KINDS = [
    "Cohere2ForCausalLM-unusual",
    "Gemma2ForCausalLM-softcap",
    "Gemma3ForCausalLM-unusual",
    "Gemma4ForCausalLM-wide_heads",
    "Glm4ForCausalLM-usual",
    "GraniteSWAForCausalLM-unusual",
    "Lfm2ForCausalLM-convolutions",
    "MistralForCausalLM-unusual",
    "Olmo3ForCausalLM-unusual",
    "Phi3ForCausalLM-partly_rotated",
    "Qwen3_5ForCausalLM-usual",
]
# The same for experts, among which 16 bits may choose otherwise than float32 does.
ROUTED_KINDS = [
    "DeepseekV2ForCausalLM-groups",
    "DeepseekV3ForCausalLM-groups",
    "Gemma4ForCausalLM-experts",
    "GptOssForCausalLM-unusual",
    "Qwen3_5MoeForCausalLM-usual",
]


def fused_and_stock(case, device="cpu", dtype=torch.float32, quant="nf4", options=None, portable=0, **settings):
    """A loaded model with so many `portable` sublayers in its fused step, and a float32 stock twin on the CPU."""
    name = case.partition("-")[0]
    if name not in CLASSES or case not in CASES:
        pytest.skip(f"the fused step does not support {case} with this transformers")
    settings = CASES[case] | settings
    dense = tiny_stock_model(name, **settings).to(dtype)
    if "attn_implementation" in settings:
        dense.set_attn_implementation(settings["attn_implementation"])
    for module in dense.modules():
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.uniform_(0.7, 1.3)
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias.normal_(0, 0.2)
        if getattr(module, "scaling", None) == 1 and name.startswith("Gemma4"):
            module.q_norm.weight.data *= 2 * module.head_dim**-0.5  # it leaves the scores' scale to this weight
    model = qbackend.load(copy.deepcopy(dense), quant, device, dtype=dtype, **options or {})
    facts = qbackend.report(model).to_dict()
    assert facts["fused_step"] == {"on": True, "reason": None}
    assert facts["generation_loop"] == {"on": True, "reason": None}
    assert len(state_of(model).engine.paths_for(model).step.portable) == portable
    return model, dequantized_model(dense, model)


def most_precise_dtype(device):
    return torch.float16 if device.type == "cuda" else torch.float32


def padded_prompts(length=21, sequences=3):
    ids = torch.randint(5, 120, (sequences, length), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(length) >= 7 * torch.arange(sequences)[:, None] % length).long()
    return ids * mask, mask


def generate(model, ids, new_tokens, **inputs):
    inputs = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return model.generate(ids.to(model.device), max_new_tokens=new_tokens, **inputs, **SCORED)


def assert_generates_alike(model, stock, ids, new_tokens, **inputs):
    """Returns both results."""
    fused_calls = calls(model)["fused"]
    result = generate(model, ids, new_tokens, **inputs)
    assert calls(model)["fused"] > fused_calls, calls(model)
    expected = generate(stock, ids, new_tokens, **inputs)
    assert relative_error(torch.stack(result.logits), torch.stack(expected.logits)) < LOGIT_ERROR
    assert torch.equal(result.sequences.cpu(), expected.sequences)
    return result, expected


@pytest.mark.parametrize("case", sorted(CASES))
def test_each_class_computes_what_transformers_does(case):
    model, stock = fused_and_stock(case)
    ids, mask = padded_prompts()
    result, expected = assert_generates_alike(model, stock, ids, 12, attention_mask=mask)

    # The cache that it returned serves the fused forward and transformers' alike.
    more = torch.cat([result.sequences[:, -1:], ids[:, -3:]], dim=1)
    mask = F.pad(mask, (0, 15), value=1)
    positions = (mask.cumsum(1) - 1)[:, -4:]
    inputs = {"attention_mask": mask, "position_ids": positions}
    wanted = logits(stock, more, past_key_values=expected.past_key_values, **inputs)
    by_stock = logits(stock, more, past_key_values=copy.deepcopy(result.past_key_values), **inputs)
    assert relative_error(by_stock, wanted) < LOGIT_ERROR
    for new in (slice(0, 1), slice(1, 3), slice(3, 4)):
        inputs = {"attention_mask": mask[:, : 32 + new.stop], "position_ids": positions[:, new]}
        actual = logits(model, more[:, new], past_key_values=result.past_key_values, **inputs)
        assert relative_error(actual, wanted[:, new]) < LOGIT_ERROR

    assert relative_error(logits(model, ids[:1]), logits(stock, ids[:1])) < LOGIT_ERROR
    assert calls(model) == {"fused": 5, "static": 0, "stock": 0, "last_fallback": None}


def test_the_docs_list_the_classes_that_are_tested():
    text = (Path(__file__).parents[1] / "docs" / "models.md").read_text()
    section = text.split("## Classes with the fused step")[1].split("\n## ")[0]
    table = [line for line in section.splitlines() if line.startswith("|")]
    suffixes = {"causal": "ForCausalLM", "vision-language": "ForConditionalGeneration", "GPT-2": "LMHeadModel"}
    listed = {
        name + suffix
        for line in table
        for kind, suffix in suffixes.items()
        if line.startswith(f"| {kind} ")
        for name in re.findall(r"`(\w+)`", line.split("|")[2])
    }
    assert listed == set(FAMILIES)


@pytest.mark.parametrize("quant", ["nf4", "int8-gptq", "fp8"])
@pytest.mark.parametrize("case", KINDS)
def test_each_kind_is_right_in_each_format(case, quant, device):
    dtype = most_precise_dtype(device)
    model, stock = fused_and_stock(case, device, dtype, quant, {"calibration": False}, initializer_range=0.04)
    ids, mask = padded_prompts(150)
    result = generate(model, ids, 20, attention_mask=mask)
    assert calls(model)["fused"] == 1
    mask = F.pad(mask, (0, 19), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    expected = logits(stock, result.sequences[:, :-1], **inputs)[:, -20:]
    assert relative_error(torch.stack(result.logits, dim=1), expected) < MODEL_ERROR[dtype]


@pytest.mark.parametrize("case", ROUTED_KINDS)
def test_each_kind_of_experts_is_right_in_16_bits(case, device):
    """Every expert is chosen, so that rounding cannot tip a router."""
    every_expert = dict.fromkeys(["n_routed_experts", "num_experts", "num_experts_per_tok", "top_k_experts"], 4)
    every_expert |= {"n_group": 1, "topk_group": 1}
    model, stock = fused_and_stock(case, device, torch.bfloat16, initializer_range=0.04, **every_expert)
    ids, _ = padded_prompts(70, sequences=1)
    result = generate(model, ids, 10)
    assert calls(model)["fused"] == 1
    expected = logits(stock, result.sequences[:, :-1])[0, -10:]
    assert relative_error(torch.cat(result.logits), expected) < MODEL_ERROR[torch.bfloat16]


def wrongly_read(**changes):
    """A patch for the reader, that changes these fields of each mixture of experts."""
    read = ExpertsReader.read
    return lambda *arguments: dataclasses.replace(read(*arguments), **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"selection_bias": None},
        {"groups": None},
        {"groups": ExpertGroups(size=3, top_k=2, summed=1)},
        {"scoring": "softmax"},
        {"normalizes": False},
        {"weight_scale": 1.0},
        {"logit_scale": 1.2},
    ],
    ids=str,
)
@pytest.mark.skipif(not compat.IS_V5, reason="the fused step needs transformers 5 for these experts")
def test_the_load_check_finds_wrong_routing(changes, monkeypatch):
    monkeypatch.setattr(ExpertsReader, "read", wrongly_read(**changes))
    with pytest.raises(RuntimeWarning, match=r"fused router 'model.layers.1.mlp.gate' does not"):
        fused_and_stock("DeepseekV3ForCausalLM-groups")


@pytest.mark.skipif(not compat.IS_V5, reason="transformers 4 has no paged cache that the fused step can use")
def test_latent_attention_runs_beneath_continuous_batching():
    model, stock = fused_and_stock("DeepseekV3ForCausalLM-groups")
    prompts = [ids[: 5 + 4 * row].tolist() for row, ids in enumerate(padded_prompts(sequences=1)[0].expand(3, -1))]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, settings, progress_bar=False)
    for result in results.values():
        expected = generate(stock, torch.tensor([result.prompt_ids]), 6).sequences[0, -6:]
        assert result.generated_tokens == expected.tolist()
    assert len(results) == 3 and calls(model)["stock"] == 0 and calls(model)["fused"] > 0


def test_latent_attention_refuses_what_it_would_get_wrong(monkeypatch):
    model, _ = fused_and_stock("DeepseekV2ForCausalLM-usual")
    with pytest.raises(NotCoveredError, match="no FP8 cache for latent attention"):
        FusedStep(describe(model), lambda _: PortableOperations(), has_fp8_cache=True)
    monkeypatch.delattr(type(model.model.layers[0].self_attn), "expand_kv")
    with pytest.raises(NotCoveredError, match="caches latent attention's expanded keys"):
        describe(model)


def test_the_load_check_finds_a_wrong_layout_of_the_latent_cache(monkeypatch):
    family = dataclasses.replace(FAMILIES["DeepseekV3ForCausalLM"], rotation="interleaved")
    monkeypatch.setitem(FAMILIES, "DeepseekV3ForCausalLM", family)
    with pytest.raises(RuntimeWarning, match="fused attention of block 0"):
        fused_and_stock("DeepseekV3ForCausalLM-groups")


@pytest.mark.parametrize("case", ["DeepseekV2ForCausalLM-groups", "DeepseekV3ForCausalLM-groups"])
def test_latent_attention_goes_on_from_the_cache_of_transformers(case):
    model, stock = fused_and_stock(case)
    ids, _ = padded_prompts(sequences=1)
    cache = compat.new_cache(stock.config)
    logits(stock, ids[:, :-3], past_key_values=cache)
    actual = logits(model, ids[:, -3:], past_key_values=cache)
    assert relative_error(actual, logits(stock, ids)[:, -3:]) < LOGIT_ERROR
    assert calls(model)["fused"] == 1


@pytest.mark.parametrize("case", [*KINDS, *ROUTED_KINDS])
def test_bits_are_the_same_alone_padded_cached_or_not(case, device):
    model, _ = fused_and_stock(case, device, torch.bfloat16, options={"batch_invariant": True})
    ids, mask = padded_prompts(150, sequences=19)
    result = generate(model, ids, 6, attention_mask=mask)
    batched = torch.stack(result.logits, dim=1).cpu()
    for row in (0, 5, 18):
        text = result.sequences[row, int((mask[row] == 0).sum()) : -1][None]
        assert torch.equal(logits(model, text, use_cache=False)[0, -6:], batched[row])
        cache = compat.new_cache(model.config)
        parts = [text[:, :-5], *text[:, -5:].split(1, dim=1)]
        steps = [logits(model, part, past_key_values=cache)[0, -1] for part in parts]
        assert torch.equal(torch.stack(steps), batched[row])
    assert calls(model)["stock"] == 0


@pytest.mark.parametrize("case", [*KINDS, "DeepseekV3ForCausalLM-groups"])
def test_long_prompts_and_answers_go_through_chunks_and_growing_caches(case, monkeypatch):
    monkeypatch.setattr(session, "PREFILL_TOKENS", 96)
    monkeypatch.setattr(session, "ROOM_AHEAD", 4)
    model, stock = fused_and_stock(case, max_position_embeddings=512, initializer_range=0.04)
    for length in (90, 230):
        ids, mask = padded_prompts(length)
        assert_generates_alike(model, stock, ids, 45, attention_mask=mask)


def test_a_window_bounds_the_cache(device):
    model, _ = fused_and_stock("MistralForCausalLM-unusual", device, torch.bfloat16, max_position_embeddings=8192)
    capacities = set()
    for length in (3000, 6000):
        ids = padded_prompts(length, sequences=1)[0].to(device)
        # A cache that transformers 4 returns keeps every token.
        model.generate(ids, max_new_tokens=2, eos_token_id=None, return_dict_in_generate=compat.IS_V5)
        (idle,) = kept_sessions(model)
        capacities |= {state.kv_cache.capacity for state in idle.states.layers}
    assert capacities == {session.WINDOWED_CHUNK + 128}


@pytest.mark.skipif(not compat.IS_V5, reason="transformers 4 names rotary settings otherwise")
@pytest.mark.parametrize("name", ["Phi3ForCausalLM", "PhiForCausalLM"])
@pytest.mark.parametrize("length", [6, 20, 24, 25, 30])
def test_long_rope_switches_where_transformers_does(name, length):
    model, stock = fused_and_stock(f"{name}-usual", **LONG_ROPE)
    ids, _ = padded_prompts(length, sequences=1)
    result = generate(model, ids, 10)
    assert calls(model)["fused"] == 1
    keeps_cache = name != "Phi3ForCausalLM"  # which runs all tokens again at the switch, as if there were no cache
    expected = generate(stock, ids, 10, use_cache=keeps_cache)
    assert relative_error(torch.stack(result.logits), torch.stack(expected.logits)) < LOGIT_ERROR


@pytest.mark.skipif(not compat.IS_V5, reason="transformers 4 names rotary settings otherwise")
def test_long_rope_warns_where_one_sequence_switches_it_for_the_batch():
    model, _ = fused_and_stock("Phi3ForCausalLM-usual", options={"batch_invariant": True}, **LONG_ROPE)
    ids, mask = padded_prompts()
    generate(model, ids, 3, attention_mask=mask)
    with pytest.warns(RuntimeWarning, match="batch_invariant does not hold past 24 tokens"):
        generate(model, ids, 10, attention_mask=mask)


@pytest.mark.skipif(not compat.IS_V5, reason="transformers 4 names rotary settings otherwise")
def test_dynamic_rope_remembers_and_forgets_as_in_transformers():
    settings = rope(rope_type="dynamic", factor=4.0)
    model, stock = fused_and_stock("LlamaForCausalLM-usual", max_position_embeddings=12, **settings)
    for length in (40, 5, 16, 12, 5, 12):
        ids, _ = padded_prompts(length, sequences=1)
        assert relative_error(logits(model, ids), logits(stock, ids)) < LOGIT_ERROR
    assert calls(model)["fused"] == 1


@pytest.mark.parametrize("case", [*KINDS, *ROUTED_KINDS])
def test_every_tensor_can_be_edited_in_place(case):
    model, stock = fused_and_stock(case)
    ids, _ = padded_prompts(sequences=1)
    generate(model, ids, 3)
    stock_tensors = dict(stock.named_parameters()) | dict(stock.named_buffers())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in stock_tensors and tensor.is_floating_point() and not isinstance(tensor, LazyParameter):
            factors = torch.empty_like(tensor).uniform_(0.7, 0.9)
            tensor.data.mul_(factors)
            stock_tensors[name].data.mul_(factors)
    assert_generates_alike(model, stock, ids, 5)


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize("length", [7, 20])
def test_padding_on_the_right_gives_the_logits_of_transformers(case, length):
    model, stock = fused_and_stock(case)
    ids, _ = padded_prompts(length, sequences=1)
    mask = F.pad(torch.ones_like(ids[:, 2:]), (0, 2))
    assert relative_error(*(logits(one, ids, attention_mask=mask) for one in (model, stock))) < LOGIT_ERROR


def test_padding_does_not_reach_a_convolution_through_its_bias():
    """In transformers it does, so the oracle is each prompt alone."""
    model, stock = fused_and_stock("Lfm2ForCausalLM-convolutions", conv_bias=True)
    ids, mask = padded_prompts()
    result = generate(model, ids, 5, attention_mask=mask)
    alone = generate(stock, ids[2:, 14:], 5)
    assert relative_error(torch.stack(result.logits)[:, 2:], torch.stack(alone.logits)) < LOGIT_ERROR


@pytest.mark.parametrize("case", ["Lfm2ForCausalLM-convolutions", "Qwen3_5ForCausalLM-usual"])
def test_a_recurrent_state_does_not_leak_into_the_next_call(case, device):
    model, _ = fused_and_stock(case, device, torch.bfloat16)
    ids, mask = padded_prompts()
    runs = [torch.stack(generate(model, ids, 5, attention_mask=mask).logits) for _ in range(4)]
    assert all(torch.equal(run, runs[1]) for run in runs[2:])  # the first prefill is not yet recorded
    assert relative_error(runs[1][0], runs[0][0]) < MODEL_ERROR[torch.bfloat16]


@pytest.mark.parametrize(
    "case",
    [
        "DeepseekV3ForCausalLM-groups",
        "Gemma4ForCausalLM-usual",
        "Qwen3_5ForCausalLM-usual",
        "MistralForCausalLM-unusual",
    ],
)
@pytest.mark.parametrize("search", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_other_searches_give_what_transformers_does(case, search):
    model, stock = fused_and_stock(case)
    ids = padded_prompts(7, sequences=1)[0].repeat(1, 3)
    try:
        expected = stock.generate(ids, max_new_tokens=12, do_sample=False, **search)
    except ValueError as error:
        pytest.skip(f"transformers refuses: {error}")
    assert torch.equal(model.generate(ids, max_new_tokens=12, do_sample=False, **search), expected)


@pytest.mark.parametrize("case", ["Gemma4ForCausalLM-usual", "Qwen3_5ForCausalLM-usual"])
def test_a_second_turn_goes_on_from_the_cache_of_the_first(case):
    model, stock = fused_and_stock(case)
    ids, _ = padded_prompts(sequences=1)
    first = generate(model, ids, 5)
    chat = torch.cat([first.sequences, ids[:, :6]], dim=1)
    second = generate(model, chat, 5, past_key_values=first.past_key_values)
    assert relative_error(torch.stack(second.logits), torch.stack(generate(stock, chat, 5).logits)) < LOGIT_ERROR
    assert calls(model)["fused"] == 2


@pytest.mark.parametrize("case", [*KINDS, *ROUTED_KINDS])
def test_the_portable_operations_compute_what_transformers_does(case, plugins, monkeypatch):
    monkeypatch.setattr(type(plugins.backend("cpu")), "operations", lambda *_: PortableOperations())
    model, stock = fused_and_stock(case)
    assert isinstance(state_of(model).engine.paths_for(model).step.operations, PortableOperations)
    ids, mask = padded_prompts()
    assert_generates_alike(model, stock, ids, 12, attention_mask=mask)


def test_a_sublayer_that_the_backend_refuses_runs_on_the_portable_operations(device, plugins, monkeypatch):
    dtype = most_precise_dtype(device)
    operations = type(plugins.backend(device.type).operations(device, dtype, False))
    monkeypatch.setattr(operations, "features", operations.features - {"GatedDeltaNet"})
    with pytest.warns(qbackend.SlowPathWarning, match="2 sublayers run on the portable .* GatedDeltaNet"):
        model, stock = fused_and_stock("Qwen3_5ForCausalLM-usual", device, dtype, portable=2, initializer_range=0.04)
    with pytest.raises(qbackend.OptionError, match=r"batch_invariant cannot be promised.*GatedDeltaNet"):
        qbackend.load(copy.deepcopy(stock), "nf4", device, dtype=dtype, batch_invariant=True)
    ids, _ = padded_prompts(sequences=1)
    result = generate(model, ids, 8)
    assert calls(model)["fused"] == 1
    expected = logits(stock, result.sequences[:, :-1])[:, -8:]
    assert relative_error(torch.stack(result.logits, dim=1), expected) < MODEL_ERROR[dtype]


def test_the_load_check_follows_fp8_inputs_on_the_portable_operations(plugins, monkeypatch):
    norm = PortableOperations.norm

    def jittered_norm(self, x, spec):
        """Off in the last places, as another order of sums would leave it."""
        return norm(self, x, spec) * (1 + 2**-14 * (torch.arange(x.shape[1]) % 3 - 1))

    class WithoutMlps(PortableOperations):
        def refusal(self, sublayer):
            return "no MLPs" if isinstance(sublayer.mixer, MLP) else None

    monkeypatch.setattr(PortableOperations, "norm", jittered_norm)
    monkeypatch.setattr(type(plugins.backend("cpu")), "operations", lambda *_: WithoutMlps())
    with pytest.warns(qbackend.SlowPathWarning, match="4 sublayers run on the portable"):
        fused_and_stock("LlamaForCausalLM-usual", quant=qbackend.FP8(activations=True), portable=4, hidden_size=256)


def test_operations_written_for_the_first_release_are_named_as_the_reason(plugins, monkeypatch):
    from qbackend.plugin import Block, Rows  # noqa: F401

    class Old(Operations):
        def take(self, table, indices): ...

    monkeypatch.setattr(type(plugins.backend("cpu")), "operations", lambda *_: Old())
    model = qbackend.load(tiny_stock_model("LlamaForCausalLM"), "nf4", "cpu")
    assert "written for qbackend 0.1" in qbackend.report(model).to_dict()["fused_step"]["reason"]


def qwen_image(config):
    vision = config.vision_config
    patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    count = 24 // vision.spatial_merge_size**2
    return count, {"pixel_values": torch.randn(2 * 24, patch), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)}


def gemma_image(config):
    size = config.vision_config.image_size
    return config.mm_tokens_per_image, {"pixel_values": torch.randn(2, 3, size, size)}


@pytest.mark.parametrize(
    ("name", "image", "types"),
    [
        ("Gemma3ForConditionalGeneration", gemma_image, "token_type_ids"),
        ("Qwen3VLForConditionalGeneration", qwen_image, "mm_token_type_ids"),
        ("Qwen3VLMoeForConditionalGeneration", qwen_image, "mm_token_type_ids"),
        ("Qwen3_5ForConditionalGeneration", qwen_image, "mm_token_type_ids"),
        ("Qwen3_5MoeForConditionalGeneration", qwen_image, "mm_token_type_ids"),
    ],
)
def test_the_fused_step_decodes_after_a_prompt_with_an_image(name, image, types):
    model, stock = fused_and_stock(f"{name}-usual", hidden_size=64, mm_tokens_per_image=4)
    count, inputs = image(model.config)
    ids, mask = padded_prompts(count + 14, sequences=2)
    ids[:, 10 : 10 + count] = model.config.image_token_id
    inputs |= {"attention_mask": mask, types: (ids == model.config.image_token_id).long()}
    inputs["suppress_tokens"] = list(range(256, 320))
    assert_generates_alike(model, stock, ids, 12, **inputs)
    assert_generates_alike(model, stock, ids[:1, :9], 6, suppress_tokens=inputs["suppress_tokens"])  # then text alone


@pytest.mark.parametrize(
    "case",
    ["DeepseekV3ForCausalLM-usual", "Gemma4ForCausalLM-usual", "Qwen3_5ForCausalLM-usual", "Olmo3ForCausalLM-usual"],
)
def test_the_plan_counts_the_state_that_generation_holds(case):
    model, stock = fused_and_stock(case, max_position_embeddings=8192)
    model.generate(padded_prompts(4094, sequences=1)[0], max_new_tokens=2)  # a returned cache would get room to go on
    (idle,) = kept_sessions(model)
    planned = qbackend.plan(stock, "nf4", "cpu", dtype="float32", context=4096).to_dict()["devices"]["cpu"]["cache"]
    assert planned == pytest.approx(state_bytes(idle), rel=0.05)
