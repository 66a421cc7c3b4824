"""A 16-bit checkpoint that computes in float32, against the same model with its dense weights widened."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import transformers
from helpers import MODEL_ERROR, calls, logits, relative_error, tiny_model, tokens
from tiny_configs import tiny_stock_model
from torch import nn

import qbackend
from qbackend.backends.cpu.operations import CpuOperations
from qbackend.nn.narrow import narrow, narrow_dtype, stored
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::qbackend.SlowPathWarning")
SAME = MODEL_ERROR[torch.float32]


def load_pair(saved=torch.bfloat16, quant="nf4", device="cpu", kind="llama", **changes):
    narrow_source = tiny_model(kind, **changes).to(saved)
    wide_source = copy.deepcopy(narrow_source).float()
    return [qbackend.load(source, quant, device, dtype="float32") for source in (narrow_source, wide_source)]


def held(model):
    return narrow_dtype(model.get_input_embeddings()), narrow_dtype(model.get_output_embeddings())


def stock_logits(model, ids):
    return logits(model, ids, output_hidden_states=True)


@pytest.mark.parametrize(
    ("saved", "quant", "is_tied"), [(torch.bfloat16, "nf4", True), (torch.float16, None, False)], ids=str
)
def test_results_are_those_of_float32_weights(saved, quant, is_tied):
    ours, wide = load_pair(saved, quant, tie_word_embeddings=is_tied)
    assert ours.dtype == ours.model.dtype == ours.lm_head.weight.dtype == torch.float32
    assert torch.equal(logits(ours, tokens()), logits(wide, tokens()))
    assert torch.equal(*(model.generate(tokens(), max_new_tokens=6) for model in (ours, wide)))
    assert calls(ours)["fused"] == 2
    for ids in (tokens()[:, :1], tokens()):
        assert relative_error(stock_logits(ours, ids), stock_logits(wide, ids)) < SAME
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert relative_error(logits(compiled, tokens(), use_cache=False), logits(wide, tokens())) < SAME
    assert held(ours) == (saved, saved)
    assert held(wide) == (None, None)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Gemma3ForCausalLM", "Gemma4ForCausalLM", "DeepseekV3ForCausalLM"])
def test_families_with_other_tables_and_dense_layers(name):
    if not compat.IS_V5:
        pytest.skip("most of these are fused only with transformers 5")
    source = tiny_stock_model(name, hidden_size=128).bfloat16()
    options = {"quant": "nf4", "device": "cpu", "dtype": "float32", "skip": [] if "GPT" in name else "0.self_attn"}
    wide = qbackend.load(copy.deepcopy(source).float(), **options, check=False)
    ours = qbackend.load(source, **options)
    ids = tokens() % ours.config.vocab_size
    assert torch.equal(logits(ours, ids), logits(wide, ids))
    assert calls(ours)["fused"] == 1
    assert relative_error(stock_logits(ours, ids), stock_logits(wide, ids)) < SAME
    assert held(ours) == (torch.bfloat16, torch.bfloat16)


def test_on_each_device_that_widens(device):
    ours, wide = load_pair(device=device)
    if held(ours) == (None, None) and device.type != "cpu":
        pytest.skip("this device's operations do not widen")
    assert relative_error(logits(ours, tokens()), logits(wide, tokens())) < SAME
    assert relative_error(stock_logits(ours, tokens()), stock_logits(wide, tokens())) < SAME
    assert held(ours.to("cpu")) == (torch.bfloat16, torch.bfloat16)


def test_a_backend_that_cannot_widen_is_never_given_narrow_weights(monkeypatch):
    ours, wide = load_pair()
    monkeypatch.setattr(CpuOperations, "features", CpuOperations.features - {"narrow_weights"})
    moved = copy.deepcopy(ours)
    assert relative_error(logits(moved, tokens()), logits(wide, tokens())) < SAME
    assert "narrow_weights" in calls(moved)["last_fallback"]
    loaded, _ = load_pair()
    assert held(loaded) == (None, None)
    assert qbackend.report(loaded).to_dict()["fused_step"]["on"]


def test_the_plan_the_report_and_every_copy_have_the_stored_size(tmp_path):
    tiny_model("llama", tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "dense")
    model = qbackend.load(tmp_path / "dense", "nf4", "cpu", dtype="float32")
    expected = logits(model, tokens())
    planned = qbackend.plan(tmp_path / "dense", "nf4", "cpu", dtype="float32").placement.usage[torch.device("cpu")]
    assert 0 <= model.get_memory_footprint() - planned.weights < model.lm_head.weight.nbytes / 4

    state = model.state_dict()
    assert type(state["lm_head.weight"]) is torch.Tensor
    assert state["lm_head.weight"].dtype == torch.bfloat16
    model.load_state_dict({key: tensor.clone() for key, tensor in state.items()})
    model.save_pretrained(tmp_path / "saved")
    written = safetensors.torch.load_file(tmp_path / "saved" / "model.safetensors")
    assert written["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert "lm_head.weight" not in written

    reloaded = qbackend.load(tmp_path / "saved", device="cpu", dtype="float32")
    for one in (model.to("cpu").float(), copy.deepcopy(model), pickle.loads(pickle.dumps(model)), reloaded):
        assert torch.equal(logits(one, tokens()), expected)
        assert held(one) == (torch.bfloat16, torch.bfloat16)
        assert one.lm_head.weight is one.model.embed_tokens.weight
    assert model.bfloat16().lm_head.weight.dtype == torch.bfloat16
    assert relative_error(logits(model, tokens()), expected) < MODEL_ERROR[torch.bfloat16]


def test_a_weight_that_has_more_bits_than_its_config_says_keeps_them():
    source = tiny_model("llama", tie_word_embeddings=False)
    head = source.lm_head.weight.detach().clone()
    source.bfloat16().lm_head.weight.data = head
    model = qbackend.load(source, "nf4", "cpu", dtype="float32")
    assert held(model) == (torch.bfloat16, None)
    assert torch.equal(model.lm_head.weight, head)


@pytest.mark.parametrize("is_tied", [True, False])
def test_resized_and_edited_embeddings(is_tied):
    ours, wide = load_pair(tie_word_embeddings=is_tied)
    size = ours.config.vocab_size
    for model in (ours, wide):
        model.requires_grad_(False).resize_token_embeddings(size + 8)
    assert torch.equal(logits(ours, tokens())[..., :size], logits(wide, tokens())[..., :size])
    assert narrow_dtype(ours.model.embed_tokens) == torch.bfloat16
    for model in (ours, wide):
        model.lm_head.weight.data[size:] = 1 / 3
    assert torch.equal(logits(ours, tokens()), logits(wide, tokens()))
    assert calls(ours)["fused"] == 2


@pytest.mark.parametrize(
    "targets",
    [{"target_modules": ["embed_tokens", "lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}],
    ids=["lora", "modules_to_save"],
)
def test_trainer_reaches_the_same_weights_through_peft(targets, tmp_path):
    peft = pytest.importorskip("peft")
    ours, wide = load_pair(tie_word_embeddings=False)
    before = logits(ours, tokens())
    embedding = ours.model.embed_tokens
    head = ours.lm_head
    results = []
    for model in (ours, wide):
        torch.manual_seed(1)
        adapted = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(**targets))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, learning_rate=0.1, optim="sgd", use_cpu=True, report_to=[], save_strategy="no"
        )
        data = [{"input_ids": ids, "labels": ids} for ids in tokens()]
        transformers.Trainer(adapted, arguments, train_dataset=data).train()
        results.append(logits(adapted.eval(), tokens()))
    assert relative_error(results[0], before) > 1e-3
    assert relative_error(*results) < SAME
    assert narrow_dtype(embedding) == narrow_dtype(head) == torch.bfloat16


def test_no_pass_widens_a_whole_weight():
    layer = nn.Linear(128, 1, bias=False)
    layer.weight = narrow(torch.randn(20_000, 128).bfloat16(), is_parameter=True)
    x = torch.randn(20, 128, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(x[:1])
        layer(x).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < layer.weight.nbytes
    assert relative_error(x.grad, stored(layer.weight).double().sum(0).expand_as(x)) < 1e-5


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


READS = {
    "matmul": lambda w: torch.full((2, 4), 1 / 3) @ w.T,
    "row": lambda w: w[2] / 3,
    "rows": lambda w: w[torch.tensor([3, 1])] / 3,
    "list": lambda w: torch.cat([w, w.detach()]) / 3,
    "clone": lambda w: w.clone().div_(3),
    "cast": lambda w: w.to(torch.float32, copy=True).div_(3) + w.double(),
    "like": lambda w: torch.ones(1, dtype=torch.float64).to(w) / 3 + w.new_ones(1),
    "source": lambda w: torch.empty(6, 4).copy_(w),
    "pickle": lambda w: saved_and_loaded(w) / 3,
}
WRITES = {
    "item": lambda w: w.__setitem__(2, 1 / 3),
    "view": lambda w: w.T[1].div_(3),
    "other_view": lambda w: w.view(2, 12).div_(3),
    "detached": lambda w: w.detach().float().div_(3),
    "data": lambda w: w.data.div_(3),
    "set_data": lambda w: setattr(w, "data", w / 3),
    "copy": lambda w: w.copy_(w / 3),
    "out": lambda w: torch.div(w, 3, out=w),
    "init": lambda w: nn.init.constant_(w, 1 / 3),
    "random": lambda w: (torch.manual_seed(0), nn.init.normal_(w)),
    "numpy": lambda w: w.numpy().fill(1 / 3),
    "max_norm": lambda w: nn.functional.embedding(torch.tensor([1]), w, max_norm=0.1),
    "compiled": lambda w: torch.compile(lambda: w.div_(3), backend="eager")(),
    "parameter": lambda w: nn.Parameter(w).data.div_(3),
    "gradient": lambda w: (w.requires_grad_().square().sum().backward(), torch.optim.SGD([w], lr=0.1).step()),
}


@pytest.fixture
def weights():
    memory = torch.randn(6, 4).bfloat16()
    return narrow(memory, is_parameter=True), nn.Parameter(memory.float(), requires_grad=False)


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_what_float32_does_and_leaves_it_narrow(name, weights):
    torch.testing.assert_close(*map(READS[name], weights), rtol=0, atol=0)
    assert stored(weights[0]).dtype == torch.bfloat16


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_neither_lost_nor_rounded(name, weights):
    before = weights[1].clone()
    earlier_views = [weight[1:] for weight in weights]
    with torch.inference_mode(name in ("item", "view", "copy")):
        for weight in weights:
            WRITES[name](weight)
    assert type(weights[0]) is nn.Parameter
    assert not torch.equal(weights[0], before)
    assert torch.equal(*weights)
    assert torch.equal(*earlier_views)


def test_safetensors_is_not_given_the_address_of_half_as_many_bytes(weights):
    written = safetensors.torch.load(safetensors.torch.save({"weight": weights[0].detach()}))
    assert torch.equal(written["weight"], weights[1])
