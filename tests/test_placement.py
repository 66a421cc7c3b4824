from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import MODEL_ERROR, kept_sessions, logits, needs_gpu, relative_error, state_bytes, tiny_model, tokens

import qbackend
from qbackend.backends.cpu import CpuBackend
from qbackend.checkpoints.random_init import RandomWeights
from qbackend.plugin import Backend, DeviceInfo
from qbackend.utils import compat


class TwoCards(Backend):
    """For plans only: no tensor ever goes there."""

    name, priority = "xpu", 1000
    offered, free = (torch.bfloat16, torch.float16), 10**9

    def devices(self):
        return [DeviceInfo(torch.device("xpu", index), "card") for index in (0, 1)]

    def dtypes(self, device):
        return self.offered

    def free_memory(self, device):
        return self.free


@pytest.fixture
def cards(plugins):
    plugins.backends["xpu"] = TwoCards()
    return plugins.backends["xpu"]


def deep_model():
    return tiny_model("qwen2", num_hidden_layers=8)


def blocks_by_device(*args, **options):
    found = qbackend.plan(deep_model(), "nf4", *args, context=64, **options).to_dict()["devices"]
    return {device: len(used["blocks"]) for device, used in found.items()}


@pytest.mark.parametrize("quant", ["nf4", "int8", "fp8"])
def test_planned_weights_and_cache_are_what_a_load_then_holds(quant, device):
    options = {"dtype": "bfloat16", "context": 256}
    planned = qbackend.plan(deep_model(), quant, device, **options).to_dict()["devices"][str(device)]
    model = qbackend.load(deep_model(), quant, device, calibration=tokens(8, 32), **options)
    assert qbackend.report(model).to_dict()["bytes"] == pytest.approx(planned["weights"], rel=0.01)
    model.generate(tokens(1, 250).to(device), max_length=256)
    assert state_bytes(*kept_sessions(model)) == planned["cache"]


def test_a_model_that_does_not_fit_is_refused_with_what_would_before_any_weight_is_read(tmp_path):
    deep_model().config.save_pretrained(tmp_path)
    totals = {
        quant: qbackend.plan(tmp_path, quant, "cpu").to_dict()["devices"]["cpu"]["total"] for quant in ("nf4", "fp8")
    }
    with pytest.raises(qbackend.PlacementError, match=r"What would fit: quant='nf4'.*context=1024"):
        qbackend.load(tmp_path, "fp8", "cpu", max_memory={"cpu": totals["nf4"]})
    qbackend.plan(tmp_path, "fp8", "cpu", max_memory={"cpu": f"{totals['fp8']}B"})


def test_blocks_are_dealt_evenly_and_the_cpu_takes_only_the_overflow(cards):
    assert blocks_by_device() == {"xpu:0": 8}
    assert blocks_by_device(["xpu:0", "xpu:1"]) == {"xpu:0": 4, "xpu:1": 4}
    assert blocks_by_device(["xpu:1", "cpu"]) == {"xpu:1": 8}
    cards.free = 800_000
    assert blocks_by_device() == {"xpu:0": 4, "xpu:1": 4}
    assert blocks_by_device(["xpu:0", "cpu"]) == {"xpu:0": 5, "cpu": 3}
    with pytest.raises(qbackend.PlacementError, match=r"device=\['xpu:0', 'cpu'\], at an estimated \d+ tokens/s"):
        blocks_by_device("xpu:0")


@pytest.mark.skipif(not compat.IS_V5, reason="earlier releases hold experts in a list")
def test_a_large_mixture_keeps_its_blocks_on_the_cards_and_its_experts_on_the_host(cards):
    source = RandomWeights(Path(__file__).parents[1] / "benchmarks/shapes/qwen3-30b-a3b.json", torch.device("cpu"))
    stack_bytes = 128 * 768 * 2048 * 9 // 16
    host_free = mock.patch.object(CpuBackend, "free_memory", return_value=2**36)

    def plan(*devices, **options):
        with host_free:
            return qbackend.plan(source, "nf4", list(devices) or "auto", **options).to_dict()

    cards.free = 10 * 2**30
    found = plan("xpu:0", "cpu")
    card, host = found["devices"].values()
    (num_slots,) = set(found["cached_experts"].values())
    assert (len(card["blocks"]), host["blocks"], host["weights"]) == (48, [], 48 * 3 * stack_bytes)
    assert card["expert_cache"] == 3 * stack_bytes + 48 * 3 * stack_bytes * num_slots // 128
    assert 0 <= cards.free - card["total"] < 1.03 * 48 * 3 * stack_bytes / 128  # no room for one more in each layer
    assert max(plan("xpu:0", "cpu", context=32768)["cached_experts"].values()) < num_slots

    # A token reads 1.02 GB of experts, and 1.16 GB of all else.
    seconds = 1.02 * (1 - num_slots / 128) / 25 + (3 * 1.02 + 1.16) / 300
    assert found["estimated_tokens_per_second"] == pytest.approx(1 / seconds, rel=0.01)

    # Without room for all the experts on the host, it takes whole blocks.
    by_blocks = plan("xpu:0", "cpu", max_memory={"cpu": "12GiB"})
    assert by_blocks["devices"]["cpu"]["blocks"] and not by_blocks["cached_experts"]
    assert plan()["estimated_tokens_per_second"] is None

    cards.free = 5 * 2**30
    on_two = plan("xpu:0", "xpu:1", "cpu")["devices"]
    assert [len(used["blocks"]) for used in on_two.values()] == [23, 25, 0]  # the first also has the head
    assert [bool(used["expert_cache"]) for used in on_two.values()] == [True, True, False]
    with pytest.raises(qbackend.PlacementError, match=r"device=\['xpu:0', 'xpu:1', 'cpu'\], at an estimated"):
        plan()


@pytest.mark.parametrize(
    ("saved", "offered", "chosen"),
    [
        (torch.bfloat16, (torch.float16, torch.float32), "float32"),
        (torch.float32, (torch.bfloat16, torch.float16), "bfloat16"),
        (torch.float16, (torch.bfloat16, torch.float16), "float16"),
    ],
    ids=str,
)
def test_the_dtype_suits_the_model_as_well_as_the_device(cards, saved, offered, chosen):
    cards.offered = offered
    assert qbackend.plan(tiny_model("llama").to(saved), "nf4").to_dict()["dtype"] == chosen


def test_a_split_with_the_cpu_is_never_in_float16(cards, monkeypatch):
    monkeypatch.setattr(CpuBackend, "dtypes", lambda *_: (torch.float32,))
    assert qbackend.plan(tiny_model("llama").half(), "nf4", ["xpu", "cpu"]).to_dict()["dtype"] == "bfloat16"


def assert_split_matches_each_alone(device):
    options = {"dtype": "bfloat16", "context": 64}
    split = qbackend.load(deep_model(), "nf4", [device, "cpu"], max_memory={device: 800_000}, check="full", **options)
    facts = qbackend.report(split).to_dict()
    assert facts["devices"] == [device, "cpu"]
    assert facts["layers"]["model.layers.7.mlp.up_proj"]["kernel"] in ("cpu-integer", "cpu-vector")
    assert set(facts["check"]["links"].values()) == {"direct"}
    text = split.generate(tokens().to(device), max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    for place in (device, "cpu"):
        alone = qbackend.load(deep_model(), "nf4", place, **options)
        assert qbackend.compare(alone, split).to_dict()["agree"]
        assert (
            relative_error(text.logits[-1], logits(alone, text.sequences[:, :-1])[:, -1]) < MODEL_ERROR[torch.bfloat16]
        )
    assert qbackend.compare(alone, split.to("cpu")).to_dict()["agree"]


@needs_gpu
def test_a_split_over_cuda_and_the_cpu():
    assert_split_matches_each_alone("cuda:0")
