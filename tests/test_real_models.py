"""Pretrained models from the hub, on the CPU."""

from itertools import product

import pytest
import torch
import transformers
from helpers import calls, dequantized_model, logits, relative_error
from PIL import Image, ImageDraw
from test_peers import open_with_bitsandbytes

import qbackend
from qbackend.tools.chat import answer
from qbackend.tools.prompts import encode_prompt
from qbackend.tools.sampling import sampling_settings
from qbackend.utils import compat

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error::RuntimeWarning")]
TEXT = "The committee met on Tuesday, and agreed that the old bridge should be repaired before the winter floods."


@pytest.mark.parametrize(
    ("quant", "size"),
    [*product(["nf4", "fp8"], ["135M", "360M"]), pytest.param("int8-gptq", "135M", marks=pytest.mark.slow)],
)
def test_smollm_answers(size, quant):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    model, tokenizer = qbackend.load(name, quant, "cpu"), transformers.AutoTokenizer.from_pretrained(name)
    facts = qbackend.report(model).to_dict()
    assert facts["check"]["passed"]
    assert facts["fused_step"]["on"]
    prompt = encode_prompt(model, tokenizer, "What is the capital of France?")
    assert "Paris" in tokenizer.decode(answer(model, tokenizer, prompt, 24, sampling_settings(0), stream=False))


@pytest.mark.parametrize("quant", ["nf4", "fp8", pytest.param("int8-gptq", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google/flan-t5-small", "google-bert/bert-base-uncased"])
def test_other_architectures_agree_with_their_reference_decoding(name, quant):
    calibration = [TEXT] * 20 if quant == "int8-gptq" else None  # the default is slower, and has its own tests
    model = qbackend.load(name, quant, "cpu", calibration=calibration)
    assert model.dtype == torch.float32
    dense = getattr(transformers, type(model).__name__).from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")["input_ids"]
    assert relative_error(logits(model, ids), logits(dequantized_model(dense, model), ids)) < 1e-4


def test_no_false_alarm_when_a_float16_model_keeps_its_stream_in_float32():
    model = qbackend.load("google/flan-t5-small", "nf4", "cpu", dtype="float16", check="full")
    assert "float32" in qbackend.report(model).to_dict()["dense_layers"]["encoder.block.0.layer.1.DenseReluDense.wo"]


def test_nf4_logits_are_those_of_transformers_with_bitsandbytes(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, ids = qbackend.load(name, "nf4", "cpu", dtype="float32"), torch.arange(100, 132)[None]
    ours.save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for source, options in [(name, {"quantization_config": settings}), (tmp_path, {})]:
        # The saved checkpoint names the source's bfloat16, and transformers keeps to that.
        peer = torch.nn.Module.float(open_with_bitsandbytes(source, **options))
        for layer in peer.modules():
            if hasattr(layer, "compute_dtype"):
                layer.compute_dtype = torch.float32
        assert relative_error(logits(ours, ids), logits(peer, ids)) < 1e-4


def test_bfloat16_rounding_is_no_fault_although_block_14_magnifies_it():
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    exact, rounded = (qbackend.load(name, "nf4", "cpu", dtype=dtype) for dtype in ("float32", "bfloat16"))
    found = qbackend.compare(exact, rounded).to_dict()
    assert found["agree"]
    assert max(block["error"] for block in found["blocks"]) < 0.02


@pytest.mark.skipif(not compat.IS_V5, reason="the fused step needs transformers 5 for it")
def test_smolvlm_describes_an_image_on_the_fused_step():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = qbackend.load(name, "nf4", "cpu", dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((50, 50, 200, 200), fill="red")
    content = [{"type": "image"}, {"type": "text", "text": "What color is the circle?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    settings = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    result = model.generate(**inputs, **settings)
    assert calls(model)["fused"] == 1
    assert "red" in processor.decode(result.sequences[0, inputs["input_ids"].shape[1] :]).lower()
    dense = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = dequantized_model(dense, model).generate(**inputs, **settings)
    assert relative_error(torch.stack(result.logits), torch.stack(expected.logits)) < 1e-4
