"""The cases that every kernel meets, for each encoding and dtype that it accepts.

A function's name is the last part of its case's name. In messages, "rows" are the rows of the input: tokens.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qbackend.checks.probe import Probe
from qbackend.conformance.case import NotRunError, require, same_bits
from qbackend.conformance.samples import random_weight
from qbackend.conformance.subject import SHAPE, Layer, Subject, guarded
from qbackend.core.devices import list_devices
from qbackend.core.kernel import Kernel
from qbackend.core.packing import pack_codes
from qbackend.core.registry import registry
from qbackend.core.scales import ScaleSpec
from qbackend.core.weights import QuantizedWeight, WeightSpec
from qbackend.nn import custom_op, functional

TILE_EDGES = (2, 4, 8, 16, 32, 64, 128)
MANY_ROWS = (300, 1031, 4099)
MANY_CALLS = 260
LARGE_LAYERS = ((2**14 + 128, 128), (64, 2**14 + 128), (4096, 4096))
DISTINCT_ROWS = 256  # of a large weight, which repeats them
LARGEST_EXPONENT = 40  # of a scale, so that outputs and their squares stay finite
HUGE_SHAPE = (2**16 + 256, 2**15)  # more than 2^31 elements
HUGE_NEEDS_BYTES = 40 * 10**9


def row_counts(subject: Subject) -> None:
    """Batch sizes around the usual tile sizes, and around each at which the kernel changes method."""
    layer = subject.layer()
    edges = (*TILE_EDGES, *subject.kernel.row_thresholds(layer.weight.spec))
    for num_tokens in sorted({edge + side for edge in edges for side in (-1, 0, 1)} - {0}):
        layer.verify(layer.inputs(num_tokens))


def many_rows(subject: Subject) -> None:
    """Long prompts: past the last threshold that the kernel admits to, and past the usual sizes of a tile or grid."""
    layer = subject.small_layer()
    for num_tokens in MANY_ROWS:
        layer.verify(layer.inputs(num_tokens))


def bias(subject: Subject) -> None:
    """A bias is added once, in each of the kernel's methods."""
    layer = subject.layer()
    for num_tokens in (1, 19, *(edge + 1 for edge in subject.kernel.row_thresholds(layer.weight.spec))):
        layer.verify(layer.inputs(num_tokens), layer.bias())


def widths(subject: Subject) -> None:
    """Layers whose sizes are not whole numbers of tiles."""
    edges = [edge + side for edge in (16, 64, 128) for side in (-1, 0, 1)]
    shapes = [(1, 1)]
    shapes += [(out_features, 256) for out_features in edges]
    shapes += [(40, in_features) for in_features in edges]
    shapes.append((33, 330))
    for layer in subject.layers(shapes):
        for num_tokens in (3, 19):
            layer.verify(layer.inputs(num_tokens))


def model_shapes(subject: Subject) -> None:
    """Layers of real models' sizes."""
    shapes = [(320, 960), (576, 1536)]
    batch_sizes = [1, 24]
    if subject.backend.work_device(subject.device).type != "cpu":
        # A race between programs shows only when a large device is full.
        shapes.append((4096, 4096))
        batch_sizes.append(256)
    for layer in subject.layers(shapes):
        for num_tokens in batch_sizes:
            layer.verify(layer.inputs(num_tokens))


def _large_weight(spec: WeightSpec) -> QuantizedWeight:
    """A random weight whose rows are drawn from a few hundred, since drawing every code takes longer than the case."""
    if spec.wraps or spec.scales.flat or spec.rows <= DISTINCT_ROWS:
        return random_weight(spec)
    distinct = random_weight(replace(spec, rows=DISTINCT_ROWS, block=(1, spec.block[1])))
    picks = torch.randint(DISTINCT_ROWS, (spec.rows,))
    first_in_block = picks[:: spec.block[0]]
    per_block = {name: tensor[first_in_block] for name, tensor in distinct.tensors().items() if name != "codes"}
    return QuantizedWeight(spec, distinct.codes.index_select(0, picks), extras={}, **per_block)


def _probe_every_output(subject: Subject, weight: QuantizedWeight) -> None:
    """Compare every output with the load check's reference, which never holds the whole weight in float64."""
    spec = weight.spec
    packed = subject.prepare(weight)
    probe = Probe(weight, None, subject.dtype, stride=1)
    try:
        probe.require(
            lambda x: functional.multiply(subject.kernel, packed, spec, x.to(subject.device), None),
            [1, 19],
            subject.limit,
        )
    except ValueError as error:
        raise AssertionError(f"for a layer of {spec.rows} x {spec.columns}, {error}") from error


def large_layers(subject: Subject) -> None:
    """Every output of layers as tall, as wide and as large as an 8B model's."""
    for spec in subject.specs(LARGE_LAYERS):
        _probe_every_output(subject, _large_weight(spec))


def _unscaled(weight: QuantizedWeight) -> QuantizedWeight:
    """The same codes and zero points, with scales of one and no offsets."""
    tensors = weight.tensors()
    tensors |= {name: torch.ones_like(tensors[name]) for name in tensors.keys() & {"scales", "super_scales"}}
    tensors |= {name: torch.zeros_like(tensors[name]) for name in tensors.keys() & {"offsets", "scale_constant"}}
    if weight.scales.dtype == torch.uint8:
        tensors["scales"] *= weight.spec.scales.table().tolist().index(1.0)
    return QuantizedWeight(weight.spec, extras={}, **tensors)


def every_code(subject: Subject) -> None:
    """Each value alone, in each position of a word, must come out exactly, or within the kernel's own precision."""
    layer = subject.layer()
    spec = layer.weight.spec
    codes = ((torch.arange(spec.rows)[:, None] * 2 + torch.arange(spec.columns)) % 2**spec.bits).to(torch.uint8)
    codes[spec.table().isnan()[codes.long()]] = 0
    layer = Layer(subject, replace(_unscaled(layer.weight), codes=pack_codes(codes, spec.bits)))
    one_hot = torch.eye(spec.columns, dtype=subject.dtype)[:64]
    for x in (*one_hot.split(4), one_hot):
        result = layer(x.to(subject.device)).cpu().double()
        expected = x.double() @ layer.dense.T
        error = (result - expected.to(subject.dtype)).abs()
        # Scaling inputs to FP8 and back is not exact, and a device may hold the weights in its own FP8 range.
        slack = expected.abs() * 2**-7 + 2**-9 if spec.fp8_inputs else 0.0
        if subject.kernel.precision:
            slack += expected.abs() * subject.limit
        require((error <= slack).all(), "a code dequantizes to the wrong value")


def _every_stored_value(encoding: ScaleSpec, rows: int) -> Tensor:
    """For each row, another stored scale: each 8-bit code in turn, or floats of both signs down to subnormal ones."""
    index = torch.arange(rows)
    if not encoding.is_8_bit:
        return (1.25 * (-2.0) ** (index % 32 - 24)).to(encoding.dtype)
    exponents = encoding.table().abs().log2()
    codes = ((exponents.abs() <= LARGEST_EXPONENT) | exponents.isneginf()).nonzero().flatten()
    return codes[index % len(codes)].to(torch.uint8).view(encoding.dtype)


def every_scale(subject: Subject) -> None:
    """Each value that a scale or an offset can be stored as, in an output of its own, where no other hides it."""
    if subject.dtype == torch.float16:
        raise NotRunError("float16 cannot hold such weights")
    (spec,) = subject.specs([(256, SHAPE[1])])
    weight = random_weight(spec)
    tensors = weight.tensors()
    for name, encoding in (("scales", spec.scales), ("offsets", spec.offsets)):
        if encoding is not None:
            tensors[name] = _every_stored_value(encoding, spec.rows)[:, None].expand(spec.scale_shape).contiguous()
    layer = Layer(subject, QuantizedWeight(spec, extras={}, **tensors))
    for num_tokens in (1, 19):
        layer.verify(layer.inputs(num_tokens))


def input_layouts(subject: Subject) -> None:
    """Inputs of any rank, stride and alignment."""
    layer = subject.layer()
    misaligned = layer.inputs(4).flatten()[1 : 1 + 3 * SHAPE[1]].view(3, -1)
    one_dimensional = layer.inputs()
    four_dimensional = layer.inputs(2, 3, 2)
    strided = layer.inputs(6)[::2]
    column_major = layer.inputs(5).T.contiguous().T
    for x in (one_dimensional, four_dimensional, strided, column_major, misaligned):
        require(layer(x).shape == (*x.shape[:-1], SHAPE[0]), f"the result has the wrong shape for {list(x.shape)}")
        layer.verify(x)


def degenerate_inputs(subject: Subject) -> None:
    """No tokens, zeros, and very small and very large activations."""
    layer = subject.layer()
    require(layer(layer.inputs(0)).shape == (0, SHAPE[0]), "the result for no rows has the wrong shape")
    require(not layer(layer.inputs(3) * 0).cpu().any(), "zeros do not give zeros")
    exponents = (-10, 9) if subject.dtype == torch.float16 else (-60, 60)
    for exponent in exponents:
        for num_tokens in (2, 19):
            layer.verify(layer.inputs(num_tokens) * 2.0**exponent)


def guard_bytes(subject: Subject) -> None:
    """The kernel writes all of its output, and nothing beyond it."""
    for layer in subject.layers([SHAPE, (33, 256)]):
        for num_tokens in (1, 5, 19, 67):
            x = layer.inputs(num_tokens)
            layer.verify(x, result=guarded(partial(layer, x), num_tokens))


def inputs_unchanged(subject: Subject) -> None:
    """Neither `prepare` nor `multiply` changes its arguments."""
    layer = subject.layer()
    require(torch.equal(layer.weight.decode().double(), layer.dense), "prepare changed the weight that it was given")
    for num_tokens in (1, 19):
        x = layer.inputs(num_tokens)
        layer_bias = layer.bias()
        given = [x, layer_bias, *layer.packed.values()]
        before = [tensor.cpu().clone() for tensor in given]
        layer(x, layer_bias)
        require(all(map(same_bits, given, before)), "multiply changed a tensor that it was given")


def independent_rows(subject: Subject) -> None:
    """One token's result does not change when its neighbours are huge or NaN."""
    layer = subject.layer()
    for num_tokens in (3, 40):
        x = layer.inputs(num_tokens)
        loud = torch.cat([x[:1] * 1000, x[1:2], x[2:] * torch.nan])
        require(same_bits(layer(x)[1], layer(loud)[1]), f"a row depends on its neighbours at {num_tokens} rows")


def repeatable(subject: Subject) -> None:
    """The same call gives the same bits, in a tensor that later calls leave alone."""
    layer = subject.layer()
    for x in (layer.inputs(1), layer.inputs(40)):
        earlier = layer(x)
        kept = earlier.cpu().clone()
        layer(x * 2)
        require(same_bits(earlier, kept), "a later call overwrote an earlier result")
        require(all(same_bits(layer(x), kept) for _ in range(8)), "the same call gives different bits")


def many_calls(subject: Subject) -> None:
    """As in a long generation, where a counter can wrap, a pool run out, or a tuner switch methods."""
    layer = subject.small_layer()
    x = layer.inputs(MANY_CALLS)
    layer.verify(x, result=torch.cat([layer(row) for row in x.split(1)]))
    layer.verify(layer.inputs(19))


def batch_invariance(subject: Subject) -> None:
    """A kernel that claims `batch_invariant` gives a token the same bits in a batch of any size."""
    if not subject.kernel.batch_invariant:
        raise NotRunError("the kernel does not claim it")
    layer = subject.layer()
    x = layer.inputs(max((16, *subject.kernel.row_thresholds(layer.weight.spec))) + 19)
    whole = layer(x)
    for num_tokens in (1, 2, 3, 5, 9, 17):
        require(
            same_bits(layer(x[-num_tokens:]), whole[-num_tokens:]), f"a row's bits differ in a batch of {num_tokens}"
        )


def another_device_current(subject: Subject) -> None:
    """The kernel runs on its input's device, whichever one is current."""
    others = [info.device for info in list_devices(subject.backend) if info.device != subject.device]
    if not others:
        raise NotRunError("there is no other device")
    layer = subject.layer()
    with subject.backend.guard(others[0]):
        layer.verify(layer.inputs(3))


def side_stream(subject: Subject) -> None:
    """The kernel launches on the current stream."""
    module = torch.get_device_module(subject.device)
    if subject.device.type == "cpu" or not hasattr(module, "stream"):
        raise NotRunError("the device has no streams")
    layer = subject.layer()
    with subject.backend.guard(subject.device):
        x = layer.inputs(3)
        busy = torch.ones(4096, 4096, device=subject.device)
        layer(x)
        subject.backend.synchronize(subject.device)
        with module.stream(module.Stream()):
            # The input is ready only after slow work, so a launch on another stream reads it too early.
            late = x * (busy @ busy @ busy)[0, 0].sign().neg().to(x.dtype)
            layer.verify(late, result=layer(late))


def graph_replay(subject: Subject) -> None:
    """A captured graph, such as a CUDA graph, gives the right result for new inputs."""
    layer = subject.layer()
    op_key = custom_op.encode_op_key(subject.kernel, layer.packed, layer.weight.spec)
    for num_tokens in (2, 40):
        x = layer.inputs(num_tokens)

        def work(x: Tensor = x) -> Tensor:
            return custom_op.operator(x, None, list(layer.packed.values()), op_key)

        with subject.backend.guard(subject.device):
            replay = subject.backend.capture(subject.device, work)
            if replay is work:
                raise NotRunError("the backend captures nothing")
            replay()
            x.copy_(layer.inputs(num_tokens))
            layer.verify(x, result=replay())


def past_two_to_the_31(subject: Subject) -> None:
    """A weight so large that 32-bit offsets overflow."""
    work_device = subject.backend.work_device(subject.device)
    free_for_repacking = registry().backend(work_device.type).free_memory(work_device) or 0
    free_on_device = subject.backend.free_memory(subject.device) or 0
    if min(free_for_repacking, free_on_device) < HUGE_NEEDS_BYTES:
        raise NotRunError(f"it needs {HUGE_NEEDS_BYTES // 10**9} GB")
    (spec,) = subject.specs([HUGE_SHAPE])
    if work_device.type == "cpu" or spec.block[0] > DISTINCT_ROWS or spec.scales.flat:
        raise NotRunError("it is for weights that are repacked on a device, and can be stacked from small ones")
    # The weight is many copies of `head`, and then `tail`, whose outputs are compared.
    head, tail = subject.layers([(DISTINCT_ROWS, spec.columns)] * 2)
    num_copies = spec.rows // DISTINCT_ROWS - 1
    tensors = {}
    for name, tensor in head.weight.tensors().items():
        copies = [tensor.to(work_device)] * num_copies
        tensors[name] = torch.cat([*copies, tail.weight.tensors()[name].to(work_device)])
    packed = subject.prepare(QuantizedWeight(spec, extras={}, **tensors))
    for num_tokens in (1, 19):
        x = head.inputs(num_tokens)
        result = functional.multiply(subject.kernel, packed, spec, x, None)
        tail.verify(x, result=result[:, -DISTINCT_ROWS:])


def exact_unpacking(subject: Subject) -> None:
    """`restore` gives back exactly the weight that `prepare` was given."""
    for layer in subject.layers([SHAPE, (1, 1), (64, 128), (130, 201), (7, 1000)]):
        restored = functional.restore(subject.kernel, layer.packed, layer.weight.spec)
        restored.validate()
        given = layer.weight.tensors()
        for name, tensor in restored.tensors().items():
            require(same_bits(tensor, given[name]), "restore does not undo prepare")


def exact_decoding(subject: Subject) -> None:
    """`to_dense` dequantizes exactly as the reference does."""
    if type(subject.kernel).to_dense is Kernel.to_dense:
        raise NotRunError("the kernel has no to_dense of its own")
    for layer in subject.layers([SHAPE, (1, 1), (130, 201)]):
        dense = functional.to_dense(subject.kernel, layer.packed, layer.weight.spec, subject.dtype)
        require(torch.equal(dense.cpu(), layer.dense.to(subject.dtype)), "to_dense is not the reference's")


def exact_look_up(subject: Subject) -> None:
    """`look_up` gives exactly the reference's rows, for indices in any order and with repeats."""
    if not subject.kernel.looks_up:
        raise NotRunError("the kernel has no look_up")
    for layer in subject.layers([SHAPE, (1, 1), (130, 201)]):
        spec = layer.weight.spec
        for indices in (torch.tensor([spec.rows - 1]), torch.randperm(2 * spec.rows) // 2):
            rows = functional.look_up(subject.kernel, layer.packed, spec, indices.to(subject.device), subject.dtype)
            is_exact = rows.dtype == subject.dtype and torch.equal(rows.cpu(), layer.dense[indices].to(subject.dtype))
            require(is_exact, "look_up does not give the reference's rows")


IN_EVERY_DTYPE = (row_counts, many_rows, bias, every_code, exact_decoding, degenerate_inputs, batch_invariance)
IN_ONE_DTYPE = (
    widths,
    model_shapes,
    large_layers,
    input_layouts,
    guard_bytes,
    inputs_unchanged,
    independent_rows,
    repeatable,
    many_calls,
    another_device_current,
    side_stream,
    graph_replay,
    past_two_to_the_31,
    exact_unpacking,
    exact_look_up,
)
# Those that depend on how codes and scales are stored, for the encodings that need features.
COMPACT_IN_EVERY_DTYPE = (row_counts, every_code, every_scale, exact_decoding, exact_look_up, batch_invariance)
COMPACT_IN_ONE_DTYPE = (
    widths,
    model_shapes,
    large_layers,
    guard_bytes,
    graph_replay,
    past_two_to_the_31,
    exact_unpacking,
)
