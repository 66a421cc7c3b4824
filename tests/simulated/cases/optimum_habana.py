"""Quantized layers inside optimum-habana's own models and `generate`, on the simulated card."""

import habana_frameworks.torch  # noqa: F401 (installs the card, which must come before transformers)

# isort: split
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch
from gaudi_card import card
from gaudi_helpers import fresh_card, load  # noqa: F401
from helpers import QUANTS, tokens

import qbackend
from qbackend.backends.hpu import use_optimum_habana
from qbackend.nn.tree import quantized_layers

CASES = [*(("llama", quant) for quant in QUANTS), ("mistral", "nf4"), ("mixtral", "nf4"), ("qwen3moe", "fp8")]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each case, a checkpoint and the CPU's tokens, made before transformers is patched."""
    found = {}
    for kind, quant in CASES:
        model = load(kind, quant, "cpu")
        folder = tmp_path_factory.mktemp(kind)
        model.save_pretrained(folder)
        found[kind, quant] = folder, model.generate(tokens(1), max_new_tokens=6).tolist()
    for name in ("torchvision", "torchvision.transforms"):  # which optimum-habana imports without declaring
        sys.modules.setdefault(name, mock.MagicMock(__spec__=ModuleSpec(name, None)))
    use_optimum_habana()
    return found


@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
@pytest.mark.parametrize(("kind", "quant"), CASES)
def test_it_generates_the_tokens_of_the_cpu_and_uploads_no_weight(saved, kind, quant, lazy):
    card.lazy = lazy
    folder, expected = saved[kind, quant]
    model = qbackend.load(folder, device="hpu", dtype="float32")
    assert type(model).__name__.startswith("Gaudi")
    assert qbackend.report(model).to_dict()["check"]["passed"]
    card.forget_calls()
    options = {"max_new_tokens": 6, "lazy_mode": lazy, "hpu_graphs": False, "ignore_eos": False}
    assert model.generate(tokens(1).to("hpu"), **options).tolist() == expected
    dense = {(torch.float32, (layer.out_features, layer.in_features)) for layer in quantized_layers(model).values()}
    assert not dense & set(card.uploads)


def test_a_block_that_runs_only_on_the_card_is_still_checked(saved, monkeypatch):
    """The kernel passes its own check, and goes wrong only at the size that the blocks are checked with."""
    from qbackend.backends.hpu.kernels import NF4Kernel

    multiply = NF4Kernel.multiply
    monkeypatch.setattr(NF4Kernel, "multiply", lambda self, x, *rest: multiply(self, x * (1 + (len(x) == 24)), *rest))
    with pytest.raises(qbackend.ConsistencyError, match=r"Block 'model\.layers\.0' on hpu:0 is off"):
        qbackend.load(saved["mistral", "nf4"][0], device="hpu", dtype="float32")
