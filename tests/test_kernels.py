"""Each device's own kernel, and the portable one, against the reference decoder."""

import random

import pytest
import torch
from helpers import DTYPES, ENCODINGS, random_weight

from qbackend.check import tolerance
from qbackend.plugin import QuantizedWeight, WeightSpec, pack_codes
from qbackend.registry import registry

NATIVE = {"cpu": "cpu-vector", "cuda": "cuda-triton"}


@pytest.fixture
def kernel(device):
    return registry().kernels[NATIVE[device.type]]


def multiply(kernel, weight, x, bias, device):
    assert kernel.refusal(weight.spec, device, x.dtype) is None
    packed = kernel.prepare(weight.to(device))
    return kernel.multiply(x.to(device), packed, weight.spec, None if bias is None else bias.to(device)).cpu()


def assert_right(kernel, weight, rows, dtype, device, with_bias=True):
    x, dense = torch.randn(rows, weight.spec.columns).to(dtype), weight.decode().double()
    bias = torch.randn(weight.spec.rows).to(dtype) if with_bias else None
    product = x.double() @ dense.T
    expected = product + bias.double() if with_bias else product
    size = expected.abs().maximum(product.abs()) + (x.double().square() @ dense.square().T).sqrt() + 1e-4
    result = multiply(kernel, weight, x, bias, device)
    assert result.dtype == dtype
    assert ((result - expected).abs() / size).max() < tolerance("kernel", dtype), (rows, weight.spec)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_both_sides_of_every_row_threshold(kernel, device, encoding, dtype):
    weight = random_weight(encoding, 144, 1152)
    for rows in {1, 3, *(edge + side for edge in kernel.row_thresholds(weight.spec) for side in (0, 1))}:
        assert_right(kernel, weight, rows, dtype, device)


@pytest.mark.parametrize("encoding", ["nf4", "int8", "fp8-channel"])
def test_a_layer_of_a_real_models_size(kernel, device, encoding):
    """Races between programs, and within a deep pipeline, show only when the device is full."""
    if device.type == "cpu":
        pytest.skip("takes minutes on a CPU")
    weight = random_weight(encoding, 4096, 14336).to(device)
    packed, dense = kernel.prepare(weight), weight.decode()
    for rows in (1, 16, 33, 64, 256, 512):
        x = torch.randn(rows, 14336, device=device).bfloat16()
        expected, first = x.float() @ dense.T, kernel.multiply(x, packed, weight.spec, None)
        assert (first - expected).abs().max() < 0.04 * expected.std()
        assert all(torch.equal(kernel.multiply(x, packed, weight.spec, None), first) for _ in range(20))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_ragged_shapes(kernel, device, encoding):
    draw = random.Random(encoding)
    shapes = [(1, 1), (15, 63), (17, 64), (65, 129), *((draw.randint(1, 200), draw.randint(1, 300)) for _ in range(4))]
    for shape in shapes:
        for rows in (1, 19):
            assert_right(kernel, random_weight(encoding, *shape), rows, torch.bfloat16, device, with_bias=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("encoding", ["nf4", "int8", "fp8-channel"])
def test_every_code_in_every_position_decodes_exactly(kernel, device, encoding, dtype):
    bits, values, _, _ = ENCODINGS[encoding]
    spec = WeightSpec(256, 64, bits, values, (1, 64))
    codes = ((torch.arange(256)[:, None] + torch.arange(64)) % 2**bits).to(torch.uint8)
    codes[spec.table()[codes.long()].isnan()] = 0
    weight = QuantizedWeight(spec, pack_codes(codes, bits), torch.ones(256, 1))
    for inputs in (torch.eye(64, dtype=dtype).split(4), [torch.eye(64, dtype=dtype)]):
        result = torch.cat([multiply(kernel, weight, x, None, device) for x in inputs])
        assert torch.equal(result, weight.decode().T.to(dtype))


@pytest.mark.parametrize("shape", [(1, 1), (64, 128), (130, 201), (7, 1000)], ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_repacking_is_exact_and_leaves_its_input_alone(kernel, device, encoding, shape):
    weight = random_weight(encoding, *shape).to(device)
    before = {name: part.clone() for name, part in weight.tensors().items()}
    restored = kernel.restore(kernel.prepare(weight), weight.spec)
    restored.validate()
    for name, part in before.items():
        assert torch.equal(restored.tensors()[name], part)
        assert torch.equal(weight.tensors()[name], part)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_row_is_untouched_by_its_neighbours_and_repeats(kernel, device, rows):
    weight, x = random_weight("nf4", 144, 1152), torch.randn(rows, 1152).bfloat16()
    first = multiply(kernel, weight, x, None, device)[1]
    x[0], x[2:] = torch.nan, x[2:] * 1000
    for _ in range(3):
        assert torch.equal(multiply(kernel, weight, x, None, device)[1], first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_cpu_bits_do_not_depend_on_batch_or_threads(encoding, dtype):
    kernel, cpu, threads = registry().kernels["cpu-vector"], torch.device("cpu"), torch.get_num_threads()
    weight, x = random_weight(encoding, 200, 328), torch.randn(211, 328).to(dtype)
    whole = multiply(kernel, weight, x, None, cpu)
    torch.set_num_threads(1)
    try:
        for rows in (1, 3, 5, 9):
            assert torch.equal(multiply(kernel, weight, x[-rows:], None, cpu), whole[-rows:])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_portable_kernel(device, encoding, dtype):
    assert_right(registry().kernels["portable"], random_weight(encoding, 3001, 201), 3, dtype, device)
