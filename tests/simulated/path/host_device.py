"""A torch device whose tensors are kept in host memory, built on torch's PrivateUse1 slot.

Installing one is process-wide and final, and rests on private torch interfaces, so it needs its own process.
"""

import types
from collections import Counter
from functools import cache, partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
KEY = "PrivateUse1"
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
SET_STORAGE = aten.set_.source_Storage_storage_offset
COPIES = (aten._copy_from.default, aten.copy_.default)
TAKE_HOST_INDICES = (aten.index.Tensor, aten.index.Tensor_out, aten._index_put_impl_.default)


# These two do for an operation's arguments and results what torch's pytrees would, in a fraction of the time.
def mapped(function, value):
    if isinstance(value, list | tuple):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


@cache
def tensor_parameters(op):
    return [index for index, parameter in enumerate(op._schema.arguments) if str(parameter.type) == "Tensor"]


class HostDevice:
    """Subclasses override `inspect`, `execute` and `copy` to give the device its rules and its faults."""

    def __init__(self, name, api):
        self.name = name
        self.calls = Counter()
        self.module = types.ModuleType(f"torch.{name}")
        vars(self.module).update(
            is_available=lambda: True,
            is_initialized=lambda: True,
            device_count=lambda: 1,
            current_device=lambda: 0,
            _is_in_bad_fork=lambda: False,
            manual_seed_all=lambda seed: None,
            get_rng_state=lambda device=None: torch.get_rng_state(),
            set_rng_state=lambda state, device=None: None,
            get_amp_supported_dtype=lambda: [torch.bfloat16],
            Stream=type("Stream", (), {}),
            Event=type("Event", (), {}),
        )
        vars(self.module).update(api)
        _setup_privateuseone_for_python_backend(name, backend_module=self.module)
        self.device = torch.device(name, 0)
        self._register()

    def inspect(self, op, args, kwargs):
        """Raise if the device would not run this. The tensors are host views."""

    def execute(self, op, operation, is_transfer):
        """Run an operation, which is bound to host views. A transfer has a tensor on the host as well."""
        return operation()

    def copy(self, source, target, to_device, from_device):
        target.copy_(source)

    def holds(self, value):
        return isinstance(value, torch.Tensor) and value.device.type == self.name

    def _register(self):
        self._libraries = everything, operators = (
            torch.library.Library("_", "IMPL"),
            torch.library.Library("aten", "IMPL"),
        )
        everything.fallback(self.run, KEY)
        everything.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
        for op in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
            operators.impl(op, lambda *args, op=op, **kwargs: self.run(op, *args, **kwargs), KEY)
        # Views only rewrite sizes and strides, so the CPU's code makes ones that really alias.
        for op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default):
            operators.impl(op, lambda *args, op=op, **kwargs: op.redispatch(ON_CPU, *args, **kwargs), KEY)

        def set_storage(tensor, storage, offset=0, size=None, stride=()):
            size = [storage.nbytes() // tensor.itemsize] if size is None else size
            return SET_STORAGE.redispatch(ON_CPU, tensor, storage, offset, size, stride)

        for name in ("set_.source_Storage", "set_.source_Storage_storage_offset"):
            operators.impl(name, set_storage, KEY)
        for key in (KEY, f"Autograd{KEY}"):  # or tied weights come apart in `.to()`
            operators.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
        stock_clone = torch.UntypedStorage.clone  # crashes on this device, and deepcopy calls it
        torch.UntypedStorage.clone = lambda storage: (
            self._storage(storage.host.clone()) if storage.device.type == self.name else stock_clone(storage)
        )

    def _storage(self, host):
        storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), self.device, host.nbytes())
        storage.host = host
        return storage

    def _attach(self, tensor, host):
        storage = self._storage(host.untyped_storage())
        SET_STORAGE.redispatch(ON_CPU, tensor, storage, host.storage_offset(), host.shape, host.stride())
        return tensor

    def _host_view(self, tensor):
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())

    def run(self, op, *args, function=None, **kwargs):
        tensors = tensors_in((*args, *kwargs.values()))
        views = {id(tensor): (tensor, self._host_view(tensor)) for tensor in tensors if self.holds(tensor)}
        is_transfer = any(id(tensor) not in views and (tensor.ndim or op in COPIES) for tensor in tensors)
        if is_transfer and op not in COPIES + TAKE_HOST_INDICES:
            raise RuntimeError(f"Expected all tensors to be on the {self.name.upper()} device, in {op}")

        def to_host(value):
            if id(value) in views:
                return views[id(value)][1]
            return torch.device("cpu") if isinstance(value, torch.device) and value.type == self.name else value

        host_args = mapped(to_host, args)
        host_kwargs = {name: mapped(to_host, value) for name, value in kwargs.items()}
        self.calls[str(op)] += 1
        self.inspect(op, host_args, host_kwargs)
        if op is aten._copy_from.default:
            copy = partial(self.copy, *host_args[:2], to_device=self.holds(args[1]), from_device=self.holds(args[0]))
            self.execute(op, copy, is_transfer)
            return args[1]
        if any(isinstance(args[index], int | float) for index in tensor_parameters(op) if index < len(args)):
            function = function or op.overloadpacket  # a number was passed as a tensor
        result = self.execute(op, partial(function or op, *host_args, **host_kwargs), is_transfer)

        for tensor, view in views.values():
            if (tensor.shape, tensor.stride(), tensor.data_ptr()) != (view.shape, view.stride(), view.data_ptr()):
                self._attach(tensor, view)  # the operation resized it
        originals = {id(view): tensor for tensor, view in views.values()}

        def to_device(host):
            if not isinstance(host, torch.Tensor):
                return host
            if id(host) in originals:
                return originals[id(host)]
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self._attach(torch._C._acc.create_empty_tensor((0,), host.dtype), host)

        return mapped(to_device, result)
