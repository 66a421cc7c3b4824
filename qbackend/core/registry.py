"""Finds plugins, and keeps what they hand over."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import pluggy
import torch

from qbackend.core.backend import Backend
from qbackend.core.format import Format
from qbackend.core.kernel import Kernel
from qbackend.core.quantizer import Quantizer
from qbackend.errors import OptionError, first_line, unknown_choice

PROJECT = "qbackend"
API_VERSION = 1  # goes up when a plugin written for the last one could misbehave
BUILT_INS = (
    "qbackend.backends.portable",
    "qbackend.backends.cpu",
    "qbackend.backends.cuda",
    "qbackend.backends.hpu",
    "qbackend.quantizers",
    "qbackend.formats",
)

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class Hooks:
    @hookspec
    def qbackend_backends(self) -> Iterable[Backend]:
        raise NotImplementedError

    @hookspec
    def qbackend_formats(self) -> Iterable[Format]:
        raise NotImplementedError

    @hookspec
    def qbackend_kernels(self) -> Iterable[Kernel]:
        raise NotImplementedError

    @hookspec
    def qbackend_quantizers(self) -> Iterable[Quantizer]:
        raise NotImplementedError


class Registry:
    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.formats: dict[str, Format] = {}
        self.kernels: dict[str, Kernel] = {}
        self.quantizers: dict[str, Quantizer] = {}
        self.broken: dict[str, str] = {}  # plugin name to the reason

    def add(self, plugin: object) -> None:
        """Take all that a plugin offers, or raise and take none of it."""
        if (version := getattr(plugin, "qbackend_api", None)) != API_VERSION:
            raise OptionError(f"The plugin has qbackend_api = {version!r}, and this qbackend needs {API_VERSION}.")
        # A manager of its own, so that a failure belongs to one plugin and leaves nothing behind.
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(Hooks)
        manager.register(plugin)
        manager.check_pending()
        kinds = {"backends": Backend, "formats": Format, "kernels": Kernel, "quantizers": Quantizer}
        tables: dict[str, dict[str, Any]] = {kind: dict(getattr(self, kind)) for kind in kinds}
        for kind, base in kinds.items():
            for offer in (item for items in getattr(manager.hook, f"qbackend_{kind}")() for item in items):
                if not isinstance(offer, base):
                    raise OptionError(f"qbackend_{kind} gave {offer!r}, which is not a {base.__name__} object.")
                for name in (offer.name, *getattr(offer, "aliases", ())):  # type: ignore[attr-defined]
                    if name in tables[kind]:
                        raise OptionError(f"A {base.__name__.lower()} named {name!r} is already registered.")
                    tables[kind][name] = offer
        vars(self).update(tables)

    def quantizer(self, quant: str | Quantizer) -> Quantizer:
        if isinstance(quant, Quantizer):
            return quant
        if not isinstance(quant, str) or quant not in self.quantizers:
            raise unknown_choice("quantizer", quant, self.quantizers)
        return self.quantizers[quant]

    def backend(self, device_type: str) -> Backend:
        if device_type not in self.backends:
            raise unknown_choice("device", device_type, ["auto", *self.backends])
        return self.backends[device_type]

    def kernels_for(self, device: torch.device) -> list[Kernel]:
        """The kernels that might serve a device, best first."""
        candidates = [kernel for kernel in self.kernels.values() if kernel.device_type in (None, device.type)]
        return sorted(candidates, key=lambda kernel: -kernel.priority)


@cache
def registry() -> Registry:
    found = Registry()
    for module in BUILT_INS:
        found.add(import_module(module))
    for entry in sorted(entry_points(group=PROJECT), key=lambda entry: entry.name):
        try:
            found.add(entry.load())
        except Exception as error:  # a broken plugin must leave the others working
            found.broken[entry.name] = f"{type(error).__name__}: {first_line(error)}"
    return found


def register(plugin: object) -> None:
    """Add a plugin to this process: a module or object with `qbackend_*` hooks."""
    registry().add(plugin)
