"""Finds the built-in and installed plugins, and holds their backends, formats, kernels and quantizers by name."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from itertools import chain
from typing import TypeVar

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

Entry = TypeVar("Entry", bound=Backend | Format | Kernel | Quantizer)

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)  # decorates each hook of a plugin


class Hooks:
    """The functions that a plugin may define. Each returns the objects of one kind that the plugin adds."""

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
    """All that the plugins have added, by name."""

    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.formats: dict[str, Format] = {}
        self.kernels: dict[str, Kernel] = {}
        self.quantizers: dict[str, Quantizer] = {}
        self.broken: dict[str, str] = {}  # each installed plugin that was left out, and why

    def add(self, plugin: object) -> None:
        """Add all that a plugin offers, or raise and add none of it."""
        version = getattr(plugin, "qbackend_api", None)
        if version != API_VERSION:
            raise OptionError(f"The plugin has qbackend_api = {version!r}, and this qbackend needs {API_VERSION}.")
        # A manager of its own, so that a failure belongs to one plugin and leaves nothing behind.
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(Hooks)
        manager.register(plugin)
        manager.check_pending()
        backends = _extended(self.backends, manager.hook.qbackend_backends, Backend)
        formats = _extended(self.formats, manager.hook.qbackend_formats, Format)
        kernels = _extended(self.kernels, manager.hook.qbackend_kernels, Kernel)
        quantizers = _extended(self.quantizers, manager.hook.qbackend_quantizers, Quantizer)
        # Only now that nothing can fail.
        self.backends = backends
        self.formats = formats
        self.kernels = kernels
        self.quantizers = quantizers

    def quantizer(self, quant: str | Quantizer) -> Quantizer:
        """The quantizer that a `quant=` argument stands for."""
        if isinstance(quant, Quantizer):
            return quant
        if not isinstance(quant, str) or quant not in self.quantizers:
            raise unknown_choice("quantizer", quant, self.quantizers)
        return self.quantizers[quant]

    def backend(self, device_type: str) -> Backend:
        """The backend for a torch device type. Raises `OptionError` if there is none."""
        if device_type not in self.backends:
            raise unknown_choice("device", device_type, ["auto", *self.backends])
        return self.backends[device_type]

    def kernels_for(self, device: torch.device) -> list[Kernel]:
        """The kernels that run on a device, highest priority first."""
        candidates = [kernel for kernel in self.kernels.values() if kernel.device_type in (None, device.type)]
        return sorted(candidates, key=lambda kernel: -kernel.priority)


def _extended(table: dict[str, Entry], hook: pluggy.HookCaller, base_class: type) -> dict[str, Entry]:
    """A copy of `table` that also has the objects which `hook` returns, under their names and aliases."""
    table = dict(table)
    entries: Iterable[Entry] = chain.from_iterable(hook())
    for entry in entries:
        if not isinstance(entry, base_class):
            raise OptionError(f"{hook.name} gave {entry!r}, which is not a {base_class.__name__} object.")
        for name in (entry.name, *getattr(entry, "aliases", ())):
            if name in table:
                raise OptionError(f"A {base_class.__name__.lower()} named {name!r} is already registered.")
            table[name] = entry
    return table


@cache
def registry() -> Registry:
    """The process's registry. The first call imports the built-in plugins, and then the installed ones."""
    plugins = Registry()
    for module in BUILT_INS:
        plugins.add(import_module(module))
    for entry_point in sorted(entry_points(group=PROJECT), key=lambda entry_point: entry_point.name):
        try:
            plugins.add(entry_point.load())
        except Exception as error:  # a broken plugin must leave the others working
            plugins.broken[entry_point.name] = f"{type(error).__name__}: {first_line(error)}"
    return plugins


def register(plugin: object) -> None:
    """Add a plugin to this process without installing it: a module or object with `qbackend_*` hooks."""
    registry().add(plugin)
