"""With no GPU: every CUDA program compiles for Ampere and Hopper, and the plain ones give right answers interpreted."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from helpers import ENCODINGS, random_weight, tiny_model, tokens
from offline_triton import compiling_for
from torch.utils._pytree import tree_leaves

import qbackend
from qbackend.backends.cpu.kernel import VectorKernel
from qbackend.backends.cuda import layout
from qbackend.backends.cuda.kernel import TritonKernel
from qbackend.backends.cuda.launch import Card
from qbackend.backends.cuda.operands import operand
from qbackend.generation import coverage
from qbackend.generation.fused_step import FusedStep

pytest.importorskip("triton")

from qbackend.backends.cuda import matmul, operations, precompile

CAPABILITIES = [80, 90]


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(
    ("encoding", "dtype", "columns"),
    [
        ("nf4", torch.bfloat16, 1024),
        ("int8", torch.bfloat16, 1024),
        ("fp8-channel", torch.bfloat16, 1024),
        ("int4-zeros", torch.float16, 1152),
        ("nf4", torch.float16, 201),
        ("fp8-block", torch.float32, 256),
    ],
    ids=str,
)
def test_matmuls_compile(encoding, dtype, columns, capability):
    weight = random_weight(encoding, 48, columns)
    layer = operand(layout.pack(weight), weight.spec, torch.zeros(48, dtype=dtype))
    with compiling_for(capability) as programs:
        for rows in (1, 200, matmul.MAX_WARPGROUP_TOKENS + 1):
            matmul.multiply(torch.zeros(rows, columns, dtype=dtype), [layer])
    assert all(program.asm["cubin"] and f".target sm_{capability}" in program.asm["ptx"] for program in programs)
    for program in programs:
        if program.name == "tiled_matmul" and "wgmma" in program.asm["ptx"]:
            # A matmul still running at the end of an iteration reads registers that the next one overwrites.
            loop = program.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
            assert "pendings = 0" in loop.rpartition("warp_group_dot ")[2]
        if program.name == "warpgroup_matmul":
            assert program.metadata.shared >= 2**16
    if dtype != torch.float32:
        assert "mma" in programs[0].asm["ptx"]
    suits_skinny = dtype != torch.float32 and columns % 64 == 0
    assert ("skinny_matmul" in {program.name for program in programs}) == suits_skinny


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(
    ("kind", "extra_kernels"), [("qwen3moe", {"route", "group_by_expert", "weighted_sum"}), ("gptneo", {"activate"})]
)
def test_the_fused_step_compiles(kind, extra_kernels, capability, monkeypatch):
    monkeypatch.setattr(VectorKernel, "prepare", lambda _, weight: layout.pack(weight))
    model = qbackend.load(tiny_model(kind), "nf4", "cpu", dtype="bfloat16", check=False)
    with compiling_for(capability) as programs:
        step = FusedStep(coverage.describe(model), operations.CudaOperations(model.device, model.dtype, False))
        for count in (1, 100):
            rows, span = step.rows(tokens(1, count), None, None, 0)
            step.logits(step.hidden(rows, [step.new_cache(1, count)] * 2, step.rotary(span)))
    names = {program.name for program in programs}
    assert names >= {"norm", "skinny_matmul", "rope_and_cache", "attend", *extra_kernels}
    assert any("griddepcontrol" in program.asm["ptx"] for program in programs) == (capability >= 90)


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_cached_launch_gets_each_calls_own_tensors_and_keeps_none(rows, capability, monkeypatch):
    launched = []
    monkeypatch.setattr(precompile, "_cached_launches", {})
    monkeypatch.setattr(precompile, "_compile", lambda _: lambda *given: launched.append(given))

    def outline(launches, named):
        """Each tensor as its place among those named, or among the others in order of use."""
        places = {tensor.data_ptr(): index for index, tensor in enumerate(named)}
        leaves = tree_leaves(launches)
        return [
            (places.setdefault(x.data_ptr(), 100 + len(places)), x.nbytes) if torch.is_tensor(x) else x for x in leaves
        ]

    def compare():
        weight = random_weight("int4-zeros", 48, 2048)
        x = torch.zeros(rows, 2048, dtype=torch.bfloat16)
        layer = operand(layout.pack(weight), weight.spec, torch.zeros(48, dtype=x.dtype))
        actual = matmul.multiply_cached(x, layer)
        expected, plain = precompile._run_deferred(lambda: matmul.multiply(x, [layer]))
        wanted = []
        for launch in plain:
            constant_names = launch.kernel.arg_names[len(launch.arguments) :]
            wanted.append((*launch.arguments, *map(launch.constants.get, constant_names)))
        inputs = [*layer.weight_tensors, layer.bias]
        assert outline(launched, [x, actual, *inputs]) == outline(wanted, [x, expected, *inputs])
        assert actual.shape == (rows, 48) and len(launched) >= 1
        launched.clear()
        return weakref.ref(layer.codes)

    gc.disable()
    try:
        with compiling_for(capability):
            assert [compare()() for _ in range(2)] == [None, None]
    finally:
        gc.enable()
    assert len(precompile._cached_launches) == 1


def interpret_matmuls():
    matmul.card = lambda _: Card(multiprocessors=132, generation=8, shared_memory=2**17)
    for encoding in ENCODINGS:
        for shape in [(70, 1152), (17, 201)]:
            weight = random_weight(encoding, *shape)
            x = torch.randn(35, shape[1])
            bias = torch.randn(shape[0])
            actual = matmul.multiply(x, [operand(layout.pack(weight), weight.spec, bias)])
            torch.testing.assert_close(actual, x @ weight.decode().T + bias, atol=1e-4, rtol=1e-4)
            dense = TritonKernel().to_dense(layout.pack(weight), weight.spec, torch.float16)
            assert torch.equal(dense, weight.decode().half())
    weights = [random_weight("nf4", 17, 201) for _ in range(5)]
    packs = [layout.pack(weight) for weight in weights]
    stacked = {name: torch.stack([pack[name] for pack in packs]) for name in packs[0]}
    for groups in (torch.tensor([4, 1, 1]), torch.tensor([0, 3, 3, 4])[torch.randint(4, (1100,))]):
        x = torch.randn(len(groups), 201)
        actual = TritonKernel().multiply_groups(x, stacked, weights[0].spec, groups)
        expected = torch.stack([weight.decode() for weight in weights])[groups] @ x[:, :, None]
        torch.testing.assert_close(actual, expected[:, :, 0], atol=1e-4, rtol=1e-4)


def test_the_tiled_matmul_is_right_when_interpreted():
    command = [sys.executable, "-c", "import test_triton_offline as t; t.interpret_matmuls()"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
