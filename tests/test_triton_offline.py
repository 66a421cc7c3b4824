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

from qbackend.backends.cuda import operations, products, rehearsal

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
def test_products_compile(encoding, dtype, columns, capability):
    weight = random_weight(encoding, 48, columns)
    layer = operand(layout.pack(weight), weight.spec, torch.zeros(48, dtype=dtype))
    with compiling_for(capability) as programs:
        for rows in (1, 200, products.WARPGROUP_ROWS + 1):
            products.multiply(torch.zeros(rows, columns, dtype=dtype), [layer])
    assert all(program.asm["cubin"] and f".target sm_{capability}" in program.asm["ptx"] for program in programs)
    for program in programs:
        if program.name == "tiled_product" and "wgmma" in program.asm["ptx"]:
            # A product still running at the end of a turn reads registers that the next turn overwrites.
            loop = program.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
            assert "pendings = 0" in loop.rpartition("warp_group_dot ")[2]
        if program.name == "warpgroup_product":
            assert program.metadata.shared >= 2**16
    if dtype != torch.float32:
        assert "mma" in programs[0].asm["ptx"]
    assert ("skinny_product" in {program.name for program in programs}) == (
        dtype != torch.float32 and columns % 64 == 0
    )


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(("kind", "own"), [("qwen3moe", {"route", "group", "mix"}), ("gptneo", {"activate"})])
def test_the_fused_step_compiles(kind, own, capability, monkeypatch):
    monkeypatch.setattr(VectorKernel, "prepare", lambda _, weight: layout.pack(weight))
    model = qbackend.load(tiny_model(kind), "nf4", "cpu", dtype="bfloat16", check=False)
    with compiling_for(capability) as programs:
        step = FusedStep(coverage.describe(model), operations.CudaOperations(model.device, model.dtype, False))
        for count in (1, 100):
            rows, span = step.rows(tokens(1, count), None, None, 0)
            step.logits(step.hidden(rows, [step.new_cache(1, count)] * 2, step.rotary(span)))
    assert {program.name for program in programs} >= {"norm", "skinny_product", "rotate", "attend", *own}
    assert any("griddepcontrol" in program.asm["ptx"] for program in programs) == (capability >= 90)


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_repeated_product_gets_each_calls_own_tensors_and_keeps_none(rows, capability, monkeypatch):
    launched = []
    monkeypatch.setattr(rehearsal, "_routines", {})
    monkeypatch.setattr(rehearsal, "_launcher", lambda _: lambda *given: launched.append(given))

    def outline(launches, named):
        """Each tensor as its place among those named, or among the others in order of use."""
        places = {tensor.data_ptr(): at for at, tensor in enumerate(named)}
        leaves = tree_leaves(launches)
        return [
            (places.setdefault(x.data_ptr(), 100 + len(places)), x.nbytes) if torch.is_tensor(x) else x for x in leaves
        ]

    def compare():
        weight, x = random_weight("int4-zeros", 48, 2048), torch.zeros(rows, 2048, dtype=torch.bfloat16)
        layer = operand(layout.pack(weight), weight.spec, torch.zeros(48, dtype=x.dtype))
        found = products.multiply_one(x, layer)
        expected, plain = rehearsal._rehearse(lambda: products.multiply(x, [layer]))
        wanted = [
            (*one.arguments, *map(one.constants.get, one.program.arg_names[len(one.arguments) :])) for one in plain
        ]
        assert outline(launched, [x, found, *layer[2:]]) == outline(wanted, [x, expected, *layer[2:]])
        assert found.shape == (rows, 48) and len(launched) >= 1
        launched.clear()
        return weakref.ref(layer.codes)

    gc.disable()
    try:
        with compiling_for(capability):
            assert [compare()() for _ in range(2)] == [None, None]
    finally:
        gc.enable()
    assert len(rehearsal._routines) == 1


def interpret_products():
    products.card = lambda _: Card(132, 8, 2**17)
    for encoding in ENCODINGS:
        for shape in [(70, 1152), (17, 201)]:
            weight, x, bias = random_weight(encoding, *shape), torch.randn(35, shape[1]), torch.randn(shape[0])
            found = products.multiply(x, [operand(layout.pack(weight), weight.spec, bias)])
            torch.testing.assert_close(found, x @ weight.decode().T + bias, atol=1e-4, rtol=1e-4)
            dense = TritonKernel().to_dense(layout.pack(weight), weight.spec, torch.float16)
            assert torch.equal(dense, weight.decode().half())
    weights = [random_weight("nf4", 17, 201) for _ in range(5)]
    packs = [layout.pack(weight) for weight in weights]
    stacked = {name: torch.stack([pack[name] for pack in packs]) for name in packs[0]}
    for groups in (torch.tensor([4, 1, 1]), torch.tensor([0, 3, 3, 4])[torch.randint(4, (1100,))]):
        x = torch.randn(len(groups), 201)
        found = TritonKernel().multiply_groups(x, stacked, weights[0].spec, groups)
        expected = torch.stack([weight.decode() for weight in weights])[groups] @ x[:, :, None]
        torch.testing.assert_close(found, expected[:, :, 0], atol=1e-4, rtol=1e-4)


def test_the_tiled_product_is_right_when_interpreted():
    command = [sys.executable, "-c", "import test_triton_offline as t; t.interpret_products()"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
