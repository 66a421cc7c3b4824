"""How far a result may be from the reference, and how a product's error is scored."""

from functools import cache
from importlib.resources import files
from typing import Any

import torch
import yaml
from torch import Tensor

from qbackend.utils.dtypes import dtype_name


@cache
def limits() -> dict[str, Any]:
    return yaml.safe_load((files("qbackend.configs") / "tolerances.yaml").read_text(encoding="utf-8"))


def tolerance(kind: str, dtype: torch.dtype) -> float:
    return limits()[kind][dtype_name(dtype)]


def output_error(result: Tensor, products: Tensor, squares: Tensor, norms: Tensor, bias: Tensor | None) -> float:
    """The worst output's error, given the exact sums of its terms and of their squares, and its input row's length."""
    expected = products if bias is None else products + bias.cpu().double()
    # Under the smallest normal number, rounding is absolute and no longer relative.
    floor = torch.finfo(result.dtype).tiny * (1 + norms)
    size = torch.maximum(expected.abs(), products.abs()) + squares.sqrt() + floor
    return ((result.cpu().double() - expected).abs() / size).nan_to_num(torch.inf, torch.inf).max().item()
