"""Experts in host memory, with the most used cached on the simulated card."""

import habana_frameworks.torch  # noqa: F401 (installs the card, which must come before transformers)

# isort: split
import pytest
from gaudi_card import card
from test_expert_cache import (
    CACHES,
    SHARED_EXPERT,
    assert_it_acts_as_the_whole_model,
    assert_the_cache_does_not_show,
    load_with_slots,
    mixture,
)

from qbackend.backends.hpu import HpuBackend
from qbackend.core import expert_cache
from qbackend.plugin import Backend


@pytest.fixture(autouse=True)
def fresh_card():
    card.reset()


@pytest.mark.parametrize(("kind", "num_slots"), CACHES)
def test_the_cache_does_not_show(kind, num_slots):
    assert_the_cache_does_not_show(kind, num_slots, "hpu:0", "bfloat16")


def test_it_acts_as_the_whole_model(tmp_path, monkeypatch):
    monkeypatch.setattr(HpuBackend, "capture", Backend.capture)  # or the whole model is compiled again and again
    assert_it_acts_as_the_whole_model("hpu:0", "bfloat16", tmp_path)


FETCH = expert_cache.ExpertFetcher.fetch
ADMIT = expert_cache._admit


def keep_the_evicted_bytes(fetcher, cache, chosen):
    was_full = (cache.slot_of >= 0).any()
    before = cache.slots[-1].clone()
    FETCH(fetcher, cache, chosen)
    if was_full:
        cache.slots[-1].copy_(before)


def never_evict(cache, is_needed):
    if (cache.slot_of < 0).all():
        ADMIT(cache, is_needed)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause"),
    [
        (expert_cache.ExpertFetcher, "fetch", keep_the_evicted_bytes, "do not reach hpu:0 intact"),
        (expert_cache, "_admit", never_evict, "does not keep the most used"),
    ],
)
def test_the_load_check_finds_a_faulty_eviction(owner, name, fault, cause, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(RuntimeWarning, match=cause):
        load_with_slots(mixture(SHARED_EXPERT), "hpu:0", "bfloat16", num_slots=2)
