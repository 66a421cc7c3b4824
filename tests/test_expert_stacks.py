"""Every kind of expert as quantized stacks in transformers' own module: loading, saving, copying and compiling."""

import copy
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import transformers
from helpers import MODEL_ERROR, QUANTS, dequantized_model, logits, relative_error, tiny_model, tokens
from safetensors.torch import load_file, save_file
from tiny_configs import tiny_stock_model

import qbackend
from qbackend.backends.cpu import CpuBackend
from qbackend.backends.cpu.kernel import VectorKernel
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.core import stacks
from qbackend.nn import stack_parts
from qbackend.nn.expert_layout import experts_modules, projections
from qbackend.nn.experts import expert_stacks
from qbackend.nn.functional import to_dense
from qbackend.nn.tree import quantized_layers
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
only_v5 = pytest.mark.skipif(not compat.IS_V5, reason="earlier releases hold these experts in a list")
SAME = MODEL_ERROR[torch.float32]
OTHER_KINDS = ["JetMoeForCausalLM", "ErgoForCausalLM"] if compat.IS_V5 else ["GraniteMoeForCausalLM"]
SIZES = {
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}


def stock_model(kind):
    """GPT-OSS's are biased, clamped, interleaved and transposed. Llama 4's are transposed, and get every token."""
    torch.manual_seed(0)
    if kind == "llama4":
        config = transformers.Llama4TextConfig(**SIZES, intermediate_size_mlp=64, initializer_range=0.1)
        return transformers.Llama4ForCausalLM(config).eval()
    if kind != "gpt_oss":
        return tiny_model(kind)
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**SIZES, initializer_range=0.1)).eval()
    for experts in experts_modules(model).values():
        experts.limit = 7.0
        experts.gate_up_proj_bias.data.normal_(std=4)  # past the limit now and then
        experts.down_proj_bias.data.normal_(std=0.1)
    return model


def load(model, quant=None, **options):
    return qbackend.load(model, quant, "cpu", **{"dtype": "float32", **options})


def assert_same_logits(model, other):
    assert relative_error(logits(model, tokens()), logits(other, tokens())) < SAME


def save_quietly(model, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(folder)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("calibration", [False, tokens(8, 32)], ids=["plain", "calibrated"])
@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4"])
def test_unusual_experts_are_quantized_saved_and_reloaded(kind, quant, calibration, tmp_path):
    if kind == "llama4" and calibration is not False and not compat.IS_V5:
        pytest.skip("its router mixes up a batch's tokens there, so no two sequences can be paired")
    dense = stock_model(kind)
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", quant, calibration=calibration)
    assert projections(model).keys() <= quantized_layers(model).keys()
    assert not qbackend.report(model).to_dict()["notes"]
    twin = dequantized_model(dense, model)
    for original, rounded in zip(dense.parameters(), twin.parameters(), strict=True):
        assert (rounded - original).norm() <= 0.25 * original.norm()
    assert_same_logits(model, twin)
    model.save_pretrained(tmp_path / "quantized")
    assert torch.equal(logits(load(tmp_path / "quantized"), tokens()), logits(model, tokens()))


@pytest.mark.parametrize("name", [name for name in OTHER_KINDS if hasattr(transformers, name)])
def test_experts_of_one_projection_and_ungated_normed_ones(name):
    dense = tiny_stock_model(name)
    model = load(copy.deepcopy(dense), "nf4")
    assert projections(model)
    assert projections(model).keys() <= quantized_layers(model).keys()
    assert_same_logits(model, dequantized_model(dense, model))


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4", pytest.param("qwen3moe", marks=only_v5)])
def test_the_module_keeps_its_names_and_gives_its_stacks_in_the_plain_orientation(kind):
    dense = stock_model(kind)
    model = load(copy.deepcopy(dense), "nf4")
    name, stock = next(iter(experts_modules(dequantized_model(dense, model)).items()))
    experts = model.get_submodule(name)
    assert isinstance(experts, type(stock))
    assert list(dict(experts.named_parameters())) == list(dict(stock.named_parameters()))
    assert all(map(torch.equal, experts.parameters(), stock.parameters()))
    assert model.num_parameters() == dense.num_parameters()
    with pytest.raises(qbackend.QBackendError, match="cannot be changed"):
        experts.down_proj.data.mul_(2)
    with pytest.raises(qbackend.QBackendError, match="cannot be changed"):
        experts.down_proj = stock.down_proj

    found = expert_stacks(experts)
    gate_up, down = (x if kind == "qwen3moe" else x.mT for x in (stock.gate_up_proj, stock.down_proj))
    gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if kind == "gpt_oss" else gate_up.chunk(2, dim=1)
    for stack, expected in zip(found[:3], (gate, up, down), strict=True):
        assert torch.equal(to_dense(*stack_parts.single(stack, 3), torch.float32), expected[3])
    if kind == "gpt_oss":
        biases = (stock.gate_up_proj_bias[:, ::2], stock.gate_up_proj_bias[:, 1::2], stock.down_proj_bias)
        assert all(ours.is_contiguous() and torch.equal(ours, x) for ours, x in zip(found[3:], biases, strict=True))
    else:
        assert found[3:] == (None, None, None)


def test_gpt_oss_20b_is_planned_at_under_15_gb(tmp_path, monkeypatch):
    transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32).save_pretrained(tmp_path)
    source = RandomWeights(tmp_path / "config.json", torch.device("cpu"))
    monkeypatch.setattr(CpuBackend, "free_memory", lambda *_: None)
    planned = qbackend.plan(source, "nf4", "cpu", dtype="bfloat16").to_dict()["devices"]["cpu"]
    assert 13e9 < planned["weights"] < planned["total"] < 15e9


@only_v5
@pytest.mark.parametrize("skip", [None, "down_proj", "gate_proj", "experts.1", "layers.0.mlp.experts"])
def test_skipped_experts_stay_dense_through_plans_state_dicts_and_files(skip, tmp_path):
    dense = tiny_model("qwen3moe")
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", "nf4", skip=skip)
    twin = dequantized_model(dense, model)
    assert_same_logits(model, twin)
    for name, projection in projections(dense).items():
        for expert, (original, ours) in enumerate(
            zip(projection.dense(), projections(twin)[name].dense(), strict=True)
        ):
            layer = f"{projection.module_name}.{expert}.{projection.role}_proj"
            assert torch.equal(original, ours) == (f".{skip}." in f".{layer}.")
    planned = qbackend.plan(tmp_path / "dense", "nf4", "cpu", dtype="float32", skip=skip).to_dict()
    assert planned["devices"]["cpu"]["weights"] == pytest.approx(qbackend.report(model).to_dict()["bytes"], rel=0.01)

    model.save_pretrained(tmp_path / "quantized")
    assert "model.layers.0.mlp.experts.1.down_proj.weight" in load_file(tmp_path / "quantized/model.safetensors")
    reloaded = load(tmp_path / "quantized")
    assert_same_logits(reloaded, model)
    other = load(tiny_model("qwen3moe", initializer_range=0.1), "nf4", skip=skip)
    reloaded.load_state_dict(other.state_dict())
    assert_same_logits(reloaded.half().float(), other.half().float())


@only_v5
def test_experts_with_their_own_column_orders_and_encodings(tmp_path):
    dense = tiny_model("qwen3moe", moe_intermediate_size=128)
    load(copy.deepcopy(dense), qbackend.Int8GPTQ(32), calibration=False).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key, g_idx in tensors.items():
        if key.endswith("g_idx") and ".experts." in key and ".1.mlp.experts.2." not in key:
            tensors[key] = g_idx[torch.randperm(len(g_idx))]
    odd = "model.layers.1.mlp.experts.5.up_proj"
    tensors[f"{odd}.g_idx"] = torch.zeros_like(tensors[f"{odd}.g_idx"])
    for part in ("scales", "qzeros"):
        tensors[f"{odd}.{part}"] = tensors[f"{odd}.{part}"][:1]
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})

    model = load(tmp_path)
    assert [len(block.mlp.experts.up_stack.parts) for block in model.model.layers] == [1, 3]
    assert len(model.model.layers[0].mlp.experts.up_stack.packed["order"].unique(dim=0)) == 8
    twin = dequantized_model(dense, model)
    gradients = []
    for one in (model, twin):
        x = one.get_input_embeddings()(tokens()).requires_grad_()
        one(inputs_embeds=x).logits.square().sum().backward()
        gradients.append(x.grad)
    assert relative_error(*gradients) < 1e-4
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(load(tmp_path / "again"), twin)


@only_v5
@pytest.mark.parametrize("quant", [qbackend.NF4(), qbackend.Int8GPTQ(), qbackend.FP8()], ids=repr)
def test_a_load_does_nothing_more_for_more_experts(quant, monkeypatch):
    counts = []

    def counted(function):
        def wrapper(*args, **kwargs):
            counts[-1] += 1
            return function(*args, **kwargs)

        return wrapper

    for owner, name in ((type(quant), "quantize"), (VectorKernel, "prepare"), (VectorKernel, "_matmul")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    num_modules = set()
    for num_experts in (4, 32):
        counts.append(0)
        model = load(tiny_model("qwen3moe", num_experts=num_experts), quant, calibration=False, check="full")
        num_modules.add(len(list(model.modules())))
        assert qbackend.report(model).to_dict()["check"]["outputs_share"] == 1
    assert counts[0] == counts[1] > 0
    assert len(num_modules) == 1


@only_v5
@pytest.mark.parametrize("width", [64, 40], ids=["whole tiles", "padded tiles"])
@pytest.mark.parametrize("quant", [qbackend.NF4(), qbackend.FP8("block"), qbackend.FP8("tensor")], ids=repr)
def test_runs_of_experts_get_the_codes_that_each_would_get_alone(quant, width, monkeypatch):
    dense = tiny_model("qwen3moe", moe_intermediate_size=width, num_hidden_layers=1)
    monkeypatch.setattr(stacks, "WEIGHTS_IN_A_RUN", 3 * width * dense.config.hidden_size)
    model = load(copy.deepcopy(dense), quant)
    for name, projection in projections(dense).items():
        for original, ours in zip(projection.dense(), model.get_submodule(name).weights(), strict=True):
            torch.testing.assert_close(ours.tensors(), quant.quantize(original).tensors(), rtol=0, atol=0)


@only_v5
def test_the_check_sees_one_wrong_expert_in_the_middle_of_a_later_stack(monkeypatch):
    right, calls = stack_parts.pack, []

    def pack(kernel, *arguments):
        (part,) = right(kernel, *arguments)
        calls.append(kernel)
        if len(calls) == 5:
            part.stack.packed["scales"][3] *= 1.1
        return [part]

    monkeypatch.setattr(stack_parts, "pack", pack)
    with pytest.warns(RuntimeWarning, match="'cpu-vector' on cpu failed on layer '.*layers.1.mlp.experts.up_stack'"):
        load(tiny_model("qwen3moe"), "nf4")


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4", pytest.param("qwen3moe", marks=only_v5)])
def test_copies_and_casts(kind):
    model = load(stock_model(kind), qbackend.NF4(double_quant=True))
    expected = logits(model, tokens())
    for twin in (copy.deepcopy(model), pickle.loads(ForkingPickler.dumps(model))):
        assert torch.equal(logits(twin, tokens()), expected)
        experts = next(iter(experts_modules(twin).values()))
        assert experts.down_proj.source.stacks == (experts.down_stack,)
    halved = copy.deepcopy(model).half()
    assert {parameter.dtype for parameter in halved.parameters()} == {torch.float16}
    assert (logits(halved, tokens()) - expected).norm(dim=-1).median() < 0.01 * expected.norm(dim=-1).median()


@only_v5
@pytest.mark.parametrize("kind", ["gpt_oss", pytest.param("llama4", marks=pytest.mark.slow)])
def test_a_model_compiles_as_one_graph(kind):
    model = load(stock_model(kind), "nf4", skip="1.*.down_proj")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert relative_error(logits(compiled, tokens(), use_cache=False), logits(model, tokens())) < SAME


@only_v5
def test_a_patch_on_the_stock_class_is_not_passed_over(monkeypatch):
    model = load(stock_model("qwen3moe"), "nf4")
    twin = dequantized_model(stock_model("qwen3moe"), model)
    assert_same_logits(model, twin)
    monkeypatch.setattr(type(twin.model.layers[0].mlp.experts), "forward", lambda self, x, *_: x)
    assert_same_logits(model, twin)


@only_v5
@pytest.mark.parametrize(
    ("kind", "quant", "skip", "opens"),
    [
        ("qwen3moe", "fp8", None, True),
        ("qwen3moe", "nf4", None, False),
        ("qwen3moe", "nf4", "experts", True),
        ("gpt_oss", "fp8", None, False),
        ("gpt_oss", "nf4", "experts", True),
        ("llama4", "fp8", None, True),
        ("llama4", "nf4", None, True),
        ("llama4", "nf4", "experts", True),
    ],
)
def test_stock_transformers_opens_what_is_saved_or_saving_warns(kind, quant, skip, opens, tmp_path):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("compressed_tensors")
    model = load(stock_model(kind), quant, skip=skip)
    assert ("at random" not in save_quietly(model, tmp_path)) == opens
    try:
        stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, device_map="cpu")
        errors = (logits(stock, tokens()) - logits(model, tokens())).norm(dim=-1)
    except RuntimeError:
        assert not opens
    else:
        assert (errors.median() < 0.2 * logits(model, tokens()).norm(dim=-1).median()) == opens
