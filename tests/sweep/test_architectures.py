"""Every text-generating class of transformers, at a tiny size, against stock transformers on the same weights."""

import copy

import pytest
import torch
import transformers
from helpers import dequantized_model, relative_error
from tiny_configs import CLASSES, LAYERS, prompt, tiny_stock_model

import qbackend
from qbackend.checks.tolerances import limits
from qbackend.nn.tree import quantized_layers

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:qbackend")
LOGIT_ERROR = 1e-4  # float32 rounding, through four blocks
NEW_TOKENS = 4

# The classes that stock transformers runs and qbackend does not, each with the reason.
UNSAVEABLE = (
    "It loads and generates, but saving is refused: its checkpoints give some linear weights keys without '.weight', "
    "under which no quantized format can hold them, and transformers would rearrange tensors saved under other names."
)
EXCEPTIONS = {
    "Inkling2ForCausalLM": UNSAVEABLE,
    "Inkling2ForConditionalGeneration": UNSAVEABLE,
    "Inkling2LoopForCausalLM": UNSAVEABLE,
    "Inkling2LoopForConditionalGeneration": UNSAVEABLE,
}


def generate(model):
    """The tokens, and the logits that chose each new one."""
    torch.manual_seed(0)  # a few models draw random numbers even so
    settings = {"do_sample": False, "num_beams": 1, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    output = model.generate(**prompt(model), **settings, output_logits=True, return_dict_in_generate=True)
    # Some models mask tokens with the lowest float, which would hide every other logit's error.
    logits = torch.stack(output.logits, dim=1)
    return output.sequences, logits.where(logits > -1e30, 0)


def stock_model_or_skip(name, folder):
    """The stock model as it comes back from `folder`."""
    try:
        tiny_stock_model(name).save_pretrained(folder)
        model = getattr(transformers, name).from_pretrained(folder)
        _, logits = generate(copy.deepcopy(model))  # generating changes some models
    except Exception as error:
        pytest.skip(f"stock transformers cannot run it tiny: {type(error).__name__}: {str(error)[:200]}")
    if not logits.isfinite().all():
        pytest.skip("stock transformers gives logits that are not finite")
    return model


def with_exception(name):
    if name not in EXCEPTIONS:
        return name
    return pytest.param(
        name, marks=pytest.mark.xfail(reason=EXCEPTIONS[name], raises=qbackend.CheckpointError, strict=True)
    )


@pytest.mark.parametrize("name", [with_exception(name) for name in CLASSES])
def test_loads_generates_saves_and_reloads(name, tmp_path):
    stock = stock_model_or_skip(name, tmp_path / "dense")

    model = qbackend.load(tmp_path / "dense", "nf4", "cpu", dtype="float32", check="full")
    assert type(model).__name__ == name
    check = qbackend.report(model).to_dict()["check"]
    assert check["passed"]
    assert check["blocks"] or model.main_input_name != "input_ids"
    assert quantized_layers(model)

    # The twin takes its weights from the model, so each must first be shown to have reached the right layer.
    twin = dequantized_model(stock, model)
    for (key, weight), dequantized in zip(stock.named_parameters(), twin.parameters(), strict=True):
        assert (dequantized - weight).norm() <= limits()["rounding"][4] * weight.norm(), key

    expected_tokens, expected_logits = generate(twin)
    tokens, logits = generate(model)
    assert relative_error(logits, expected_logits) < LOGIT_ERROR
    assert torch.equal(tokens, expected_tokens)

    model.save_pretrained(tmp_path / "quantized")
    reloaded = qbackend.load(tmp_path / "quantized", device="cpu", dtype="float32")
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(generate(reloaded)[1], logits)


@pytest.mark.parametrize("name", ["IdeficsForVisionText2Text", "MusicgenForCausalLM", "UdopForConditionalGeneration"])
def test_a_model_that_needs_more_than_tokens_has_only_its_layers_checked(name):
    facts = qbackend.report(qbackend.load(tiny_stock_model(name), "nf4", "cpu")).to_dict()
    assert facts["check"]["passed"]
    assert any("blocks were not checked" in note for note in facts["notes"])


@pytest.mark.parametrize("name", ["ErgoForCausalLM", "Gemma4ForCausalLM", "OpenAIGPTLMHeadModel", "XGLMForCausalLM"])
def test_a_model_that_mixes_dtypes_passes_in_bfloat16(name):
    model = qbackend.load(tiny_stock_model(name), "nf4", "cpu", dtype="bfloat16", check="full")
    assert len(qbackend.report(model).to_dict()["check"]["blocks"]) == LAYERS
