"""Each quantizer against its format's own library, or against the textbook."""

import random
from dataclasses import replace

import pytest
import torch
from helpers import ENCODINGS, random_weight

import qbackend
from qbackend.calibration.sequential import measure_hessian
from qbackend.plugin import Hessian, WeightSpec, block_absmax, refit_scales, round_weight, unpack_codes

SHAPES = [(64, 256), (1, 1), (33, 77), (5, 100), (300, 960)]


def heavy_tailed(*shape):
    return torch.randn(shape) * torch.randn(shape).exp() * 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("block_size", [64, 256])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_nf4_gives_the_codes_and_scales_of_bitsandbytes(shape, block_size, dtype):
    bnb = pytest.importorskip("bitsandbytes.functional")
    weight = heavy_tailed(*shape).to(dtype)
    weight.view(-1)[64:128] = 0
    ours = qbackend.NF4(block_size).quantize(weight)
    codes, state = bnb.quantize_4bit(weight, blocksize=block_size, quant_type="nf4")
    theirs = unpack_codes(codes.flatten(), 4, weight.numel())
    assert torch.equal(unpack_codes(ours.codes, 4, shape[1]).flatten(), theirs)
    assert torch.equal(ours.scales.flatten(), state.absmax)
    assert torch.equal(
        ours.decode().flatten(), state.code[theirs.long()] * state.absmax.repeat_interleave(block_size)[: len(theirs)]
    )


def test_double_quantization_is_that_of_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes.functional")
    weight = heavy_tailed(300, 960)
    ours = qbackend.NF4(double_quant=True).quantize(weight)
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
    assert torch.equal(ours.codes.flatten(), codes.flatten())
    assert torch.equal(ours.spec.scales.table(), state.state2.code)
    torch.testing.assert_close(ours.scale_constant[0], state.offset)
    torch.testing.assert_close(ours.super_scales, state.state2.absmax)
    # Its CPU kernel rounds through a lookup table, and its portable one, like ours, to the nearest entry.
    scaled = (qbackend.NF4().quantize(weight).scales.flatten() - state.offset) / state.state2.absmax.repeat_interleave(
        256
    )[:4500]
    distances = [(state.state2.code[found.long()] - scaled).abs() for found in (ours.scales.flatten(), state.absmax)]
    assert (distances[0] <= distances[1] + 1e-6).all()
    assert (ours.scales.flatten() == state.absmax).float().mean() > 0.98


@pytest.mark.parametrize(("scales", "count"), [("channel", 300), ("tensor", 1), ("block", 3 * 8)])
def test_fp8_is_within_half_a_step_and_uses_its_range(scales, count):
    weight = heavy_tailed(300, 960)
    quantized = qbackend.FP8(scales).quantize(weight)
    assert quantized.scales.numel() == count
    assert quantized.codes.view(torch.float8_e4m3fn).float().abs().max() == 448
    smallest_step = quantized.spec.spread(quantized.scales, torch.arange(300)) * 2.0**-9
    assert ((quantized.decode() - weight).abs() <= torch.maximum(weight.abs() / 16, smallest_step / 2) * 1.0001).all()


QUANTIZERS = [
    qbackend.NF4(),
    qbackend.NF4(double_quant=True),
    qbackend.Int8GPTQ(),
    qbackend.FP8(),
    qbackend.FP8("block"),
]


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=repr)
def test_any_shape_and_magnitude_stays_near_the_weight(quantizer):
    draw = random.Random(0)
    for _ in range(25):
        weight = torch.randn(draw.randint(1, 140), draw.randint(1, 300)) * 10 ** draw.uniform(-4, 4)
        before, quantized = weight.clone(), quantizer.quantize(weight)
        quantized.validate()
        assert quantized.spec == quantizer.spec(*weight.shape)
        assert (quantized.decode() - weight).abs().max() <= 0.17 * weight.abs().max()
        assert torch.equal(weight, before)
    assert not quantizer.quantize(torch.zeros(4, 64)).decode().any()


def correlated_inputs(rows, columns):
    return torch.randn(rows, columns) @ (torch.randn(columns, columns) * torch.logspace(0, -2, columns)[:, None])


def textbook_gptq(weight, hessian, scales, damping, activation_order):
    """One column at a time, with the inverse Hessian downdated after each, in float64."""
    weight, codes = weight.double().clone(), torch.zeros(weight.shape)
    inverse = (hessian.double() + damping * hessian.diagonal().mean() * torch.eye(len(hessian))).inverse()
    for column in hessian.diagonal().argsort(descending=True) if activation_order else range(len(hessian)):
        codes[:, column] = (weight[:, column] / scales[:, column]).round().clamp(-128, 127)
        error = weight[:, column] - codes[:, column] * scales[:, column]
        shares = inverse[column] / inverse[column, column]
        weight -= error[:, None] * shares
        inverse = inverse - inverse[:, column, None] * shares
    return codes + 128


@pytest.mark.parametrize("activation_order", [True, False])
def test_gptq_is_the_published_algorithm(activation_order, device):
    weight, inputs = heavy_tailed(48, 320), correlated_inputs(1000, 320)
    quantizer, hessian = qbackend.Int8GPTQ(64, 0.02, activation_order), measure_hessian(inputs.to(device))
    ours = quantizer.quantize(weight.to(device), hessian).to("cpu")
    expected = textbook_gptq(weight, inputs.T @ inputs, ours.scales.repeat_interleave(64, 1), 0.02, activation_order)
    # A tie that float32 breaks the other way changes the rest of its row, so count whole rows.
    assert (ours.codes == expected).all(1).float().mean() >= 0.9
    assert (quantizer.quantize(weight).codes != expected).any(1).all()


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=repr)
def test_calibration_lowers_the_error_on_unseen_inputs(quantizer):
    weight, (seen, unseen) = heavy_tailed(64, 200), correlated_inputs(4000, 200).chunk(2)
    plain, fitted = (
        (unseen @ (quantizer.quantize(weight, hessian).decode() - weight).T).norm()
        for hessian in (None, measure_hessian(seen))
    )
    assert fitted < 0.7 * plain


@pytest.mark.parametrize("product_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [64, 60])
def test_refitted_scales_reach_the_least_squares_ones(size, product_dtype, device):
    weight, hessian = heavy_tailed(3, 600), measure_hessian(correlated_inputs(2000, 600))
    plain = round_weight(weight, spec := WeightSpec(3, 600, 4, "int", (1, size)), block_absmax(weight, spec) / 7)
    damped = hessian.matrix.double() + hessian.ridge(0.01) * torch.eye(600)
    members = torch.arange(600)[:, None] // size == torch.arange(10)
    bases = replace(plain, scales=torch.ones(3, 10)).decode().double()[:, :, None] * members
    best = torch.linalg.solve(bases.mT @ damped @ bases, bases.mT @ damped @ weight.double()[:, :, None])[:, :, 0]
    there = Hessian(hessian.matrix.to(device), product_dtype=product_dtype)
    found = refit_scales(weight.to(device), plain.to(device), there, sweeps=10).scales.cpu()
    assert (found - best).norm() < 0.03 * (plain.scales - best).norm()


@pytest.mark.parametrize("features", [4, 40, 400])
def test_a_few_huge_tokens_do_not_round_a_hessians_damping_away(features, device):
    inputs = torch.randn(5000, 1536)
    inputs[::500, :features] = 3000 * torch.randn(features)
    hessian, exact = measure_hessian(inputs.to(device, torch.bfloat16)), inputs.bfloat16().double()
    noise = torch.linalg.matrix_norm(hessian.matrix.cpu() - exact.T @ exact / len(exact), 2)
    assert noise < 0.1 * hessian.ridge(0.1)


@pytest.mark.parametrize("width", [1, 255, 700, 2100])
def test_a_hessian_of_16_bit_inputs_is_summed_in_float32(width, device):
    inputs = torch.randn(300, width)
    inputs[:, ::50] += 1000  # features that are huge in every token
    inputs = inputs.bfloat16()
    exact = inputs.double().T @ inputs.double() / len(inputs)
    with torch.autocast(device.type, torch.bfloat16):
        found = measure_hessian(inputs.to(device)).matrix.cpu()
    sizes = exact.diagonal().sqrt()
    assert ((found - exact).abs() / sizes.outer(sizes)).max() < 1e-5


@pytest.mark.parametrize("shape", [(1, 1), (5, 77), (130, 256), (7, 200)])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decoding_follows_the_definition_exactly(encoding, shape, device):
    weight = random_weight(encoding, *shape)
    spec = weight.spec
    row, column = torch.meshgrid(torch.arange(spec.rows), torch.arange(spec.columns), indexing="ij")
    block = row // spec.block[0], column // spec.block[1]
    if spec.wraps:
        block = (row * spec.columns + column) // spec.block[1]
    values = spec.table()[unpack_codes(weight.codes, spec.bits, spec.columns).long()]
    expected = (values - (weight.zeros[block] if spec.has_zeros else 0)) * weight.scales[block]
    for rows in (slice(None), slice(0, 0), slice(1, None, 2), torch.tensor([spec.rows - 1, 0])):
        found = weight.to(device).decode(rows)
        assert found.is_contiguous()
        assert torch.equal(found.cpu(), expected[rows])


def test_a_hessians_factors_solve_with_it(device):
    hessian, right = measure_hessian(correlated_inputs(100, 200).to(device)), torch.randn(200, 7, device=device)
    damped = hessian.matrix + hessian.ridge(0.3) * torch.eye(200, device=device)
    torch.testing.assert_close(damped @ hessian.factor(0.3).solve(right), right, atol=1e-4, rtol=1e-4)


def test_dead_columns_are_rounded_plainly_and_singular_hessians_survive():
    weight, inputs, quantizer = heavy_tailed(16, 128), correlated_inputs(3, 128), qbackend.Int8GPTQ(damping=1e-12)
    inputs[:, 5] = 0
    plain, fitted = quantizer.quantize(weight), quantizer.quantize(weight, measure_hessian(inputs))
    assert torch.equal(fitted.codes[:, 5], plain.codes[:, 5])
    assert (inputs @ (fitted.decode() - weight).T).norm() < (inputs @ (plain.decode() - weight).T).norm()
    assert torch.equal(quantizer.quantize(weight, Hessian(torch.zeros(128, 128))).codes, plain.codes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: qbackend.NF4(48),
        lambda: qbackend.FP8("row"),
        lambda: qbackend.Int8GPTQ(100),
        lambda: qbackend.Int8GPTQ(damping=0),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(qbackend.OptionError, match="must be"):
        make()
