"""`qbackend exec` runs a program that knows nothing of qbackend."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from helpers import tiny_model

import qbackend

CHECKPOINTS = Path(__file__).parent / "checkpoints"
SCRIPT = """
import sys
import neighbour

print(__name__, sys.argv[1:], sorted({"torch", "transformers"} & sys.modules.keys()))
sys.exit(3)
"""
SAMPLES = [
    {"question": "the cat", "choices": ["sat", "a dog ran"], "answer": 0},
    {"question": "one two", "choices": ["five", "three four"], "answer": 1},
]


def execute(*arguments, **options):
    command = [sys.executable, "-m", "qbackend", "exec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_script_runs_as_under_python_and_before_torch_is_imported(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "script.py").write_text(SCRIPT)
    result = execute("--quant", "fp8", tmp_path / "script.py", "--quant", "-m", "--help")
    assert result.stdout == "__main__ ['--quant', '-m', '--help'] []\n"
    assert result.returncode == 3
    assert "There is no script" in execute(tmp_path / "absent.py").stderr


@pytest.mark.slow
def test_lm_evals_own_command_line_scores_a_model_on_qbackend(tmp_path):
    harness = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    folder = tmp_path / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINTS / "bnb-nf4")
    tokenizer.save_pretrained(folder)
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    (tmp_path / "samples.json").write_text(json.dumps(SAMPLES))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "samples.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    result = execute(
        *("-m", "lm_eval", "--model", "hf", "--device", "cpu", "--tasks", tmp_path / "local.yaml"),
        *("--model_args", f"pretrained={folder},load_in_4bit=True,bnb_4bit_quant_type=nf4"),
        *("--log_samples", "--output_path", tmp_path / "results"),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")},
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stderr.count(f"qbackend runs {folder}: nf4") == 1

    (log,) = (tmp_path / "results").rglob("samples_*.jsonl")
    scores = [float(score) for line in log.read_text().splitlines() for score, _ in json.loads(line)["filtered_resps"]]
    pairs = [(sample["question"], f" {choice}") for sample in SAMPLES for choice in sample["choices"]]
    direct = harness.HFLM(qbackend.load(folder, "nf4", "cpu", check=False), tokenizer=tokenizer)
    expected = direct.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    assert scores == pytest.approx([score for score, _ in expected], rel=1e-5)
