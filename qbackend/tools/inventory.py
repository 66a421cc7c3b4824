"""What is installed, and which devices it finds."""

from collections.abc import Iterator
from typing import Any

from rich.table import Table

from qbackend.core.devices import list_devices
from qbackend.core.registry import registry
from qbackend.errors import BackendUnavailableError
from qbackend.utils.dtypes import dtype_name
from qbackend.utils.tables import Result, size_text, table


class Inventory(Result):
    def __init__(self) -> None:
        found = registry()
        self._data: dict[str, Any] = {
            "devices": [],
            "unavailable": {},
            "quantizers": sorted({quantizer.name for quantizer in found.quantizers.values()}),
            "formats": sorted(found.formats),
            "broken_plugins": dict(found.broken),
        }
        for backend in sorted(found.backends.values(), key=lambda backend: -backend.priority):
            try:
                self._data["devices"] += [
                    {
                        "device": str(info.device),
                        "name": info.name,
                        "memory": info.memory,
                        "dtypes": [dtype_name(dtype) for dtype in backend.dtypes(info.device)],
                        "kernels": [kernel.name for kernel in found.kernels_for(info.device)],
                    }
                    for info in list_devices(backend)
                ]
            except BackendUnavailableError as error:
                self._data["unavailable"][backend.name] = str(error)

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def tables(self) -> Iterator[Table]:
        data = self._data
        rows = (
            [x["device"], x["name"], size_text(x["memory"]), ", ".join(x["dtypes"]), ", ".join(x["kernels"])]
            for x in data["devices"]
        )
        yield table(["device", "name", "memory", "dtypes", "kernels"], rows)
        facts = [
            *((f"no {name}", reason) for name, reason in data["unavailable"].items()),
            ("quantizers", ", ".join(data["quantizers"])),
            ("formats", ", ".join(data["formats"])),
            *((f"broken plugin {name}", reason) for name, reason in data["broken_plugins"].items()),
        ]
        yield table(["", ""], facts)


def devices() -> Inventory:
    """The devices that can be used, and the reason for each backend or plugin that cannot."""
    return Inventory()
