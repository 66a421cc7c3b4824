"""The portable kernel against the reference, on random shapes and blocks. tests/simulated has it on another device."""

import random
from dataclasses import replace

import pytest
import torch
from helpers import ENCODINGS, relative_error

from qbackend.backends.portable import PortableKernel
from qbackend.conformance.samples import COMPACT_ENCODINGS, random_weight
from qbackend.core.stacks import stack_tensors
from qbackend.plugin import NF4_VALUES, DequantizingKernel, WeightSpec

KERNEL = PortableKernel()
EVERY_ENCODING = ENCODINGS | COMPACT_ENCODINGS


@pytest.fixture
def short_runs(monkeypatch):
    def row_runs(spec, *_):
        return (slice(start, min(start + 5, spec.rows)) for start in range(0, spec.rows, 5))

    monkeypatch.setattr(WeightSpec, "row_runs", row_runs)


def stacked(weights, device):
    return stack_tensors([KERNEL.prepare(weight.to(device)) for weight in weights])


def random_spec(draw):
    rows = draw.randint(1, 23)
    columns = draw.choice([1, 7, 24, 64, 90])
    bits, values = draw.choice(
        [(4, NF4_VALUES), (4, "int"), (8, "int"), (8, "e4m3"), (8, tuple(map(float, range(256))))]
    )
    spec = WeightSpec(rows, columns, bits, values, (draw.choice([1, 3, 32]), draw.choice([1, 6, 16, 128])))
    if draw.random() < 0.3:
        return replace(spec, block=(1, spec.block[1]), wraps=True)
    return replace(spec, has_zeros=values == "int" and draw.random() < 0.5)


def test_any_shape_and_block_gives_the_reference_exactly(short_runs, device):
    draw = random.Random(0)
    for _ in range(150):
        weight = random_weight(random_spec(draw))
        one_hot = torch.eye(weight.spec.columns, device=device)
        actual = KERNEL.multiply(one_hot, KERNEL.prepare(weight.to(device)), weight.spec, None)
        assert torch.equal(actual.T.cpu(), weight.decode()), weight.spec


@pytest.mark.parametrize("columns", [512, 330])
@pytest.mark.parametrize("encoding", EVERY_ENCODING)
def test_a_stack_of_any_encoding_gives_the_reference_exactly(encoding, columns, device):
    weights = [random_weight(EVERY_ENCODING[encoding](9, columns)) for _ in range(3)]
    expected = torch.stack([weight.decode() for weight in weights])
    assert torch.equal(KERNEL.dequantize(stacked(weights, device), weights[0].spec, torch.float32).cpu(), expected)


def test_tiles_hold_groups_of_any_sizes(device):
    draw = random.Random(0)
    for _ in range(60):
        weights = [random_weight(ENCODINGS["int8"](8, 16)) for _ in range(draw.randint(1, 7))]
        stack = stacked(weights, device), weights[0].spec
        popularity = [draw.random() ** 8 for _ in weights]
        groups = torch.tensor(draw.choices(range(len(weights)), popularity, k=draw.randint(1, 50)))
        x = torch.randn(len(groups), 16)
        actual = DequantizingKernel.multiply_groups(KERNEL, x.to(device), *stack, groups.to(device))
        expected = torch.stack([weights[group].decode() @ row for group, row in zip(groups, x, strict=True)])
        assert relative_error(actual, expected) < 1e-5
