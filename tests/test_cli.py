import json
import shutil
import subprocess
import sys

import pytest
from helpers import tiny_model
from test_formats import SAMPLES

import qbackend
from qbackend import cli


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["qbackend", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "[red]model"
    tiny_model("llama", vocab_size=256).save_pretrained(folder)
    shutil.copy(SAMPLES / "bnb-nf4" / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def test_importing_loads_nothing_heavy_and_listing_plugins_loads_no_compiler():
    script = (
        "import sys, qbackend, qbackend.cli\n"
        "assert not {'torch', 'triton', 'numba', 'transformers'} & set(sys.modules)\n"
        "import torch; from qbackend.registry import registry; registry()\n"
        "assert not {'triton', 'numba'} & set(sys.modules) and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_run_streams_the_answer_that_json_gives(command, folder):
    code, streamed, notes = command("run", folder, "-p", "Hello", "--max-new-tokens", 8, "--device", "cpu")
    assert code == 0
    assert "[red]model: nf4" in notes
    result = json.loads(command("run", folder, "-p", "Hello", "--max-new-tokens", 8, "--device", "cpu", "--json")[1])
    assert result["tokens"] == 8
    assert result["report"]["check"]["passed"]
    assert streamed.isascii() == result["text"].isascii()
    assert len(streamed) == len(result["text"]) + 1


@pytest.mark.hub
def test_run_with_no_arguments_answers_its_own_question(command):
    code, text, notes = command("run")
    assert code == 0
    assert "SmolLM2-360M-Instruct: nf4" in notes
    assert "light" in text


def test_devices(command):
    found = json.loads(command("devices", "--json")[1])
    assert found["devices"][-1]["device"] == "cpu"
    assert found["devices"][-1]["kernels"][0] == "cpu-vector"
    assert "cpu-vector" in command("devices")[1]


def test_bench_takes_a_model_or_a_shape(command, folder):
    for model in (folder, folder / "config.json"):
        found = json.loads(command("bench", model, "--quant", "int8", "--batch", 2, "--new-tokens", 4, "--json")[1])
        assert found["quant"] == "int8-gptq"
        assert found["tokens_per_second"]["decode"] > 0
        assert 0 < found["bandwidth_share"] < 1


def test_plan_reads_no_weights(command, folder):
    (folder / "model.safetensors").unlink()
    code, text, _ = command("plan", folder, "--quant", "fp8", "--device", "cpu", "--context", 100)
    assert code == 0
    assert "fp8, 14 layers" in text


def test_compare_two_devices_or_a_trace(command, folder, tmp_path):
    code, text, _ = command("compare", folder, "--devices", "cpu,cpu", "--plot")
    assert (code, "they agree" in text) == (0, True)
    assert command("compare", folder, "--devices", "cpu", "--save-trace", tmp_path / "trace")[0] == 0
    code, text, _ = command(
        "compare", folder, "--devices", "cpu", "--quant", "fp8", "--trace", tmp_path / "trace", "--plot"
    )
    assert (code, "█" in text, "quantization loss" in text) == (1, True, True)


def test_quantize_writes_a_checkpoint_that_runs(command, folder, tmp_path):
    found = {
        quant: json.loads(command("quantize", folder, "--quant", quant, "-o", tmp_path / "out", "--json")[1])
        for quant in ("nf4", "fp8")
    }
    assert found["nf4"]["bytes_after"] < found["fp8"]["bytes_after"] < found["fp8"]["bytes_before"] / 2
    assert 0 < 4 * found["fp8"]["loss"]["kl_divergence"] < found["nf4"]["loss"]["kl_divergence"]
    assert all(0.08 < error < 0.11 for error in found["nf4"]["loss"]["worst_layers"].values())
    (tmp_path / "own.txt").write_text("a" * 300)
    assert (
        "300 tokens of"
        in command("quantize", folder, "--preset", "vllm", "-o", tmp_path / "out", "--eval", tmp_path / "own.txt")[1]
    )
    assert "fp8, as stored" in command("run", tmp_path / "out", "--max-new-tokens", 2)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "MODEL", "--quant", "nf5"], "Did you mean 'nf4'"),
        (["run", "MODEL", "--device", "hpu"], "'hpu' is not available"),
        (["run", "MODEL", "--skip", "nothing"], "matches no linear layer"),
        (["run", "MODEL", "-p", ""], "prompt has 0 tokens"),
        (["run", "/no/such\x1b[2J"], "neither a folder"),
        (["quantize", "MODEL", "-o", "MODEL"], "weights would be lost"),
    ],
)
def test_errors_are_one_plain_line(command, folder, arguments, message):
    code, text, notes = command(*(folder if argument == "MODEL" else argument for argument in arguments))
    assert (code, text) == (1, "")
    assert notes.splitlines()[-1].startswith("error: ")
    assert message in notes
    assert "\x1b[2J" not in notes


def test_tables_show_names_as_plain_text():
    model = tiny_model("llama")
    model.name_or_path = "[bold]x\x1b[2J"
    assert r"[bold]x\x1b[2J" in str(qbackend.report(qbackend.load(model, "nf4", "cpu")))
