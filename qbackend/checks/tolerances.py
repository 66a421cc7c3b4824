"""How far a result may be from the reference, and how its error is measured."""

from functools import cache
from importlib.resources import files
from typing import Literal, TypedDict

import torch
import yaml
from torch import Tensor

from qbackend.utils.dtypes import dtype_name


class Limits(TypedDict):
    """The contents of configs/tolerances.yaml, which explains each entry."""

    kernel: dict[str, float]
    block: dict[str, float]
    reference_weights: int
    rounding_multiple: float
    growth_multiple: float
    rounding: dict[int, float]


@cache
def limits() -> Limits:
    """Read the limits, once."""
    return yaml.safe_load((files("qbackend.configs") / "tolerances.yaml").read_text(encoding="utf-8"))


def tolerance(kind: Literal["kernel", "block"], dtype: torch.dtype) -> float:
    """The largest error that a kernel or a block may have in this compute dtype."""
    return limits()[kind][dtype_name(dtype)]


def coarsest(dtype: torch.dtype, *others: torch.dtype | None) -> torch.dtype:
    """The least exact of these dtypes."""
    return max((dtype, *filter(None, others)), key=lambda each: torch.finfo(each).eps)


def output_error(result: Tensor, exact: Tensor, squares: Tensor, norms: Tensor, bias: Tensor | None) -> float:
    """The relative error of a matmul's worst output.

    `exact` is `x @ weight.T` in float64, `squares` is `x**2 @ (weight**2).T`, and `norms` has each input row's norm.
    """
    expected = exact if bias is None else exact + bias.cpu().double()
    # Under the smallest normal number, rounding is absolute and no longer relative.
    floor = torch.finfo(result.dtype).tiny * (1 + norms)
    size = torch.maximum(expected.abs(), exact.abs()) + squares.sqrt() + floor
    errors = (result.cpu().double() - expected).abs() / size
    return errors.nan_to_num(torch.inf, torch.inf).max().item()


def token_errors(actual: Tensor, expected: Tensor, given: Tensor | None = None) -> Tensor:
    """Each token's error, relative to its norm in `expected` or in the block's input `given`, whichever is larger."""
    expected = expected.cpu().double()
    actual = actual.cpu().double().reshape(expected.shape)
    size = expected.norm(dim=-1)
    if given is not None and given.shape == expected.shape:
        size = size.maximum(given.cpu().double().norm(dim=-1))
    errors = (actual - expected).norm(dim=-1) / size.clamp(min=1e-30)
    return errors.nan_to_num(torch.inf, torch.inf)


def worst_token_error(actual: Tensor, expected: Tensor, given: Tensor | None = None) -> float:
    """The largest of `token_errors`."""
    return token_errors(actual, expected, given).max().item()
