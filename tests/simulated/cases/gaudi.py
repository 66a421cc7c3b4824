"""The Gaudi backend on the simulated card."""

import habana_frameworks.torch  # noqa: F401 (installs the card, which must come before transformers)

# isort: split
import copy

import pytest
import torch
import transformers
from gaudi_card import card
from gaudi_helpers import fresh_card, load  # noqa: F401
from helpers import MODEL_ERROR, QUANTS, logits, random_weight, relative_error, tiny_model, tokens
from safetensors.torch import load_file
from test_formats import SAMPLES, assert_same_weights

import qbackend
from qbackend.backends import hpu
from qbackend.backends.hpu import bridge, kernels
from qbackend.conformance.samples import COMPACT_ENCODINGS
from qbackend.conformance.suite import cases
from qbackend.nn.tree import quantized_layers

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def kernels_of(model):
    return {layer.choice.kernel.name for layer in quantized_layers(model).values()}


def generated_logits(model, ids, mask, count):
    """Through `generate()`, with the text forced, so that devices can be compared step by step."""
    seen = []

    def record(so_far, scores):
        seen.append(scores.cpu())
        return (torch.arange(scores.shape[1]) == so_far.shape[1]).float().expand_as(scores).to(scores.device)

    inputs = {"attention_mask": mask.to(model.device), "logits_processor": [record], "max_new_tokens": count}
    model.generate(ids.to(model.device), **inputs)
    return torch.stack(seen, dim=1)


def assert_generates_like(model, reference, dtype):
    ids, mask = tokens(2, 10), torch.tensor([[1] * 10, [0] * 3 + [1] * 7])
    assert relative_error(*(generated_logits(one, ids, mask, 4) for one in (model, reference))) < MODEL_ERROR[dtype]


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
@pytest.mark.parametrize(("generation", "kind"), [("GAUDI2", "llama"), ("GAUDI3", "opt")])
def test_loads_passes_and_generates_like_the_cpu(generation, lazy, kind, quant):
    card.generation, card.lazy = generation, lazy
    model = load(kind, quant)
    facts = qbackend.report(model).to_dict()
    assert (facts["devices"], facts["dtype"], facts["check"]["passed"]) == (["hpu:0"], "bfloat16", True)
    if kind == "llama":
        assert facts["fused_step"]["on"]
    else:
        assert facts["fixed_shapes"] == {"on": True, "captured": True, "reason": None}
    assert (card.replays > 0) == lazy
    native = {"nf4": "portable" if lazy else "hpu-nf4", "int8-gptq": "hpu-int8", "fp8": "hpu-fp8"}[quant]
    assert facts["layers"][next(iter(facts["layers"]))]["kernel"] == native
    assert_generates_like(model, load(kind, quant, "cpu", dtype="bfloat16").float(), torch.bfloat16)


def test_nf4_with_float32_compute_on_opt():
    assert_generates_like(load("opt", "nf4", dtype="float32"), load("opt", "nf4", "cpu"), torch.float32)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("bnb-nf4", "hpu-nf4"), ("gptq-int4-descact", "hpu-int4"), ("awq-gemm", "hpu-int4"), ("fp8-block", "hpu-fp8")],
)
def test_quantized_checkpoints(name, kernel):
    card.generation, expected = "GAUDI2", load_file(SAMPLES / name / "expected.safetensors")
    model = qbackend.load(SAMPLES / name, device="hpu", dtype="float32")
    assert kernels_of(model) == {kernel}
    assert (logits(model, expected["input_ids"]) - expected["logits"]).abs().max() < 1e-4
    assert_same_weights(model, qbackend.load(SAMPLES / name, device="cpu", dtype="float32"))


@pytest.mark.hub
def test_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")["input_ids"]
    models = [qbackend.load(name, "nf4", device, dtype="float32") for device in ("hpu", "cpu")]
    assert relative_error(*(generated_logits(model, ids, torch.ones_like(ids), 2) for model in models)) < 1e-4


def is_quick(case):
    """The other files here run models, the fused step's operations and the compact encodings."""
    kind, _, encoding, *rest = case.name.split("/")
    if kind == "operations":
        return rest[0] == "bfloat16" and rest[1] in ("embedding_and_logits", "mixed_encodings")
    if kind == "kernel" and encoding in COMPACT_ENCODINGS:
        return rest[-1] in ("every_scale", "exact_unpacking", "exact_decoding", "exact_look_up")
    return kind == "kernel" and (rest[0] != "portable" or rest[1] == "bfloat16")


@pytest.mark.parametrize("generation", ["GAUDI2", "GAUDI3"])
def test_conformance(generation):
    card.generation = generation
    chosen = filter(is_quick, cases("hpu", only="*" if generation == "GAUDI2" else "kernel/*/hpu-fp8*"))
    outcomes = [case.run(seed=0) for case in chosen]
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    passed = {outcome.case.split("/")[3] for outcome in outcomes if outcome.status == "passed"}
    assert passed >= {"hpu-fp8", "hpu-fp8-gemm", *["hpu-nf4", "hpu-int4", "hpu-int8"] * (generation == "GAUDI2")}


def test_experts_with_fp8_activations_get_a_grouped_matmul():
    card.generation = "GAUDI2"
    model = load("qwen3moe", qbackend.FP8(activations=True), num_hidden_layers=1, check=False)
    assert model.model.layers[0].self_attn.q_proj.choice.kernel.name == "hpu-fp8-gemm"
    assert model.model.layers[0].mlp.experts.up_stack.as_kernel_stack().kernel.name == "hpu-fp8"


@pytest.mark.parametrize(
    ("generation", "scales"), [("GAUDI2", "channel"), ("GAUDI2", "tensor"), ("GAUDI2", "block"), ("GAUDI3", "channel")]
)
def test_fp8_activations(generation, scales):
    card.generation, quantizer = generation, qbackend.FP8(scales, activations=True)
    model = load("llama", quantizer)
    assert ("hpu-fp8" in kernels_of(model)) == (scales == "block")
    assert "hpu-fp8-gemm" in kernels_of(model)
    x, layers = (
        torch.randn(9, 128).bfloat16(),
        [one.model.layers[0].mlp.up_proj for one in (model, load("llama", quantizer, "cpu", dtype="bfloat16"))],
    )
    assert relative_error(layers[0](x.to("hpu")), layers[1](x)) < 0.01


@pytest.mark.parametrize("activations", [False, True])
def test_gaudi_2_saves_the_original_fp8_codes(activations, tmp_path):
    card.generation = "GAUDI2"
    for device in ("cpu", "hpu"):
        model = load("llama", qbackend.FP8(activations=activations), device, dtype="bfloat16").cpu().to(device)
        model.save_pretrained(tmp_path / device)
    if activations:  # the FP8 matmul needs them halved, and only once
        assert model.model.layers[0].mlp.up_proj.codes.cpu().float().max() == 224
    assert len({(tmp_path / device / "model.safetensors").read_bytes() for device in ("cpu", "hpu")}) == 1


def test_the_dense_weights_never_reach_the_card():
    model = load("llama", "nf4")
    shapes = {(layer.out_features, layer.in_features) for layer in quantized_layers(model).values()}
    assert card.uploads
    assert not [shape for dtype, shape in card.uploads if dtype.is_floating_point and tuple(shape) in shapes]


def test_listing_claims_no_card_and_auto_takes_it():
    assert qbackend.devices().to_dict()["devices"][0]["device"] == "hpu:0"
    assert not card.is_claimed
    assert load("opt", "fp8", "auto").device.type == "hpu"


def test_a_busy_card_is_explained():
    card.is_busy = True
    with pytest.raises(qbackend.BackendUnavailableError, match=r"another process has it.*acquire failed"):
        load("opt", "nf4")
    assert "another process" in qbackend.report(load("opt", "nf4", "auto")).to_dict()["reasons"]["device"]


def test_a_second_card_is_explained():
    with pytest.raises(qbackend.BackendUnavailableError, match="HABANA_VISIBLE_MODULES"):
        load("opt", "nf4", "hpu:1")


def test_no_card_and_no_optimum_habana(monkeypatch):
    monkeypatch.setattr(hpu.metadata, "distributions", lambda name: [])
    with pytest.raises(qbackend.BackendUnavailableError, match="optimum-habana is not installed"):
        hpu.use_optimum_habana()
    monkeypatch.setattr(torch.hpu, "device_count", lambda: 0)
    assert "finds no card" in qbackend.devices().to_dict()["unavailable"]["hpu"]


def test_running_out_of_memory_is_explained_and_leaves_the_module():
    card.largest_allocation, model = 1000, tiny_model("llama")
    before = copy.deepcopy(model)
    with pytest.raises(qbackend.PlacementError, match="out of memory"):
        qbackend.load(model, "nf4", "hpu")
    assert_same_weights(model, before)


@pytest.mark.parametrize("quant", ["nf4", "fp8"])
@pytest.mark.parametrize(
    "lack", ["Gaudi 2 or later", "software 1.22 or later", "this bridge lacks", "bfloat16 or float32"]
)
def test_what_lacks_an_operation_gets_the_portable_kernel(lack, quant, monkeypatch):
    if "Gaudi 2" in lack:
        card.generation = "GAUDI"
    elif "software" in lack:
        card.software = (1, 21)
        monkeypatch.setattr(bridge, "software", lambda: "1.21.3")
    elif "bridge" in lack:
        monkeypatch.setattr(torch.ops, "hpu", object())
    model = load("llama", quant, dtype="float16" if "float" in lack else "auto", num_hidden_layers=1)
    assert kernels_of(model) == {"portable"}
    assert lack in str(model.model.layers[0].mlp.up_proj.choice.rejected)


def test_a_flipped_nibble_order_is_caught():
    card.flips_nibbles = True
    with pytest.warns(RuntimeWarning, match="'hpu-nf4' on hpu:0 failed on layer.*Using 'portable'"):
        model = load("llama", "nf4")
    assert_generates_like(model, load("llama", "nf4", "cpu"), torch.bfloat16)


def test_an_unscaled_448_on_gaudi_2_is_caught(monkeypatch):
    card.generation = "GAUDI2"
    monkeypatch.setattr(kernels, "GAUDI_2_LARGEST_CODE", 0x7E)
    with pytest.warns(RuntimeWarning, match="'hpu-fp8' on hpu:0 failed on layer.*error at 1 rows is inf"):
        assert kernels_of(load("llama", "fp8")) == {"portable"}


def test_the_simulated_nf4_operation_serves_the_kernel_of_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes")
    weight, before = random_weight("nf4", 16, 128), card.calls["hpu.dequantize_nf4.default"]
    codes, scales = weight.codes.view(-1, 1).to("hpu"), weight.scales.flatten().to("hpu")
    state = bnb.functional.QuantState(
        scales, torch.Size([16, 128]), blocksize=64, quant_type="nf4", dtype=torch.float32
    )
    assert torch.equal(bnb.functional.dequantize_4bit(codes, state).cpu(), weight.decode())
    assert card.calls["hpu.dequantize_nf4.default"] == before + 1


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.double(),
        lambda x: x.int() @ x.int(),
        lambda x: torch.ops.aten.gather(x.long(), 0, x.long()),
        lambda x: x + torch.ones(2, 2),
        lambda x: torch.hpu.wrap_in_hpu_graph(torch.nn.Identity()),
        lambda x: torch.ops.hpu.dequantize_nf4(x.byte(), x, 64, (8,), torch.float32),
        lambda x: torch.ops.hpu.cast_to_fp8_v2(x.half(), None, False, False, torch.float8_e4m3fn),
    ],
)
def test_the_simulated_card_enforces_its_rules(misuse):
    with pytest.raises(RuntimeError, match=r"Gaudi contract|Expected all tensors"):
        misuse(torch.ones(2, 2, device="hpu"))


@pytest.mark.parametrize(("generation", "quant"), [*(("GAUDI2", quant) for quant in QUANTS), ("GAUDI3", "fp8")])
def test_experts_run_move_and_save_like_the_cpus(generation, quant):
    card.generation = generation
    model = load("qwen3moe", quant, dtype=torch.float32)
    reference = load("qwen3moe", quant, "cpu", dtype=torch.float32)
    assert all(kernel.startswith("hpu-") for kernel in kernels_of(model))
    assert qbackend.report(model).to_dict()["fused_step"]["on"]
    assert_generates_like(model, reference, torch.float32)
    torch.testing.assert_close(model.cpu().state_dict(), reference.state_dict(), rtol=0, atol=0)
