"""vLLM's own config, model and loading code opens what qbackend saves, and computes the same from it.

`make test-vllm` runs this. vLLM's compiled kernels are not built, so `stand_ins` replaces the few that a forward needs.
"""

import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import MODEL_ERROR, logits, relative_error, tiny_model
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel, model_parallel_is_initialized
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model
from vllm.platforms.cpu import CpuPlatform

import qbackend
from qbackend.conformance.samples import tokens
from qbackend.nn.tree import quantized_layers

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
FORMATS = {
    "nf4": {"quant": "nf4"},
    "nf4-double": {"quant": {"name": "nf4", "double_quant": True}},
    "int8": {"quant": "int8-gptq"},
    "int8-groups-of-32": {"preset": "accurate"},
    "fp8": {"preset": "vllm"},
}


def attend(self, query, key, value):
    query, key, value = (x.view(len(x), -1, self.head_size).transpose(0, 1) for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.impl.scale, enable_gqa=True)
    return output.transpose(0, 1).flatten(1)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    # It sets up an engine's workers, which need a build for the CPU. No engine starts here.
    monkeypatch.setattr(CpuPlatform, "check_and_update_config", classmethod(lambda cls, config: None))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)  # which this torch refuses with no GPU
    monkeypatch.setattr(Attention, "forward", attend)
    monkeypatch.setattr(batch_invariant, "matmul_batch_invariant", torch.matmul)


@pytest.fixture
def open_in_vllm(monkeypatch, tmp_path_factory):
    def open_folder(folder):
        is_gptq = transformers.AutoConfig.from_pretrained(folder).quantization_config["quant_method"] == "gptq"
        if is_gptq:  # vLLM then dequantizes in plain torch. Its CPU kernel has only 4 bits.
            monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        arguments = EngineArgs(
            str(folder),
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=64,
            block_size=128,
            compilation_config={"custom_ops": ["none"]},
        )
        config = arguments.create_engine_config()
        with set_current_vllm_config(config):
            if not model_parallel_is_initialized():
                meeting_file = tmp_path_factory.mktemp("ranks") / "file"
                init_distributed_environment(1, 0, f"file://{meeting_file}", 0, "gloo")
                initialize_model_parallel()
            return get_model(vllm_config=config), config

    return open_folder


@torch.no_grad()
def vllm_logits(model, config, ids):
    with set_current_vllm_config(config), set_forward_context(None, config):
        return model.compute_logits(model(ids, torch.arange(len(ids)))).float()


def saved(model, folder, **options):
    loaded = qbackend.load(model, device="cpu", calibration=False, check=False, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", qbackend.CompatibilityWarning)
        loaded.save_pretrained(folder)
    return loaded


@torch.no_grad()
def assert_same_weights(theirs, ours):
    """Each of vLLM's layers, fused or not, turns an identity matrix into the weights that were saved."""
    layers = quantized_layers(ours)
    seen = set()
    for name, layer in theirs.named_modules():
        parent, _, leaf = name.rpartition(".")
        parts = [f"{parent}.{part}" for part in FUSED.get(leaf, [leaf])]
        if isinstance(layer, LinearBase) and parts[0] in layers:
            weight = layer.quant_method.apply(layer, torch.eye(layer.input_size, dtype=torch.bfloat16)).T
            expected = torch.cat([layers[part].quantized_weight().decode() for part in parts])
            torch.testing.assert_close(
                weight.float(), expected, rtol=2**-7, atol=0
            )  # a scale's and a product's rounding
            seen.update(parts)
    assert seen == {name for name in layers if ".experts." not in name}


def round_to_fp8(_, inputs):
    (x,) = inputs
    scale = x.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


def assert_same_model(open_in_vllm, folder, ours, ids):
    theirs, config = open_in_vllm(folder)
    assert_same_weights(theirs, ours)
    expected = logits(ours, ids[None])[0]
    tolerance = MODEL_ERROR[torch.bfloat16]
    if config.model_config.quantization == "compressed-tensors":
        # vLLM also rounds each layer's inputs to FP8, so allow what that costs this model.
        for layer in quantized_layers(ours).values():
            layer.register_forward_pre_hook(round_to_fp8)
        tolerance += relative_error(logits(ours, ids[None])[0], expected)
    error = relative_error(vllm_logits(theirs, config, ids), expected)
    assert error < tolerance


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(open_in_vllm, tmp_path, name):
    dense = tiny_model("llama", **SIZES, attention_bias=True, tie_word_embeddings=True).bfloat16()
    assert_same_model(open_in_vllm, tmp_path, saved(dense, tmp_path, **FORMATS[name]), tokens()[0])


@pytest.mark.parametrize("name", ["nf4", "int8", "fp8"])
def test_skipped_layers(open_in_vllm, tmp_path, name):
    dense = tiny_model("llama", **SIZES, tie_word_embeddings=False).bfloat16()
    skip = ["o_proj", "layers.0.mlp", "layers.1.self_attn"]
    assert_same_model(open_in_vllm, tmp_path, saved(dense, tmp_path, **FORMATS[name], skip=skip), tokens()[0])
