"""Quantized inference for transformers models: fast on each device, and checked on load."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qbackend.errors import (
    BackendUnavailableError,
    CheckpointError,
    CompatibilityWarning,
    ConsistencyError,
    OptionError,
    PlacementError,
    QBackendError,
    SlowPathWarning,
)

if TYPE_CHECKING:
    from qbackend.calibration.files import DataFile
    from qbackend.checkpoints.pretrained import load_tokenizer
    from qbackend.core.registry import register
    from qbackend.loading.load import load, plan
    from qbackend.loading.patch import patch_transformers
    from qbackend.loading.quantization_config import QBackendConfig
    from qbackend.loading.release import release
    from qbackend.loading.report import report
    from qbackend.quantizers import FP8, NF4, Int8GPTQ
    from qbackend.tools.compare import compare
    from qbackend.tools.inventory import devices
    from qbackend.tools.trace_file import save_trace

__all__ = [
    "FP8",
    "NF4",
    "BackendUnavailableError",
    "CheckpointError",
    "CompatibilityWarning",
    "ConsistencyError",
    "DataFile",
    "Int8GPTQ",
    "OptionError",
    "PlacementError",
    "QBackendConfig",
    "QBackendError",
    "SlowPathWarning",
    "compare",
    "devices",
    "load",
    "load_tokenizer",
    "patch_transformers",
    "plan",
    "register",
    "release",
    "report",
    "save_trace",
]

# These need torch, which takes seconds to import, so each is imported from its module on first use.
_LAZY_MODULES = {
    "DataFile": "calibration.files",
    "FP8": "quantizers",
    "NF4": "quantizers",
    "Int8GPTQ": "quantizers",
    "QBackendConfig": "loading.quantization_config",
    "compare": "tools.compare",
    "save_trace": "tools.trace_file",
    "devices": "tools.inventory",
    "load": "loading.load",
    "load_tokenizer": "checkpoints.pretrained",
    "patch_transformers": "loading.patch",
    "plan": "loading.load",
    "register": "core.registry",
    "release": "loading.release",
    "report": "loading.report",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'qbackend' has no attribute {name!r}")
    return getattr(import_module(f"qbackend.{_LAZY_MODULES[name]}"), name)
