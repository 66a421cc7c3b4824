"""Each function runs on every rank of a torchrun job. tests/test_parallel.py starts them."""

import copy
import os
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import MODEL_ERROR, calls, logits, relative_error, tiny_model, tokens
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.core.fused_ops import NotCoveredError
from qbackend.generation.families import in_family
from qbackend.generation.fused_step import FusedStep
from qbackend.nn.shard_hooks import ShardHooks
from qbackend.parallel.ranks import Ranks
from qbackend.utils import compat

RANK, COUNT = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16  # CUDA has no fused step in float32
SCORED = {"max_new_tokens": 5, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
SAMPLES = Path(__file__).parents[1] / "checkpoints"


def dense(kind="llama", **changes):
    return tiny_model(kind, **SIZES | changes)


def shared(model, quant="nf4", **options):
    return qbackend.load(model, quant, DEVICE, parallel="tensor", **options)


def is_the_same_everywhere(value):
    values = [None] * COUNT
    dist.all_gather_object(values, value)
    return values == values[:1] * COUNT


def and_whole(model):
    """The model over the ranks, and in this process alone."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        return shared(copy.deepcopy(model), dtype=DTYPE), qbackend.load(model, "nf4", DEVICE, dtype=DTYPE)


def assert_generates_as(whole, model, ids, **options):
    result = model.generate(ids, **SCORED | options)
    count = len(result.logits)
    expected = logits(whole, result.sequences)[:, -count - 1 : -1]
    assert relative_error(torch.stack(result.logits, dim=1), expected) < MODEL_ERROR[DTYPE]
    assert is_the_same_everywhere(result.sequences.tolist())
    return result


def assert_fused(*kinds):
    for kind in kinds:
        torch.manual_seed(0)
        sizes = SIZES | {"head_dim": 32, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
        stock = tiny_stock_model(kind, **sizes) if hasattr(transformers, kind) else None
        if stock is None or not in_family(stock):
            continue
        model, whole = and_whole(stock)
        result = assert_generates_as(whole, model, tokens().to(DEVICE), do_sample=True)
        step = logits(model, result.sequences[:, -1:], **{compat.CACHE: result[compat.CACHE]})
        assert relative_error(step, logits(whole, result.sequences)[:, -1:]) < MODEL_ERROR[DTYPE]
        assert calls(model) == {"fused": 2, "static": 0, "stock": 0, "last_fallback": None}, kind
        qbackend.release(model)


def the_fused_step_runs():
    assert_fused("LlamaForCausalLM", "Phi3ForCausalLM", "Qwen2MoeForCausalLM")
    # With the default dtype, a 16-bit model's kernels may be less exact than those of the gathered reference.
    stock = dense()
    for parameter in stock.parameters():
        parameter.data *= 3
    assert qbackend.report(shared(stock.bfloat16())).to_dict()["fused_step"]["on"]


def the_fused_step_follows_every_kind_of_plan():
    assert_fused(
        "Gemma4ForCausalLM", "GPTNeoXForCausalLM", "Glm4MoeForCausalLM", "Qwen3_5MoeForCausalLM", "Olmo2ForCausalLM"
    )


def what_one_rank_does_alone_leaves_the_ranks_in_step():
    model, whole = and_whole(dense())
    ids = tokens().to(DEVICE)
    kept = []
    for _ in range(2):  # only rank 0's cache lives on, so only rank 0 would record a new session
        kept.append(assert_generates_as(whole, model, ids))
        kept = kept if RANK == 0 else []
    stops_early = {"stopping_criteria": [lambda text, _: torch.tensor(text.shape[1] > ids.shape[1] + RANK + 1)]}
    assert len(assert_generates_as(whole, model, ids, **stops_early).logits) == 2
    assert_generates_as(whole, model, ids, logits_processor=[lambda _, scores: scores.roll(RANK, 1)])
    if compat.IS_V5:
        assert_generates_as(whole, model, ids[:1], prompt_lookup_num_tokens=2 + RANK)
    assert calls(model)["stock"] == 0

    for module, path in ((model, "fused"), (model.model.norm, "stock")):
        before = calls(model)[path]
        hook = module.register_forward_hook(lambda *_: None) if RANK == 1 else nullcontext()
        with hook, pytest.warns(qbackend.SlowPathWarning) if path == "fused" else nullcontext():
            assert_generates_as(whole, model, ids)
        assert calls(model)[path] == before + SCORED["max_new_tokens"]
    assert_generates_as(whole, model, ids)
    assert calls(model)["stock"] == SCORED["max_new_tokens"]


def a_check_that_fails_on_one_rank_turns_the_step_off_on_all():
    whole = qbackend.load(dense(), "nf4", DEVICE, dtype=DTYPE)
    embed = FusedStep.embed
    for name, fault, cause in [
        ("embed", lambda step, batch: embed(step, batch) * 2, "embedding is off"),
        ("record", mock.Mock(side_effect=RuntimeError("no room")), "no room"),
        ("_refusals", mock.Mock(side_effect=NotCoveredError("an old processor")), "an old processor"),
    ]:
        with mock.patch.object(FusedStep, name, fault if RANK == 1 else getattr(FusedStep, name)):
            model = shared(dense(), dtype=DTYPE)
        step = qbackend.report(model).to_dict()["fused_step"]
        assert not step["on"] and "on rank 1" in step["reason"] and cause in step["reason"]
        assert_generates_as(whole, model, tokens().to(DEVICE))


def logits_are_those_of_one_process():
    for model, quant, options in [
        (dense(attention_bias=True, mlp_bias=True), "nf4", {"skip": ["layers.0.self_attn"]}),
        (dense("qwen3", vocab_size=204), qbackend.FP8("tensor"), {"check": "full"}),
        (dense("qwen2", vocab_size=204), "fp8", {"quantize_head": True}),
        (dense("phi3"), qbackend.Int8GPTQ(group_size=64), {}),
        (dense("mixtral"), "nf4", {"calibration": tokens(8, 32)}),
        (dense("mixtral"), "fp8", {"skip": ["0.mlp.experts.1.w1", "1.mlp.experts.*.w2"], "check": "full"}),
        (dense("mixtral"), "nf4", {"skip": ["0.mlp.experts"]}),
    ]:
        options["dtype"] = "float32"
        ours = shared(copy.deepcopy(model), quant, **options)
        if qbackend.report(ours).to_dict()["calibration"] and "calibration" not in options:
            assert relative_error(logits(ours, tokens()), logits(model, tokens())) < 0.1  # its text is its own
            continue
        alone = qbackend.load(model, quant, DEVICE, **options)
        assert relative_error(logits(ours, tokens()), logits(alone, tokens())) < MODEL_ERROR[torch.float32]
        assert torch.equal(*(one.generate(tokens().to(DEVICE), max_new_tokens=8) for one in (ours, alone)))


def a_rank_holds_its_share_as_planned():
    plan = qbackend.plan(dense("qwen3", vocab_size=204), "nf4", DEVICE, dtype="bfloat16", parallel="tensor").to_dict()
    ours, alone = (
        qbackend.report(load(dense("qwen3", vocab_size=204), "nf4", dtype="bfloat16")).to_dict()
        for load in (shared, qbackend.load)
    )
    embedding = 204 * 256 * 2
    assert ours["bytes"] - embedding == pytest.approx((alone["bytes"] - embedding) / COUNT, rel=0.02)
    assert ours["bytes"] == pytest.approx(next(iter(plan["devices"].values()))["weights"], rel=0.01)
    assert ours["check"]["passed"] and f"{COUNT} ranks" in ours["check"]["links"]


def ranks_sample_the_same_text_and_refuse_what_a_share_would_get_wrong():
    model, ids, texts = shared(dense()), tokens().to(DEVICE), [None] * COUNT
    torch.manual_seed(RANK)
    dist.all_gather_object(texts, model.generate(ids, max_new_tokens=12, do_sample=True).tolist())
    assert texts == texts[:1] * COUNT
    assert model.generate(ids, max_new_tokens=12, do_sample=True).tolist() != texts[0]
    with pytest.raises(qbackend.OptionError, match="different inputs"):
        model(ids.roll(RANK))
    with pytest.raises(qbackend.OptionError, match="different inputs"):
        model.generate(ids.roll(RANK), max_new_tokens=2)
    with pytest.raises(qbackend.OptionError, match="gradients"):
        model(inputs_embeds=model.get_input_embeddings()(ids).requires_grad_())
    with pytest.raises(qbackend.CheckpointError, match="single process"):
        model.save_pretrained("never-written")


def a_stored_checkpoint_is_shared_or_refused():
    for name, refusal in (("bnb-nf4", None), ("gptq-int4-descact", "activation order|groups of")):
        if refusal:
            with pytest.raises(qbackend.QBackendError, match=refusal):
                shared(SAMPLES / name, None)
            continue
        ours, alone = (load(SAMPLES / name, None, dtype="float32") for load in (shared, qbackend.load))
        ids = tokens() % ours.config.vocab_size
        assert relative_error(logits(ours, ids), logits(alone, ids)) < MODEL_ERROR[torch.float32]


def what_cannot_be_cut_is_refused():
    for model, cause in [
        (dense(intermediate_size=192), "would cut its quantization groups of 64"),
        (dense(num_key_value_heads=1), "num_key_value_heads=1"),
        (tiny_model("gpt2"), "no tensor-parallel plan"),
    ]:
        with pytest.raises(qbackend.QBackendError, match=cause):
            shared(model)


def a_fault_on_one_rank_stops_all_with_its_reason():
    def broken(owner, name, replacement, cause):
        model = dense()
        with (
            mock.patch.object(owner, name, replacement if RANK == 1 else getattr(owner, name)),
            pytest.raises((qbackend.QBackendError, OSError), match=cause),
        ):
            shared(model)
        assert torch.equal(logits(model, tokens()), logits(dense(), tokens()))

    def full_disk(*_):
        raise OSError("the disk is full")

    add = Ranks.all_reduce
    join = ShardHooks.join_outputs
    broken(qbackend.NF4, "quantize", full_disk, "disk is full")
    broken(ShardHooks, "join_outputs", full_disk, "disk is full")  # while the others wait in a collective
    broken(Ranks, "all_reduce", lambda self, x: add(self, x * (x.numel() < 2**20)), "sum of 2097152 numbers")
    broken(ShardHooks, "join_outputs", lambda self, *given: join(self, *given[:2], given[2] * 0), "Block .* is off")
    other = dense()
    other.model.norm.weight.data += RANK
    with pytest.raises(qbackend.QBackendError, match="different models"):
        shared(other)


def one_rank_dies():
    if RANK == 1:
        qbackend.NF4.quantize = lambda *_: sys.exit("the reason")
    shared(dense())


if __name__ == "__main__":
    for case in sys.argv[1:]:
        globals()[case]()
    dist.destroy_process_group()
