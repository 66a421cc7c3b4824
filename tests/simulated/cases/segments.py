"""A model that is split over two devices runs in the fused step. The simulated card has the portable operations."""

import habana_frameworks.torch  # noqa: F401 (installs the card, which must come before transformers)

# isort: split
import pytest
from gaudi_card import card
from test_segments import assert_a_split_is_fused_and_right

from qbackend.backends.hpu import HpuBackend
from qbackend.plugin import PortableOperations


@pytest.mark.parametrize("kind", ["Qwen2ForCausalLM", "Gemma3ForCausalLM"])
def test_a_split_runs_in_segments(kind, monkeypatch):
    card.reset()
    monkeypatch.setattr(HpuBackend, "operations", lambda *_: PortableOperations())
    assert_a_split_is_fused_and_right(kind, "hpu:0", "float32")
