"""Runs the CUDA launchers with no GPU, so that every program that they would launch is compiled instead."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def compiling_for(capability):
    """Yields the list of compiled programs. Pass CPU tensors to the launchers."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from qbackend.backends.cuda import attention, launch, matmul, operations

    compiled = []
    run = JITFunction.run
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # Triton keeps its programs by device
    shared_memory = {80: 163, 86: 99, 90: 227}[capability] * 1024
    gpu = launch.Card(multiprocessors=132, generation=capability // 10, shared_memory=shared_memory)
    card = mock.Mock(return_value=gpu)

    def compile_only(self, *args, warmup, **kwargs):
        compiled.append(run(self, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(attention, "card", card),
        mock.patch.object(matmul, "card", card),
        mock.patch.object(operations, "card", card),
    ):
        yield compiled
