"""A loaded model inside the tools that take transformers models."""

import json
import wave
from pathlib import Path

import pytest
import torch
import transformers
from helpers import MODEL_ERROR, calls, dequantized_model, logits, relative_error, tiny_model, tokens

import qbackend

SAME = MODEL_ERROR[torch.float32]


@pytest.fixture
def pair():
    model = qbackend.load(tiny_model("llama"), "nf4", "cpu")
    return model, dequantized_model(tiny_model("llama"), model)


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    ).eval()


def test_an_adapter_takes_effect_trains_and_is_not_merged_away(pair, tmp_path):
    before = logits(pair[0], tokens())
    ours, stock = map(with_lora, pair)
    assert relative_error(logits(ours, tokens()), before) > 0.1
    assert torch.equal(*(model.generate(tokens(), max_new_tokens=8) for model in (ours, stock)))
    gradients = []
    for model in (ours, stock):
        model(tokens(), labels=tokens()).loss.backward()
        gradients.append(torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad]))
    assert relative_error(*gradients) < 1e-4

    ours.save_pretrained(tmp_path)
    fresh = qbackend.load(tiny_model("llama"), "nf4", "cpu")
    fresh.load_adapter(str(tmp_path))
    assert relative_error(logits(fresh, tokens()), logits(stock, tokens())) < SAME
    for safe_merge in (False, True):
        with pytest.raises(qbackend.QBackendError, match="cannot be changed"):
            ours.merge_and_unload(safe_merge=safe_merge)


def test_the_whole_model_compiles_without_a_graph_break(pair):
    compiled = torch.compile(pair[0], fullgraph=True, backend="aot_eager")
    assert relative_error(logits(compiled, tokens(), use_cache=False), logits(pair[1], tokens())) < SAME


def test_assisted_generation(pair):
    draft, ids = qbackend.load(tiny_model("llama"), "fp8", "cpu"), tokens(1)
    expected = pair[1].generate(ids, max_new_tokens=20)
    assert torch.equal(pair[0].generate(ids, assistant_model=draft, max_new_tokens=20), expected)
    assert torch.equal(pair[0].generate(ids, assistant_early_exit=1, max_new_tokens=20), expected)
    for model in (pair[0], draft):
        assert calls(model)["fused"] > 0
        assert calls(model)["stock"] == 0


def test_hidden_states_leave_the_fused_step_on(pair):
    ours, stock = (model(tokens(), output_hidden_states=True).hidden_states for model in pair)
    assert relative_error(torch.stack(ours), torch.stack(stock)) < SAME
    assert qbackend.report(pair[0]).to_dict()["fused_step"]["on"]


@pytest.mark.hub
def test_pipelines():
    def pipeline(task, name, **parts):
        return transformers.pipeline(task, qbackend.load(name, "fp8", "cpu"), tokenizer=name, device="cpu", **parts)

    chat = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
    turns = chat([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=12, do_sample=False)
    assert "Paris" in turns[0]["generated_text"][-1]["content"]
    chat("One, two, three,", max_new_tokens=12, stop_strings=["five"], tokenizer=chat.tokenizer)
    assert calls(chat.model) == {"fused": 2, "static": 0, "stock": 0, "last_fallback": None}
    classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert [found["label"] for found in classify(["A joy to watch.", "Dull and long."])] == ["POSITIVE", "NEGATIVE"]


@pytest.mark.hub
@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_speech_recognition(quant):
    name = "openai/whisper-tiny"
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:  # spoken by espeak-ng
        sound = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16).numpy() / 2**15
    processor = transformers.AutoProcessor.from_pretrained(name)
    features = dict(processor(sound, sampling_rate=16000, return_tensors="pt"))
    model = qbackend.load(name, quant, "cpu", calibration=features if quant == "int8" else None)
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    recognize = transformers.pipeline("automatic-speech-recognition", model, device="cpu", **parts)
    assert "how are you today" in recognize(sound, generate_kwargs={"language": "en"})["text"].lower()


@pytest.mark.hub
def test_the_evaluation_harness_scores_it_as_it_does_the_decoded_model(tmp_path):
    harness, name = pytest.importorskip("lm_eval"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "the United Kingdom": "London"}
    questions = ({"text": f"The capital of {x} is", "answer": at} for at, x in enumerate(capitals))
    (tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "capitals", "output_type": "multiple_choice", "dataset_path": "json", "test_split": "train",
        "dataset_kwargs": {"data_files": str(tmp_path / "capitals.jsonl"), "cache_dir": str(tmp_path)},
        "doc_to_text": "text", "doc_to_target": "answer", "doc_to_choice": [*capitals.values()],
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }  # fmt: skip
    model, scores = qbackend.load(name, "nf4", "cpu", dtype="float32"), []
    for one in (model, dequantized_model(transformers.AutoModelForCausalLM.from_pretrained(name), model)):
        wrapped = HFLM(one, tokenizer=name, batch_size=4)
        found = harness.simple_evaluate(wrapped, tasks=[dict(task)], task_manager=TaskManager(include_defaults=False))
        assert found["results"]["capitals"]["acc,none"] == 1
        scores.append(
            torch.tensor([[float(x[0]) for x in row["filtered_resps"]] for row in found["samples"]["capitals"]])
        )
    assert relative_error(*scores) < 1e-4


def test_autocast(pair):
    with torch.autocast("cpu"):
        ours, stock = (model(tokens()).logits for model in pair)
    assert ours.dtype == stock.dtype == torch.bfloat16
    assert relative_error(ours, logits(pair[1], tokens())) < MODEL_ERROR[torch.bfloat16]
