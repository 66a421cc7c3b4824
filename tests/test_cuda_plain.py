"""The kernels in plain Triton, for older and AMD GPUs and for compact encodings: compiled, interpreted and imitated."""

import copy
import re
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from helpers import MODEL_ERROR, calls, dequantized_model, logits, needs_gpu, relative_error, tiny_model, tokens
from offline_triton import compiling_for, imitating, interpret, posing_as, spilled_bytes

import qbackend
from qbackend.backends.cuda import CudaBackend, cards
from qbackend.backends.cuda.kernel import FP8MatmulKernel, TritonKernel
from qbackend.checks.tolerances import tolerance
from qbackend.conformance.sample_sublayers import SUBLAYERS, Parts
from qbackend.conformance.samples import COMPACT_ENCODINGS, ENCODINGS, random_weight
from qbackend.generation.sublayers import sublayer_refusal
from qbackend.plugin import DenseLinear, PackedLinear

pytest.importorskip("triton")

from ragged_steps import check_attention, launched_kernels
from test_triton_offline import CudaParts, check_ragged_steps, sublayer_outputs

from qbackend.backends.cuda import matmul_launches, precompile
from qbackend.backends.cuda.operations import CudaOperations

HOST = torch.device("cpu")
GPU = torch.device("cuda", 0)
KERNEL = TritonKernel()
EVERY_ENCODING = {name: spec for name, spec in (ENCODINGS | COMPACT_ENCODINGS).items() if name != "fp8-inputs"}
# The targets that run only plain Triton, and the dtype in which each computes a bfloat16 model.
TARGETS = dict.fromkeys([70, 75], torch.float32) | dict.fromkeys(["gfx90a", "gfx942", "gfx1100"], torch.bfloat16)


def layer(parts, encoding, rows, columns, has_bias=False):
    """A layer, and its weight in float32. "dense" is in bfloat16, whatever the compute dtype."""
    bias = parts.normal(rows) if has_bias else None
    if encoding == "dense":
        weight = parts.normal(rows, columns).to(torch.bfloat16 if parts.dtype == torch.float32 else parts.dtype) / 8
        return DenseLinear("layer", weight, bias), weight.float()
    weight = random_weight(EVERY_ENCODING[encoding](rows, columns)).to(parts.device)
    return PackedLinear("layer", KERNEL, KERNEL.prepare(weight), weight.spec, bias), weight.decode()


def launches_of(work):
    return [launch.kernel.fn.__name__ for launch in precompile._run_deferred(work)[1]]


# What each GPU selects


@pytest.mark.parametrize(
    ("target", "triton", "best_dtype", "by_tokens"),
    [
        (70, (3, 3), torch.float16, {1: "gemv_matmul", 16: "gemv_matmul", 17: "dequantize_weight"}),
        (75, (3, 9), torch.float16, {1: "gemv_matmul", 16: "gemv_matmul", 17: "dequantize_weight"}),
        ("gfx1030", (3, 9), torch.float16, {1: "gemv_matmul", 17: "dequantize_weight"}),
        ("gfx942:sramecc+", (3, 9), torch.bfloat16, {8: "gemv_matmul", 9: "tiled_matmul", 33: "dequantize_weight"}),
        (90, (3, 5), torch.bfloat16, {8: "gemv_matmul", 32: "tiled_matmul", 33: "dequantize_weight"}),
        (86, (3, 6), torch.bfloat16, {16: "skinny_matmul", 256: "tiled_matmul"}),
    ],
)
def test_every_gpu_gets_the_triton_kernels_and_the_fused_step(target, triton, best_dtype, by_tokens, monkeypatch):
    monkeypatch.setattr(cards, "triton_version", lambda: triton)
    parts = Parts(HOST, best_dtype)
    linear, _ = layer(parts, "nf4", 32, 128)
    with posing_as(target):
        assert CudaBackend().dtypes(HOST)[0] == best_dtype
        assert KERNEL.refusal(linear.spec, HOST, best_dtype) is None
        ops = CudaBackend().operations(HOST, best_dtype, batch_invariant=False)
        assert ops.linear_refusal(linear) is None
        for count, kernel in by_tokens.items():
            assert launches_of(lambda: ops.linear(parts.normal(count, 128), [linear])) == [kernel]  # noqa: B023
        in_float32 = CudaBackend().operations(HOST, torch.float32, batch_invariant=False)
        assert (in_float32.linear_refusal(linear) is None) == (best_dtype == torch.float16)


@pytest.mark.parametrize(
    ("target", "triton", "reason"), [(61, (3, 9), "7.0"), (75, (3, 2), "3.3"), (75, (), "install")]
)
def test_a_gpu_that_triton_cannot_serve_is_told_why(target, triton, reason, monkeypatch):
    monkeypatch.setattr(cards, "triton_version", lambda: triton)
    with posing_as(target):
        assert reason in KERNEL.refusal(ENCODINGS["nf4"](32, 128), HOST, torch.float16)


def test_amd_is_not_taken_for_hopper():
    with posing_as("gfx942"):
        assert "NVIDIA" in FP8MatmulKernel().refusal(ENCODINGS["fp8-inputs"](32, 128), HOST, torch.bfloat16)


@pytest.mark.parametrize("target", [75, 90])
def test_weights_keep_their_form_unless_float32_scales_reach_a_faster_kernel(target):
    with posing_as(target):
        specs = {name: spec(32, 256) for name, spec in COMPACT_ENCODINGS.items()}
        refused = {name for name, spec in specs.items() if KERNEL.refusal(spec, HOST, torch.float16)}
    assert refused == ({"int4-bfloat16", "nf4-double"} if target == 90 else set())


@pytest.mark.parametrize("encoding", EVERY_ENCODING)
def test_the_layout_holds_a_weight_exactly_and_in_its_own_size(encoding):
    for shape in [(17, 201), (32, 512)]:
        weight = random_weight(EVERY_ENCODING[encoding](*shape))
        packed = KERNEL.prepare(weight)
        torch.testing.assert_close(KERNEL.restore(packed, weight.spec).tensors(), weight.tensors(), atol=0, rtol=0)
    if weight.spec.block[0] == 1:
        assert sum(tensor.nbytes for tensor in packed.values()) == sum(weight.spec.tensor_bytes().values())


@pytest.mark.parametrize(
    ("count", "batch_invariant", "kernels"),
    [
        (1, False, ["gemv_matmul", "skinny_matmul", "gemv_matmul"]),
        (40, False, ["tiled_matmul", "tiled_matmul", "arrange_inputs", "warpgroup_matmul", "tiled_matmul"]),
        (40, True, ["gemv_matmul", "arrange_inputs", "warpgroup_matmul", "gemv_matmul"]),
    ],
)
def test_compact_layers_run_beside_tuned_ones_on_hopper(count, batch_invariant, kernels):
    parts = Parts(HOST, torch.bfloat16)
    layers = [layer(parts, encoding, 32, 256)[0] for encoding in ("q4_k", "q4_k", "nf4", "q6_k")]
    with posing_as(90):
        ops = CudaOperations(HOST, parts.dtype, batch_invariant)
        assert not any(map(ops.linear_refusal, layers))
        assert launches_of(lambda: ops.linear(parts.normal(count, 256), layers)) == kernels


def test_an_integrated_gpu_counts_the_file_cache_as_free(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (7, 128))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 3)
    with posing_as(121) as properties:
        for properties.is_integrated, free in [(1, 102), (0, 9)]:
            assert CudaBackend().free_memory(GPU) == free


# Compiled


@pytest.mark.parametrize(
    ("target", "encoding", "count"),
    [(70, "int4-zeros", 1), (75, "nf4", 1), ("gfx90a", "q6_k", 1), ("gfx942", "dense", 3), ("gfx1100", "mxfp4", 1)],
)
def test_gemv_keeps_weights_in_registers(target, encoding, count):
    parts = Parts(HOST, TARGETS[target])
    layers = [layer(parts, encoding, 16, 1024)[0] for _ in range(2)]
    with compiling_for(target) as programs:
        CudaOperations(HOST, parts.dtype, False).activated(parts.normal(count, 1024), layers, "silu", gated=True)
    (program,) = programs
    assert program.name == "gemv_matmul" and "inline_asm" not in program.asm["ttgir"]
    assert spilled_bytes(program) == 0
    assert program.metadata.shared <= 1024  # enough for the last sums, and for no weights
    assert re.search(r"ld\.global\.v4\.b32|_load_(dwordx4|b128)", program.asm.get("ptx") or program.asm["amdgcn"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name"),
    [
        (70, "attention_head_256"),
        (75, "attention_odd_sizes"),
        (75, "attention_latent_odd_sizes"),
        (75, "mlp_adapters"),
        ("gfx90a", "attention_head_512"),
        ("gfx90a", "delta_net"),
        ("gfx942", "moe"),
        ("gfx1100", "attention_odd_sizes"),
    ],
)
def test_sublayers_compile_without_ptx_within_64_kb(target, name):
    parts = CudaParts(HOST, TARGETS[target])
    sublayer = SUBLAYERS[name](parts)
    with compiling_for(target) as programs:
        ops = CudaOperations(HOST, parts.dtype, batch_invariant=False)
        assert sublayer_refusal(ops, sublayer) is None
        sublayer_outputs(ops, sublayer, parts, [40, 1])
    assert programs
    for program in programs:
        assert program.metadata.shared <= 64 * 1024 and "inline_asm" not in program.asm["ttgir"], program.name


def test_heads_that_cannot_fit_are_left_to_the_portable_operations():
    parts = CudaParts(HOST, torch.float32)
    with posing_as(75):
        ops = CudaOperations(HOST, parts.dtype, batch_invariant=False)
        assert "shared memory" in sublayer_refusal(ops, SUBLAYERS["attention_head_512"](parts))


def test_an_a100_spills_no_registers():
    parts = Parts(HOST, torch.bfloat16)
    with compiling_for(80) as programs:
        CudaOperations(HOST, parts.dtype, False).linear(parts.normal(256, 1024), [layer(parts, "nf4", 64, 1024)[0]])
    assert programs[0].name == "tiled_matmul" and spilled_bytes(programs[0]) == 0


def test_blackwell_keeps_float32_off_its_tensor_cores():
    parts = Parts(HOST, torch.float32)
    with compiling_for(100) as programs:
        CudaOperations(HOST, parts.dtype, False).linear(parts.normal(40, 128), [layer(parts, "int8", 64, 128)[0]])
    assert programs[0].name == "tiled_matmul" and "tf32" not in programs[0].asm["ptx"]


def test_hopper_imitates_a_lesser_gpu_with_its_code_and_its_limit(monkeypatch):
    parts = Parts(HOST, torch.float16)
    layers = [layer(parts, "int8", 64, 128)[0]]
    with compiling_for(90, imitation="sm_86") as programs:
        ops = CudaOperations(HOST, parts.dtype, batch_invariant=False)
        ops.linear(parts.normal(40, 128), layers)
        ptx = programs[0].asm["ptx"]
        assert ".target sm_90" in ptx and "mma.sync" in ptx and "wgmma" not in ptx
        monkeypatch.setitem(cards.SHARED_MEMORY, 86, 4)
        with pytest.raises(RuntimeError, match="more than sm_86 has"):
            ops.linear(parts.normal(40, 128), layers)


@pytest.mark.parametrize(("imitation", "message"), [("T4", "must be one of sm_70"), ("sm_89", "cannot imitate")])
def test_an_impossible_imitation_is_refused(imitation, message):
    with posing_as(80, imitation=imitation), pytest.raises(qbackend.OptionError, match=message):
        CudaBackend().acquire(GPU)


# Values, in the interpreter or on a GPU


def check_encoding(parts, encoding, counts, limit):
    """Two layers of odd heights, whose k-tiles do not fill the last iteration. Returns the kernels that ran."""
    pairs = [layer(parts, encoding, rows, 640, has_bias=True) for rows in (17, 3)]
    layers = [linear for linear, _ in pairs]
    ops = CudaOperations(parts.device, parts.dtype, batch_invariant=False)
    with launched_kernels() as names:
        for count in counts:
            x = parts.normal(count, 640)
            add = parts.normal(count, 20)
            expected = torch.cat([x.float() @ weight.T + linear.bias for linear, weight in pairs], dim=1) + add
            assert relative_error(ops.linear(x, layers, add), expected) < limit, (encoding, count)
    if encoding != "dense":
        linear, weight = pairs[0]
        indices = torch.tensor([16, 0, 16, 5], device=parts.device)
        rows = KERNEL.look_up(indices, linear.packed, linear.spec, parts.dtype)
        assert torch.equal(rows, weight[indices].to(parts.dtype)), encoding
    return names


def check_gate_and_invariance(parts, encoding, limit):
    linear, weight = layer(parts, encoding, 32, 192)
    ops = CudaOperations(parts.device, parts.dtype, batch_invariant=True)
    x = parts.normal(18, 192)
    whole = ops.activated(x, [linear], "silu", gated=True)
    gate, up = (x.float() @ weight.T).chunk(2, dim=1)
    assert relative_error(whole, F.silu(gate) * up) < limit, encoding
    assert torch.equal(ops.activated(x[5:6], [linear], "silu", gated=True), whole[5:6]), encoding


def check_experts(parts, encoding, counts, limit):
    """Returns the kernels that ran."""
    layers, weights = zip(*(layer(parts, encoding, 17, 128) for _ in range(3)), strict=True)
    stacked = {name: torch.stack([linear.packed[name] for linear in layers]) for name in layers[0].packed}
    with launched_kernels() as names:
        for count in counts:
            groups = torch.tensor([2, 0, 2], device=parts.device).repeat(count)[:count]
            x = parts.normal(count, 128)
            expected = (torch.stack(weights)[groups] @ x.float()[:, :, None])[:, :, 0]
            actual = KERNEL.multiply_groups(x, stacked, layers[0].spec, groups)
            assert relative_error(actual, expected) < limit, (encoding, count)
    return names


def interpret_on_a_t4():
    torch.manual_seed(0)
    parts = Parts(HOST, torch.float32)
    matmul_launches.WIDENED_WEIGHTS = 640 * 7
    with posing_as(75, multiprocessors=4):
        for encoding in [*EVERY_ENCODING, "dense"]:
            assert check_encoding(parts, encoding, [1], 1e-5) == {"gemv_matmul"}
        assert check_encoding(parts, "dense", [17], 1e-5) == set()
        assert check_encoding(Parts(HOST, torch.float16), "dense", [3], 2e-3) == {"gemv_matmul"}
        check_gate_and_invariance(parts, "q5_k", 1e-5)
        assert check_experts(parts, "q5_k", [2, 7], 1e-5) == {"gemv_matmul", "group_by_expert"}
        check_attention(Parts(HOST, torch.float16), [100], [3], is_fp8=True)
    with posing_as("gfx90a", multiprocessors=4):
        for encoding in ("q5_k", "q6_k", "nvfp4-divided", "nf4-double"):
            assert check_encoding(parts, encoding, [9], 1e-5) == {"tiled_matmul"}
            assert "tiled_matmul" in check_experts(parts, encoding, [20], 1e-5)


@pytest.mark.slow
def test_the_kernels_are_right_when_interpreted():
    interpret("test_cuda_plain", "interpret_on_a_t4()")


IMITATED = {
    None: torch.bfloat16,
    "plain": torch.bfloat16,
    "sm_75": torch.float32,
    "sm_80": torch.bfloat16,
    "sm_89": torch.float16,
}


@pytest.fixture(params=IMITATED)
def imitated(request):
    """The parts for a GPU that imitates a lesser one."""
    if request.param not in (None, "plain") and cards.card(GPU).capability < int(request.param[3:]):
        pytest.skip("needs a later GPU")
    with imitating(request.param):
        yield Parts(GPU, IMITATED[request.param])


@needs_gpu
@pytest.mark.parametrize("encoding", ["nf4", "int4-zeros", "fp8-channel", "q4_k", "q6_k", "q8_0", "nvfp4", "dense"])
def test_matmuls_are_right_on_an_imitated_gpu(imitated, encoding):
    limit = tolerance("kernel", imitated.dtype)
    names = check_encoding(imitated, encoding, [1, 7, 30, 300], limit)
    is_tuned = not cards.card(GPU).is_plain and encoding not in COMPACT_ENCODINGS
    assert ("skinny_matmul" if is_tuned else "gemv_matmul") in names
    if encoding in ("nf4", "q4_k"):
        check_gate_and_invariance(imitated, encoding, 2 * limit)
        check_experts(imitated, encoding, [2, 7, 200], limit)


@needs_gpu
def test_attention_is_right_on_an_imitated_gpu(imitated):
    check_ragged_steps(imitated)


@needs_gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_bfloat16_model_runs_fused_on_an_imitated_gpu(imitated, kind):
    dense = tiny_model(kind).bfloat16()
    model = qbackend.load(copy.deepcopy(dense), "nf4", GPU)
    facts = qbackend.report(model).to_dict()
    assert facts["fused_step"]["on"] and {one["kernel"] for one in facts["layers"].values()} == {"cuda-triton"}
    assert model.dtype == (torch.bfloat16 if cards.card(GPU).has_tensor_cores else torch.float32)
    expected = logits(dequantized_model(dense, model), tokens())
    assert relative_error(logits(model, tokens()), expected) < MODEL_ERROR[model.dtype]
    model.generate(tokens().to(GPU), max_new_tokens=4, do_sample=False)
    assert calls(model)["fused"] and not calls(model)["stock"]
