"""Quantized layers inside optimum-habana's own models and `generate`, on the simulated card."""

import habana_frameworks.torch  # noqa: F401 (installs the card, which must come before transformers)

# isort: split
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
from gaudi_card import card
from helpers import QUANTS, tiny_model, tokens

import qbackend
from qbackend.backends.hpu import use_optimum_habana


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each format, a checkpoint and the CPU's tokens, made before transformers is patched."""
    found = {}
    for quant in QUANTS:
        model, folder = (
            qbackend.load(tiny_model("llama"), quant, "cpu", calibration=tokens(8, 32)),
            tmp_path_factory.mktemp(quant),
        )
        model.save_pretrained(folder)
        found[quant] = folder, model.generate(tokens(1), max_new_tokens=6).tolist()
    for name in ("torchvision", "torchvision.transforms"):  # which optimum-habana imports without declaring
        sys.modules.setdefault(name, mock.MagicMock(__spec__=ModuleSpec(name, None)))
    use_optimum_habana()
    return found


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
@pytest.mark.parametrize("quant", QUANTS)
def test_it_generates_the_tokens_of_the_cpu(saved, quant, lazy):
    card.lazy, (folder, expected) = lazy, saved[quant]
    model = qbackend.load(folder, device="hpu", dtype="float32")
    assert type(model).__name__ == "GaudiLlamaForCausalLM"
    assert qbackend.report(model).to_dict()["check"]["passed"]
    options = {"max_new_tokens": 6, "lazy_mode": lazy, "hpu_graphs": False, "ignore_eos": False}
    assert model.generate(tokens(1).to("hpu"), **options).tolist() == expected
