"""What is installed, and which devices it finds."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.table import Table

from qbackend.core.backend import Backend
from qbackend.core.devices import list_devices
from qbackend.core.registry import registry
from qbackend.errors import BackendUnavailableError
from qbackend.utils.dtypes import dtype_name
from qbackend.utils.tables import Result, size_text, table


@dataclass(frozen=True)
class UsableDevice:
    """A device, and what can run on it."""

    device: str
    name: str
    memory: int | None
    dtypes: list[str]
    kernels: list[str]


def _usable_devices(backend: Backend) -> list[UsableDevice]:
    return [
        UsableDevice(
            device=str(info.device),
            name=info.name,
            memory=info.memory,
            dtypes=[dtype_name(dtype) for dtype in backend.dtypes(info.device)],
            kernels=[kernel.name for kernel in registry().kernels_for(info.device)],
        )
        for info in list_devices(backend)
    ]


class Inventory(Result):
    """The usable devices, quantizers and formats, and the reason for each backend or plugin that is not usable."""

    def __init__(self) -> None:
        plugins = registry()
        self.quantizers = sorted({quantizer.name for quantizer in plugins.quantizers.values()})
        self.formats = sorted(plugins.formats)
        self.broken_plugins = dict(plugins.broken)
        self.devices: list[UsableDevice] = []
        self.unavailable: dict[str, str] = {}
        for backend in sorted(plugins.backends.values(), key=lambda backend: -backend.priority):
            try:
                self.devices += _usable_devices(backend)
            except BackendUnavailableError as error:
                self.unavailable[backend.name] = str(error)

    def to_dict(self) -> dict[str, Any]:
        return {
            "devices": [asdict(device) for device in self.devices],
            "unavailable": self.unavailable,
            "quantizers": self.quantizers,
            "formats": self.formats,
            "broken_plugins": self.broken_plugins,
        }

    def tables(self) -> Iterator[Table]:
        rows = [
            [entry.device, entry.name, size_text(entry.memory), ", ".join(entry.dtypes), ", ".join(entry.kernels)]
            for entry in self.devices
        ]
        yield table(["device", "name", "memory", "dtypes", "kernels"], rows)
        facts = [(f"no {name}", reason) for name, reason in self.unavailable.items()]
        facts.append(("quantizers", ", ".join(self.quantizers)))
        facts.append(("formats", ", ".join(self.formats)))
        facts += [(f"broken plugin {name}", reason) for name, reason in self.broken_plugins.items()]
        yield table(["", ""], facts)


def devices() -> Inventory:
    """The devices that can be used, and the reason for each backend or plugin that cannot."""
    return Inventory()
