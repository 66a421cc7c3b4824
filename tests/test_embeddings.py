"""Embeddings that a checkpoint holds quantized, and the output heads that are tied to them."""

import copy
import pickle

import pytest
import torch
from helpers import logits, tiny_model, tokens
from torch import nn

import qbackend
from qbackend.backends.portable import PortableKernel
from qbackend.checkpoints.source import ModuleSource, OpenedModel
from qbackend.conformance.samples import COMPACT_ENCODINGS, random_weight
from qbackend.core.registry import registry
from qbackend.nn.embedding import QuantizedEmbedding
from qbackend.nn.tree import linear_layers
from qbackend.plugin import Kernel
from qbackend.utils import compat

pytestmark = pytest.mark.filterwarnings("ignore::qbackend.SlowPathWarning")


class PackedSource(ModuleSource):
    """A tiny model whose embedding and blocks come quantized. `dense` has the same values."""

    def __init__(self, kind, is_tied, encoding="q8_0", **changes):
        model = tiny_model(kind, tie_word_embeddings=is_tied, num_hidden_layers=1, **changes)
        modules = {"model.embed_tokens": model.model.embed_tokens, **linear_layers(model)}
        del modules["lm_head"]
        self.weights = {
            name: random_weight(COMPACT_ENCODINGS[encoding](*each.weight.shape)) for name, each in modules.items()
        }
        for name, weight in self.weights.items():
            modules[name].weight.data = weight.decode()
        self.dense = copy.deepcopy(model)
        super().__init__(model)

    @property
    def quantized_specs(self):
        return {name: weight.spec for name, weight in self.weights.items()}

    def open(self, dtype, layers):
        return OpenedModel(self.module, {name: lambda weight=weight: weight for name, weight in self.weights.items()})


def load(source, device="cpu"):
    return qbackend.load(source, device=device, dtype="float32")


def assert_computes_as(model, dense):
    torch.testing.assert_close(logits(model, tokens()), logits(dense, tokens()), rtol=0, atol=1e-4)


def shares_its_copy(model):
    embedding = model.get_input_embeddings()
    return embedding.table is model.lm_head and set(embedding.buffers()) == set(model.lm_head.buffers())


@pytest.mark.parametrize(("kind", "is_tied"), [("llama", True), ("llama", False), ("gemma2", True)])
def test_a_quantized_embedding_runs_in_the_modules_and_in_the_fused_step(kind, is_tied):
    source = PackedSource(kind, is_tied)
    model = load(source)
    assert isinstance(model.get_input_embeddings(), QuantizedEmbedding)
    assert torch.equal(model.get_input_embeddings()(tokens()), source.dense.get_input_embeddings()(tokens()))
    assert_computes_as(model, source.dense)
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == source.dense.num_parameters(**options)
    options = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(tokens(1), **options), source.dense.generate(tokens(1), **options))
    calls = qbackend.report(model).to_dict()["calls"]
    if kind == "llama" or compat.IS_V5:  # Gemma has no fused step in transformers 4
        assert calls["fused"] and not calls["stock"]


def test_a_tied_head_shares_one_copy_through_moves_copies_and_state_dicts(device, monkeypatch):
    monkeypatch.setattr(registry(), "kernels", {"portable": PortableKernel()})
    source = PackedSource("llama", is_tied=True, encoding="q6_k")
    model = load(source)
    assert shares_its_copy(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.to(device)):
        assert shares_its_copy(other)
        assert_computes_as(other, source.dense)
    second = PackedSource("llama", is_tied=True, encoding="q6_k")
    model.load_state_dict(load(second).state_dict())
    assert_computes_as(model, second.dense)
    assert shares_its_copy(model.bfloat16())
    assert model.get_input_embeddings()(tokens().to(device)).dtype == torch.bfloat16


class NoLookUp(PortableKernel):
    name = "first"
    priority = 100
    look_up = Kernel.look_up


class ShiftedLookUp(NoLookUp):
    def look_up(self, indices, packed, spec, dtype):
        return PortableKernel.look_up(self, indices.clamp(max=spec.rows - 2), packed, spec, dtype)


@pytest.mark.parametrize("kernel", [NoLookUp, ShiftedLookUp])
def test_the_embedding_keeps_a_copy_if_the_heads_kernel_cannot_look_rows_up(kernel, monkeypatch, recwarn):
    monkeypatch.setattr(registry(), "kernels", {"first": kernel(), "portable": PortableKernel()})
    source = PackedSource("llama", is_tied=True)
    model = load(source)
    assert model.lm_head.choice.kernel.name == "first"
    assert model.get_input_embeddings().table.choice.kernel.name == "portable"
    assert any("rows differ" in str(warning.message) for warning in recwarn) == (kernel is ShiftedLookUp)
    assert torch.equal(model.get_input_embeddings()(torch.arange(203)), source.dense.model.embed_tokens.weight)


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_plan_counts_a_packed_embedding_once_and_as_no_matmul(is_tied):
    source = PackedSource("llama", is_tied, vocab_size=8192)
    (usage,) = qbackend.plan(source, device="cpu", dtype="float32").to_dict()["devices"].values()
    held = qbackend.report(qbackend.load(source, device="cpu", dtype="float32", check=False)).to_dict()["bytes"]
    assert usage["weights"] == pytest.approx(held, rel=0.01)
    assert usage["workspace"] < 2048 * 8192


def test_ids_out_of_range_and_writes_are_refused():
    model = load(PackedSource("llama", is_tied=True))
    embedding = model.get_input_embeddings()
    assert embedding(tokens()[:, :0]).shape == (2, 0, 128)
    for token in (-1, 203):
        with pytest.raises(IndexError):
            embedding(torch.tensor([token]))
    with pytest.raises(qbackend.QBackendError, match="quantized"):
        embedding.weight = nn.Parameter(torch.zeros(203, 128))
    with pytest.raises(qbackend.OptionError, match="cannot be resized"):
        model.resize_token_embeddings(210)


@pytest.mark.parametrize("is_tied", [True, False])
def test_saving_holds_the_embedding_exactly(is_tied, tmp_path):
    source = PackedSource("llama", is_tied)
    load(source).save_pretrained(tmp_path)
    reloaded = load(tmp_path)
    assert torch.equal(reloaded.get_input_embeddings().weight, source.dense.model.embed_tokens.weight)
    assert_computes_as(reloaded, source.dense)


def test_weights_with_offsets_have_no_standard_format(tmp_path):
    with pytest.raises(qbackend.CheckpointError, match=r"No standard format .* offsets"):
        load(PackedSource("llama", is_tied=True, encoding="q4_1")).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"target_modules": ["embed_tokens", "lm_head"]}, {"modules_to_save": ["embed_tokens"]}]
)
def test_peft_adapts_or_trains_a_quantized_embedding(options):
    peft = pytest.importorskip("peft")
    source = PackedSource("gemma2", is_tied=False)
    adapted = []
    for model in (load(source), source.dense):
        torch.manual_seed(0)
        config = peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False, **options})
        adapted.append(peft.get_peft_model(model, config).eval())
    assert_computes_as(*adapted)
    ours, theirs = ([name for name, each in model.named_parameters() if each.requires_grad] for model in adapted)
    assert ours == theirs
