"""Broken plugins are each caught by the case meant for them."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import qbackend
from qbackend.backends.cpu import CpuBackend
from qbackend.conformance.suite import cases
from qbackend.formats.gptq import GPTQFormat
from qbackend.plugin import WEIGHT_FEATURES, DeviceInfo, Kernel, hookimpl


def offer(**objects):
    hooks = {f"qbackend_{kind}": hookimpl(lambda found=found: [found]) for kind, found in objects.items()}
    qbackend.register(SimpleNamespace(qbackend_api=1, **hooks))


def outcome(pattern):
    (case,) = cases("cpu", only=pattern)
    return case.run(seed=0)


class Plain(Kernel):
    name, batch_invariant = "broken", True

    def refusal(self, spec, device, dtype):
        return None

    def multiply(self, x, packed, spec, bias):
        y = (x.double() @ Kernel.restore(self, packed, spec).decode().double().T + (0 if bias is None else bias)).to(
            x.dtype
        )
        return self.change(y, x, spec, bias)

    def change(self, y, x, spec, bias):
        return y


def changing(change):
    return {"change": lambda self, y, x, spec, bias: change(y, x, spec, bias)}


def past_the_end(y, *_):
    out = y.new_empty(y.shape).copy_(y)
    if out.untyped_storage().nbytes() > out.nbytes:  # only where the suite has made room for the damage
        out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
    return out


def last_unwritten(y, *_):
    out = y.new_empty(y.shape)
    out[:, :-1] = y[:, :-1]
    return out


def with_zeros(y, where):
    y[where] = 0
    return y


def tires_after(calls):
    def change(self, y, *_):
        self.calls = getattr(self, "calls", 0) + 1
        return y if self.calls <= calls else y * 1.1

    return {"change": change}


def loses_an_output(is_affected):
    return changing(lambda y, x, spec, _: with_zeros(y, (..., spec.rows * 2 // 3)) if is_affected(spec) else y)


BUFFERS = {}
KERNEL_FAULTS = {
    "wrong from 17 to 31 rows": ("row_counts", changing(lambda y, *_: y * (1.1 if 17 <= len(y) < 32 else 1))),
    "stops at row 130": ("many_rows", changing(lambda y, *_: with_zeros(y, slice(130, None)))),
    "stops at row 4096": ("many_rows", changing(lambda y, *_: with_zeros(y, slice(4096, None)))),
    "loses an output of a tall layer": ("large_layers", loses_an_output(lambda spec: spec.rows > 14000)),
    "loses an output of a wide layer": ("large_layers", loses_an_output(lambda spec: spec.columns > 14000)),
    "loses an output of a large layer": ("large_layers", loses_an_output(lambda spec: min(spec.code_shape) > 2000)),
    "wrong after 100 calls": ("many_calls", tires_after(100)),
    "wrong after 256 calls": ("many_calls", tires_after(256)),
    "wrong dtype": ("row_counts", changing(lambda y, *_: y.double())),
    "bias twice": ("bias", changing(lambda y, x, spec, bias: y if bias is None else y + bias)),
    "ragged width dropped": (
        "widths",
        changing(lambda y, x, spec, _: y * (torch.arange(spec.rows) < spec.rows // 16 * 16)),
    ),
    "wrong at a model's width": ("model_shapes", changing(lambda y, x, spec, _: y * (spec.columns != 960))),
    "table slightly off": ("every_code", changing(lambda y, *_: y * 1.008)),
    "assumes alignment": ("input_layouts", changing(lambda y, x, *_: y * (x.data_ptr() % 16 == 0))),
    "overflows inside": ("degenerate_inputs", changing(lambda y, *_: y.half().to(y.dtype))),
    "writes past the end": ("guard_bytes", changing(past_the_end)),
    "leaves an output unwritten": ("guard_bytes", changing(last_unwritten)),
    "scales its input in place": ("inputs_unchanged", changing(lambda y, x, *_: (x.mul_(2), y)[1])),
    "repacks in place": (
        "inputs_unchanged",
        {"prepare": lambda _, w: {"codes": w.codes.bitwise_not_(), "scales": w.scales}},
    ),
    "couples rows": ("independent_rows", changing(lambda y, *_: y + y.mean() * 0)),
    "does not repeat": ("repeatable", changing(lambda y, *_: y * (1 + 0.01 * torch.rand(())))),
    "reuses its output": ("repeatable", changing(lambda y, *_: BUFFERS.setdefault(y.shape, y).copy_(y))),
    "falsely claims invariance": ("batch_invariance", changing(lambda y, *_: y * (1.008 if len(y) == 1 else 1))),
    "loses scale bits": (
        "exact_unpacking",
        {"prepare": lambda _, w: {"codes": w.codes, "scales": w.scales.bfloat16().float()}},
    ),
}


@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_broken_kernels(fault, plugins):
    check, members = KERNEL_FAULTS[fault]
    dtype = str(plugins.backend("cpu").dtypes(torch.device("cpu"))[0]).removeprefix("torch.")
    offer(kernels=Plain())
    assert outcome(f"kernel/cpu/nf4/broken/{dtype}/{check}").status == "passed"
    plugins.kernels["broken"] = type("Broken", (Plain,), members)()
    assert outcome(f"kernel/cpu/nf4/broken/{dtype}/{check}").status == "failed"


def misreading(**changes):
    """Members of a kernel that misreads some of a weight's tensors as it multiplies."""

    def multiply(self, x, packed, spec, bias):
        misread = {name: change(packed[name]) for name, change in changes.items()}
        return Plain.multiply(self, x, {**packed, **misread}, spec, bias)

    return {"multiply": multiply}


def without_high_bits(codes):
    runs = codes.unflatten(1, (-1, 20)).clone()
    runs[:, :, 16] &= 0xFE  # those of one column in 32
    return runs.flatten(1)


def reading_as(**changes):
    def multiply(self, x, packed, spec, bias):
        return Plain.multiply(self, x, packed, replace(spec, scales=replace(spec.scales, **changes)), bias)

    return {"multiply": multiply}


class Compact(Plain):
    features = WEIGHT_FEATURES

    def look_up(self, indices, packed, spec, dtype):
        return self.restore(packed, spec).decode(indices).to(dtype)


ENCODING_FAULTS = {
    "drops the offsets": ("q4_1", "row_counts", misreading(offsets=torch.zeros_like)),
    "subtracts the offsets": ("q4_k", "row_counts", misreading(super_offsets=torch.neg)),
    "loses a high bit": ("q5_0", "every_code", misreading(codes=without_high_bits)),
    "keeps the first super-scale": ("q6_k", "row_counts", misreading(super_scales=lambda x: x[:, :1].expand_as(x))),
    "reads scales of only 7 bits": ("q6_k", "every_scale", misreading(scales=lambda x: x.clamp(-64, 63))),
    "flushes subnormal float16": ("q8_0", "every_scale", misreading(scales=lambda x: x * (x.abs() >= 2**-14))),
    "flushes subnormal e4m3": ("nvfp4", "every_scale", misreading(scales=lambda x: x * (x & 0x78 != 0))),
    "clamps large exponents": ("mxfp4", "every_scale", misreading(scales=lambda x: x.clamp(max=142))),
    "multiplies for divides": ("nvfp4-divided", "row_counts", reading_as(divides=False)),
    "drops the constant": ("nf4-double", "row_counts", misreading(scale_constant=torch.zeros_like)),
    "rounds super-scales": (
        "nvfp4",
        "exact_unpacking",
        {"prepare": lambda _, w: w.tensors() | {"super_scales": w.super_scales.bfloat16().float()}},
    ),
    "looks rows up in sorted order": (
        "q4_k",
        "exact_look_up",
        {"look_up": lambda self, indices, *others: Compact.look_up(self, indices.sort().values, *others)},
    ),
}


@pytest.mark.parametrize("fault", ENCODING_FAULTS)
def test_kernels_that_misread_an_encoding(fault, plugins):
    encoding, check, members = ENCODING_FAULTS[fault]
    dtype = str(plugins.backend("cpu").dtypes(torch.device("cpu"))[0]).removeprefix("torch.")
    offer(kernels=Compact())
    assert outcome(f"kernel/cpu/{encoding}/broken/{dtype}/{check}").status == "passed"
    plugins.kernels["broken"] = type("Broken", (Compact,), members)()
    assert outcome(f"kernel/cpu/{encoding}/broken/{dtype}/{check}").status == "failed"


def test_a_kernel_meets_only_the_forms_that_it_would_be_given():
    offer(kernels=type("Old", (Plain,), changing(lambda y, x, spec, _: y * (not spec.features)))())
    assert outcome("kernel/cpu/q6_k/broken/float32/row_counts").status == "passed"
    assert outcome("kernel/cpu/q4_k/broken/float32/row_counts").detail == "the kernel does not support offsets"


def test_a_backend_whose_replay_does_nothing(monkeypatch):
    monkeypatch.setattr(CpuBackend, "capture", lambda _, device, work: work().clone)
    assert outcome("kernel/cpu/nf4/portable/*/graph_replay").status == "failed"


def test_a_backend_whose_guard_does_not_switch_back(monkeypatch):
    current = []

    def guard(_, device):
        current[:] = current[:1] if current and current[0].index else [device]
        return torch.no_grad()

    offer(kernels=type("Broken", (Plain,), changing(lambda y, *_: y * (current[0].index is None)))())
    monkeypatch.setattr(CpuBackend, "guard", guard)
    monkeypatch.setattr(
        CpuBackend, "devices", lambda _: [DeviceInfo(torch.device(name), "") for name in ("cpu", "cpu:1")]
    )
    assert outcome("kernel/cpu/nf4/broken/*/another_device_current").status == "failed"


def test_a_backend_whose_fused_step_is_wrong(monkeypatch):
    monkeypatch.setattr("qbackend.backends.cpu.CpuOperations.norm", lambda _, x, norm: x)
    assert outcome("model/cpu/nf4/llama").status == "failed"


QUANTIZER_FAULTS = {
    "scales too large": ("error_bound", lambda f, w, h: replace(f(w, h), scales=f(w, h).scales * 1.3)),
    "another spec than announced": ("error_bound", lambda f, w, h: qbackend.FP8().quantize(w)),
    "changes its input": ("error_bound", lambda f, w, h: f(w.mul_(1.01), h)),
    "divides by zero": ("degenerate_weights", lambda f, w, h: f(w, h) if w.any() else f(w / w, h)),
    "rounds at random": ("same_codes", lambda f, w, h: f(w * (1 + 0.01 * torch.randn_like(w)), h)),
    "misuses statistics": ("calibrated", lambda f, w, h: f(w if h is None else w.roll(1, 1), None)),
}


@pytest.mark.parametrize("fault", QUANTIZER_FAULTS)
def test_broken_quantizers(fault):
    check, wrong = QUANTIZER_FAULTS[fault]
    members = {
        "name": "broken",
        "quantize": lambda _, weight, hessian=None: wrong(qbackend.NF4().quantize, weight, hessian),
    }
    offer(quantizers=type("Broken", (qbackend.NF4,), members)())
    assert outcome(f"quantizer/cpu/broken/{check}").status == "failed"


@pytest.mark.parametrize("part", ["g_idx", "scales", "extra"])
def test_broken_formats(part, monkeypatch):
    write = GPTQFormat.write
    changes = {"g_idx": lambda x: x.sort().values, "scales": lambda x: x.bfloat16(), "extra": lambda _: torch.ones(1)}

    def wrong(*args):
        written, key = write(*args), f"a.0.b.{part}"
        return replace(written, tensors={**written.tensors, key: changes[part](written.tensors.get(key))})

    monkeypatch.setattr(GPTQFormat, "write", wrong)
    assert outcome("format/any/int8-gptq/gptq/round_trip").status == "failed"


def conformance(folder, *arguments):
    command = [sys.executable, "-m", "qbackend", "conformance", "--device", "cpu", *arguments]
    return subprocess.run(command, env={**os.environ, "PYTHONPATH": str(folder)}, capture_output=True, text=True)


def test_a_crash_is_a_reported_failure_and_the_rest_still_run(tmp_path, install_plugin):
    install_plugin(
        "crashing",
        "import os\nfrom qbackend.backends.portable import *\n"
        "class Crashing(PortableKernel):\n    name, priority = 'crashing', 99\n    prepare = lambda *_: os._exit(9)\n"
        "qbackend_kernels = hookimpl(lambda: [Crashing()])\n",
    )
    result = conformance(
        tmp_path, "--only", "kernel/cpu/nf4/*/float32/bias", "--json", "--junit", tmp_path / "out.xml", "--seed", "7"
    )
    found = json.loads(result.stdout)
    assert result.returncode == 1
    assert found["counts"]["passed"] >= 2
    assert found["support"]["cpu"]["nf4"] == "failed"
    assert found["support"]["cpu"]["fp8"] == "not run"
    (failure,) = found["failures"]
    assert failure["detail"] == "the process ended with code 9"
    assert failure["replay"] == "qbackend conformance --seed 7 --only kernel/cpu/nf4/crashing/float32/bias"
    assert len(ElementTree.parse(tmp_path / "out.xml").findall("testcase/failure")) == 1


def test_a_run_in_which_nothing_ran_fails(tmp_path):
    result = conformance(tmp_path, "--only", "*/side_stream")
    assert result.returncode == 1
    assert "Nothing ran" in result.stdout
