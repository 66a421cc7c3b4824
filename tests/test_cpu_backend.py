"""Each instruction set, the fused operations' edge cases, and the processes and threads that the CPU kernels run in."""

import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cross_compiling import CROSS_TARGETS, INSTRUCTION_SETS, cross_compile
from helpers import random_weight, tiny_model, tokens

import qbackend
from qbackend.backends.cpu import CpuOperations, arguments, attention, isa, program
from qbackend.backends.cpu.attention import SEGMENT, AttentionConstants
from qbackend.backends.cpu.layout import WeightConstants
from qbackend.conformance import sublayers
from qbackend.core.kv_cache import quantize_heads
from qbackend.core.model_spec import Layer, ModelSpec
from qbackend.core.registry import registry
from qbackend.generation.fused_step import FusedStep
from qbackend.generation.sublayers import sublayer_refusal
from qbackend.nn.portable_ops import ACTIVATIONS
from qbackend.plugin import (
    MLP,
    NF4_VALUES,
    Adapter,
    Attention,
    DenseLinear,
    GatedDeltaNet,
    KVCache,
    PortableOperations,
    Projections,
    TokenBatch,
)

TESTS = Path(__file__).parent
# For each instruction set, a processor that has nothing better.
PROCESSORS = {"avx512": "skylake-avx512", "avx2": "haswell", "ssse3": "core2", "generic": "x86-64"}
CPU = torch.device("cpu")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the lesser instruction sets are x86's")
@pytest.mark.slow
@pytest.mark.parametrize("name", PROCESSORS)
def test_lesser_instruction_sets(name):
    lesser = INSTRUCTION_SETS[name]
    if isa.BEST_FIRST.index(lesser) <= isa.BEST_FIRST.index(isa.instruction_set()):
        pytest.skip("this processor has nothing better, so the other tests run this one or cannot")
    # Numba then compiles for that processor alone, with its registers and no later instruction.
    features = ",".join(f"+{feature}" for feature in lesser.features)
    environment = {**os.environ, "NUMBA_CPU_NAME": PROCESSORS[name], "NUMBA_CPU_FEATURES": features}
    matmuls = "vector and (row_counts or every_code or decoding or invariance or guard)"
    chosen = f"cpu and ({matmuls} or bits or stock_model or odd_sizes or each_kind_of_encoding)"
    files = ["test_kernels.py", "test_decoding.py", "test_cpu_backend.py", "test_cpu_kernels.py"]
    script = (
        "import sys, pytest; from qbackend.backends.cpu.isa import instruction_set\n"
        f"assert instruction_set().name == {name!r}\n"
        f"sys.exit(pytest.main(['-q', '-x', '-k', {chosen!r}, *{files!r}]))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=TESTS, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.slow
def test_the_tasks_for_avx_512_when_emulated():
    if isa.instruction_set().has_bf16_dot:
        pytest.skip("the other tests run them for real")
    chosen = "operations and cpu and bfloat16 and matches_portable or adapters_of_odd_sizes_are or each_kind_of"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "emulated_avx512",
        "-qx",
        "-k",
        chosen,
        "test_kernels.py",
        "test_cpu_kernels.py",
        __file__,
    ]
    result = subprocess.run(command, cwd=TESTS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_the_neon_matmul_compiles_to_arm_vector_instructions():
    nf4 = WeightConstants(bits=4, values=NF4_VALUES, k_tile_width=64, has_zeros=False, wraps=False)
    assembly = cross_compile("neon", "quantized.matmul", torch.float32, False, nf4)
    assert "tbl" in assembly
    assert "fmla" in assembly


@pytest.mark.parametrize("target", CROSS_TARGETS)
def test_the_other_tasks_compile_to_vector_instructions(target):
    dtype = torch.bfloat16 if INSTRUCTION_SETS[target].has_bf16_dot else torch.float32
    for name, *constants in [
        ("elementwise.embedding", torch.bfloat16),
        ("elementwise.gate", "gelu"),
        ("elementwise.scale_logits", True),
        ("norms.norm",),
        ("norms.residual",),
        ("experts.combine",),
        ("heads.prepare", False, False, False),
        ("heads.prepare", True, True, True),
        ("attention.attend", AttentionConstants(256, group=2, has_softcap=True, gate="per_feature", is_fp8=False)),
        ("attention.attend", AttentionConstants(80, group=1, has_softcap=False, gate="per_head", is_fp8=True)),
        ("partials.merge", AttentionConstants(64, group=4, has_softcap=False, gate=None, is_fp8=False)),
        ("adapters.down", torch.float16, 16),
        ("adapters.up", torch.float16),
        ("convolution.convolve", 3, "silu"),
        ("delta_rule.recur", 128, 128),
    ]:
        assert (".4s" if target == "neon" else "zmm") in cross_compile(target, name, dtype, *constants), name


ODD_SIZES = {
    "head_24": lambda p: p.attention(24, rotary=p.rotary(6, interleaved=True), gate="per_feature"),
    "head_100": lambda p: p.attention(100, heads=2, kv_heads=1, sliding_window=5, key_norm=p.norm(100)),
    "window_of_a_whole_ring": lambda p: p.attention(24, sliding_window=58),
    "delta_net": lambda p: p.delta_net(1, 4, 13, 22),
}


@pytest.mark.parametrize("name", ODD_SIZES)
def test_odd_sizes(name, monkeypatch):
    monkeypatch.setitem(sublayers.SUBLAYERS, name, ODD_SIZES[name])
    sublayers.matches_portable(name, CPU, torch.float32)
    sublayers.batch_invariance(name, CPU, torch.float32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_as_exact_as_float32(activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e4, -100, 1e-20, 100, 1e4, torch.nan])])[None]
    actual = CpuOperations(torch.float32).gate(torch.ones_like(x), x, activation)
    expected = ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, equal_nan=True)


def test_the_soft_cap_is_exact_for_small_logits_too():
    sizes = torch.logspace(-6, 6, 2001)
    logits = torch.stack([sizes, -sizes])
    actual = CpuOperations(torch.float32).scale_logits(logits, 1.0, 30.0)
    torch.testing.assert_close(actual, (30 * torch.tanh(logits.double() / 30)).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["attention_head_256", "attention_sliding", "delta_net", "mlp_adapters"])
def test_the_thread_count_does_not_show_in_a_sublayer(name, monkeypatch):
    parts = sublayers.Parts(CPU, torch.float32)
    run = sublayers._Run(sublayers.SUBLAYERS[name](parts), parts, cache_features=())
    monkeypatch.setattr(program, "thread_count", lambda: 1)
    expected = run.outputs(CpuOperations(torch.float32))
    monkeypatch.setattr(program, "thread_count", lambda: 7)
    monkeypatch.setattr(arguments, "MIN_PARALLEL_ELEMENTS", 0)
    assert torch.equal(run.outputs(CpuOperations(torch.float32)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_adapters_of_odd_sizes_are_read_in_place_and_in_the_models_column_order(dtype):
    parts = sublayers.Parts(CPU, torch.float32)
    packed = parts.linear(333)
    reordered = replace(packed, packed={**packed.packed, "order": torch.randperm(sublayers.HIDDEN).int()})
    dense = DenseLinear("layer", parts.normal(5, sublayers.HIDDEN), parts.normal(5))
    layers = [parts.adapted(reordered, dtype, 16, 1, 37), parts.linear(64), parts.adapted(dense, dtype, 4, 8)]
    x = parts.normal(53, sublayers.HIDDEN)
    add = parts.normal(53, 333 + 64 + 5)
    ops = CpuOperations(torch.float32)
    replay = ops.record(lambda: ops.linear(x, layers, add))
    for adapter in layers[0].adapters:
        adapter.down.mul_(2)
        adapter.up.neg_()
    torch.testing.assert_close(replay(), PortableOperations().linear(x, layers, add), rtol=1e-5, atol=1e-5)
    assert torch.equal(ops.linear(x[7:8], layers, add[7:8]), replay()[7:8])


def test_an_adapter_keeps_the_bits_of_every_float16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    adapter = Adapter(torch.eye(1, 8).half(), values[:, None], 1.0)
    layer = DenseLinear("layer", torch.zeros(len(values), 8), None, (adapter,))
    actual = CpuOperations(torch.float32).linear(torch.ones(1, 8), [layer])
    torch.testing.assert_close(actual[0], values.float(), rtol=0, atol=0, equal_nan=True)


def token_batch(slots_by_sequence):
    counts = torch.tensor([len(slots) for slots in slots_by_sequence])
    slots = torch.tensor([slot for slots in slots_by_sequence for slot in slots])
    sequences = torch.arange(len(counts)).repeat_interleave(counts)
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    return TokenBatch(torch.zeros_like(slots), slots.clone(), slots, slots + 1, sequences, starts, int(counts.max()))


def empty_cache(num_sequences, capacity, page_size, head_size, is_fp8):
    """A cache of two KV heads that is full of NaN, in shuffled pages unless one page is all."""
    shape = (2, num_sequences * capacity // page_size, 2, page_size, head_size)
    keys, values = torch.full(shape, torch.nan).to(torch.float8_e4m3fn if is_fp8 else torch.float32)
    table = None if page_size == capacity else torch.randperm(len(keys)).int().view(num_sequences, -1)
    return KVCache(keys, values, table, torch.full(shape[:-1], torch.nan) if is_fp8 else None)


@pytest.mark.parametrize(("window", "capacity", "is_fp8"), [(None, 812, False), (300, 384, False), (None, 812, True)])
def test_threads_that_divide_a_long_context_change_no_bits(window, capacity, is_fp8, monkeypatch):
    """The last tokens of three sequences on tiny pages, against one step for all tokens on one thread."""
    mixer = Attention((), None, 4, 2, 64, 0.125, sliding_window=window, sinks=torch.randn(4))
    last_slots = [range(3 * SEGMENT - 2, 3 * SEGMENT + 9), range(5, 5), range(40, 41)]
    length = last_slots[0].stop
    projections = [torch.randn(3, length, heads, 64) for heads in (4, 2, 2)]

    def attend(ops, cache, slots_by_sequence, stores=True):
        batch = token_batch(slots_by_sequence)
        query, key, value = (tensor[batch.sequences, batch.slots] for tensor in projections)
        inputs = Projections(query, key, value, None) if stores else Projections(query, None, None, None)
        return ops.attend(inputs, mixer, cache, None, batch)

    ops = CpuOperations(torch.float32)
    monkeypatch.setattr(program, "thread_count", lambda: 1)
    whole = attend(ops, empty_cache(3, 896, 896, 64, is_fp8), [range(length)] * 3).view(3, length, -1)
    paged = empty_cache(3, capacity, 4, 64, is_fp8)
    for start in range(0, last_slots[0].start, 64):
        attend(ops, paged, [range(start, min(start + 64, slots.start)) for slots in last_slots])

    tasks = []
    monkeypatch.setattr(program, "thread_count", lambda: 3)
    monkeypatch.setattr(attention, "get_task", lambda name, *rest: tasks.append(name) or program.get_task(name, *rest))
    actual = attend(ops, paged, last_slots)
    assert "partials.merge" in tasks
    last = token_batch(last_slots)
    assert torch.equal(actual, whole[last.sequences, last.slots])
    torch.testing.assert_close(actual, attend(PortableOperations(), paged, last_slots, stores=False))


def test_an_fp8_cache_holds_the_references_bits_and_hides_no_nan():
    codes = torch.arange(0x78, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[:-1] + codes[1:]) / 2
    edges = torch.cat([codes, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    heads = torch.randn(40, 2, 64) * torch.logspace(-36, 30, 40)[:, None, None]
    heads[0] = 0
    heads[1:9, 0, 1:] = torch.cat([edges, edges.new_zeros(8 * 63 - len(edges))]).view(8, 63)
    heads[1:9, 0, 0] = 255.9
    values = -heads
    values[-1, 0, 5] = torch.nan
    mixer = Attention((), None, 4, 2, 64, 0.125)
    cache = empty_cache(1, 128, 128, 64, is_fp8=True)
    inputs = Projections(torch.zeros(40, 4, 64), heads, values, None)
    out = CpuOperations(torch.float32).attend(inputs, mixer, cache, None, token_batch([range(40)]))

    expected_codes, expected_scales = quantize_heads(torch.stack([heads, values])[:, :-1].transpose(1, 2))
    stored_codes = torch.cat([cache.keys.view(torch.uint8), cache.values.view(torch.uint8)])
    assert torch.equal(stored_codes[:, :, :39], expected_codes.view(torch.uint8))
    assert torch.equal(cache.scales[:, 0, :, :39], expected_scales)
    assert out[:-1].isfinite().all()
    assert out[-1, 5].isnan()


def test_a_norm_over_scattered_heads_is_refused():
    parts = sublayers.Parts(CPU, torch.float32)
    sublayer = parts.attention(gate="per_feature", full_query_norm=parts.norm(256))
    assert "side by side" in sublayer_refusal(CpuOperations(torch.float32), sublayer)


@pytest.mark.parametrize("refused", [Attention, GatedDeltaNet, MLP, (GatedDeltaNet, MLP)])
def test_a_recording_repeats_the_sublayers_that_run_in_torch(refused):
    class Refusing(CpuOperations):
        def refusal(self, sublayer):
            return "it is refused" if isinstance(sublayer.mixer, refused) else super().refusal(sublayer)

    parts = sublayers.Parts(CPU, torch.float32)
    mixers = (parts.delta_net(1, 2, 128, 128), parts.attention())
    layers = tuple(Layer("layer", (mixer, parts.mlp("silu", True))) for mixer in mixers)
    spec = ModelSpec(parts.normal(50, sublayers.HIDDEN), layers, parts.norm(), parts.linear(50), torch.float32)
    all_tokens = torch.randint(50, (6, 2))

    def decode(ops, is_recorded):
        step = FusedStep(spec, lambda _: ops)
        states = [step.new_state(layer, 2, length=len(all_tokens), chunk=1) for layer in layers]
        rotary = step.rotary_tables(len(all_tokens), is_long=False)
        batch = token_batch([range(1), range(1)])

        def work():
            return step.logits(step.hidden(batch, states, rotary))

        with torch.inference_mode():
            run = ops.record(work) if is_recorded else work
        for state in states:
            for tensor in state.running_tensors():
                tensor.zero_()
        logits = []
        for slot, new_tokens in enumerate(all_tokens):
            batch.tokens.copy_(new_tokens)
            batch.positions.fill_(slot)
            batch.slots.fill_(slot)
            batch.context_lens.fill_(slot + 1)
            logits.append(run().clone())
        return torch.stack(logits)

    replayed = decode(Refusing(torch.float32), is_recorded=True)
    assert torch.equal(replayed, decode(Refusing(torch.float32), is_recorded=False))
    torch.testing.assert_close(replayed, decode(PortableOperations(), is_recorded=False), rtol=1e-4, atol=1e-4)


def test_many_more_threads_than_cores(monkeypatch):
    """So that threads are preempted in the middle of items, and some arrive after the work is done."""
    model = qbackend.load(tiny_model("llama", hidden_size=512, intermediate_size=2048), "nf4", "cpu")
    options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    expected = torch.stack(model.generate(tokens(3, 70), **options).logits)
    monkeypatch.setattr(program, "thread_count", lambda: 16)
    assert torch.equal(torch.stack(model.cpu().generate(tokens(3, 70), **options).logits), expected)


def test_kernels_compile_where_nothing_can_be_written(tmp_path):
    """Files stand where Numba would make its folders, which stops root too."""
    package = shutil.copytree(
        Path(qbackend.__file__).parent, tmp_path / "qbackend", ignore=shutil.ignore_patterns("__*__")
    )
    blocked = package / "backends/cpu/__pycache__"
    blocked.touch()
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    script = "import qbackend, test_cpu_backend as t; print(qbackend.__file__); print(t.seeded_matmul())"
    environment = {**os.environ, **homes, "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, TESTS)))}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == [str(package / "__init__.py"), str(seeded_matmul())], result.stderr
    assert not list(tmp_path.rglob("*.nbc"))


def seeded_matmul():
    """The same NF4 matmul in any process, with two threads asked for."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # as torch's own workers do, since its threads do not survive a fork either
    weight = random_weight("nf4", 512, 512)
    x = torch.randn(3, 512)
    kernel = registry().kernels["cpu-vector"]
    packed = kernel.prepare(weight)
    torch.set_num_threads(2)
    out = kernel.multiply(x, packed, weight.spec, None)
    torch.set_num_threads(threads)
    return out.tolist()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "method", [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]
)
def test_worker_processes(method):
    expected = seeded_matmul()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(seeded_matmul).get(timeout=120) == expected
