"""What Intel's PyTorch bridge offers here. Only `generation` claims the card."""

import re
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch

from qbackend.plugin import BackendUnavailableError, first_line

DISTRIBUTION = "habana-torch-plugin"
OLDEST_SOFTWARE = (1, 22)


def runtime() -> Any:
    """`torch.hpu`, which in lazy mode exists only once the bridge has been imported by name."""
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
    return next((found.version for found in metadata.distributions(name=DISTRIBUTION)), "unknown")


def is_lazy() -> bool:
    return import_module("habana_frameworks.torch.utils.internal").is_lazy()


def generation() -> str:
    return runtime().get_device_name()


def operation_refusal(name: str, dtype: torch.dtype) -> str | None:
    """Why one of the vendor's operations cannot be relied on."""
    if generation() == "GAUDI":
        return "needs Gaudi 2 or later"
    if tuple(map(int, re.findall(r"\d+", software())[:2])) < OLDEST_SOFTWARE:
        return f"needs Gaudi software {'.'.join(map(str, OLDEST_SOFTWARE))} or later, not {software()}"
    if dtype == torch.float16:
        return "needs bfloat16 or float32"
    return None if hasattr(torch.ops.hpu, name) else f"needs torch.ops.hpu.{name}, which this bridge lacks"
