import ast
import errno
import io
import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import transformers
import typer
from chat_helpers import save_chat_model
from helpers import tiny_model
from test_formats import SAMPLES

import qbackend
from qbackend import cli
from qbackend.calibration.data import make_batch
from qbackend.checkpoints.options import LOADING_OPTIONS
from qbackend.checkpoints.pretrained import open_source
from qbackend.loading.options import NAMES
from qbackend.nn.tree import quantized_layers
from qbackend.tools import prompts, speed
from qbackend.utils.tables import json_text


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
        "import torch; from qbackend.core.registry import registry; registry()\n"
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
    assert "Prompt: In three sentences" in notes
    assert "light" in text


def test_devices(command):
    found = json.loads(command("devices", "--json")[1])
    assert found["devices"][-1]["device"] == "cpu"
    assert found["devices"][-1]["kernels"][:2] == ["cpu-integer", "cpu-vector"]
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
        (["quantize", "MODEL", "-o", ""], "has no name"),
        (["quantize", "MODEL", "-o", "~no-such-user/x"], "user who does not exist"),
        (["quantize", "MODEL", "-o", "a" * 300], "Cannot save to"),
        (["run", "MODEL", "-p", "caf\udce9"], "not valid UTF-8"),
        (["run", "MODEL", "--temperature", "inf"], "temperature must be"),
        (["run", "MODEL", "--temperature", "nan"], "temperature must be"),
        (["run", "MODEL", "--top-p", "1.5"], "top_p must be a number from 0 to 1"),
        (["run", "MODEL", "--system", "Be brief."], "takes no system prompt"),
        (["run", "MODEL", "--image", "cat.png"], "does not read images"),
        (["run", "MODEL", "--max-memory", "1GiB"], "such as cuda:0=20GiB"),
        (["run", "MODEL", "--device", "cpu", "--max-memory", "cpu=1KiB"], "does not fit"),
        (["chat", "MODEL"], "has no chat template"),
        (["conformance", "--list", "--kernel", "cpu-vectr"], "Did you mean 'cpu-vector'"),
        (["run", "MODEL", "--calibration", "~no-such-user/x"], "Cannot read"),
        (["compare", "MODEL", "--trace", "a", "--save-trace", "b"], "cannot go with"),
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


def test_version(command):
    assert command("--version") == (0, f"qbackend {metadata.version('qbackend')}\n", "")


def answer_of(command, folder, *arguments):
    code, text, notes = command("run", folder, "--max-new-tokens", 4, "--device", "cpu", "--json", *arguments)
    assert code == 0, notes
    return json.loads(text)["text"]


@pytest.fixture
def pipe_in(tmp_path):
    """Sets what the process's real standard input holds."""
    original = os.dup(0)

    def pipe_in(content):
        (tmp_path / "input").write_bytes(content)
        with open(tmp_path / "input") as stream:
            os.dup2(stream.fileno(), 0)

    yield pipe_in
    os.dup2(original, 0)
    os.close(original)


def test_run_reads_a_piped_prompt(command, tmp_path, pipe_in):
    folder = save_chat_model(tmp_path / "model")
    asked = answer_of(command, folder, "-p", "Sum up:\n\nA text")
    pipe_in(b"Sum up:\n\nA text\n")
    assert answer_of(command, folder) == asked
    pipe_in(b"A text\n")
    assert "Standard input is not read" in command("run", folder, "-p", "Sum up:", "--max-new-tokens", 1)[2]
    assert answer_of(command, folder, "-p", "Sum up:", "-p", "-") == asked
    assert answer_of(command, folder) != asked  # nothing is left, so this is the default prompt's
    for content, message in [(b"caf\xe9", "not valid UTF-8"), (b"y\n" * prompts.LONGEST_PROMPT, "too long")]:
        pipe_in(content)
        assert message in command("run", folder)[2]


def test_sampling_flags(command, tmp_path):
    folder = save_chat_model(tmp_path)
    greedy = answer_of(command, folder)
    sampled = answer_of(command, folder, "--top-k", 0, "--seed", 1)
    assert sampled != greedy
    assert answer_of(command, folder, "--temperature", 1, "--top-k", 128, "--seed", 2) != sampled
    assert answer_of(command, folder, "--top-k", 0, "--seed", 1) == sampled
    for narrowest in (["--top-k", 1], ["--top-p", 0], ["--min-p", 1]):
        assert answer_of(command, folder, "--temperature", 100, *narrowest) == greedy
    assert answer_of(command, folder, "--repetition-penalty", 0.01) != greedy
    assert answer_of(command, folder, "--system", "Be brief.") != greedy


@pytest.mark.hub
@pytest.mark.slow
def test_run_takes_an_image(command, tmp_path):
    from PIL import Image

    Image.new("RGB", (512, 64), "red").save(tmp_path / "red.png")
    arguments = ["-p", "What color is this image?", "--max-new-tokens", 12, "--image"]
    assert "red" in command("run", "HuggingFaceTB/SmolVLM-256M-Instruct", *arguments, tmp_path / "red.png")[1].lower()
    assert "Cannot read the image" in command("run", "HuggingFaceTB/SmolVLM-256M-Instruct", *arguments, __file__)[2]


def options_in_messages():
    """Each `name=` in the package's strings, apart from docstrings, that is an option of `load`."""
    found = set()
    for path in Path(qbackend.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                found.update(re.findall(r"\b(\w+)=", node.value))
    return found & {*NAMES, *LOADING_OPTIONS}


def test_every_option_that_a_message_mentions_has_a_flag():
    # Messages mention these two only to those who have passed them, and never as something to try.
    mentioned = options_in_messages() - {"parallel", "use_safetensors"}
    assert {"fallback", "speculate", "token"} < mentioned
    commands = typer.main.get_command(cli.app).commands
    for name in ("run", "chat", "plan"):
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {"--" + option.replace("_", "-") for option in mentioned} <= flags


def test_flags_reach_the_load(command, folder):
    flags = ["--no-speculate", "--device", "hpu", "--fallback", "cpu", "--kv-cache", "fp8", "--adapter", "false"]
    code, _, notes = command("run", folder, "--max-new-tokens", 2, "--report", *flags)
    assert code == 0
    assert "speculate=False" in notes
    assert "warning: " in notes


def test_conformance_lists_and_runs_one_kernels_cases(command):
    selection = ["conformance", "--device", "cpu", "--quant", "nf4", "--kernel", "portable"]
    names = command(*selection, "--list")[1].split()
    assert len(names) > 5
    assert all(name.startswith("kernel/cpu/nf4/portable/") for name in names)
    check = "*/" + names[0].split("/", 4)[4]
    assert [case["case"] for case in json.loads(command(*selection, "--only", check, "--json")[1])["cases"]] == names[
        :1
    ]
    assert command(*selection, "--list", "--only", "model/*")[0] == 1


def test_a_tiny_temperature_and_a_checkpoints_own_search_give_the_greedy_answer(command, folder):
    greedy = answer_of(command, folder)
    assert answer_of(command, folder, "--temperature", 1e-45) == greedy
    search = {"num_beams": 4, "num_return_sequences": 2, "return_dict_in_generate": True, "stop_strings": ["never"]}
    (folder / "generation_config.json").write_text(json.dumps(search))
    assert answer_of(command, folder) == greedy
    assert command("run", folder, "--max-new-tokens", 2)[0] == 0
    assert command("bench", folder, "--prompt-tokens", 4, "--new-tokens", 3)[0] == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chat_template.jinja", "{{ raise_exception('system first') }}", "chat template .*: system first"),
        ("chat_template.jinja", "{% if %}", "chat template"),
        ("chat_template.jinja", "nothing of the user's", "leaves the messages' text out"),
        ("generation_config.json", '{"repetition_penalty": -1.0}', "generation_config.json.*penalty"),
    ],
)
def test_a_checkpoints_bad_settings_are_named(command, folder, name, content, message):
    (folder / name).write_text(content)
    code, _, notes = command("run", folder, "--max-new-tokens", 2)
    assert code == 1
    assert re.match(f"error: .*{message}", notes.splitlines()[-1])


def test_a_tokenizer_of_another_model_is_named(command, folder):
    tiny_model("llama", vocab_size=16).save_pretrained(folder)
    code, _, notes = command("run", folder)
    assert code == 1
    assert "has only 16 tokens" in notes


TEMPLATES = {
    "strings": "{% for turn in messages %}<{{ '' + turn.content }}>{% endfor %}",
    "parts": "{% for turn in messages %}<{% for part in turn.content %}{{ part.text }}{% endfor %}>{% endfor %}",
}


@pytest.mark.parametrize("takes", TEMPLATES)
def test_a_template_gets_the_text_in_the_form_that_it_takes(folder, tmp_path, takes):
    (folder / "chat_template.jinja").write_text(TEMPLATES[takes])
    source = open_source(folder, {})
    prompt = prompts.encode_prompt(source.skeleton, source.tokenizer, "hello")
    assert source.tokenizer.decode(prompt["input_ids"][0]) == "<hello>"
    turns = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": None},
        {"role": "assistant", "content": "ho"},
    ]
    (tmp_path / "data.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 32)
    ids = make_batch(tmp_path / "data.jsonl", source)["input_ids"]
    assert source.tokenizer.decode(ids.flatten()) == "<hi><><ho>" * 32


@pytest.mark.parametrize(
    ("line", "message"), [('{"text": "\\ud83d"}', "not valid UTF-8"), ("[" * 10**5, "Line 1")], ids=["emoji", "depth"]
)
def test_calibration_records_that_cannot_be_read(command, folder, tmp_path, line, message):
    (tmp_path / "data.jsonl").write_text(line)
    code, _, notes = command("run", folder, "--calibration", tmp_path / "data.jsonl")
    assert code == 1
    assert message in notes


def test_token_rows_may_differ_in_length(folder):
    source = open_source(folder, {})
    rows = [list(range(200)), list(range(100))]
    forms = [
        {"input_ids": rows},
        {"input_ids": [torch.tensor(row) for row in rows]},
        {"input_ids": [rows[0], [*rows[1], 7]], "attention_mask": [[1] * 200, [1] * 100 + [0]]},
        [rows],
        [torch.tensor(row).numpy().astype("uint16") for row in rows],
    ]
    for data in forms:
        assert make_batch(data, source)["input_ids"].flatten().tolist() == rows[0] + rows[1]
    for data in ({"input_ids": rows, "attention_mask": [1]}, {"input_ids": ["a"]}, [[2**70]], [[1, None]]):
        with pytest.raises(qbackend.OptionError, match="mask"):
            make_batch(data, source)


def test_json_is_strict(command, folder, tmp_path):
    assert json.loads(json_text({"a": [(float("nan"), -float("inf"), 1.5)]})) == {"a": [[None, None, 1.5]]}
    model = tiny_model("llama", vocab_size=256)
    model.model.norm.weight.data *= 1e4
    model.save_pretrained(folder)
    text = command("quantize", folder, "-o", tmp_path / "out", "--json")[1]
    assert json.loads(text, parse_constant=pytest.fail)["loss"]["perplexity_before"] is None


@pytest.mark.parametrize(
    ("failure", "code", "notes"),
    [
        (KeyboardInterrupt(), 130, ""),
        (BrokenPipeError(errno.EPIPE, "Broken pipe"), 1, ""),
        (OSError(errno.ENOSPC, "No space"), 1, "error: The system refused a request: [Errno 28] No space\n"),
    ],
)
def test_output_that_cannot_be_written_ends_quietly(command, monkeypatch, failure, code, notes):
    class Failing(io.StringIO):
        def flush(self):
            raise failure

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Failing())
        patch.setattr(sys, "stderr", sys.stderr)  # typer replaces it
        assert command("devices") == (code, "", notes)


def packed_bytes(layers):
    return sum(tensor.nbytes for layer in layers for tensor in layer.packed.values())


def test_a_step_reads_only_the_chosen_experts():
    model = qbackend.load(tiny_model("qwen3moe", tie_word_embeddings=False), "nf4", "cpu")
    layers = quantized_layers(model)
    experts = packed_bytes(layer for name, layer in layers.items() if ".experts." in name)
    dense = sum(tensor.nbytes for tensor in model.parameters()) - model.get_input_embeddings().weight.nbytes
    others = dense + packed_bytes(layers.values()) - experts
    share = model.config.num_experts_per_tok / model.config.num_experts
    assert share < 1
    assert speed.step_bytes(model, 1, 4, 3) == pytest.approx(others + experts * share)
    assert others + experts * share < speed.step_bytes(model, 8, 4, 3) <= others + experts


def test_a_step_reads_no_vision_tower():
    vision = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, image_size=32
    )
    text = tiny_model("llama", tie_word_embeddings=False)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text.config, image_token_index=1)
    both = qbackend.load(transformers.LlavaForConditionalGeneration(config), "nf4", "cpu")
    assert speed.step_bytes(both, 1, 4, 3) == speed.step_bytes(qbackend.load(text, "nf4", "cpu"), 1, 4, 3)


def test_bench_refuses_more_tokens_than_a_table_of_positions_has(command, tmp_path):
    tiny_model("opt", max_position_embeddings=64).save_pretrained(tmp_path)
    code, _, notes = command("bench", tmp_path)
    assert code == 1
    assert "takes 64 tokens in all" in notes
