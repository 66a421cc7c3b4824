"""Runs the CUDA launchers with no GPU: each program that they would launch is compiled, or interpreted, instead.

A target is a compute capability, such as 75, or the name of an AMD architecture. Pass CPU tensors to the launchers.
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from qbackend.backends.cuda import cards, operands, precompile


def _forget_cards():
    for function in (cards.card, cards._imitation, cards.imitated_capability, operands.dequantizer):
        function.cache_clear()
    precompile._cached_launches.clear()


@contextmanager
def imitating(name):
    """Sets the variable that makes a GPU take a lesser one's code paths."""
    with mock.patch.dict(os.environ, {cards.IMITATE_VARIABLE: name or ""}):
        _forget_cards()
        try:
            yield
        finally:
            _forget_cards()


def _uncached(launch):
    """In place of a compiled kernel's own launcher, which needs a GPU."""
    return lambda *parameters: launch._replace(arguments=parameters[: len(launch.arguments)]).run()


@contextmanager
def posing_as(target, multiprocessors=132, imitation=None):
    """Makes torch describe every device as this GPU."""
    is_amd = isinstance(target, str)
    major, minor = (9, 0) if is_amd else divmod(target, 10)
    properties = SimpleNamespace(
        name=f"GPU {target}", major=major, minor=minor, multi_processor_count=multiprocessors, gcnArchName=target
    )
    with (
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: properties),
        mock.patch.object(torch.version, "hip", "6.3" if is_amd else None),
        mock.patch.object(precompile, "_compile", _uncached),
        imitating(imitation),
    ):
        yield properties


@contextmanager
def compiling_for(target, multiprocessors=132, imitation=None):
    """Yields the list of compiled programs."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    compiled = []
    run = JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        compiled.append(run(self, *args, warmup=True, **kwargs))
        return compiled[-1]

    driver = mock.Mock()
    driver.get_current_device.return_value = target  # Triton keeps its programs by device
    active = "_active" if hasattr(triton.runtime.driver, "_active") else "active"  # before Triton 3.4
    with (
        posing_as(target, multiprocessors, imitation),
        mock.patch.object(triton.runtime.driver, active, driver),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        warp_size = cards.card(torch.device("cpu")).warp_size
        driver.get_current_target.return_value = GPUTarget("hip" if torch.version.hip else "cuda", target, warp_size)
        yield compiled


def cuobjdump(program, option):
    import triton

    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(program.asm["cubin"])
        environment = {**os.environ, "PATH": str(tool.parent)}
        return subprocess.check_output([tool, option, cubin.name], text=True, env=environment)


def spilled_bytes(program):
    """What each thread keeps in memory, for want of registers."""
    if "amdgcn" in program.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", program.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", cuobjdump(program, "-res-usage"))[1])


def interpret(module, call):
    """Runs a call of a test module's function in Triton's interpreter, which needs a process of its own."""
    command = [sys.executable, "-c", f"import {module}; {module}.{call}"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
