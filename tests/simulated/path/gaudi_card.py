"""A simulated Gaudi card. It shows what is called and with what; never speed, real rounding or the graph compiler."""

import time
from collections import Counter
from functools import partial
from importlib import metadata

import gaudi_graphs as graphs
import gaudi_operations as operations
import torch
from host_device import KEY, HostDevice, aten, tensors_in

FORBIDDEN = {torch.float64, torch.complex64, torch.complex128, torch.uint16, torch.uint32, torch.uint64}
FORBIDDEN |= {torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
PRODUCTS = ("mm", "bmm", "addmm", "mv", "dot")
MOVES = ("_copy_from", "empty", "empty_strided")
READ_ON_THE_HOST = ("_local_scalar_dense", "bincount", "equal", "masked_select", "nonzero", "_unique2")
MEMORY = 96 * 10**9


class Card(HostDevice):
    def __init__(self):
        self.on_mode_change = lambda lazy: None
        self.reset()
        super().__init__("hpu", self._api())
        self._operations = torch.library.Library("hpu", "DEF")
        for name, schema in operations.SCHEMAS.items():
            self._operations.define(name + schema)
            function = partial(self._vendor_operation, name)
            self._operations.impl(name, partial(self.run, getattr(torch.ops.hpu, name).default, function=function), KEY)
            torch.library.register_fake(f"hpu::{name}", operations.SHAPES[name], lib=self._operations)
        torch._dynamo.register_backend(partial(graphs.compile_graph, self), name="hpu_backend")

    def reset(self):
        """Tests set these as they need."""
        self.generation, self.lazy = "GAUDI3", False
        self.software = tuple(map(int, metadata.version("habana-torch-plugin").split(".")[:2]))
        self.is_claimed = self.is_busy = self.flips_nibbles = self.drops_large_copies = self.pages = False
        self.largest_allocation = MEMORY
        self.capturing = None  # the operations so far of the HPU graph that is being captured
        self.is_in_compiled_graph = False
        self.forget_calls()

    def forget_calls(self):
        self.programs = set()  # outside a graph, an operation is compiled for each new set of shapes and dtypes
        self.graphs = self.replays = 0  # compiled, or captured
        self.compiled_operations = Counter()
        self.eager_fallbacks = Counter()
        self.uploads = []  # the dtype and shape of each tensor copied to the card

    @property
    def compilations(self):
        return len(self.programs) + self.graphs

    @property
    def lazy(self):
        return self._lazy

    @lazy.setter
    def lazy(self, lazy):
        """A real bridge fixes its mode as it is imported, so set this before a model is made."""
        self._lazy = lazy
        self.on_mode_change(lazy)

    @property
    def fp8_max(self):
        return 240.0 if self.generation == "GAUDI2" else 448.0

    def claim(self):
        if self.is_busy:
            raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")
        self.is_claimed = True

    def _api(self):
        def claiming(answer):
            return lambda device=None: self.claim() or answer()

        # No empty_cache, no argument to synchronize, and text where CUDA has structures.
        return {
            "init": self.claim,
            "synchronize": self.claim,
            "current_device": claiming(lambda: 0),
            "get_device_name": claiming(lambda: self.generation),
            "get_device_properties": claiming(lambda: f"(sramBaseAddress=0, dramSize={MEMORY})"),
            "get_device_capability": claiming(lambda: "1.22.0"),
            "mem_get_info": claiming(lambda: (MEMORY, MEMORY)),
            "is_bf16_supported": lambda: True,
            "wrap_in_hpu_graph": self._wrap_in_graph,
        }

    def _wrap_in_graph(self, module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
        operations.require(self.lazy, "HPU graphs exist only in lazy mode")
        module.forward = graphs.HpuGraph(self, module.forward)
        return module

    def _vendor_operation(self, name, *args, **kwargs):
        operations.require(self.generation != "GAUDI", f"Gaudi 1 has no {name}")
        return getattr(operations, name)(self, *args, **kwargs)

    def inspect(self, op, args, kwargs):
        self.claim()
        name = op.overloadpacket.__name__
        tensors = tensors_in((*args, *kwargs.values()))
        # A real card would run these on the host, or in another type, and say nothing.
        dtypes = {kwargs.get("dtype"), *(x.dtype for x in tensors if x.ndim and name != "_copy_from")}
        first_only = {torch.float16, operations.FP8} if self.generation == "GAUDI" else set()
        operations.require(not dtypes & (FORBIDDEN | first_only), f"{name} on {dtypes - {None}}")
        operations.require(name not in PRODUCTS or tensors[0].is_floating_point(), "matmul is float-only")
        operations.require(name != "gather" or tensors[0].dtype != torch.int64, "gather fails on int64 data")
        if op.namespace == "aten" and name not in MOVES:
            operations.require(operations.FP8 not in dtypes, f"{name} on FP8")
        if name.startswith("empty") and torch.Size(args[0]).numel() > self.largest_allocation:
            raise RuntimeError("[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::1073741824")
        if self.pages and op is aten.amax.out:
            time.sleep(tensors[0].nbytes / 1e8)

    def execute(self, op, operation, is_transfer):
        name = op.overloadpacket.__name__
        tensors = tensors_in(operation.args)
        is_masked = name.strip("_").startswith("index") and any(x.dtype == torch.bool for x in tensors[1:])
        if self.capturing is not None or self.is_in_compiled_graph:
            needs_host = is_transfer or is_masked or name in READ_ON_THE_HOST
            operations.require(not needs_host, f"{name} needs the host, and a graph cannot wait for that")
        elif not name.startswith("empty") and not (is_transfer and name in MOVES):
            sizes = [argument for argument in operation.args if name == "arange"]
            self.programs.add((name, *sizes, *((x.dtype, tuple(x.shape)) for x in tensors)))
        result = operation()
        if self.capturing is not None:
            self.capturing.append((operation, result))
        return result

    def copy(self, source, target, to_device, from_device):
        if to_device and not from_device:
            self.uploads.append((target.dtype, target.shape))
            if self.drops_large_copies and target.nbytes > 2**20:
                return target.zero_()
        if from_device and source.dtype == operations.FP8 != target.dtype:
            source = operations.fp8_values(self, source)
        return target.copy_(source)


card = Card()
