"""The fused step on the simulated card, for every encoding of weights and every kind of sublayer."""

import habana_frameworks.torch  # noqa: F401 (installs the card, which must come before transformers)

# isort: split
import itertools
from pathlib import Path

import pytest
import torch
from gaudi_card import card
from gaudi_helpers import fresh_card, load  # noqa: F401
from helpers import ENCODINGS, MODEL_ERROR, calls, relative_error, tokens
from test_continuous_batching import alone, batching, load_llama, prompts, together
from test_embeddings import PackedSource
from test_families import assert_generates_alike, fused_and_stock, padded_prompts

import qbackend
from qbackend.checks.kernels import KernelChecker
from qbackend.conformance.samples import COMPACT_ENCODINGS, random_weight
from qbackend.generation.batching.paged_step import PagedStep
from qbackend.nn.stack import QuantizedStack
from qbackend.nn.tree import quantized_layers

COMPILES = True
TESTS = Path(__file__).parents[2]
SCORED = {"max_new_tokens": 4, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_is_fused_like(model, reference, ids):
    results = [one.generate(ids.to(one.device), do_sample=False, **SCORED) for one in (model, reference)]
    assert relative_error(*(torch.stack(result.logits) for result in results)) < 5 * MODEL_ERROR[torch.float32]
    assert calls(model) == {"fused": 1, "static": 0, "stock": 0, "last_fallback": None}
    assert card.replays > 0


def assert_nothing_is_widened(model):
    for layer in quantized_layers(model).values():
        count = layer.shape[0] if isinstance(layer, QuantizedStack) else 1
        held = sum(tensor.nbytes for name, tensor in layer.packed.items() if name != "order")
        assert held == count * sum(layer.stored_spec.tensor_bytes().values())


def mixed_source(monkeypatch, names):
    """Each layer of a block, and its embedding, in the next of these encodings."""
    specs = itertools.cycle(COMPACT_ENCODINGS[name] for name in names)
    monkeypatch.setitem(COMPACT_ENCODINGS, "mixed", lambda *shape: next(specs)(*shape))
    return PackedSource("llama", is_tied=True, encoding="mixed")


@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
@pytest.mark.parametrize("half", [0, 1])
def test_every_compact_encoding_is_in_one_graph_at_its_stored_size(half, lazy, monkeypatch):
    card.generation = "GAUDI2"
    card.lazy = lazy
    names = list(COMPACT_ENCODINGS)[half::2]
    source = mixed_source(monkeypatch, names)
    model = qbackend.load(source, device="hpu", dtype="float32", check=False)
    assert len({layer.stored_spec.label for layer in quantized_layers(model).values()}) > 2
    assert len(names) <= len(source.weights)
    assert_nothing_is_widened(model)
    assert_is_fused_like(model, source.dense, tokens(2, 9))
    assert card.graphs == 1
    assert not card.eager_fallbacks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("encoding", ENCODINGS | COMPACT_ENCODINGS)
def test_experts_of_every_encoding_pass_the_check_in_one_grouped_matmul(encoding, dtype):
    """In float16 the portable kernel runs them all."""
    card.generation = "GAUDI2"
    weights = [random_weight((ENCODINGS | COMPACT_ENCODINGS)[encoding](24, 256)) for _ in range(3)]
    stack = QuantizedStack("experts", weights, torch.device("hpu", 0), dtype, KernelChecker())
    assert stack.as_kernel_stack() is not None
    assert stack.spec == weights[0].spec
    assert dtype == torch.bfloat16 or stack.choice.kernel.name == "portable"


@pytest.mark.parametrize(
    "path", ["checkpoints/mxfp4-gptoss-moe", "checkpoints/ct-nvfp4-qwen3moe", "gguf_files/mixed.gguf"]
)
def test_files_with_compact_encodings_pass_their_check(path):
    reference = qbackend.load(TESTS / path, device="cpu", dtype="float32", check=False)
    card.lazy = True
    model = qbackend.load(TESTS / path, device="hpu", dtype="float32")
    assert_nothing_is_widened(model)
    assert_is_fused_like(model, reference, tokens(1, 9) % 100)


@pytest.mark.parametrize(
    "case",
    [
        "Gemma3ForCausalLM-unusual",
        "Qwen3_5ForCausalLM-usual",
        "DeepseekV3ForCausalLM-groups",
        "Lfm2ForCausalLM-convolutions",
    ],
)
def test_each_kind_of_sublayer_is_captured(case):
    card.lazy = True
    model, stock = fused_and_stock(case, "hpu", options={"check": False})
    ids, mask = padded_prompts()
    assert_generates_alike(model, stock, ids, 4, attention_mask=mask)
    assert (card.graphs, card.replays) == (1, 2)


def test_continuous_batching_runs_in_a_few_shapes(monkeypatch):
    # The simulation has no pinned memory.
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr("transformers.generation.continuous_batching.input_outputs.get_available_devices", set)
    card.lazy = True
    model, stock = load_llama("hpu", check=False)
    sizes = set()
    pack = PagedStep._pack
    monkeypatch.setattr(PagedStep, "_pack", lambda *arguments: sizes.add(arguments[-1]) or pack(*arguments))
    requests = prompts()[:5]
    assert together(model, requests, batching()) == alone(stock, requests)
    assert sizes
    assert all(number.bit_count() == 1 for size in sizes for number in size)


def test_an_fp8_cache_is_refused():
    with pytest.raises(qbackend.OptionError, match="the hpu backend has no FP8 KV cache"):
        load("llama", "nf4", kv_cache="fp8", check=False)
