"""Mixtures of experts: the grouped product, and the stacks that it reads."""

import copy
import pickle

import pytest
import torch
from helpers import ENCODINGS, MODEL_ERROR, ROUTED, dequantized_model, logits, relative_error, tiny_model, tokens

import qbackend
from qbackend.backends.cpu.kernel import VectorKernel
from qbackend.backends.cpu.operations import CpuOperations
from qbackend.conformance.groups import CAPACITIES, Experts
from qbackend.conformance.subject import Subject
from qbackend.core.registry import registry
from qbackend.nn.experts import expert_stacks
from qbackend.nn.tree import quantized_layers
from qbackend.utils import compat

pytestmark = pytest.mark.skipif(not compat.IS_V5, reason="earlier releases do not fuse experts")
SAME = MODEL_ERROR[torch.float32]


def modules(model, ids):
    return logits(model, ids, output_hidden_states=True)


def test_the_shape_at_which_a_known_kernel_overwrites_the_next_group(device):
    kernel = registry().kernels["cuda-triton" if device.type == "cuda" else "cpu-vector"]
    shape, count = ((1536, 2048), 64) if device.type == "cuda" else ((192, 256), 64)
    experts = Experts(Subject(kernel, device, ENCODINGS["fp8-block"], torch.bfloat16), shape, count)
    for size in CAPACITIES:  # the report has 16 rows in each group
        experts.verify(*experts.inputs([size] * count))


@pytest.mark.parametrize("normalizes", [False, True])
def test_the_fused_step_the_stacks_and_the_stock_model_agree(normalizes):
    dense = tiny_model("qwen3moe", norm_topk_prob=normalizes, num_experts_per_tok=3, mlp_only_layers=[0])
    model, ids = qbackend.load(copy.deepcopy(dense), "nf4", "cpu"), tokens(3, 150)
    expected, facts = logits(dequantized_model(dense, model), ids), qbackend.report(model).to_dict()
    assert facts["fused_step"]["on"] and not facts["notes"]
    assert relative_error(logits(model, ids), expected) < SAME
    grouped, calls = modules(model, ids), []
    assert relative_error(grouped, expected) < SAME
    model.model.layers[1].mlp.experts.up_stack.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(logits(model, ids), grouped)
    assert calls == [1]


@pytest.mark.parametrize("kind", ROUTED)
def test_generated_logits_are_those_of_the_stock_model(kind, device):
    dense = tiny_model(kind).half()
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    model = qbackend.load(copy.deepcopy(dense), "nf4", device, dtype=dtype)
    assert qbackend.report(model).to_dict()["fused_step"]["on"]
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    for sequences, count in ((1, 5), (20, 60)):
        result = model.generate(tokens(sequences, count).to(device), **options)
        expected = logits(dequantized_model(dense, model), result.sequences[:, :-1])[:, -12:]
        errors = (torch.stack(result.logits, dim=1).cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
        # In 16 bits a router tips now and then, and that token is another's.
        assert errors.quantile(0.8 if dtype == torch.float16 else 1.0) < MODEL_ERROR[dtype]


@pytest.mark.parametrize("kind", ROUTED)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_router_that_rounding_tips_is_no_fault(kind, device):
    """Its rows nearly tie, so the device and the reference choose different experts."""
    dense = tiny_model(kind, initializer_range=0.2)
    for block in dense.model.layers:
        router = block.mlp.gate.weight.data
        router.copy_(router[0] + 0.003 * router)
    model = qbackend.load(dense, "nf4", device, dtype="bfloat16", check="full")
    assert qbackend.report(model).to_dict()["fused_step"]["on"]


def test_a_grouped_product_that_takes_the_wrong_weight_gives_way(monkeypatch):
    right = VectorKernel.multiply_groups
    monkeypatch.setattr(VectorKernel, "multiply_groups", lambda *given: right(*given[:4], given[4].clamp(max=2)))
    with pytest.warns(RuntimeWarning, match="grouped matmul.*one by one"):
        model = qbackend.load(tiny_model("mixtral"), "nf4", "cpu")
    assert "one after another" in qbackend.report(model).to_dict()["notes"][0]
    assert (
        relative_error(logits(model, tokens()), logits(dequantized_model(tiny_model("mixtral"), model), tokens()))
        < SAME
    )


def test_a_fused_router_that_chooses_wrongly_is_turned_off(monkeypatch):
    right = CpuOperations.route

    def route(self, scores, routed):
        chosen, weights = right(self, scores, routed)
        return chosen.roll(1, 0), weights

    monkeypatch.setattr(CpuOperations, "route", route)
    with pytest.warns(RuntimeWarning, match="fused router"):
        qbackend.load(tiny_model("qwen3moe"), "nf4", "cpu")


def test_stacks_follow_copies_moves_and_new_weights_and_hold_nothing_twice(device):
    model, other = (qbackend.load(tiny_model("qwen3moe", initializer_range=x), "fp8", device) for x in (0.08, 0.1))
    held = qbackend.report(model).to_dict()["bytes"]
    assert len(pickle.dumps(model)) < 1.5 * held
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).cpu().to(device)):
        assert torch.equal(logits(twin, tokens()), logits(model, tokens()))
        assert all(expert_stacks(block.mlp.experts) for block in twin.model.layers)
    model.load_state_dict(other.state_dict())
    for run in (logits, modules):
        assert torch.equal(run(model, tokens()), run(other, tokens()))
    parts = [x.untyped_storage() for layer in quantized_layers(model).values() for x in layer.packed.values()]
    assert sum({x.data_ptr(): x.nbytes() for x in parts}.values()) < held


def test_gradients_and_router_logits_come_as_from_the_stock_model():
    model = qbackend.load(tiny_model("mixtral"), "nf4", "cpu")
    found = []
    for one in (model, dequantized_model(tiny_model("mixtral"), model)):
        x = one.get_input_embeddings()(tokens()).requires_grad_()
        one(inputs_embeds=x).logits.square().sum().backward()
        found.append((x.grad, torch.stack(one(tokens(), output_router_logits=True).router_logits)))
    assert all(relative_error(*pair) < 1e-4 for pair in zip(*found, strict=True))
