"""The conformance suite on this machine's devices, and what only the built-in kernels promise."""

import pytest
import torch
from helpers import ENCODINGS, needs_gpu, random_weight, relative_error

from qbackend.checks.tolerances import output_error, tolerance
from qbackend.conformance.samples import COMPACT_ENCODINGS
from qbackend.conformance.suite import cases
from qbackend.conformance.testing import parametrized_test
from qbackend.core.registry import registry


def is_quick(case):
    """The CPU's kernels compile for seconds for each encoding. `qbackend conformance` runs the cases left out here."""
    kind, device, encoding, *rest = case.name.split("/")
    if (kind, device) != ("kernel", "cpu"):
        return True
    kernel, dtype, check = rest
    if encoding not in COMPACT_ENCODINGS:
        is_usual = encoding in ("nf4", "int8-gptq", "int4-zeros") and dtype == "float32" and check != "large_layers"
        return kernel != "cpu-integer" or is_usual
    if dtype != "float32" or check == "large_layers":
        return False
    if kernel == "portable" or check == "exact_unpacking":
        return True
    return check == "every_scale" and encoding in ("q5_k", "mxfp4", "nvfp4-divided")


test_conformance = parametrized_test(list(filter(is_quick, cases())))


@needs_gpu
@pytest.mark.parametrize("encoding", ["nf4", "int8", "fp8-channel"])
def test_cuda_has_no_race_at_a_real_models_size(encoding):
    kernel, weight = registry().kernels["cuda-triton"], random_weight(encoding, 4096, 14336).to("cuda")
    packed, dense = kernel.prepare(weight), weight.decode().double()
    for rows in (1, 16, 33, 64, 128, 256):
        x = torch.randn(rows, 14336, device="cuda").bfloat16()
        first, exact = kernel.multiply(x, packed, weight.spec, None), x.double()
        sums = exact @ dense.T, exact.square() @ dense.square().T, exact.norm(dim=1, keepdim=True)
        assert output_error(first, *(part.cpu() for part in sums), None) < tolerance("kernel", x.dtype)
        assert all(torch.equal(kernel.multiply(x, packed, weight.spec, None), first) for _ in range(20))


@needs_gpu
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("encoding", ["nf4", "int4-zeros"])
def test_cuda_repeats_a_product_on_each_calls_own_tensors(encoding, rows):
    from qbackend.backends.cuda.matmul import multiply
    from qbackend.backends.cuda.operands import operand

    kernel, weight = registry().kernels["cuda-triton"], random_weight(encoding, 1280, 1280).to("cuda")
    for offset in (0, 0, 1):  # the last is misaligned
        packed = {name: part.roll(1, 0) for name, part in kernel.prepare(weight).items()}
        weight, numbers = kernel.restore(packed, weight.spec), torch.randn(42 * 1280, device="cuda").bfloat16()
        x = numbers[offset:][: rows * 1280].view(rows, 1280)
        for bias in (numbers[:1280], numbers[-1280:], numbers[1:1281], None):  # the first starts where x does
            expected = multiply(x, [operand(packed, weight.spec, bias)])
            assert torch.equal(kernel.multiply(x, packed, weight.spec, bias), expected)


@needs_gpu
def test_cuda_compiles_nothing_more_after_a_rehearsal(monkeypatch):
    import triton

    kernel, weight, compiled = registry().kernels["cuda-triton"], random_weight("int8", 48, 2688).to("cuda"), []
    packed, x = kernel.prepare(weight), torch.randn(600, 2688, device="cuda").half()
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda key, **_: compiled.append(key))

    def work():
        return [kernel.multiply(x[:rows], packed, weight.spec, None) for rows in (1, 9, 40, 600)]

    registry().backend("cuda").rehearse(x.device, work)
    count = len(compiled)
    assert relative_error(work()[2], x[:40].float() @ weight.decode().T) < 1e-3
    assert len(compiled) == count >= 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_cpu_bits_do_not_depend_on_the_thread_count(encoding, dtype):
    kernel, threads = registry().kernels["cpu-vector"], torch.get_num_threads()
    weight, x = random_weight(encoding, 200, 328), torch.randn(211, 328).to(dtype)
    arguments = x, kernel.prepare(weight), weight.spec, None
    shared = kernel.multiply(*arguments)
    torch.set_num_threads(1)
    try:
        assert torch.equal(kernel.multiply(*arguments), shared)
    finally:
        torch.set_num_threads(threads)
