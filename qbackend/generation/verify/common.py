"""What the checks of the fast paths share.

They run on a private copy of the model, so other threads can go on calling the model itself.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qbackend.checks.blocks import worst_token_error
from qbackend.checks.tolerances import tolerance
from qbackend.errors import ConsistencyError

LONGEST_CHECKED_WINDOW = 2**15  # a longer cache would take memory that the plan does not count
WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size")


def require_close(subject: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The worst token's error. Raises `ConsistencyError` if it is over the limit for a block."""
    error = worst_token_error(actual, expected)
    limit = tolerance("block", dtype)
    if error > limit:
        raise ConsistencyError(f"{subject} is off by {error:.3g}, and the limit is {limit:g}.")
    return error


def declared_sliding_window(model: PreTrainedModel) -> int:
    """The config's longest attention window, or 0. It is read apart from the fused step's own description."""
    config = model.config.get_text_config()
    sizes = [getattr(config, name, None) for name in WINDOW_SETTINGS]
    return max((size for size in sizes if isinstance(size, int) and size <= LONGEST_CHECKED_WINDOW), default=0)


def first_of_each_kind(model: PreTrainedModel, kinds: Sequence[object]) -> list[int]:
    """The index of the first block of each kind, where `kinds` and the config's layer types tell them apart."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(kinds)
    firsts: dict[object, int] = {}
    for index, kind in enumerate(zip(kinds, layer_types, strict=False)):
        firsts.setdefault(kind, index)
    return list(firsts.values())


def run_only(blocks: Sequence[nn.Module], chosen: Collection[int]) -> None:
    """Have every block but the chosen ones repeat the first one's output, at no cost."""
    outputs: list[object] = []
    blocks[min(chosen)].register_forward_hook(lambda _, __, output: outputs.append(output))
    for index, block in enumerate(blocks):
        if index not in chosen:
            block.forward = lambda *_, **__: outputs[-1]


def seeded_normal(shape: Sequence[int], seed: int, like: Tensor) -> Tensor:
    """Random values that are the same on every device, with the device and dtype of `like`."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu").to(like)
