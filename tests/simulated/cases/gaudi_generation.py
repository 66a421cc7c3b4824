"""Generation on the simulated card: its graphs, and how many shapes it must compile."""

import habana_frameworks.torch  # noqa: F401 (installs the card, which must come before transformers)

# isort: split
import gc
import weakref

import pytest
import torch
import transformers
from gaudi_card import card
from gaudi_helpers import fresh_card, load, skip_compiling  # noqa: F401
from helpers import MODEL_ERROR, calls, logits, relative_error, tokens

import qbackend
from qbackend.generation import dispatch, session
from qbackend.nn import custom_op

COMPILES = True

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def generate(model, length, count, batch_size=1, **options):
    ids = tokens(batch_size, length).to(model.device)
    return model.generate(ids, max_new_tokens=count, eos_token_id=None, **options).cpu()


@pytest.mark.parametrize(
    ("kind", "quant", "path", "operation"),
    [
        ("qwen3moe", "nf4", "fused", "hpu.dequantize_nf4.default"),
        ("opt", "fp8", "static", "hpu.cast_from_fp8.default"),
    ],
)
def test_in_eager_mode_a_decode_step_is_one_compiled_graph(kind, quant, path, operation):
    model, on_cpu = (load(kind, quant, device, 1, dtype="float32", check=False) for device in ("hpu", "cpu"))
    assert torch.equal(generate(model, 9, 5, batch_size=2), generate(on_cpu, 9, 5, batch_size=2))
    assert calls(model)[path] == 1
    assert (card.graphs, card.replays) == (1, 4)
    assert operation in card.compiled_operations
    assert not card.eager_fallbacks


def test_a_graph_is_compiled_once_and_keeps_no_weight_alive():
    model = load("llama", "nf4", dtype="float32", num_hidden_layers=1)  # its check compiles a step for two sequences
    assert qbackend.report(model).to_dict()["fused_step"]["on"]
    generate(model, 9, 3, batch_size=2)
    assert card.graphs == 1
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.codes.untyped_storage().host)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(("kind", "path"), [("llama", "fused"), ("mixtral", "fused"), ("opt", "static")])
def test_in_lazy_mode_a_decode_step_is_one_hpu_graph(kind, path):
    card.lazy = True
    model = load(kind, "int8-gptq", dtype="float32")
    card.forget_calls()
    texts = [generate(model, length, 5) for length in (9, 13)]
    assert calls(model) == {"fused": 0, "static": 0, "stock": 0, "last_fallback": None} | {path: 2}
    assert (card.graphs, card.replays) == (1, 7)  # the first of eight steps is the capture
    card.lazy = False
    on_cpu = load(kind, "int8-gptq", "cpu")
    assert [text.tolist() for text in texts] == [generate(on_cpu, length, 5).tolist() for length in (9, 13)]


def test_in_lazy_mode_the_modules_run_and_a_users_hook_is_still_called():
    card.lazy = True
    model = load("llama", "fp8")
    outputs = []
    model.model.layers[0].mlp.register_forward_hook(lambda *arguments: outputs.append(arguments[-1]))
    with pytest.warns(qbackend.SlowPathWarning, match="mlp has forward hooks"):
        generate(model, 9, 2)
    assert len(outputs) == 2


@pytest.mark.parametrize(
    ("quant", "operation"), [("nf4", "hpu.dequantize_nf4.default"), ("int8-gptq", "aten.mm.default")]
)
def test_a_users_own_compile_takes_in_the_quantized_matmuls(quant, operation):
    mlp = load("llama", quant, dtype="float32", check=False).model.layers[0].mlp
    x = torch.randn(3, 128).to("hpu")
    assert relative_error(torch.compile(mlp, backend="hpu_backend", fullgraph=True)(x), mlp(x)) < 1e-5
    assert card.compiled_operations[operation] == 3
    assert not card.eager_fallbacks


def test_the_operator_that_training_needs_is_not_taken_for_the_bridges():
    layer = load("llama", "nf4", dtype="float32", check=False).model.layers[0].mlp.up_proj
    x = torch.randn(3, 128).to("hpu").requires_grad_()
    card.forget_calls()
    torch.compile(layer, backend="hpu_backend", fullgraph=True)(x).sum().backward()
    assert str(custom_op.operator._opoverload) in card.eager_fallbacks
    assert relative_error(x.grad, layer.quantized_weight().decode().sum(0).expand(3, -1)) < 1e-5
    assert (torch.float32, (192, 128)) not in card.uploads


OPTIONS = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.1, "min_new_tokens": 2},
}


@pytest.mark.parametrize("ids_device", ["hpu", "cpu"])
@pytest.mark.parametrize(("kind", "options"), [("llama", "sampled"), ("qwen3moe", "greedy"), ("opt", "sampled")])
def test_other_lengths_compile_nothing_new(kind, options, ids_device, monkeypatch):
    card.lazy = True
    model = load(kind, "fp8", check=False, num_hidden_layers=1)
    plan_generation = dispatch.plan_generation
    known = set()

    def plan_after_transformers(*arguments):
        """Before our loop, transformers itself looks at the mask, wherever that is."""
        if ids_device == "hpu":
            known.update(card.programs)
        return plan_generation(*arguments)

    def new_programs(length, count):
        mask = (torch.arange(length) >= torch.tensor([[0], [length // 3]])).long().to(ids_device)
        ids = tokens(2, length).to(ids_device)
        known.update(card.programs)
        model.generate(ids, attention_mask=mask, max_new_tokens=count, suppress_tokens=[2], **OPTIONS[options])
        return card.programs - known

    monkeypatch.setattr(dispatch, "plan_generation", plan_after_transformers)
    assert new_programs(20, 20)
    assert new_programs(60, 12)
    for length, count in ((3, 2), (17, 5), (31, 9), (33, 3), (50, 16), (64, 4)):
        assert new_programs(length, count) == set()
    assert card.graphs == 1
    assert calls(model)["stock"] == 0


def test_a_long_generation_compiles_once_each_time_its_length_doubles(monkeypatch):
    monkeypatch.setattr(session, "ROOM_AHEAD", 16)
    card.lazy = True
    model = load("llama", "fp8", dtype="float32", check=False, num_hidden_layers=1)
    seen = {}

    def note_compilations(ids, scores):
        seen.setdefault(card.compilations, ids.shape[1])  # the first length at which there were so many
        return scores

    text = generate(model, 100, 430, logits_processor=[note_compilations])
    assert [length for length in seen.values() if length > 102] == [129, 257, 513]
    card.lazy = False
    assert torch.equal(text, generate(load("llama", "fp8", "cpu", num_hidden_layers=1), 100, 430))


def test_a_prompt_of_several_chunks_has_the_shapes_of_one(monkeypatch):
    monkeypatch.setattr(session, "PREFILL_TOKENS", 64)
    model, on_cpu = (load("mistral", "nf4", device, dtype="float32", check=False) for device in ("hpu", "cpu"))
    ids = tokens(1, 150).expand(2, -1)  # as beams start
    assert relative_error(logits(model, ids), logits(on_cpu, ids)) < MODEL_ERROR[torch.float32]
    before = set(card.programs)
    kept = logits(model, tokens(2, 201), logits_to_keep=40)
    assert relative_error(kept, logits(on_cpu, tokens(2, 201))[:, -40:]) < MODEL_ERROR[torch.float32]
    new_products = {program for program in card.programs - before if "mm" in program[0]}
    assert len(new_products) <= 1  # the head, for another number of rows
    assert calls(model)["fused"] == 2


def test_processors_and_criteria_of_any_kind_get_ids_on_the_card(monkeypatch):
    skip_compiling(monkeypatch)
    devices = set()

    class StopAt(transformers.StoppingCriteria):
        def __call__(self, ids, scores):
            devices.add(ids.device.type)
            return torch.full((len(ids),), ids.shape[1] == 20, device=ids.device)

    def watch(ids, scores):
        devices.update((ids.device.type, scores.device.type))
        return scores

    def run(device):
        model = load("llama", "nf4", device, dtype="float32", check=False)
        options = {"logits_processor": [watch], "stopping_criteria": [StopAt()], "max_new_tokens": 30}
        penalties = {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "min_new_tokens": 5, "eos_token_id": 63}
        return model.generate(tokens(2, 7).to(device), **options, **penalties)

    text = run("hpu")
    assert (text.device.type, devices) == ("hpu", {"hpu"})
    assert torch.equal(text.cpu(), run("cpu"))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}], ids=["beams", "drafts"])
def test_other_searches_give_the_tokens_of_the_cpu(options):
    card.lazy = True
    model = load("llama", "fp8", dtype="float32", check=False)
    text = generate(model, 30, 12, **options)
    assert calls(model)["stock"] == 0
    card.lazy = False
    assert torch.equal(text, generate(load("llama", "fp8", "cpu"), 30, 12, **options))


def replayed(work):
    graph = torch.hpu.wrap_in_hpu_graph(type("Work", (torch.nn.Module,), {"forward": lambda _: work()})())
    graph()
    return graph


def test_a_simulated_hpu_graph_replays_fixed_tensors_and_fixed_python():
    card.lazy = True
    inputs = {"x": torch.ones(2, device="hpu"), "factor": 2}
    graph = replayed(lambda: inputs["x"] * inputs["factor"])
    inputs["x"].fill_(5)
    inputs.update(x=torch.zeros(2, device="hpu"), factor=3)
    assert graph().tolist() == [10, 10]


@pytest.mark.parametrize(
    "sync",
    [lambda x: x.sum().item(), torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: x.new_tensor([1, 2])],
)
def test_a_simulated_hpu_graph_cannot_wait_for_the_host(sync):
    card.lazy = True
    x = torch.ones(2, device="hpu")
    with pytest.raises(RuntimeError, match="needs the host"):
        replayed(lambda: sync(x))
