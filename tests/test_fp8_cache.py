"""`kv_cache="fp8"`, against stock transformers over a cache that rounds what it is given."""

import copy
import json

import pytest
import torch
import transformers
from helpers import calls, dequantized_model, kept_sessions, logits, relative_error, state_bytes, tiny_model, tokens
from tiny_configs import tiny_stock_model
from typer.testing import CliRunner

import qbackend
from qbackend.cli import app
from qbackend.core.devices import backend_operations
from qbackend.core.kv_cache import quantize_heads
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SCORED = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "do_sample": False}
KINDS = ["LlamaForCausalLM", *["Gemma3ForCausalLM", "Qwen3_5ForCausalLM"] * compat.IS_V5]


def rounded(x):
    codes, scales = quantize_heads(x)
    return (codes.float() * scales[..., None]).to(x.dtype)


def rounding_cache(config):
    cache = compat.new_cache(config)
    update = cache.update
    cache.update = lambda keys, values, *rest, **named: update(rounded(keys), rounded(values), *rest, **named)
    return cache


def test_rounding_keeps_three_bits_at_any_size_and_is_exact_in_bfloat16():
    x = torch.randn(50, 64) * torch.logspace(-20, 20, 50)[:, None]
    largest = x.abs().amax(1, keepdim=True)
    assert ((rounded(x) - x).abs() <= x.abs() / 16 + largest / 2**17).all()
    assert torch.equal(rounded(x).bfloat16().float(), rounded(x))
    wide = rounded(torch.randn(4000, 64) * torch.logspace(-7, 0, 64))
    codes, scales = quantize_heads(wide, may_be_rounded=True)
    assert torch.equal(codes.float() * scales[:, None], wide)
    assert torch.equal(rounded(torch.zeros(1, 64)), torch.zeros(1, 64))


@pytest.mark.parametrize("kind", KINDS)
def test_generation_is_that_of_a_cache_that_rounds(kind):
    dense = tiny_stock_model(kind, initializer_range=0.08)
    model = qbackend.load(copy.deepcopy(dense), "nf4", "cpu", dtype="float32", kv_cache="fp8")
    stock = dequantized_model(dense, model)
    result = model.generate(tokens(2, 20), max_new_tokens=10, **SCORED)
    actual, text = torch.stack(result.logits, dim=1), result.sequences[:, :-1]
    expected = logits(stock, text, **{compat.CACHE: rounding_cache(stock.config)})[:, -10:]
    # A rounding error can tip a few numbers to the next FP8 value, so this is relative to the effect of them all.
    assert relative_error(actual, expected) < relative_error(logits(stock, text)[:, -10:], expected) / 4
    assert calls(model) == {"fused": 1, "static": 0, "stock": 0, "last_fallback": None}
    assert qbackend.report(model).to_dict()["kv_cache"] == "fp8"


def test_it_takes_half_the_memory_as_planned(device):
    options = {"dtype": "bfloat16", "context": 256}
    sizes = []
    for kv_cache in ("auto", "fp8"):
        dense = tiny_model("llama", head_dim=128)
        plan = qbackend.plan(dense, "nf4", device, kv_cache=kv_cache, **options).to_dict()
        model = qbackend.load(dense, "nf4", device, kv_cache=kv_cache, **options)
        model.generate(tokens(1, 250).to(device), max_length=256)
        sizes.append(state_bytes(*kept_sessions(model)))
        assert sizes[-1] == plan["devices"][str(device)]["cache"]
    assert sizes[1] / sizes[0] == 132 / 256


def test_bits_are_the_same_in_a_batch_and_after_the_cache_has_been_copied(device):
    model = qbackend.load(tiny_model("llama"), "nf4", device, dtype="bfloat16", kv_cache="fp8", batch_invariant=True)
    ids, cache = tokens(3, 150), compat.new_cache(model.config)
    logits(model, ids[1:2, :-1], **{compat.CACHE: cache})
    last = logits(model, ids[1:2, -1:], **{compat.CACHE: copy.deepcopy(cache)})
    assert torch.equal(last, logits(model, ids)[1:2, -1:])
    assert calls(model)["stock"] == 0


def test_the_load_check_catches_a_backend_that_stores_it_wrongly(monkeypatch):
    kind = type(backend_operations(torch.device("cpu"), torch.float32, batch_invariant=False))
    attend = kind.attend

    def spoil(self, inputs, attention, cache, rotary, batch):
        output = attend(self, inputs, attention, cache, rotary, batch)
        if cache.scales is not None:
            cache.scales.mul_(2)
        return output

    monkeypatch.setattr(kind, "attend", spoil)
    with pytest.raises(qbackend.OptionError, match="FP8 KV cache is off"), pytest.warns(RuntimeWarning):
        qbackend.load(tiny_model("llama"), "nf4", "cpu", dtype="float32", kv_cache="fp8")


def test_it_is_refused_where_it_cannot_be_had():
    with pytest.raises(qbackend.OptionError, match="OPTForCausalLM does not have"):
        qbackend.plan(tiny_model("opt"), "nf4", "cpu", kv_cache="fp8")
    with pytest.raises(qbackend.OptionError, match="kv_cache must be 'auto' or 'fp8'"):
        qbackend.plan(tiny_model("llama"), "nf4", "cpu", kv_cache="int8")


def test_quantize_reports_its_loss_when_asked(tmp_path, request):
    source = tmp_path / "dense"
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.path.parent / "checkpoints" / "bnb-nf4")
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(source)
    tokenizer.save_pretrained(source)
    command = ["quantize", str(source), "-o", str(tmp_path / "out"), "--quant", "fp8", "--device", "cpu", "--json"]
    plain, both = (json.loads(CliRunner().invoke(app, command + more).stdout) for more in ([], ["--kv-cache", "fp8"]))
    assert "with_fp8_cache" not in plain["loss"]
    assert both["loss"]["kl_divergence"] == pytest.approx(plain["loss"]["kl_divergence"], rel=0.1)
    assert both["loss"]["with_fp8_cache"]["kl_divergence"] > both["loss"]["kl_divergence"]
