"""Weights with compact scales, offsets, or 5- and 6-bit codes: their values, and plugins that do not know them."""

import pickle
from dataclasses import replace

import pytest
import torch

from qbackend.checks.kernels import KernelChecker
from qbackend.conformance.samples import COMPACT_ENCODINGS, random_weight
from qbackend.core.registry import registry
from qbackend.core.stacks import WeightStack
from qbackend.core.widening import widen
from qbackend.loading.memory import held_bytes
from qbackend.nn.stack import QuantizedStack
from qbackend.parallel.shard_plan import INPUTS, OUTPUTS, cut, join
from qbackend.plugin import Kernel, QuantizedLinear, ScaleSpec, WeightSpec, pack_codes, unpack_codes

CPU = torch.device("cpu")
every_encoding = pytest.mark.parametrize("encoding", COMPACT_ENCODINGS)


class FirstKernel(Kernel):
    """Knows only float32 scales and codes of 4 or 8 bits, as a kernel that declares no features may."""

    name = "first"
    priority = 100

    def refusal(self, spec, device, dtype):
        assert spec.bits in (4, 8) and spec.scales == ScaleSpec() and spec.offsets is None

    def multiply(self, x, packed, spec, bias):
        assert packed.keys() == {"codes", "scales"} and packed["scales"].dtype == torch.float32
        return torch.nn.functional.linear(x, self.to_dense(packed, spec, x.dtype), bias)


@pytest.fixture
def first_kernel(monkeypatch):
    monkeypatch.setattr(registry(), "kernels", {"first": FirstKernel(), "portable": registry().kernels["portable"]})


def sample(encoding, rows=12, columns=512):
    return random_weight(COMPACT_ENCODINGS[encoding](rows, columns))


def assert_same(found, expected):
    assert found.spec == expected.spec
    torch.testing.assert_close(found.tensors(), expected.tensors(), rtol=0, atol=0)


def element(weight, row, column):
    """One element of a weight, straight from the definition."""
    spec = weight.spec
    position = row * spec.columns + column

    def per_block(encoding, stored, super_scales):
        value = stored[position // spec.block[1]] if spec.wraps else stored[row, column // spec.block[1]]
        value = encoding.table()[int(value)] if value.dtype == torch.uint8 else value.float()
        if encoding.flat:
            return value * super_scales[position // encoding.super_block] + weight.scale_constant[0]
        factor = super_scales[row, column // encoding.super_block].float() if encoding.super_block else 1
        return value / factor if encoding.divides else value * factor

    code = unpack_codes(weight.codes[row], spec.bits, spec.columns)[column]
    scaled = spec.table()[int(code)] * per_block(spec.scales, weight.scales, weight.super_scales)
    return scaled + per_block(spec.offsets, weight.offsets, weight.super_offsets) if spec.offsets else scaled


def test_codes_of_5_and_6_bits_have_the_documented_layout():
    codes = torch.zeros(32, dtype=torch.uint8)
    codes[0] = 0b10011
    codes[31] = 0b10101
    assert pack_codes(codes, 5).tolist() == [0x30, *[0] * 14, 0x05, 0x80, 0, 0, 0x01]
    assert pack_codes(codes * 2, 6).tolist() == [0x60, *[0] * 14, 0x0A, 0x80, *[0] * 6, 0x02]
    for bits in (5, 6):
        codes = torch.randint(2**bits, (3, 2, 77), dtype=torch.uint8)
        assert torch.equal(unpack_codes(pack_codes(codes, bits), bits, 77), codes)


@every_encoding
@pytest.mark.parametrize("columns", [512, 301])
def test_every_form_and_any_rows_have_the_defined_values(encoding, columns):
    weight = sample(encoding, 70, columns)
    dense = weight.decode()
    for row, column in [(69, columns - 1), *zip(range(0, 70, 5), range(0, columns, 21), strict=False)]:
        assert dense[row, column] == element(weight, row, column)
    rows = torch.tensor([69, 3, 3, 40])
    for form in weight.spec.forms():
        widened = widen(weight, form)
        widened.validate()
        assert torch.equal(widened.decode(), dense)
        widened.take_rows(rows).validate()
        assert torch.equal(widened.decode(rows), dense[rows])


@every_encoding
def test_a_kernel_without_features_gets_an_exact_wider_form_or_is_passed_over(encoding, first_kernel):
    weight = sample(encoding)
    layer = QuantizedLinear("layer", weight, None, CPU, torch.float32, KernelChecker())
    assert layer.choice.rejected == ({"first": "does not support offsets"} if weight.spec.offsets else {})
    held = sum(tensor.nbytes for tensor in (*layer.packed.values(), *layer.extras.values()))
    assert held == held_bytes(weight.spec, CPU, torch.float32)

    x = torch.randn(3, 512, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, weight.decode().sum(0).expand(3, -1))
    assert_same(pickle.loads(pickle.dumps(layer.bfloat16())).quantized_weight(), weight)


@every_encoding
@pytest.mark.parametrize("is_stack", [False, True])
def test_state_dicts_hold_the_stored_form_and_may_come_with_float32_scales(encoding, is_stack, first_kernel):
    def draw():
        return WeightStack.of([sample(encoding) for _ in range(3)]) if is_stack else sample(encoding)

    if is_stack:
        layer = QuantizedStack("stack", draw(), CPU, torch.float32, KernelChecker())
    else:
        layer = QuantizedLinear("layer", draw(), None, CPU, torch.float32, KernelChecker())
    other = draw()
    for weight in (other, widen(other, other.spec.with_float32_scales())):
        layer.load_state_dict(weight.tensors())
        torch.testing.assert_close(dict(layer.state_dict()), weight.tensors(), rtol=0, atol=0)
        expected = torch.stack([expert.decode() for expert in other]) if is_stack else other.decode()
        assert torch.equal(layer.dequantize(), expected)


@every_encoding
@pytest.mark.parametrize(("axis", "num_ranks"), [(OUTPUTS, 2), (INPUTS, 2), (INPUTS, 4)])
def test_shards_have_the_values_of_the_whole(encoding, axis, num_ranks):
    weight = sample(encoding)
    shards = [cut("layer", weight, axis, rank, num_ranks) for rank in range(num_ranks)]
    for shard, expected in zip(shards, weight.decode().chunk(num_ranks, axis), strict=True):
        shard.validate()
        assert torch.equal(shard.decode(), expected)
    assert torch.equal(join(shards, axis).decode(), weight.decode())


@pytest.mark.parametrize(
    ("encoding", "name", "value", "message"),
    [
        ("mxfp4", "scales", 255, "a scale is NaN"),
        ("nvfp4", "scales", 0x7F, "a scale is NaN"),
        ("nvfp4-divided", "super_scales", 0, "a scale is NaN or infinite"),
        ("q4_k", "super_offsets", float("inf"), "an offset is NaN"),
    ],
)
def test_scales_that_are_not_finite_are_refused(encoding, name, value, message):
    weight = sample(encoding)
    getattr(weight, name)[-1, -1] = value
    with pytest.raises(ValueError, match=message):
        weight.validate()
    with pytest.raises(ValueError, match=f"{name} must be present"):
        replace(weight, **{name: None}).validate()


@pytest.mark.parametrize(
    "changes",
    [
        {"bits": 5, "values": "e4m3"},
        {"values": "uint"},
        {"offsets": ScaleSpec()},
        {"scales": ScaleSpec("float16"), "block": (2, 32)},
        {"scales": ScaleSpec("float16"), "wraps": True},
        {"scales": ScaleSpec("int8", 48)},
    ],
)
def test_specs_that_have_no_meaning_are_refused(changes):
    with pytest.raises(ValueError):
        replace(WeightSpec(8, 256, 4, "int", (1, 32)), **changes)
