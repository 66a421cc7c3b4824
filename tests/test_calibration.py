import json

import pytest
import torch
import transformers
from helpers import logits, tiny_model, tokens
from test_formats import SAMPLES

import qbackend
from qbackend.calibration import sequential
from qbackend.calibration.data import make_batch
from qbackend.calibration.sequential import Calibration, measure_hessian
from qbackend.checkpoints.source import ModuleSource
from qbackend.plugin import Hessian

LINES = [f"Line {number}: naïve café text, long enough to count." for number in range(10)]


@pytest.fixture
def source():
    found = ModuleSource(tiny_model("llama", vocab_size=256))
    found.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(SAMPLES / "bnb-nf4" / "tokenizer.json"))
    return found


def ids_of(data, source):
    return make_batch(data, source)["input_ids"].flatten().tolist()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_people_save_them(source, tmp_path, encoding, newline):
    records = [{"text": LINES[0]}, LINES[1], *({"messages": [{"role": "user", "content": line}]} for line in LINES[2:])]
    contents = {
        "a.txt": "\n".join(LINES),
        "a.jsonl": "\n\n".join(json.dumps(x, ensure_ascii=False) for x in records) + "\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    assert ids_of(tmp_path / "a.txt", source) == ids_of(["\n".join(LINES)], source)
    assert ids_of(tmp_path / "a.jsonl", source) == ids_of(iter(LINES), source)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "Line 2.*'text'"),
        ("a.txt", "é".encode("utf-16"), "UTF-8"),
        ("a.txt", b"", "0 tokens"),
    ],
)
def test_bad_files(source, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(qbackend.OptionError, match=message):
        make_batch(tmp_path / name, source)


def test_padding_is_left_out_and_endless_data_is_refused(source):
    ids, mask = tokens(2, 200), torch.arange(200) < torch.tensor([[200], [100]])
    assert ids_of({"input_ids": ids, "attention_mask": mask}, source) == ids[mask].tolist()
    with pytest.raises(qbackend.OptionError, match="more than 262144 tokens"):
        make_batch(iter(lambda: ids, None), source)


@pytest.mark.parametrize("kind", ["llama", "opt", "t5", "qwen3moe"])
def test_calibrated_nf4_is_closer_to_the_dense_model(kind, device):
    expected, unseen = logits(tiny_model(kind), tokens(16, 33)), tokens(16, 33)
    models = (
        qbackend.load(tiny_model(kind), "nf4", device, dtype="float32", calibration=data)
        for data in (None, tokens(32, 64))
    )
    plain, fitted = ((logits(model, unseen) - expected).norm() for model in models)
    assert fitted < 0.92 * plain


def test_a_layer_makes_up_for_the_drift_in_its_inputs():
    weight, x, targets = torch.randn(8, 64), torch.randn(4000, 64), []

    def quantize(name, target, hessian):
        targets.append(target)
        return qbackend.FP8().quantize(target)

    calibration = Calibration(lambda _: weight, quantize, {"a"}, torch.float32, sequences_per_reference=4)

    class Drifting(torch.nn.Module):
        def forward(self, rows):
            return calibration.multiply("a", torch.cat([rows[:1000], rows[1000:] * 0.8]), None)

    calibration.run(Drifting(), {"rows": x})
    # Undamped, the target would be the weight over 0.8.
    assert (targets[0].norm() / weight.norm()).item() == pytest.approx(1 + 0.25 / 1.3, abs=0.01)


def misleading(hessian):
    """Claims that the inputs lie in a few random directions, and that errors in all others cost nothing."""
    directions = torch.randn(len(hessian.matrix) // 2, len(hessian.matrix)).to(hessian.matrix.device)
    return Hessian(directions.T @ directions, hessian.capture, hessian.product_dtype)


@pytest.mark.parametrize("quant", ["nf4", "int8", "fp8"])
def test_a_layer_that_a_bad_hessian_harms_is_rounded_plainly(quant, device, monkeypatch):
    def load(calibration):
        return qbackend.load(tiny_model("llama"), quant, device, dtype="float32", calibration=calibration)

    def spoil_down_projections(rows):
        hessian = measure_hessian(rows)
        return misleading(hessian) if rows.shape[1] == plain.config.intermediate_size else hessian

    def is_plain(name):
        weights = (one.get_submodule(name).quantized_weight().decode() for one in (model, plain))
        return torch.equal(*weights)

    plain = load(False)
    assert not qbackend.report(load(tokens(16, 64))).to_dict()["notes"]
    monkeypatch.setattr(sequential, "measure_hessian", spoil_down_projections)
    model = load(tokens(16, 64))
    (note,) = qbackend.report(model).to_dict()["notes"]
    assert "made 2 layers worse, such as model.layers.0.mlp.down_proj" in note
    assert is_plain("model.layers.0.mlp.down_proj")
    assert is_plain("model.layers.1.mlp.down_proj")
    assert not is_plain("model.layers.1.mlp.up_proj")


def test_huge_tokens_do_not_hide_harm_to_the_others():
    weight = torch.randn(32, 128)
    x = torch.randn(1000, 128)
    x[::200] = 3000 * torch.randn(128)
    quantizer = qbackend.Int8GPTQ()
    # Noise at right angles to the huge tokens, as a Hessian that has lost its damping lets in.
    noise = 0.05 * torch.randn_like(weight)
    noise -= (noise @ x[0]).outer(x[0]) / x[0].square().sum()
    harmful = quantizer.quantize(weight + noise, measure_hessian(x))
    plain = quantizer.quantize(weight)
    assert (x @ (harmful.decode() - weight).T).norm() < (x @ (plain.decode() - weight).T).norm()

    def quantize(name, target, hessian):
        return plain if hessian is None else harmful

    calibration = Calibration(lambda _: weight, quantize, {"a", "b"}, torch.float32, sequences_per_reference=1)
    torch.testing.assert_close(calibration.multiply("a", x, None), x @ plain.decode().T)
    assert calibration.quantized["a"] is plain


def test_experts_that_see_no_token_are_rounded_plainly():
    model = qbackend.load(tiny_model("qwen3moe"), "int8", "cpu", calibration=torch.full((1, 256), 7))
    assert "no calibration data reached" in qbackend.report(model).to_dict()["notes"][0]


def test_calibration_can_be_turned_off():
    model, weight = (
        qbackend.load(tiny_model("llama"), "int8", "cpu", calibration=False),
        tiny_model("llama").model.layers[0].mlp.up_proj.weight,
    )
    assert torch.equal(
        model.model.layers[0].mlp.up_proj.quantized_weight().codes, qbackend.Int8GPTQ(64).quantize(weight.data).codes
    )


def test_a_model_that_takes_images():
    config = transformers.ViTConfig(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64, image_size=32
    )
    model = transformers.ViTForImageClassification(config)
    with pytest.raises(qbackend.OptionError, match="does not read text"):
        qbackend.load(model, "int8", "cpu")
    qbackend.load(model, "int8", "cpu", calibration=[{"pixel_values": torch.randn(8, 3, 32, 32)}] * 2)
    assert qbackend.report(model).to_dict()["calibration"] == "the data given (16 x 3 x 32 x 32)"


def test_the_head_in_eight_bits(device, tmp_path):
    plain, model = (
        qbackend.load(tiny_model("llama"), "nf4", device, dtype="bfloat16", quantize_head=flag)
        for flag in (False, True)
    )
    assert model.lm_head.spec.bits == 8
    assert qbackend.report(model).to_dict()["fused_step"]["on"]
    assert qbackend.compare(plain, model).to_dict()["logit_error"] < 0.02
    with pytest.raises(qbackend.CheckpointError, match="No standard format"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("preset", ["smallest", "accurate", "fastest", "qlora", "vllm"])
def test_presets_load(preset):
    assert qbackend.report(qbackend.load(tiny_model("llama"), preset=preset, device="cpu")).to_dict()["check"]["passed"]


def test_a_preset_file_gives_way_to_arguments_and_cannot_trust_code(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("quant: {name: fp8, scales: tensor}\nskip: [o_proj]\ndtype: float16\n")
    placement = qbackend.plan(tiny_model("llama"), preset=path, device="cpu", dtype="float32").placement
    assert (placement.quantizer, placement.dtype, len(placement.layers)) == (qbackend.FP8("tensor"), torch.float32, 12)
    for content, message in [
        ("trust_remote_code: true", "Unknown option"),
        ("quant: {name: nf4, bits: 3}", "does not take"),
        ("[", "Cannot read"),
    ]:
        path.write_text(content)
        with pytest.raises(qbackend.OptionError, match=message):
            qbackend.load(tiny_model("llama"), preset=path)
