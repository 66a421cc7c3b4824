"""With no GPU: every CUDA program compiles for Ampere and Hopper, and the plain ones give right answers interpreted."""

import gc
import math
import weakref
from unittest import mock

import pytest
import torch
from helpers import ENCODINGS, needs_gpu, random_weight
from offline_triton import compiling_for, interpret, posing_as
from torch.utils._pytree import tree_leaves

from qbackend.backends.cuda import layout
from qbackend.backends.cuda.cards import Card, card
from qbackend.backends.cuda.kernel import TritonKernel
from qbackend.backends.cuda.operands import operand
from qbackend.conformance.sample_sublayers import HIDDEN, PER_LAYER_SIZE, SUBLAYERS, Parts
from qbackend.conformance.sublayers import STEPS
from qbackend.generation.states import new_state, poison
from qbackend.generation.sublayers import StepInputs, rotary_rows, run_sublayer, sublayer_refusal
from qbackend.plugin import Attention, DenseLinear, KVCache, PackedLinear, PortableOperations, Projections

pytest.importorskip("triton")

from ragged_steps import check_attention, check_delta_rule, check_fp8_writes, filled_cache, token_batch

from qbackend.backends.cuda import attention_tiling, matmul, operations, precompile

CAPABILITIES = [80, 90]
MOST_SHARED_MEMORY = {86: 99 * 1024, 90: 227 * 1024}
HOST = torch.device("cpu")
HOPPER = Card(multiprocessors=132, capability=90, is_plain=False, has_tensor_cores=True)


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(
    ("encoding", "dtype", "columns"),
    [
        ("nf4", torch.bfloat16, 1024),
        ("int8", torch.bfloat16, 1024),
        ("fp8-channel", torch.bfloat16, 1024),
        ("int4-zeros", torch.float16, 1152),
        ("nf4", torch.float16, 201),
        ("fp8-block", torch.float32, 256),
    ],
    ids=str,
)
def test_matmuls_compile(encoding, dtype, columns, capability):
    weight = random_weight(encoding, 48, columns)
    layer = operand(layout.pack(weight), weight.spec, torch.zeros(48, dtype=dtype))
    with compiling_for(capability) as programs:
        for rows in (1, 200, matmul.MAX_WARPGROUP_TOKENS + 1):
            matmul.multiply(torch.zeros(rows, columns, dtype=dtype), [layer])
    assert all(program.asm["cubin"] and f".target sm_{capability}" in program.asm["ptx"] for program in programs)
    for program in programs:
        if program.name == "tiled_matmul" and "wgmma" in program.asm["ptx"]:
            # A matmul still running at the end of an iteration reads registers that the next one overwrites.
            loop = program.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
            assert "pendings = 0" in loop.rpartition("warp_group_dot ")[2]
        if program.name == "warpgroup_matmul":
            assert program.metadata.shared >= 2**16
    if dtype != torch.float32:
        assert "mma" in programs[0].asm["ptx"]
    suits_skinny = dtype != torch.float32 and columns % 64 == 0
    assert ("skinny_matmul" in {program.name for program in programs}) == suits_skinny


class CudaParts(Parts):
    """The conformance cases' parts, on the host, with weights in the CUDA kernels' layout."""

    def _packed(self, weight, has_bias):
        bias = self.normal(weight.spec.rows) if has_bias else None
        return PackedLinear("layer", TritonKernel(), layout.pack(weight), weight.spec, bias)


class DenseParts(CudaParts):
    """With dense weights, which torch multiplies."""

    def linear(self, out_features, in_features=HIDDEN, has_bias=False):
        weight = self.normal(out_features, in_features) / in_features**0.5
        return DenseLinear("layer", weight, self.normal(out_features) if has_bias else None)

    def moe(self, num_experts=4, **fields):
        """Experts are never dense."""
        return CudaParts(self.device, self.dtype).moe(num_experts, **{"router": self.linear(num_experts), **fields})


def sublayer_outputs(ops, sublayer, parts, steps, padding=3):
    """Run one padded sequence through a sublayer, so many tokens at a time."""
    torch.manual_seed(0)
    length = sum(steps)
    x = parts.normal(length, HIDDEN)
    rotary = getattr(sublayer.mixer, "rotary", None)
    tables = {rotary: rotary_rows(rotary, torch.arange(length))} if rotary else {}
    is_shared = getattr(sublayer.mixer, "shares_kv_of", None) is not None
    state = new_state(sublayer.mixer, 1, length, length if is_shared else max(steps), x)
    poison(state)
    if is_shared:
        for tensor in state.cache_tensors():
            tensor.normal_()
    outputs = []
    for chunk in x.split(steps):
        batch = token_batch([sum(map(len, outputs)) - padding], [len(chunk)], HOST)
        inputs = StepInputs(batch, tables, state, chunk[:, :PER_LAYER_SIZE])
        outputs.append(run_sublayer(ops, sublayer, chunk, chunk, inputs))
    return torch.cat(outputs)[padding:]


# These differ from other attention in nothing that depends on the GPU, so they are compiled for only one.
PLAIN_VARIANTS = (
    "attention_without_rotary",
    "attention_interleaved",
    "attention_norm_after_rotary",
    "attention_shared_kv",
)


@pytest.mark.parametrize(
    ("name", "capability"),
    [(name, 90) for name in SUBLAYERS] + [(name, 86) for name in SUBLAYERS if name not in PLAIN_VARIANTS],
)
@pytest.mark.slow
def test_every_sublayer_compiles_and_fits(name, capability):
    parts = CudaParts(HOST, torch.bfloat16)
    sublayer = SUBLAYERS[name](parts)
    with compiling_for(capability) as programs:
        ops = operations.CudaOperations(HOST, parts.dtype, batch_invariant=False)
        assert sublayer_refusal(ops, sublayer) is None
        sublayer_outputs(ops, sublayer, parts, [40 if name == "delta_net" else 20, 1])
    for program in programs:
        assert program.metadata.shared <= MOST_SHARED_MEMORY[capability], program.name
        if program.name != "tiled_matmul":
            assert ("griddepcontrol.wait" in program.asm["ptx"]) == (capability >= 90), program.name


@pytest.mark.parametrize(
    ("capability", "counts", "page_size", "is_fp8", "invariant"),
    [
        (86, [1], 16, True, False),
        (86, [40] + [1] * 20, 16, False, True),
        (90, [1], None, True, False),
        (90, [40] + [1] * 20, 4, True, True),
    ],
)
def test_attention_compiles_and_fits_with_every_kind_of_cache(capability, counts, page_size, is_fp8, invariant):
    parts = CudaParts(HOST, torch.bfloat16)
    mixer = parts.attention(128, heads=8, rotary=None).mixer
    cache = filled_cache(mixer, [300] * len(counts), parts, page_size, is_fp8)
    batch = token_batch([200] * len(counts), counts, HOST)
    heads = parts.normal(sum(counts), 12, 128).split([8, 2, 2], dim=1)
    with compiling_for(capability) as programs:
        operations.CudaOperations(HOST, parts.dtype, invariant).attend(
            Projections(*heads, None), mixer, cache, None, batch
        )
    assert ("plan_splits" in {program.name for program in programs}) == (len(counts) > 1)
    assert max(program.metadata.shared for program in programs) <= MOST_SHARED_MEMORY[capability]


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("counts", [[1] * 256, [2048, 2048] + [1] * 254, [32], [256], [8192]], ids=sum)
def test_attention_needs_little_scratch_memory_however_wide_the_block_table(counts, invariant):
    mixer = Attention((), None, heads=32, kv_heads=8, head_size=128, scale=1.0, rotary=None)
    pages = torch.empty(1, 8, 32, 128)
    cache = KVCache(pages, pages, torch.empty((len(counts), 4096), dtype=torch.int32))
    batch = token_batch([0] * len(counts), counts, HOST)
    tiling = attention_tiling.tile(mixer, cache, batch, invariant, HOPPER)
    splitting = attention_tiling.split(mixer, cache, batch, tiling, invariant, HOPPER)
    assert splitting.entries * 32 * 128 * 4 <= 72 * 2**20
    assert math.prod(splitting.grid) // 8 <= sum(counts) // 16 + len(counts) + 600
    assert splitting.max_splits >= 16 or max(counts) > 32


@pytest.mark.parametrize("head_size", [16, 64, 128, 512])
def test_no_block_of_keys_wraps_part_way_round_a_ring(head_size):
    mixer = Attention((), None, heads=4, kv_heads=2, head_size=head_size, scale=1.0, rotary=None, sliding_window=59)
    cache = new_state(mixer, 1, 1000, 1, torch.empty(0), is_fp8=True).kv_cache
    tiling = attention_tiling.tile(mixer, cache, token_batch([500], [1], HOST), False, HOPPER)
    assert cache.capacity % tiling.keys == 0


@pytest.mark.parametrize("invariant", [False, True])
def test_the_conformance_cases_reach_the_chunked_delta_rule(invariant):
    parts = CudaParts(HOST, torch.bfloat16)
    sublayer = SUBLAYERS["delta_net"](parts)
    ordinary_step = sorted(max(counts) for *counts, _ in STEPS)[len(STEPS) // 2]
    with compiling_for(90):
        ops = operations.CudaOperations(HOST, parts.dtype, invariant)
        _, launches = precompile._run_deferred(lambda: sublayer_outputs(ops, sublayer, parts, [ordinary_step]))
    assert any(launch.kernel.fn.__name__ == "scan_chunks" for launch in launches) != invariant


@pytest.mark.parametrize(("rows", "kernel"), [(1, "skinny_matmul"), (20, "warpgroup_matmul")])
def test_layers_of_any_widths_share_a_launch(rows, kernel):
    parts = CudaParts(HOST, torch.bfloat16)
    layers = [parts.linear(width) for width in (512, 256, 2, 2)]
    with compiling_for(90) as programs:
        operations.CudaOperations(HOST, parts.dtype, batch_invariant=False).linear(parts.normal(rows, HIDDEN), layers)
    assert [program.name for program in programs if "matmul" in program.name] == [kernel]


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_cached_launch_gets_each_calls_own_tensors_and_keeps_none(rows, capability):
    launched = []
    noting = mock.patch.object(precompile, "_compile", lambda _: lambda *given: launched.append(given))

    def outline(launches, named):
        """Each tensor as its place among those named, or among the others in order of use."""
        places = {tensor.data_ptr(): index for index, tensor in enumerate(named)}
        leaves = tree_leaves(launches)
        return [
            (places.setdefault(x.data_ptr(), 100 + len(places)), x.nbytes) if torch.is_tensor(x) else x for x in leaves
        ]

    def compare():
        weight = random_weight("int4-zeros", 48, 2048)
        x = torch.zeros(rows, 2048, dtype=torch.bfloat16)
        layer = operand(layout.pack(weight), weight.spec, torch.zeros(48, dtype=x.dtype))
        actual = matmul.multiply_cached(x, layer)
        expected, plain = precompile._run_deferred(lambda: matmul.multiply(x, [layer]))
        wanted = []
        for launch in plain:
            constant_names = launch.kernel.arg_names[len(launch.arguments) :]
            wanted.append((*launch.arguments, *map(launch.constants.get, constant_names)))
        inputs = [*layer.weight_tensors, layer.bias]
        assert outline(launched, [x, actual, *inputs]) == outline(wanted, [x, expected, *inputs])
        assert actual.shape == (rows, 48) and len(launched) >= 1
        launched.clear()
        return weakref.ref(layer.codes)

    gc.disable()
    try:
        with compiling_for(capability), noting:
            assert [compare()() for _ in range(2)] == [None, None]
            assert len(precompile._cached_launches) == 1
    finally:
        gc.enable()


@posing_as(80)
def interpret_matmuls():
    for encoding in ENCODINGS:
        for shape in [(70, 1152), (17, 201)]:
            weight = random_weight(encoding, *shape)
            x = torch.randn(35, shape[1])
            bias = torch.randn(shape[0])
            actual = matmul.multiply(x, [operand(layout.pack(weight), weight.spec, bias)])
            torch.testing.assert_close(actual, x @ weight.decode().T + bias, atol=1e-4, rtol=1e-4)
            dense = TritonKernel().to_dense(layout.pack(weight), weight.spec, torch.float16)
            assert torch.equal(dense, weight.decode().half())
    weights = [random_weight("nf4", 17, 201) for _ in range(5)]
    packs = [layout.pack(weight) for weight in weights]
    stacked = {name: torch.stack([pack[name] for pack in packs]) for name in packs[0]}
    for groups in (torch.tensor([4, 1, 1]), torch.tensor([0, 3, 3, 4])[torch.randint(4, (1100,))]):
        x = torch.randn(len(groups), 201)
        actual = TritonKernel().multiply_groups(x, stacked, weights[0].spec, groups)
        expected = torch.stack([weight.decode() for weight in weights])[groups] @ x[:, :, None]
        torch.testing.assert_close(actual, expected[:, :, 0], atol=1e-4, rtol=1e-4)


@posing_as(80, multiprocessors=4)
def interpret_sublayers():
    """In float32, where no matmul takes the kernels that are written in PTX."""
    ops = operations.CudaOperations(HOST, torch.float32, batch_invariant=False)
    parts = DenseParts(HOST, torch.float32)
    for name, make in SUBLAYERS.items():
        sublayer = make(parts)
        steps = [70, 70, 1] if name == "attention_sliding" else [2, 18, 1, 1]  # the first wraps the ring
        if name.startswith(("attention_latent", "delta_net", "moe")):  # which have many programs
            steps = [5, 1]
        actual = sublayer_outputs(ops, sublayer, parts, steps)
        expected = sublayer_outputs(PortableOperations(), sublayer, parts, steps)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, msg=f"{name}: {{}}".format)
    logits = 10 * parts.normal(2, 1100)
    torch.testing.assert_close(ops.scale_logits(logits, 0.5, 7.0), 7 * torch.tanh(logits / 14))
    check_ragged_steps(parts)


def check_ragged_steps(parts):
    split = {"attend", "combine_splits"}
    planned = {*split, "plan_splits"}
    assert check_attention(parts, [600], [3], is_fp8=True) == split
    assert check_attention(parts, [1100, 0, 0, -2, 30], [1, 0, 0, 70, 1], page_size=4, is_fp8=True) == planned
    assert check_attention(parts, [300, 9, 0] + [0] * 14, [1, 1, 1] + [0] * 14, page_size=256) == planned
    assert check_attention(parts, [1100], [20], invariant=True, sliding_window=150) == split
    check_attention(parts, [1100, 130, 0, 0, 0], [1, 70, 0, 0, 0], page_size=16, invariant=True)
    check_fp8_writes(parts)
    if parts.dtype == torch.float32:  # which is finer than the chunks' TF32
        parts = Parts(parts.device, torch.float16)
    assert ("scan_chunks" in check_delta_rule(parts, [9, 4, 4, -3], [70, 0, 2, 33])) == card(parts.device).has_tf32
    assert "scan_chunks" not in check_delta_rule(parts, [9], [3])


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ragged_steps_are_right_on_a_gpu(dtype):
    check_ragged_steps(Parts(torch.device("cuda", 0), dtype))


@pytest.mark.slow
@pytest.mark.parametrize("function", ["interpret_matmuls", "interpret_sublayers"])
def test_the_plain_kernels_are_right_when_interpreted(function):
    interpret("test_triton_offline", f"{function}()")
