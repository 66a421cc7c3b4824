"""Queries of the bridge, Intel's PyTorch plugin for Gaudi (`habana_frameworks`). Only `generation` claims the card."""

import re
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType

import torch

from qbackend.plugin import BackendUnavailableError, first_line

DISTRIBUTION = "habana-torch-plugin"
OLDEST_SOFTWARE = (1, 22)


def runtime() -> ModuleType:
    """Import the bridge and return `torch.hpu`, which in lazy mode does not exist before that."""
    if find_spec("habana_frameworks") is None:
        raise BackendUnavailableError("the Gaudi bridge (habana_frameworks) is not installed; see docs/gaudi.md")
    try:
        import_module("habana_frameworks.torch")
    except Exception as error:  # an AssertionError, when torch is not the build that the bridge was made for
        raise BackendUnavailableError(
            f"the Gaudi bridge fails to import beside torch {torch.__version__} ({first_line(error)}); "
            "reinstall the torch that came with the Gaudi software"
        ) from error
    return torch.hpu  # type: ignore[attr-defined]


def software() -> str:
    """The installed version of the Gaudi software, or "unknown"."""
    versions = (distribution.version for distribution in metadata.distributions(name=DISTRIBUTION))
    return next(versions, "unknown")


def is_lazy() -> bool:
    """Whether the bridge is in lazy mode, where it collects operations into a graph until `mark_step`."""
    return import_module("habana_frameworks.torch.utils.internal").is_lazy()


def generation() -> str:
    """The card's model: "GAUDI", "GAUDI2" or "GAUDI3"."""
    return runtime().get_device_name()


def operation_refusal(name: str, dtype: torch.dtype) -> str | None:
    """Why `torch.ops.hpu.<name>` cannot be relied on here, or None if it can."""
    if generation() == "GAUDI":
        return "needs Gaudi 2 or later"
    version = tuple(int(number) for number in re.findall(r"\d+", software()))
    if version[:2] < OLDEST_SOFTWARE:
        major, minor = OLDEST_SOFTWARE
        return f"needs Gaudi software {major}.{minor} or later, not {software()}"
    if dtype == torch.float16:
        return "needs bfloat16 or float32"
    if not hasattr(torch.ops.hpu, name):
        return f"needs torch.ops.hpu.{name}, which this bridge lacks"
    return None
