"""Loading beside other threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from helpers import logits, tiny_model, tokens
from torch import nn

import qbackend
from qbackend.utils import compat


def process_wide_state():
    return [
        nn.Module.register_parameter,
        nn.init.normal_,
        torch.linspace,
        torch.get_default_dtype(),
        transformers.PreTrainedModel.tie_weights,
        transformers.logging.get_verbosity(),
    ]


def during_each_build(monkeypatch, work):
    """Have `work` run in the middle of every construction of a Llama."""
    stock = transformers.LlamaForCausalLM.post_init

    def post_init(model):
        work()
        stock(model)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "post_init", post_init)


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    return tmp_path


def test_loads_in_several_threads_give_the_same_models_and_restore_the_process(folder, monkeypatch):
    expected = logits(qbackend.load(folder, "nf4", "cpu", dtype="bfloat16"), tokens())
    before = process_wide_state()
    during_each_build(monkeypatch, lambda: time.sleep(0.05))
    start = threading.Barrier(3)

    def load(_):
        start.wait()
        return qbackend.load(folder, "nf4", "cpu", dtype="bfloat16")

    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(load, range(3)))
    assert process_wide_state() == before
    assert all(torch.equal(logits(model, tokens()), expected) for model in models)


def test_another_threads_random_numbers_are_neither_rewound_nor_skipped(folder, monkeypatch):
    drawn = []
    during_each_build(monkeypatch, lambda: drawn.append(in_another_thread(lambda: torch.rand(4))))
    torch.manual_seed(1)
    qbackend.load(folder, "nf4", "cpu")
    drawn.append(torch.rand(4))
    torch.manual_seed(1)
    assert len(drawn) > 2
    assert all(torch.equal(numbers, torch.rand(4)) for numbers in drawn)


def test_another_thread_builds_real_layers(folder, monkeypatch):
    layers = []
    during_each_build(monkeypatch, lambda: layers.append(in_another_thread(lambda: nn.Linear(4, 4))))
    # transformers 4 itself empties every thread's parameters while it loads weights.
    (qbackend.load if compat.IS_V5 else qbackend.plan)(folder, "nf4", "cpu", dtype="float32")
    assert {layer.weight.device.type for layer in layers} == {"cpu"}
