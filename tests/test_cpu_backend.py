"""Each instruction set, and the processes and threads that the CPU kernels run in."""

import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch
from helpers import random_weight, tiny_model, tokens
from llvmlite import ir

import qbackend
from qbackend.backends.cpu import isa, program
from qbackend.backends.cpu.layout import WeightConstants
from qbackend.backends.cpu.tasks import quantized
from qbackend.backends.cpu.vectors import I64, Emitter, Value
from qbackend.core.registry import registry
from qbackend.plugin import NF4_VALUES

TESTS = Path(__file__).parent
INSTRUCTION_SETS = {instruction_set.name: instruction_set for instruction_set in isa.BEST_FIRST}
# For each instruction set, a processor that has nothing better.
PROCESSORS = {"avx512": "skylake-avx512", "avx2": "haswell", "ssse3": "core2", "generic": "x86-64"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the lesser instruction sets are x86's")
@pytest.mark.parametrize("name", PROCESSORS)
def test_lesser_instruction_sets(name):
    lesser = INSTRUCTION_SETS[name]
    if isa.BEST_FIRST.index(lesser) <= isa.BEST_FIRST.index(isa.instruction_set()):
        pytest.skip("this processor has nothing better, so the other tests run this one or cannot")
    # Numba then compiles for that processor alone, with its registers and no later instruction.
    features = ",".join(f"+{feature}" for feature in lesser.features)
    environment = {**os.environ, "NUMBA_CPU_NAME": PROCESSORS[name], "NUMBA_CPU_FEATURES": features}
    chosen = "cpu and (vector and (row_counts or every_code or decoding or invariance or guard) or bits or stock_model)"
    script = (
        "import sys, pytest; from qbackend.backends.cpu.isa import instruction_set\n"
        f"assert instruction_set().name == {name!r}\n"
        f"sys.exit(pytest.main(['-q', '-x', '-k', {chosen!r}, 'test_kernels.py', 'test_decoding.py']))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=TESTS, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_the_neon_matmul_compiles_to_arm_vector_instructions():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "matmul")
    builder = ir.IRBuilder(function.append_basic_block())
    emitter = Emitter(builder, INSTRUCTION_SETS["neon"], torch.float32)
    nf4 = WeightConstants(bits=4, values=NF4_VALUES, k_tile_width=64, has_zeros=False, wraps=False)
    quantized.matmul(emitter, Value(builder, function.args[0]), grouped=False, constants=nf4)
    builder.ret_void()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    parsed = llvm.parse_assembly(str(module))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(parsed, passes)
    assembly = machine.emit_assembly(parsed)
    assert "tbl" in assembly
    assert "fmla" in assembly


def test_many_more_threads_than_cores(monkeypatch):
    """So that threads are preempted in the middle of items, and some arrive after the work is done."""
    model = qbackend.load(tiny_model("llama", hidden_size=512, intermediate_size=2048), "nf4", "cpu")
    options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    expected = torch.stack(model.generate(tokens(3, 70), **options).logits)
    monkeypatch.setattr(program, "thread_count", lambda: 16)
    assert torch.equal(torch.stack(model.cpu().generate(tokens(3, 70), **options).logits), expected)


def test_kernels_compile_where_nothing_can_be_written(tmp_path):
    """Files stand where Numba would make its folders, which stops root too."""
    package = shutil.copytree(
        Path(qbackend.__file__).parent, tmp_path / "qbackend", ignore=shutil.ignore_patterns("__*__")
    )
    blocked = package / "backends/cpu/__pycache__"
    blocked.touch()
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    script = "import qbackend, test_cpu_backend as t; print(qbackend.__file__); print(t.seeded_matmul())"
    environment = {**os.environ, **homes, "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, TESTS)))}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == [str(package / "__init__.py"), str(seeded_matmul())], result.stderr
    assert not list(tmp_path.rglob("*.nbc"))


def seeded_matmul():
    """The same NF4 matmul in any process, with two threads asked for."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # as torch's own workers do, since its threads do not survive a fork either
    weight = random_weight("nf4", 512, 512)
    x = torch.randn(3, 512)
    kernel = registry().kernels["cpu-vector"]
    packed = kernel.prepare(weight)
    torch.set_num_threads(2)
    out = kernel.multiply(x, packed, weight.spec, None)
    torch.set_num_threads(threads)
    return out.tolist()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "method", [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]
)
def test_worker_processes(method):
    expected = seeded_matmul()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(seeded_matmul).get(timeout=120) == expected
