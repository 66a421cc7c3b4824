"""The conformance suite on this machine's devices, and what only the built-in kernels promise."""

import pytest
import torch
from helpers import ENCODINGS, random_weight

from qbackend.conformance.testing import conformance_test
from qbackend.registry import registry
from qbackend.tolerances import output_error, tolerance

test_conformance = conformance_test()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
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
