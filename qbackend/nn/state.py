"""What qbackend keeps on a model that it has loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import nn

from qbackend.core.collectives import Collectives

if TYPE_CHECKING:
    from qbackend.generation.engine import Engine
    from qbackend.loading.report import LoadRecord
    from qbackend.parallel.tensor_parallel import TensorParallel

STATE_ATTRIBUTE = "_qbackend_state"
STOCK_CLASS_ATTRIBUTE = "_qbackend_stock_class"


@dataclass(frozen=True)
class ModelState:
    """All of qbackend's state for one model. Read it with `state_of`."""

    record: "LoadRecord | None" = None  # what the load chose and measured
    engine: "Engine | None" = None  # the fast paths; without one, the ordinary forward runs
    tensor_parallel: "TensorParallel | None" = None  # set if the model is one rank's shard
    # The dtype that each tensor had in the source, and under "" that of the source as a whole.
    stored_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)


_NO_STATE = ModelState()


def state_of(model: nn.Module) -> ModelState:
    """The module's own state, which is empty unless `load` returned it. A wrapper does not answer for its model."""
    return vars(model).get(STATE_ATTRIBUTE, _NO_STATE)


def ranks_of(model: nn.Module) -> Collectives | None:
    """The collectives of a model that is one rank's shard."""
    tensor_parallel = state_of(model).tensor_parallel
    return None if tensor_parallel is None else tensor_parallel.ranks


def set_state(model: nn.Module, state: ModelState) -> None:
    """Replace the model's state."""
    vars(model)[STATE_ATTRIBUTE] = state


def stock_class(model: nn.Module) -> type[nn.Module]:
    """The model's class without qbackend's overrides."""
    return getattr(type(model), STOCK_CLASS_ATTRIBUTE, type(model))
