"""A model split over the simulated card and the CPU, and faults that only a second device can have."""

import habana_frameworks.torch  # noqa: F401 (installs the card, which must come before transformers)

# isort: split
import pytest
import torch
from gaudi_card import card
from helpers import MODEL_ERROR, logits, relative_error, tiny_model, tokens
from test_placement import assert_split_matches_each_alone, deep_model

import qbackend
from qbackend.backends.hpu import HpuBackend


@pytest.fixture(autouse=True)
def fresh_card():
    card.reset()


def test_a_split_matches_each_device_alone():
    assert_split_matches_each_alone("hpu:0")


def test_experts_are_split_by_blocks():
    options = {"dtype": torch.float32, "context": 64}
    whole = qbackend.load(tiny_model("qwen3moe", num_hidden_layers=4), "nf4", "cpu", **options)
    limit = {"hpu": qbackend.report(whole).to_dict()["bytes"]}
    model = qbackend.load(
        tiny_model("qwen3moe", num_hidden_layers=4), "nf4", ["hpu", "cpu"], max_memory=limit, **options
    )
    assert {block.mlp.experts.down_proj.device.type for block in model.model.layers} == {"hpu", "cpu"}
    assert relative_error(logits(model, tokens()), logits(whole, tokens())) < MODEL_ERROR[torch.float32]


def test_a_hop_that_drops_data_is_caught():
    card.drops_large_copies = True
    with pytest.raises(qbackend.ConsistencyError, match=r"Copies (hpu:0 -> cpu|cpu -> hpu:0) lose data"):
        qbackend.load(deep_model(), "nf4", ["hpu", "cpu"], max_memory={"hpu": 800_000}, context=64)


@pytest.mark.parametrize("pages", [False, True])
def test_a_device_that_over_commits_is_reported(pages, monkeypatch, recwarn):
    card.pages = pages
    monkeypatch.setattr(HpuBackend, "paging_rate", lambda *_: 1.5e8)
    model = qbackend.load(tiny_model("opt", vocab_size=2**16), "nf4", "hpu", dtype=torch.float32)
    assert qbackend.report(model).to_dict()["check"]["bandwidth"]["hpu:0"]["paging"] == pages
    assert any("paging" in str(warning.message) for warning in recwarn) == pages
