"""Faults of each kind seen in the field are caught at load, and located."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from helpers import MODEL_ERROR, logits, relative_error, tiny_model, tokens

import qbackend
from qbackend.backends.cpu import CpuBackend
from qbackend.backends.cpu.kernel import VectorKernel
from qbackend.backends.cpu.operations import CpuOperations
from qbackend.backends.portable import PortableKernel
from qbackend.checks import bandwidth
from qbackend.conformance.samples import tiny_model as unseeded_model
from qbackend.generation import sublayers
from qbackend.nn.linear import QuantizedLinear
from qbackend.nn.tree import quantized_layers
from qbackend.parallel import device_map
from qbackend.utils import compat

FIRST, DEEP = "model.layers.0.self_attn.q_proj", "model.layers.5.mlp.down_proj"


@pytest.fixture(autouse=True)
def only_built_in_kernels(plugins):
    plugins.kernels.pop("bitsandbytes", None)
    plugins.kernels.pop("cpu-integer")  # so that one fault fails one kernel, on any processor


def load(quant="nf4", **options):
    calibration = tokens(8, 32) if quant == "int8" else None
    model = tiny_model("qwen2", num_hidden_layers=8)
    return qbackend.load(model, quant, "cpu", **{"dtype": "bfloat16", "calibration": calibration, **options})


def overrun(y):
    y[1:, 0] = y[:-1, -1].clone()
    return y


def with_element(y, value):
    y[-1, 77 % y.shape[1]] = value
    return y


# Each changes the weight that the kernel holds.
WRONG_WEIGHTS = {
    "swapped nibbles": ("nf4", lambda w: replace(w, codes=w.codes * 16 + w.codes // 16)),
    "scales dropped": ("fp8", lambda w: replace(w, scales=torch.ones_like(w.scales))),
    "zero point off by one": ("int8", lambda w: replace(w, codes=w.codes.clamp(min=1) - 1)),
    "last group dropped": ("nf4", lambda w: replace(w, scales=w.scales * (torch.arange(w.scales.shape[1]) == 0))),
    "another device's layout": ("nf4", lambda w: replace(w, codes=w.codes.T.reshape(w.codes.shape))),
    "FP8 that stops at 240": ("fp8", lambda w: replace(w, codes=(w.codes & 0x80) | (w.codes & 0x7F).clamp(max=0x77))),
}
# Each stands between the layer and a right product.
WRONG_PRODUCTS = {
    "tile overrun at small row counts": lambda f, x, b: overrun(f(x, b)) if len(x) < 4 else f(x, b),
    "wrong only at one row": lambda f, x, b: f(x, b) * (1.1 if len(x) == 1 else 1),
    "wrong only past a threshold": lambda f, x, b: f(x, b) * (1.1 if len(x) > 192 else 1),
    "one NaN": lambda f, x, b: with_element(f(x, b), torch.nan),
    "one wrong output": lambda f, x, b: with_element(f(x, b), 3.0),
    "bias left out": lambda f, x, b: f(x, None),
    "rows share an FP8 scale": lambda f, x, b: f(
        ((x * 448 / x.abs().max()).to(torch.float8_e4m3fn).to(x) * x.abs().max() / 448), b
    ),
    "a row of zeros gives NaN": lambda f, x, b: f(x / x.abs().amax(1, True) * x.abs().amax(1, True), b),
    "does not repeat": lambda f, x, b: f(x, b) * (1 + 0.008 * torch.randint(2, (len(x), 1)).to(x)),
    "wrong shape": lambda f, x, b: f(x, b)[:, :-1],
    "raises": lambda f, x, b: 1 / 0,
}


def assert_caught_and_replaced(quant, where, expected):
    with pytest.warns(RuntimeWarning, match=f"'cpu-vector' on cpu failed on layer '{where}'.*Using 'portable'"):
        model = load(quant)
    layer = qbackend.report(model).to_dict()["layers"][where]
    assert layer["kernel"] == "portable"
    assert where in layer["rejected"]["cpu-vector"]
    assert relative_error(logits(model, tokens()), expected) < 2 * MODEL_ERROR[torch.bfloat16]  # eight blocks, not two


@pytest.mark.parametrize("fault", WRONG_WEIGHTS)
def test_a_kernel_that_misreads_weights(fault, monkeypatch):
    (quant, change), prepare = WRONG_WEIGHTS[fault], VectorKernel.prepare
    expected = logits(load(quant), tokens())
    monkeypatch.setattr(VectorKernel, "prepare", lambda self, weight: prepare(self, change(weight)))
    assert_caught_and_replaced(quant, FIRST, expected)


@pytest.mark.parametrize("fault", WRONG_PRODUCTS)
def test_a_kernel_that_multiplies_wrongly(fault, monkeypatch):
    expected, multiply = logits(load(), tokens()), VectorKernel.multiply

    def wrong(self, x, packed, spec, bias):
        return WRONG_PRODUCTS[fault](lambda x, bias: multiply(self, x, packed, spec, bias), x, bias)

    monkeypatch.setattr(VectorKernel, "multiply", wrong)
    assert_caught_and_replaced("nf4", FIRST, expected)


def test_one_corrupt_row_deep_in_the_model(monkeypatch):
    expected, prepare, calls = logits(load(), tokens()), VectorKernel.prepare, iter(range(999))

    def corrupting(self, weight):
        packed = prepare(self, weight)
        if next(calls) == 5 * 7 + 6:
            packed["scales"][1, :, 9] *= 2
        return packed

    monkeypatch.setattr(VectorKernel, "prepare", corrupting)
    assert_caught_and_replaced("nf4", DEEP, expected)


def test_when_no_kernel_passes_the_error_names_layer_device_and_kernels(monkeypatch):
    for kernel in (VectorKernel, PortableKernel):
        monkeypatch.setattr(kernel, "multiply", lambda _, x, packed, spec, bias: x.new_zeros(len(x), spec.rows))
    with pytest.raises(
        qbackend.ConsistencyError, match=f"'{FIRST}' correctly on cpu: 'cpu-vector' failed.*'portable' failed"
    ):
        load()


@pytest.mark.parametrize("guard_works", [True, False])
def test_a_launch_on_the_wrong_device(guard_works, monkeypatch, recwarn):
    current, multiply = ["another"], VectorKernel.multiply

    @contextmanager
    def guard(_, device):
        current.append(device.type if guard_works else "another")
        yield
        current.pop()

    monkeypatch.setattr(CpuBackend, "guard", guard)
    monkeypatch.setattr(VectorKernel, "multiply", lambda *args: multiply(*args) * (current[-1] == "cpu"))
    layer = load().get_submodule(FIRST)
    assert layer.choice.kernel.name == ("cpu-vector" if guard_works else "portable")
    assert layer(torch.ones(128).bfloat16()).any()
    assert len(recwarn) == 0 if guard_works else FIRST in str(recwarn[0].message)


def test_a_direct_hop_that_loses_data_goes_through_the_host(monkeypatch):
    monkeypatch.setattr(
        device_map, "_copies_intact", lambda route: route != [torch.device("cuda:0"), torch.device("cuda:1")]
    )
    with pytest.warns(RuntimeWarning, match="cuda:0 -> cuda:1 lose data"):
        links = device_map.probe_links([torch.device("cuda:0"), torch.device("cuda:1")])
    assert links == {"cuda:0 -> cuda:1": "through the host", "cuda:1 -> cuda:0": "direct"}


def test_float16_overflow_names_the_block():
    model = tiny_model("qwen2", num_hidden_layers=4)
    for name in ("up_proj", "down_proj"):
        model.get_submodule(f"model.layers.2.mlp.{name}").weight.data *= 300
    with pytest.raises(qbackend.ConsistencyError, match=r"block 'model.layers.2' on cpu is not finite.*use bfloat16"):
        qbackend.load(model, "nf4", "cpu", dtype="float16")
    assert (
        qbackend.report(qbackend.load(model, "nf4", "cpu", dtype="bfloat16")).to_dict()["check"]["largest_activation"]
        > 65504
    )


@pytest.mark.parametrize(("block", "check"), [(0, True), (7, True), (4, "full")])
def test_a_block_that_is_wrong_outside_its_kernels(block, check, monkeypatch):
    forward = QuantizedLinear.forward
    monkeypatch.setattr(
        QuantizedLinear, "forward", lambda self, x: forward(self, x) * (-1 if f".{block}.mlp.down" in self.name else 1)
    )
    with pytest.raises(qbackend.ConsistencyError, match=f"Block 'model.layers.{block}' on cpu is off"):
        load(check=check)


WRONG_STEPS = {
    "attend": (
        lambda f: lambda self, qkv, a, cache, rotary, batch: f(self, qkv, a, cache, rotary.flip(1).contiguous(), batch),
        "block",
    ),
    "activated": (lambda f: lambda self, x, layers, *rest: f(self, x, layers[::-1], *rest), "block 'model.layers.0'"),
    "embedding": (lambda f: lambda self, table, indices, *rest: f(self, table, indices // 2, *rest), "embedding"),
    # As a launch that escapes capture: it ran once, and replays do nothing.
    "record": (lambda f: lambda self, step: step().clone, "recording"),
}


@pytest.mark.parametrize("operation", WRONG_STEPS)
def test_a_wrong_fused_step_gives_way_to_the_modules(operation, monkeypatch):
    wrap, place = WRONG_STEPS[operation]
    expected = load(dtype="float32").generate(tokens(), max_new_tokens=6)
    monkeypatch.setattr(CpuOperations, operation, wrap(getattr(CpuOperations, operation)))
    with pytest.warns(RuntimeWarning, match=f"fused step failed its check.*{place}"):
        model = load(dtype="float32")
    assert not qbackend.report(model).to_dict()["fused_step"]["on"]
    assert torch.equal(model.generate(tokens(), max_new_tokens=6), expected)
    with (
        pytest.raises(qbackend.OptionError, match="batch_invariant needs the fused step"),
        pytest.warns(RuntimeWarning),
    ):
        load(batch_invariant=True)


@pytest.mark.parametrize("fault", ["no window", "a cache cut short"])
def test_fused_attention_that_is_wrong_only_over_a_long_cache(fault, monkeypatch):
    attend = CpuOperations.attend

    def wrong(self, qkv, attention, cache, rotary, batch):
        if fault == "no window":
            attention = replace(attention, sliding_window=None)
        elif batch.context_lens.max() > 512:
            batch = batch._replace(context_lens=batch.context_lens.clamp(max=512))
        return attend(self, qkv, attention, cache, rotary, batch)

    monkeypatch.setattr(CpuOperations, "attend", wrong)
    with pytest.warns(RuntimeWarning, match="fused attention of block .* at position 2047 after 1024 tokens"):
        qbackend.load(tiny_model("gptneo", window_size=256), "nf4", "cpu", dtype="bfloat16")


def test_a_rotation_that_is_wrong_only_at_high_positions(monkeypatch):
    def rounded(rotary, positions, is_long):
        return sublayers.rotary_rows(rotary, positions.bfloat16(), is_long)

    monkeypatch.setattr("qbackend.generation.verify.attention.rotary_rows", rounded)
    with pytest.warns(RuntimeWarning, match="fused attention of block 0, at position 2047"):
        load()


def test_a_description_that_misses_a_sliding_window(monkeypatch):
    monkeypatch.setattr("qbackend.generation.reader.attention.AttentionReader._sliding_window", lambda *_: None)
    with pytest.warns(RuntimeWarning, match="fused attention of block 0.* after 1875 tokens"):
        qbackend.load(tiny_model("mistral", sliding_window=1500), "nf4", "cpu", dtype="bfloat16")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("window", [2, 4, 8])
def test_a_window_shorter_than_the_probe_is_no_fault(window):
    model = qbackend.load(tiny_model("mistral", sliding_window=window), "nf4", "cpu")
    assert qbackend.report(model).to_dict()["fused_step"]["on"]


def test_a_check_that_ran_nothing_does_not_pass():
    assert qbackend.report(load(check=False)).to_dict()["check"]["passed"] is False
    assert "not run" in str(qbackend.report(qbackend.load(torch.nn.Sequential(torch.nn.Linear(4, 4)), device="cpu")))


def test_a_large_model_has_a_share_of_outputs_compared_unless_the_check_is_full(monkeypatch):
    monkeypatch.setitem(qbackend.checks.tolerances.limits(), "reference_weights", 250_000)
    shares = [qbackend.report(load(check=check)).to_dict()["check"]["outputs_share"] for check in (True, "full")]
    assert shares == [pytest.approx(0.26, abs=0.02), 1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("quant", ["nf4", "fp8"])
def test_no_false_alarm_with_a_real_models_outliers(quant, dtype, device):
    """SmolLM2-135M's residual stream reaches 25,000 in a few channels, and its weights 40 deviations."""
    model = unseeded_model("llama", num_hidden_layers=4, tie_word_embeddings=False)
    for layer in model.model.layers:
        for linear in (layer.self_attn.k_proj, layer.mlp.down_proj):
            linear.weight.data[torch.rand_like(linear.weight) < 2e-4] *= 40
        layer.input_layernorm.weight.data[::31] *= 8
    model.model.layers[1].mlp.down_proj.weight.data[[3, 70]] *= 20_000
    facts = qbackend.report(qbackend.load(model, quant, device, dtype=dtype, check="full")).to_dict()
    assert facts["check"]["passed"]
    assert facts["check"]["largest_activation"] > 15_000


def test_waiting_for_a_shared_device_is_not_taken_for_paging(monkeypatch):
    def read_seconds(tensors):
        size = sum(tensor.nbytes for tensor in tensors)
        return size / 3e12 + 0.002 * torch.rand(()).item()

    monkeypatch.setattr(bandwidth, "_read_seconds", read_seconds)
    assert min(bandwidth._rate_without_waiting([torch.empty(2**20)]) for _ in range(2000)) > 64e9


@pytest.mark.parametrize("kind", ["llama", *["qwen3moe"] * compat.IS_V5])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_rehearsal_covers_the_row_counts_that_the_check_tries(kind, monkeypatch):
    right, right_groups, rehearsed, tried = VectorKernel.multiply, VectorKernel.multiply_groups, set(), set()

    def multiply(self, x, packed, spec, bias):
        tried.add((spec, len(x)))
        return right(self, x, packed, spec, bias)

    def multiply_groups(self, x, stacked, spec, groups):
        tried.add((spec, len(x) // len(stacked["codes"])))
        return right_groups(self, x, stacked, spec, groups)

    def rehearse(self, device, work):
        before = set(tried)
        work()
        rehearsed.update(tried - before)

    monkeypatch.setattr(VectorKernel, "multiply", multiply)
    monkeypatch.setattr(VectorKernel, "multiply_groups", multiply_groups)
    monkeypatch.setattr(CpuBackend, "rehearse", rehearse)
    for layer in quantized_layers(qbackend.load(tiny_model(kind), "nf4", "cpu")).values():
        assert {(layer.spec, rows) for rows in layer.choice.measurement.row_counts} <= rehearsed
