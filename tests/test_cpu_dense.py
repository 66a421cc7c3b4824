"""The CPU's matmul with unquantized weights."""

import pytest
import torch
from helpers import relative_error

from qbackend.backends.cpu.dense import TOKEN_BLOCK, add_dense_matmul
from qbackend.backends.cpu.program import Program


def multiply(x, weight, dtype, **operands):
    program = Program()
    out = torch.full((len(x), len(weight)), torch.nan, dtype=dtype)
    add_dense_matmul(program, x, weight, out, **operands)
    program.run()
    return out


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "width"),
    [(torch.float32, torch.bfloat16, 96), (torch.float32, torch.float16, 20), (torch.bfloat16, torch.bfloat16, 96)],
)
def test_any_number_of_tokens_gives_the_bits_of_a_float32_weight(x_dtype, weight_dtype, width):
    x = torch.randn(TOKEN_BLOCK + 9, 2 * width).to(x_dtype)[:, width:]
    weight = torch.randn(53, width).to(weight_dtype)
    bias = torch.randn(53)
    residual = torch.randn(len(x), 53)
    expected = multiply(x.float(), weight.float(), torch.float32, bias=bias, residual=residual)
    assert relative_error(expected, x.double() @ weight.double().T + bias + residual) < 1e-6
    for count in (*range(1, 10), len(x)):
        actual = multiply(x[-count:], weight, torch.float32, bias=bias, residual=residual[-count:])
        assert torch.equal(actual, expected[-count:])


def test_bfloat16_outputs_do_not_depend_on_the_number_of_tokens():
    x = torch.randn(9, 64).bfloat16()
    weight = torch.randn(37, 64).bfloat16()
    expected = multiply(x, weight, torch.bfloat16)
    assert relative_error(expected, x.double() @ weight.double().T) < 2**-8
    for count in range(1, 9):
        assert torch.equal(multiply(x[:count], weight, torch.bfloat16), expected[:count])
