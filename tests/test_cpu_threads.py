"""The CPU's programs on each kind of thread pool. `make test-platforms` installs LLVM's OpenMP runtime for them."""

import ctypes
import ctypes.util
import os
import subprocess
import sys

import pytest
import torch

from qbackend.backends.cpu import program, threads
from qbackend.backends.cpu.dense import add_dense_matmul

# Intel's runtime has the same interface, and this variable can name it.
LLVM_OPENMP = os.environ.get("QBACKEND_TEST_OPENMP") or ctypes.util.find_library("omp")
THREADS = 3


def run_chain(count):
    """Matmuls in pairs, each of which reads all that the pair before it wrote. Also the most threads that came."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(8, 512, generator=generator)
    weights = torch.randn(2, 256, 512, generator=generator) / 512**0.5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "thread_count", lambda: count)
        chain = program.Program()
        outputs = torch.empty(100, 8, 512)
        for out in outputs:
            for half, columns in enumerate(out.chunk(2, dim=1)):
                add_dense_matmul(chain, x, weights[half], columns, concurrent=half > 0)
            x = out
        results = []
        arrivals = []
        for _ in range(5):
            outputs.fill_(torch.nan)
            chain.run()
            results.append(x.clone())
            arrivals.append(chain._words[program.THREADS_STARTED])
    return torch.stack(results), max(arrivals)


def check_threads():
    shared, arrivals = run_chain(THREADS)
    assert 1 < arrivals <= THREADS
    assert torch.equal(shared, run_chain(1)[0])


def test_torchs_own_runtime():
    check_threads()


def test_a_torch_without_openmp(monkeypatch):
    monkeypatch.setattr(threads, "openmp_region", lambda: None)
    monkeypatch.setattr(threads, "_openmp_function", lambda _: None)
    check_threads()


def check_preloaded_runtime():
    def address(function):
        return ctypes.cast(function, ctypes.c_void_p).value

    assert address(threads.openmp_region()) == address(ctypes.CDLL(LLVM_OPENMP).GOMP_parallel)
    check_threads()
    # As on Windows, where the runtime lacks GNU's interface.
    threads.openmp_region = lambda: None
    check_threads()
    assert threads._own_pool.cache_info().currsize == 0


@pytest.mark.skipif(sys.platform != "linux" or not LLVM_OPENMP, reason="needs LLVM's OpenMP runtime on Linux")
def test_a_torch_that_runs_on_llvms_runtime():
    command = [sys.executable, "-c", "import test_cpu_threads; test_cpu_threads.check_preloaded_runtime()"]
    environment = {**os.environ, "LD_PRELOAD": LLVM_OPENMP}
    result = subprocess.run(command, cwd=os.path.dirname(__file__), env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
