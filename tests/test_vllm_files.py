"""What is written meets vLLM's rules with the same values, or says that it does not."""

from dataclasses import replace

import pytest
import torch

from qbackend.checkpoints.files import Files
from qbackend.checkpoints.quantized import take_layers
from qbackend.conformance.samples import random_weight
from qbackend.core.registry import registry
from qbackend.plugin import NF4_VALUES, WeightSpec

LAYER = "layers.0.mlp.up_proj"


def integers(block, columns=512, has_zeros=False):
    weight = random_weight(WeightSpec(64, columns, 4, "int", block, has_zeros=has_zeros))
    return replace(weight, scales=weight.scales.half().float())


def write(weights, dense=()):
    """With the format that saving chooses, and only if that reads the same values back."""
    formats = sorted(registry().formats.values(), key=lambda writer: -writer.priority)
    writer = next(writer for writer in formats if writer.refusal(weights) is None)
    written = writer.write(weights, dense, torch.float16)
    files = Files("memory", {})
    files.origins = dict.fromkeys(written.tensors, "memory")
    for name, stored in take_layers(writer, written.config, dict(written.tensors), files).items():
        assert torch.equal(stored.read().decode(), weights[name].decode())
    return written


def only_scheme(written):
    (group,) = written.config["config_groups"].values()
    return group["weights"]


@pytest.mark.parametrize(("name", "strategy"), [(LAYER, "tensor"), ("layers.0.mlp.experts.0.up_proj", "channel")])
def test_experts_get_a_scale_for_each_channel(name, strategy):
    written = write({name: random_weight(WeightSpec(64, 128, 8, "e4m3", (64, 128)))})
    assert only_scheme(written)["strategy"] == strategy
    assert not written.caveats


@pytest.mark.parametrize("has_zeros", [False, True], ids=["gptq", "compressed-tensors"])
@pytest.mark.parametrize(("size", "columns", "served"), [(256, 512, 128), (128, 192, 64), (96, 192, 32)])
def test_groups_are_cut_to_a_size_that_is_served(size, columns, served, has_zeros):
    written = write({LAYER: integers((1, size), columns, has_zeros)})
    assert (only_scheme(written) if has_zeros else written.config)["group_size"] == served
    assert not written.caveats


@pytest.mark.parametrize(("block", "strategy"), [((64, 512), "channel"), ((32, 128), "group")])
def test_integer_scales_do_not_span_rows(block, strategy):
    assert only_scheme(write({LAYER: integers(block, has_zeros=True)}))["strategy"] == strategy


@pytest.mark.parametrize("has_zeros", [False, True])
def test_groups_that_cannot_be_served_get_a_caveat(has_zeros):
    assert "groups of 16" in write({LAYER: integers((1, 16), has_zeros=has_zeros)}).caveats[0]


def test_compressed_tensors_gets_no_short_last_group():
    assert only_scheme(write({LAYER: integers((1, 128), 136, has_zeros=True)}))["group_size"] == 8


@pytest.mark.parametrize("factor", [1, 1 + 2**-20], ids=["float16 scales", "float32 scales"])
def test_a_column_order_is_written_as_gptq_with_a_caveat(factor):
    weight = integers((1, 128))
    written = write({LAYER: replace(weight, scales=weight.scales * factor, order=torch.randperm(512).int())})
    assert written.config["quant_method"] == "gptq"
    assert "column order" in written.caveats[0]


@pytest.mark.parametrize(("bits", "values"), [(4, "int"), (8, "e4m3"), (4, NF4_VALUES)], ids=["int", "fp8", "nf4"])
def test_half_of_a_fused_pair_left_dense_gets_a_caveat(bits, values):
    weights = {LAYER: random_weight(WeightSpec(64, 128, bits, values, (1, 128)))}
    assert not write(weights, ["layers.0.mlp.down_proj", "layers.1.mlp.gate_proj"]).caveats
    assert "fuses gate_proj, up_proj of layers.0.mlp" in write(weights, ["layers.0.mlp.gate_proj"]).caveats[0]


def test_bitsandbytes_skip_list_has_the_names_of_fused_dense_layers():
    weights = {LAYER: random_weight(WeightSpec(64, 128, 4, NF4_VALUES, (1, 64)))}
    dense = ["layers.1.mlp.gate_proj", "layers.1.mlp.up_proj", "layers.1.self_attn.q_proj"]
    assert write(weights, dense).config["llm_int8_skip_modules"] == [*dense, "layers.1.mlp.gate_up_proj"]
