"""The cases that every kernel meets, for each encoding and dtype that it accepts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from qbackend.checks.probe import Probe
from qbackend.checks.tolerances import output_error, tolerance
from qbackend.conformance.case import NotRunError, require
from qbackend.conformance.samples import SpecFor, random_weight
from qbackend.core.backend import Backend
from qbackend.core.devices import list_devices
from qbackend.core.kernel import Kernel, Packed
from qbackend.core.packing import pack_codes
from qbackend.core.registry import registry
from qbackend.core.weights import QuantizedWeight, WeightSpec, round_inputs
from qbackend.nn import custom_op, functional

SHAPE = (144, 1152)  # neither a power of two, and both whole numbers of the usual groups
TILE_EDGES = (2, 4, 8, 16, 32, 64, 128)
SMALL_SHAPE = (64, 256)
MANY_ROWS = (300, 1031, 4099)
MANY_CALLS = 260
LARGE_LAYERS = ((2**14 + 128, 128), (64, 2**14 + 128), (4096, 4096))
DISTINCT_ROWS = 256
GUARD_BYTES = 2**16
LARGE_SHAPE, LARGE_NEEDS = (2**16 + 256, 2**15), 40 * 10**9


def same_bits(first: Tensor, second: Tensor) -> bool:
    first, second = first.cpu(), second.cpu()
    as_bytes = (x.contiguous().flatten().view(torch.uint8) for x in (first, second))
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*as_bytes)


@dataclass
class Subject:
    kernel: Kernel
    device: torch.device
    spec_for: SpecFor
    dtype: torch.dtype

    @property
    def backend(self) -> Backend:
        return registry().backend(self.device.type)

    def specs(self, shapes: Iterable[tuple[int, int]]) -> list[WeightSpec]:
        """Of the shapes that the kernel accepts."""
        specs = [self.spec_for(*shape) for shape in shapes]
        reasons = [self.kernel.refusal(spec, self.device, self.dtype) for spec in specs]
        if all(reasons):
            raise NotRunError(f"the kernel {reasons[0]}")
        return [spec for spec, reason in zip(specs, reasons, strict=True) if not reason]

    def layers(self, shapes: Iterable[tuple[int, int]]) -> list["Layer"]:
        return [Layer(self, random_weight(spec)) for spec in self.specs(shapes)]

    def small_layer(self) -> "Layer":
        return Layer(self, random_weight(self.specs([SMALL_SHAPE, SHAPE])[0]))

    def layer(self) -> "Layer":
        return self.layers([SHAPE])[0]

    def prepare(self, weight: QuantizedWeight) -> Packed:
        with self.backend.guard(self.device):
            packed = self.kernel.prepare(weight.to(self.backend.work_device(self.device)))
        return {name: tensor.to(self.device) for name, tensor in packed.items()}


class Layer:
    def __init__(self, subject: Subject, weight: QuantizedWeight) -> None:
        self.subject, self.weight, self.dense = subject, weight, weight.decode().double()
        self.packed = subject.prepare(weight)

    def inputs(self, *rows: int) -> Tensor:
        return torch.randn(*rows, self.weight.spec.columns).to(self.subject.dtype).to(self.subject.device)

    def bias(self) -> Tensor:
        return torch.randn(self.weight.spec.rows).to(self.subject.dtype).to(self.subject.device)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.multiply(self.subject.kernel, self.packed, self.weight.spec, x, bias)

    def verify(self, x: Tensor, bias: Tensor | None = None, result: Tensor | None = None) -> None:
        spec, result = self.weight.spec, self(x, bias) if result is None else result
        where = f"for {list(x.shape[:-1])} rows by {spec.rows} x {spec.columns}"
        require(
            (result.dtype, result.device) == (x.dtype, x.device), f"it gave {result.dtype} on {result.device} {where}"
        )
        rows = x.cpu().reshape(-1, spec.columns)
        rows = (round_inputs(rows) if spec.fp8_inputs else rows).double()
        sums = rows @ self.dense.T, rows.square() @ self.dense.square().T
        error = output_error(result.reshape(-1, spec.rows), *sums, rows.norm(dim=1, keepdim=True), bias)
        limit = tolerance("kernel", x.dtype)
        require(error <= limit, f"the error is {error:.3g} {where}, and the limit is {limit:g}")


def row_counts(subject: Subject) -> None:
    layer = subject.layer()
    edges = (*TILE_EDGES, *subject.kernel.row_thresholds(layer.weight.spec))
    for rows in sorted({edge + side for edge in edges for side in (-1, 0, 1)} - {0}):
        layer.verify(layer.inputs(rows))


def many_rows(subject: Subject) -> None:
    """Long prompts: past the last threshold that the kernel admits to, and past the usual sizes of a tile or grid."""
    layer = subject.small_layer()
    for rows in MANY_ROWS:
        layer.verify(layer.inputs(rows))


def bias(subject: Subject) -> None:
    layer = subject.layer()
    for rows in (1, 19, *(edge + 1 for edge in subject.kernel.row_thresholds(layer.weight.spec))):
        layer.verify(layer.inputs(rows), layer.bias())


def widths(subject: Subject) -> None:
    edges = [edge + side for edge in (16, 64, 128) for side in (-1, 0, 1)]
    for layer in subject.layers([(1, 1), *((edge, 256) for edge in edges), *((40, edge) for edge in edges), (33, 330)]):
        for rows in (3, 19):
            layer.verify(layer.inputs(rows))


def model_shapes(subject: Subject) -> None:
    # A race between programs shows only when a large device is full.
    is_large = subject.backend.work_device(subject.device).type != "cpu"
    for layer in subject.layers([(320, 960), (576, 1536), *[(4096, 4096)] * is_large]):
        for rows in (1, 24, *[256] * is_large):
            layer.verify(layer.inputs(rows))


def _large_weight(spec: WeightSpec) -> QuantizedWeight:
    """A random weight whose rows are drawn from a few hundred, since drawing every code takes longer than the case."""
    if spec.wraps or spec.rows <= DISTINCT_ROWS:
        return random_weight(spec)
    few = random_weight(replace(spec, rows=DISTINCT_ROWS, block=(1, spec.block[1])))
    picks = torch.randint(DISTINCT_ROWS, (spec.rows,))
    first_in_block = picks[:: spec.block[0]]
    zeros = None if few.zeros is None else few.zeros[first_in_block]
    return QuantizedWeight(spec, few.codes.index_select(0, picks), few.scales[first_in_block], zeros)


def _probe_every_output(subject: Subject, weight: QuantizedWeight) -> None:
    """With the load check's reference, which never holds the whole weight in float64."""
    spec = weight.spec
    packed = subject.prepare(weight)
    probe = Probe(weight, None, subject.dtype, stride=1)
    try:
        probe.require(lambda x: functional.multiply(subject.kernel, packed, spec, x.to(subject.device), None), [1, 19])
    except ValueError as error:
        raise AssertionError(f"for a layer of {spec.rows} x {spec.columns}, {error}") from error


def large_layers(subject: Subject) -> None:
    """Every output of layers as tall, as wide and as large as an 8B model's."""
    for spec in subject.specs(LARGE_LAYERS):
        _probe_every_output(subject, _large_weight(spec))


def every_code(subject: Subject) -> None:
    """Each value alone, in each position of a word, must come out exactly."""
    layer = subject.layer()
    spec, zeros = layer.weight.spec, layer.weight.zeros
    codes = ((torch.arange(spec.rows)[:, None] * 2 + torch.arange(spec.columns)) % 2**spec.bits).to(torch.uint8)
    codes[spec.table().isnan()[codes.long()]] = 0
    layer = Layer(subject, QuantizedWeight(spec, pack_codes(codes, spec.bits), torch.ones(spec.scale_shape), zeros))
    picks = torch.eye(spec.columns, dtype=subject.dtype)[:64]
    for x in (*picks.split(4), picks):
        found, expected = layer(x.to(subject.device)).cpu().double(), x.double() @ layer.dense.T
        # Scaling inputs to FP8 and back is not exact, and a device may hold the weights in its own FP8 range.
        slack = (expected.abs() * 2**-7 + 2**-9) * spec.fp8_inputs
        require(((found - expected.to(subject.dtype)).abs() <= slack).all(), "a code decodes to the wrong value")


def input_layouts(subject: Subject) -> None:
    layer = subject.layer()
    shifted = layer.inputs(4).flatten()[1 : 1 + 3 * SHAPE[1]].view(3, -1)
    for x in (layer.inputs(), layer.inputs(2, 3, 2), layer.inputs(6)[::2], layer.inputs(5).T.contiguous().T, shifted):
        require(layer(x).shape == (*x.shape[:-1], SHAPE[0]), f"the result has the wrong shape for {list(x.shape)}")
        layer.verify(x)


def degenerate_inputs(subject: Subject) -> None:
    layer = subject.layer()
    require(layer(layer.inputs(0)).shape == (0, SHAPE[0]), "the result for no rows has the wrong shape")
    require(not layer(layer.inputs(3) * 0).cpu().any(), "zeros do not give zeros")
    for exponent in (-10, 9) if subject.dtype == torch.float16 else (-60, 60):
        for rows in (2, 19):
            layer.verify(layer.inputs(rows) * 2.0**exponent)


class _GuardedAllocations(TorchDispatchMode):
    """Puts every uninitialized tensor in the middle of a larger one, filled with bytes that read as NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.guards: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ not in ("empty", "new_empty", "empty_like") or not result.is_contiguous():
            return result
        room = torch.full((result.nbytes + 2 * GUARD_BYTES,), 0xFF, dtype=torch.uint8, device=result.device)
        self.guards += [room[:GUARD_BYTES], room[-GUARD_BYTES:]]
        return room[GUARD_BYTES:-GUARD_BYTES].view(result.dtype).view(result.shape)


def guarded(work: Callable[[], Tensor], rows: int) -> Tensor:
    with _GuardedAllocations() as allocations:
        result = work()
    require(all((guard.cpu() == 0xFF).all() for guard in allocations.guards), f"it wrote out of bounds at {rows} rows")
    return result


def guard_bytes(subject: Subject) -> None:
    for layer in subject.layers([SHAPE, (33, 256)]):
        for rows in (1, 5, 19, 67):
            x = layer.inputs(rows)
            layer.verify(x, result=guarded(partial(layer, x), rows))


def inputs_unchanged(subject: Subject) -> None:
    layer = subject.layer()
    require(torch.equal(layer.weight.decode().double(), layer.dense), "prepare changed the weight that it was given")
    for rows in (1, 19):
        given = [layer.inputs(rows), layer.bias(), *layer.packed.values()]
        before = [tensor.cpu().clone() for tensor in given]
        layer(*given[:2])
        require(all(map(same_bits, given, before)), "multiply changed a tensor that it was given")


def independent_rows(subject: Subject) -> None:
    layer = subject.layer()
    for rows in (3, 40):
        x = layer.inputs(rows)
        loud = torch.cat([x[:1] * 1000, x[1:2], x[2:] * torch.nan])
        require(same_bits(layer(x)[1], layer(loud)[1]), f"a row depends on its neighbours at {rows} rows")


def repeatable(subject: Subject) -> None:
    layer = subject.layer()
    for x in (layer.inputs(1), layer.inputs(40)):
        first = layer(x)
        kept = first.cpu().clone()
        layer(x * 2)
        require(same_bits(first, kept), "a later call overwrote an earlier result")
        require(all(same_bits(layer(x), kept) for _ in range(8)), "the same call gives different bits")


def many_calls(subject: Subject) -> None:
    """As in a long generation, where a counter can wrap, a pool run out, or a tuner switch methods."""
    layer = subject.small_layer()
    x = layer.inputs(MANY_CALLS)
    layer.verify(x, result=torch.cat([layer(row) for row in x.split(1)]))
    layer.verify(layer.inputs(19))


def batch_invariance(subject: Subject) -> None:
    if not subject.kernel.batch_invariant:
        raise NotRunError("the kernel does not claim it")
    layer = subject.layer()
    x = layer.inputs(max((16, *subject.kernel.row_thresholds(layer.weight.spec))) + 19)
    whole = layer(x)
    for rows in (1, 2, 3, 5, 9, 17):
        require(same_bits(layer(x[-rows:]), whole[-rows:]), f"a row's bits differ in a batch of {rows}")


def another_device_current(subject: Subject) -> None:
    others = [info.device for info in list_devices(subject.backend) if info.device != subject.device]
    if not others:
        raise NotRunError("there is no other device")
    layer = subject.layer()
    with subject.backend.guard(others[0]):
        layer.verify(layer.inputs(3))


def side_stream(subject: Subject) -> None:
    module = torch.get_device_module(subject.device)
    if subject.device.type == "cpu" or not hasattr(module, "stream"):
        raise NotRunError("the device has no streams")
    layer = subject.layer()
    with subject.backend.guard(subject.device):
        x, busy = layer.inputs(3), torch.ones(4096, 4096, device=subject.device)
        layer(x)
        subject.backend.synchronize(subject.device)
        with module.stream(module.Stream()):
            # The input is ready only after slow work, so a launch on another stream reads it too early.
            late = x * (busy @ busy @ busy)[0, 0].sign().neg().to(x.dtype)
            layer.verify(late, result=layer(late))


def graph_replay(subject: Subject) -> None:
    layer = subject.layer()
    op_key = custom_op.encode_op_key(subject.kernel, layer.packed, layer.weight.spec)
    for rows in (2, 40):
        x = layer.inputs(rows)

        def work(x: Tensor = x) -> Tensor:
            return custom_op.operator(x, None, list(layer.packed.values()), op_key)

        with subject.backend.guard(subject.device):
            replay = subject.backend.capture(subject.device, work)
            if replay is work:
                raise NotRunError("the backend captures nothing")
            replay()
            layer.verify(x.copy_(layer.inputs(rows)), result=replay())


def past_two_to_the_31(subject: Subject) -> None:
    work_device = subject.backend.work_device(subject.device)
    room = registry().backend(work_device.type).free_memory(work_device) or 0
    spec = subject.spec_for(*LARGE_SHAPE)
    if min(room, subject.backend.free_memory(subject.device) or 0) < LARGE_NEEDS:
        raise NotRunError(f"it needs {LARGE_NEEDS // 10**9} GB")
    if work_device.type == "cpu" or spec.block[0] > 256:
        raise NotRunError("it is for weights that are repacked on a device, and can be stacked from small ones")
    head, tail = subject.layers([(256, spec.columns)] * 2)
    parts: dict[str, Any] = {
        name: torch.cat([*[part.to(work_device)] * (spec.rows // 256 - 1), tail.weight.tensors()[name].to(work_device)])
        for name, part in head.weight.tensors().items()
    }
    packed = subject.prepare(replace(head.weight, spec=spec, **parts))
    for rows in (1, 19):
        x = head.inputs(rows)
        tail.verify(x, result=functional.multiply(subject.kernel, packed, spec, x, None)[:, -256:])


def exact_unpacking(subject: Subject) -> None:
    for layer in subject.layers([SHAPE, (1, 1), (64, 128), (130, 201), (7, 1000)]):
        restored, given = functional.restore(subject.kernel, layer.packed, layer.weight.spec), layer.weight.tensors()
        restored.validate()
        require(
            all(same_bits(part, given[name]) for name, part in restored.tensors().items()),
            "restore does not undo prepare",
        )


def exact_decoding(subject: Subject) -> None:
    if type(subject.kernel).to_dense is Kernel.to_dense:
        raise NotRunError("the kernel has no decoder of its own")
    for layer in subject.layers([SHAPE, (1, 1), (130, 201)]):
        dense = functional.to_dense(subject.kernel, layer.packed, layer.weight.spec, subject.dtype)
        require(torch.equal(dense.cpu(), layer.dense.to(subject.dtype)), "to_dense is not the reference's")


IN_EVERY_DTYPE = (row_counts, many_rows, bias, every_code, exact_decoding, degenerate_inputs, batch_invariance)
IN_ONE_DTYPE = (
    widths, model_shapes, large_layers, input_layouts, guard_bytes, inputs_unchanged, independent_rows, repeatable,
    many_calls, another_device_current, side_stream, graph_replay, past_two_to_the_31, exact_unpacking,
)  # fmt: skip
