"""The fused step's linear layers on CUDA: adapters, FP8 inputs and batch invariance."""

from dataclasses import replace

import pytest
import torch
from helpers import needs_gpu, random_weight, relative_error
from offline_triton import compiling_for, interpret, posing_as

from qbackend.backends.cuda.kernel import FP8MatmulKernel, TritonKernel
from qbackend.backends.cuda.launch import Launch
from qbackend.checks.tolerances import tolerance
from qbackend.conformance.sample_sublayers import Parts
from qbackend.core.weights import round_inputs
from qbackend.plugin import DenseLinear, PackedLinear

pytest.importorskip("triton")

from qbackend.backends.cuda import fp8, operations

HOST = torch.device("cpu")
GPU = torch.device("cuda", 0)


def layer(parts, encoding, rows, columns, ranks=(), adapter_dtype=torch.float32, has_bias=False, is_ordered=False):
    bias = parts.normal(rows) if has_bias else None
    if encoding == "dense":
        plain = DenseLinear("layer", parts.normal(rows, columns) / columns**0.5, bias)
    else:
        weight = random_weight(encoding.removesuffix("-in-strips"), rows, columns)
        weight = replace(weight, scales=weight.scales * (18 / columns**0.5))
        kernel = FP8MatmulKernel() if encoding == "fp8-inputs" else TritonKernel()
        packed = dict(kernel.prepare(weight.to(parts.device)))
        if is_ordered:
            packed["order"] = torch.randperm(columns).to(parts.device)
        plain = PackedLinear("layer", kernel, packed, weight.spec, bias)
    return parts.adapted(plain, adapter_dtype, *ranks)


def reference(x, layers):
    """In float32, from the dequantized weights."""
    outputs = []
    for one in layers:
        if isinstance(one, DenseLinear):
            output = x.float() @ one.weight.float().T
        else:
            weight = replace(one.kernel.restore(one.packed, one.spec), order=one.order).decode()
            output = (round_inputs(x) if one.spec.fp8_inputs else x.float()) @ weight.T
        if one.bias is not None:
            output += one.bias
        for adapter in one.adapters:
            output += adapter.scale * (x.float() @ adapter.down.float().T) @ adapter.up.float().T
        outputs.append(output)
    return torch.cat(outputs, dim=1)


# Layers that share an input. The widths of each add up to an even number, so that they can be gated.
CASES = {
    "adapters": lambda p: [layer(p, "nf4", 200, 1152, [16]) for _ in range(2)],
    "adapters on some": lambda p: [
        layer(p, "int8", rows, 256, ranks, torch.bfloat16, has_bias=True)
        for rows, ranks in [(72, [8]), (24, []), (40, [8])]
    ],
    "adapter on a fused pair": lambda p: [layer(p, "dense", 192, 256, [64], torch.float16)],
    "unlike adapters": lambda p: [layer(p, "dense", 130, 1100, [1, 70]), layer(p, "nf4", 50, 1100, [3], torch.float16)],
    "adapter and an order": lambda p: [layer(p, "int4-zeros", 128, 256, [4], is_ordered=True)],
    "adapters and orders": lambda p: [layer(p, "int4-zeros", 64, 256, [16], is_ordered=True) for _ in range(2)],
    "fp8 inputs": lambda p: [layer(p, "fp8-inputs", rows, 1152, has_bias=rows < 100) for rows in (528, 48, 16)],
    "fp8 inputs and adapters": lambda p: [layer(p, "fp8-inputs", 192, 256, [16]) for _ in range(2)],
    "fp8 inputs of an odd width": lambda p: [layer(p, "fp8-inputs", 96, 208)],
    "fp8 inputs beside others": lambda p: [layer(p, name, 64, 256) for name in ("fp8-inputs-in-strips", "nf4")],
}


def require_reference(ops, parts, layers, row_counts, limit):
    for rows in row_counts:
        x = parts.normal(rows, layers[0].in_features)
        expected = reference(x, layers)
        add = parts.normal(*expected.shape)
        assert relative_error(ops.linear(x, layers, add), expected + add) < limit, rows
        gate, up = expected.chunk(2, dim=1)
        assert relative_error(ops.activated(x, layers, "silu", True), torch.nn.functional.silu(gate) * up) < limit, rows


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are launched."""
    names = []
    run = Launch.run
    monkeypatch.setattr(
        Launch, "run", lambda self, **options: names.append(self.kernel.__name__) or run(self, **options)
    )
    torch.manual_seed(0)
    return names


@pytest.mark.parametrize(
    ("name", "rows", "batch_invariant", "kernels"),
    [
        ("adapters", 1, False, ["shrink_rows", "skinny_matmul"]),
        ("adapters", 40, True, ["arrange_inputs", "warpgroup_matmul", "shrink_tiles", "expand_tiles", "activate"]),
        ("fp8 inputs and adapters", 1, False, ["shrink_rows", "quantize_inputs", "skinny_matmul"]),
        ("fp8 inputs", 65, False, ["quantize_inputs", "scale_outputs"]),
    ],
)
def test_layers_share_launches_that_compile(name, rows, batch_invariant, kernels, monkeypatch):
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda x, weight, *_, **__: torch.zeros(len(x), weight.shape[1]).bfloat16()
    )
    parts = Parts(HOST, torch.bfloat16)
    layers = CASES[name](parts)
    with compiling_for(90) as programs:
        ops = operations.CudaOperations(HOST, parts.dtype, batch_invariant)
        ops.activated(parts.normal(rows, layers[0].in_features), layers, "silu", True)
    assert [program.name for program in programs] == kernels
    assert all("griddepcontrol.wait" in program.asm["ptx"] for program in programs)


def test_ampere_rounds_inputs_without_the_fp8_dtype():
    parts = Parts(HOST, torch.float16)
    with compiling_for(80) as programs:
        ops = operations.CudaOperations(HOST, parts.dtype, batch_invariant=False)
        ops.linear(parts.normal(1, 128), [layer(parts, "fp8-inputs-in-strips", 32, 128, [8], torch.float16)])
    assert [program.name for program in programs] == ["shrink_rows", "quantize_inputs", "skinny_matmul"]


@posing_as(80, multiprocessors=4)
def interpret_layers():
    """In float32, where no matmul takes the kernels that are written in PTX."""
    torch.manual_seed(0)
    parts = Parts(HOST, torch.float32)
    ops = operations.CudaOperations(HOST, parts.dtype, batch_invariant=False)
    for name in ("unlike adapters", "adapters and orders", "fp8 inputs beside others"):
        require_reference(ops, parts, CASES[name](parts), [35], 1e-4)
    x = parts.normal(8, 1000) * torch.logspace(-6, 0, 1000)
    assert torch.equal(fp8.round_inputs(x, overlap=False), round_inputs(x))


def test_the_plain_kernels_are_right_when_interpreted():
    interpret("test_cuda_linear", "interpret_layers()")


def gpu_layers(name, parts):
    if name.startswith("fp8") and torch.cuda.get_device_capability(GPU) < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    return CASES[name](parts)


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_layers_give_the_reference(name, launched):
    parts = Parts(GPU, torch.bfloat16)
    ops = operations.CudaOperations(GPU, parts.dtype, batch_invariant=False)
    layers = gpu_layers(name, parts)
    limit = tolerance("kernel", parts.dtype)
    require_reference(ops, parts, layers, [1, 13, 40, 601], limit)
    assert ("expand_tiles" in launched) == ("adapter" in name)
    assert ("quantize_inputs" in launched) == ("fp8" in name)


@needs_gpu
@pytest.mark.parametrize("rows", [1, 40])
def test_a_recording_reads_adapters_in_place(rows, launched):
    parts = Parts(GPU, torch.float16)
    ops = operations.CudaOperations(GPU, parts.dtype, batch_invariant=False)
    layers = CASES["adapters"](parts)
    x = parts.normal(rows, layers[0].in_features)
    replay = ops.record(lambda: ops.linear(x, layers))
    layers[0].adapters[0].down.neg_()
    layers[1].adapters[0].up.mul_(2)
    assert relative_error(replay(), reference(x, layers)) < tolerance("kernel", parts.dtype)
    assert ("shrink_rows" in launched) == (rows == 1)


@needs_gpu
@pytest.mark.parametrize(
    ("encoding", "dtype", "rows", "columns", "ranks"),
    [
        ("nf4", torch.bfloat16, 7424, 1024, []),  # wide enough for four chains
        ("nf4", torch.float16, 200, 128, []),  # fewer k-tiles than chains
        ("int4-zeros", torch.bfloat16, 200, 1152, [16]),  # chains of unequal lengths
        ("int8", torch.float16, 1024, 2048, []),  # split, for both 17 and 57 tokens
        ("fp8-channel", torch.bfloat16, 200, 1152, []),
        ("fp8-inputs-in-strips", torch.bfloat16, 208, 1152, []),
        ("fp8-inputs", torch.bfloat16, 208, 1152, []),
        ("dense", torch.bfloat16, 200, 1152, [3]),
    ],
    ids=str,
)
def test_a_tokens_bits_are_the_same_among_any_number(encoding, dtype, rows, columns, ranks, launched):
    parts = Parts(GPU, dtype)
    ops = operations.CudaOperations(GPU, dtype, batch_invariant=True)
    layers = [layer(parts, encoding, rows, columns, ranks, has_bias=True) for _ in range(2)]
    x = parts.normal(2200, columns)
    add = parts.normal(len(x), 2 * rows)
    calls = [
        lambda tokens: ops.linear(x[tokens], layers, add[tokens]),
        lambda tokens: ops.activated(x[tokens], layers, "gelu_tanh", True),
    ]
    for call in calls:
        whole = call(slice(None))
        for tokens in (slice(5, 6), slice(2184, None), slice(100, 117), slice(7, 64)):
            assert torch.equal(call(tokens), whole[tokens]), tokens
    require_reference(ops, parts, layers, [2200], tolerance("kernel", dtype))
    assert ("warpgroup_matmul" in launched) == (torch.cuda.get_device_capability(GPU)[0] == 9)
