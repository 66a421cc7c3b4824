"""A download that stopped is refused, and a model that holds zeros of its own is not."""

import pytest
import torch
from helpers import tiny_model

import qbackend
from qbackend import CheckpointError
from qbackend.checkpoints.files import Files
from qbackend.checkpoints.zero_fill import unwritten_tensor

PAGE = 4096


def zero_fill(path, start, length=None):
    data = path.read_bytes()
    rest = data[start + length :] if length else b""
    path.write_bytes(data[:start].ljust(len(data) - len(rest), b"\0") + rest)


def save(folder, quant, **options):
    model = tiny_model("qwen2", hidden_size=256, intermediate_size=512)
    if quant:
        model = qbackend.load(model, quant, "cpu", calibration=False, check=False)
    model.save_pretrained(folder, **options)


@pytest.mark.parametrize("length", [None, 16 * PAGE], ids=["tail", "hole"])
@pytest.mark.parametrize("quant", [None, "nf4", "int8", "fp8"])
def test_zeros_anywhere_in_a_shard_are_refused_by_its_name(quant, length, tmp_path):
    save(tmp_path, quant, max_shard_size="700KB")
    for shard in sorted(tmp_path.glob("*.safetensors"))[:3]:
        healthy = shard.read_bytes()
        for share in (0.2, 0.45, 0.7):
            zero_fill(shard, int(len(healthy) * share), length)
            with pytest.raises(CheckpointError, match=shard.name):
                qbackend.load(tmp_path, quant or "nf4", "cpu", check=False)
            shard.write_bytes(healthy)


def test_a_file_of_which_only_the_header_came_is_refused(tmp_path):
    save(tmp_path, None)
    path = tmp_path / "model.safetensors"
    zero_fill(path, 8 + int.from_bytes(path.read_bytes()[:8], "little"))
    with pytest.raises(CheckpointError, match="run of zeros"):
        qbackend.load(tmp_path, "nf4", "cpu")


def test_a_hole_in_a_bin_file_is_refused(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save({"embedding.weight": torch.randn(512, 500)}, path)
    zero_fill(path, 50 * PAGE, 16 * PAGE)
    with pytest.raises(CheckpointError, match=r"'embedding\.weight' holds a run of zeros"):
        Files(str(tmp_path), {}).tensors([])


@pytest.mark.parametrize("quant", [None, "nf4", qbackend.NF4(double_quant=True), "int8", "fp8"], ids=str)
def test_zeros_that_a_model_holds_on_purpose_are_accepted(quant, tmp_path):
    model = tiny_model("qwen2").requires_grad_(False)
    first, last = model.model.layers
    for tensor in (*last.parameters(), first.self_attn.q_proj.bias, model.model.norm.weight):
        tensor.zero_()
    model.model.embed_tokens.weight[0] = 0
    model.lm_head.weight[150:] = 0
    first.mlp.up_proj.weight[37:90] = 0
    first.mlp.down_proj.weight[:, 70:] = 0
    first.mlp.down_proj.weight[100:] = 0
    if quant:
        model = qbackend.load(model, quant, "cpu", calibration=False, check=False)
    model.save_pretrained(tmp_path)
    loaded = qbackend.load(tmp_path, quant, "cpu", dtype="float32", check=False)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight.float())


@pytest.mark.parametrize("density", [0.02, 0.1, 0.5])
def test_pruned_weights_are_accepted(density):
    weight = torch.randn(2000, 512) * (torch.rand(2000, 512) < density)
    weight[torch.rand(2000) < 0.3] = 0
    assert unwritten_tensor({"pruned.weight": weight, "mask": torch.ones(300, 300).triu(1)}) is None


def test_rows_that_fp8_rounds_mostly_to_zero_are_accepted():
    weight = torch.randn(4000, 512) * 10 ** (-6 * torch.rand(4000, 1))
    assert unwritten_tensor({"faint.weight": weight.to(torch.float8_e4m3fn).float().abs()}) is None


def test_an_untrained_lora_is_accepted():
    matrices = torch.randn(40, 8, 64)  # in one buffer, as in a file
    matrices[1::2] = 0
    names = [f"{layer}.lora_{side}.weight" for layer in range(20) for side in "AB"]
    assert unwritten_tensor(dict(zip(names, matrices, strict=True))) is None
