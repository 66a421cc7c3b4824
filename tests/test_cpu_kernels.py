"""What the CPU's two matmul kernels promise beyond the conformance suite, and when each is chosen."""

from dataclasses import replace

import pytest
import torch
from helpers import logits, relative_error, tiny_model, tokens

import qbackend
from qbackend.backends.cpu import CpuBackend, CpuOperations
from qbackend.backends.cpu.isa import instruction_set
from qbackend.backends.cpu.kernel import IntegerKernel, VectorKernel, add_inputs
from qbackend.backends.cpu.program import Program
from qbackend.checks.tolerances import tolerance
from qbackend.conformance import kernels
from qbackend.conformance.samples import COMPACT_ENCODINGS, ENCODINGS, random_weight
from qbackend.conformance.subject import SHAPE, Subject
from qbackend.plugin import NF4_VALUES, PackedEmbedding, PackedLinear

CPU = torch.device("cpu")
needs_integers = pytest.mark.skipif(not instruction_set().int16_dot, reason="this processor has no integer kernel")


def multiply(kernel, x, weight):
    return kernel.multiply(x, kernel.prepare(weight), weight.spec, None)


def kernels_of(model):
    return {
        (layer["kernel"], layer["check"]["tolerance"]) for layer in qbackend.report(model).to_dict()["layers"].values()
    }


@needs_integers
def test_integers_run_only_where_16_bits_were_asked_for_or_saved():
    def load(saved, **options):
        torch.manual_seed(0)
        return qbackend.load(tiny_model("llama").bfloat16().to(saved), "nf4", "cpu", **options)

    default = load(torch.bfloat16)
    exact = load(torch.bfloat16, dtype="float32")
    assert default.dtype == torch.float32
    assert kernels_of(default) == {("cpu-integer", tolerance("kernel", torch.float16))}
    assert kernels_of(exact) == kernels_of(load(torch.float32)) == {("cpu-vector", tolerance("kernel", torch.float32))}
    assert "cpu-integer is only as exact as float16" in " ".join(str(qbackend.report(exact)).split())
    assert qbackend.report(default).to_dict()["fused_step"]["on"]
    assert 0 < relative_error(logits(default, tokens()), logits(exact, tokens())) < 2e-3
    assert qbackend.compare(exact, default, tokens()).agree


@needs_integers
def test_each_k_tiles_largest_input_keeps_14_bits():
    x = torch.randn(6, 4, 64) * torch.logspace(-30, 30, 6)[:, None, None]
    x[:, 1] = x[:, 1, :1]
    x[:, 2, 5] *= 1e4
    program = Program()
    records = add_inputs(program, x.flatten(1), IntegerKernel(), ENCODINGS["nf4"](1, 256)).rounded.transpose(0, 1)
    program.run()
    integers = records[..., :128].contiguous().view(torch.int16).double()
    scales = records[..., 128:132].contiguous().view(torch.float32).double()
    assert torch.equal(integers, (x / scales).round())
    assert integers.abs().amax(-1).min() >= 2**12 - 1


@needs_integers
@pytest.mark.parametrize("encoding", ["nf4", "int8", "iq4_xs", "nvfp4"])
def test_the_largest_sums_do_not_overflow(encoding):
    weight = random_weight((ENCODINGS | COMPACT_ENCODINGS)[encoding](2, 128))
    weight.codes[0] = 0
    weight.codes[1] = 255
    if encoding == "nvfp4":
        weight.codes[0] = 0x77
    # Equal inputs make the largest sums. These lie on both sides of where their scale doubles.
    sizes = torch.linspace(0.998, 1.002, 201)
    x = torch.cat([sizes, -sizes])[:, None].expand(-1, 128).contiguous()
    dense = weight.decode()
    errors = (multiply(IntegerKernel(), x, weight) - x @ dense.T).abs()
    assert (errors <= 2e-4 * dense.abs().sum(1)).all()


@needs_integers
@pytest.mark.parametrize("encoding", ["nf4", "int8", "q4_k"])
def test_no_nan_or_infinity_is_rounded_away(encoding):
    weight = random_weight((ENCODINGS | COMPACT_ENCODINGS)[encoding](70, 256))
    x = torch.randn(9, 256)
    clean = multiply(IntegerKernel(), x, weight)
    for token, value in enumerate([torch.nan, -torch.nan, torch.inf, -torch.inf]):
        x[token, 85 * token] = value
    out = multiply(IntegerKernel(), x, weight)
    assert not out[:4].isfinite().any()
    assert torch.equal(out[4:], clean[4:])


@needs_integers
def test_an_offset_that_cancels_its_code_gives_exactly_zero():
    """For an input that is a power of two, as in the load check, which allows a zero weight no error."""
    spec = COMPACT_ENCODINGS["q4_k"](64, 256)
    weight = random_weight(spec)
    codes = torch.full_like(weight.codes, 0x44)
    weight = replace(weight, codes=codes, offsets=weight.scales, super_offsets=weight.super_scales * -4)
    assert not multiply(IntegerKernel(), 2.0 ** torch.arange(-4, 5)[:, None] * torch.eye(9, 256), weight).any()


@needs_integers
def test_a_table_that_integers_would_spoil_is_refused():
    spec = replace(ENCODINGS["nf4"](64, 64), values=(1e-4, *NF4_VALUES[1:]))
    assert "0.0001 too far" in IntegerKernel().refusal(spec, CPU, torch.float32)


@needs_integers
def test_layers_of_both_kernels_and_of_several_block_widths_share_an_input():
    encodings = ENCODINGS | COMPACT_ENCODINGS
    x = torch.randn(7, 256)
    layers = []
    expected = []
    for name in ("q4_k", "fp8-channel", "nf4", "iq4_xs"):
        kernel = VectorKernel() if name == "fp8-channel" else IntegerKernel()
        weight = random_weight(encodings[name](70, 256))
        layers.append(PackedLinear(name, kernel, kernel.prepare(weight), weight.spec, None))
        expected.append(multiply(kernel, x, weight))
    ops = CpuOperations(torch.float32)
    assert torch.equal(ops.record(lambda: ops.linear(x, layers))(), torch.cat(expected, dim=1))


@pytest.mark.parametrize("encoding", COMPACT_ENCODINGS)
def test_packing_widens_nothing(encoding):
    weight = random_weight(COMPACT_ENCODINGS[encoding](128, 512))
    assert VectorKernel().refusal(weight.spec, CPU, torch.float32) is None
    packed_bytes = sum(tensor.nbytes for tensor in VectorKernel().prepare(weight).values())
    assert packed_bytes == sum(weight.spec.tensor_bytes().values())


def test_a_recording_looks_up_a_packed_embeddings_current_tokens(monkeypatch):
    kernel = VectorKernel()
    weight = random_weight(COMPACT_ENCODINGS["q6_k"](150, 256))
    table = PackedEmbedding(kernel, kernel.prepare(weight), weight.spec, torch.float32)
    indices = torch.zeros(3, dtype=torch.int64)
    add = torch.randn(3, 256)
    ops = CpuOperations(torch.float32)
    monkeypatch.setattr(VectorKernel, "look_up", None)
    replay = ops.record(lambda: ops.packed_embedding(table, indices, 3.0, add))
    indices.copy_(torch.tensor([149, 0, 77]))
    assert torch.equal(replay(), weight.decode(indices) * 3 + add)


@needs_integers
def test_a_faulty_integer_kernel_gives_way_to_the_float_one(monkeypatch):
    monkeypatch.setattr(IntegerKernel, "multiply", lambda *given: VectorKernel.multiply(*given) * 1.01)
    with pytest.warns(RuntimeWarning, match="'cpu-integer' on cpu failed.*limit is 0.0025.*Using 'cpu-vector'"):
        model = qbackend.load(tiny_model("llama").bfloat16(), "nf4", "cpu")
    assert kernels_of(model) == {("cpu-vector", tolerance("kernel", torch.float32))}


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["q5_k", "q6_k", "mxfp4", "nvfp4-divided", "nf4-double"])
def test_each_kind_of_encoding(encoding):
    """`test_cpu_backend.py` repeats this in the other instruction sets. Scales reach every task by the same code."""
    dtype = CpuBackend().dtypes(CPU)[0]
    for kernel in (VectorKernel(), IntegerKernel()):
        subject = Subject(kernel, CPU, COMPACT_ENCODINGS[encoding], dtype)
        if kernel.refusal(subject.spec_for(*SHAPE), CPU, dtype):
            continue
        kernels.exact_look_up(subject)
        if encoding == "q5_k":
            kernels.row_counts(subject)
            kernels.batch_invariance(subject)
