"""What the cases for the simulated card share."""

import pytest
import torch
from gaudi_card import card
from helpers import tiny_model, tokens

import qbackend
from qbackend.backends.hpu import graphs


@pytest.fixture(autouse=True)
def fresh_card():
    card.reset()
    torch.compiler.reset()


def skip_compiling(monkeypatch):
    monkeypatch.setattr(graphs, "_compile", lambda work: work)


def load(kind, quant, device="hpu", num_hidden_layers=2, **options):
    calibration = tokens(8, 32) if quant == "int8-gptq" else None
    model = tiny_model(kind, num_hidden_layers=num_hidden_layers)
    return qbackend.load(model, quant, device, calibration=calibration, **options)
