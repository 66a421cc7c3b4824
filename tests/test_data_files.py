"""Calibration and evaluation data, in the layouts and files that people have it in."""

import csv
import gzip
import json
import socket
from pathlib import Path

import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from helpers import tiny_model

import qbackend
from qbackend import cli
from qbackend.calibration import data, files
from qbackend.checkpoints.source import ModuleSource

TOKENIZER = Path(__file__).parent / "checkpoints" / "bnb-nf4" / "tokenizer.json"
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}[{{ turn.role }}:{{ '' + turn.content }}"
    "{% if 'tool_calls' in turn %}{{ turn.tool_calls[0].function.arguments.city }}{% endif %}]{% endfor %}"
)
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
EXCHANGE = "[user:Hi][assistant:Ho]"
LAYOUTS = {
    "text": ({"id": 1, "text": 'NA, "é"\n2020-01-01'}, 'NA, "é"\n2020-01-01'),
    "rendered": ({"text": "<s>" + EXCHANGE}, EXCHANGE),
    "alpaca": ({"instruction": "Add", "input": "1, 2", "output": "3"}, "[user:Add\n\n1, 2][assistant:3]"),
    "alpaca alone": ({"instruction": "Hi", "input": "", "output": "Ho"}, EXCHANGE),
    "pair": ({"Prompt": "The sky is", "Completion": " blue."}, "The sky is blue."),
    "sharegpt": ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]}, EXCHANGE),
    "chat pair": (
        {"prompt": [{"role": "user", "content": "Hi"}], "completion": [{"role": "assistant", "content": "Ho"}]},
        EXCHANGE,
    ),
    "parts": (
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]},
        "[user:Hi]",
    ),
    "tools": (
        {"messages": [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Rain"}]},
        "[assistant:Oslo][tool:Rain]",
    ),
}
WRITERS = {
    "a.jsonl": lambda path, records: path.write_text("\n".join(map(json.dumps, records))),
    "lines.json": lambda path, records: path.write_text("\n".join(map(json.dumps, records))),
    "a.json": lambda path, records: path.write_text("\n" + json.dumps(records, indent=2)),
    "a.JSON.gz": lambda path, records: path.write_bytes(gzip.compress(json.dumps(records).encode())),
    "a[1].parquet": lambda path, records: pd.DataFrame(records).to_parquet(path),
    "a.csv": lambda path, records: pd.DataFrame(records).to_csv(path, encoding="utf-8-sig", lineterminator="\r\n"),
    "a.tsv.gz": lambda path, records: pd.DataFrame(records).to_csv(path, sep="\t", index=False, quoting=csv.QUOTE_ALL),
}


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("reading a file went to the network"))
    found = ModuleSource(tiny_model("llama", vocab_size=300))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(TOKENIZER), bos_token="<s>")
    bos = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=bos)
    tokenizer.chat_template = TEMPLATE
    found.tokenizer = tokenizer
    return found


def text_in(file, source):
    return source.tokenizer.decode(data.token_sequences(file, source).flatten())


@pytest.mark.parametrize("name", WRITERS)
def test_each_layout_gives_its_text_after_one_bos(name, source, tmp_path):
    is_flat = "sv" in name
    for record, expected in LAYOUTS.values():
        if not (is_flat and any(isinstance(value, list) for value in record.values())):
            WRITERS[name](tmp_path / name, [record] * 32)
            assert text_in(tmp_path / name, source) == f"<s>{expected}" * 32
    assert source.notes == []


@pytest.mark.parametrize("name", WRITERS)
def test_a_named_column_is_read_and_empty_records_are_counted(name, source, tmp_path):
    bodies = ["A line of text", None, "", "  "] * 32
    WRITERS[name](tmp_path / name, [{"text": "not this", "body": body} for body in bodies])
    assert text_in(qbackend.DataFile(tmp_path / name, column="body"), source) == "<s>A line of text" * 32
    assert source.notes == [f"96 of the records in {tmp_path / name} were empty, and skipped"]
    with pytest.raises(qbackend.OptionError, match=r"no column 'Body', only .*'text', 'body'"):
        text_in(qbackend.DataFile(tmp_path / name, column="Body"), source)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_large_file_is_sampled_from_end_to_end(name, source, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MOST_TOKENS", 4096)
    monkeypatch.setattr(data, "SAMPLED_TOKENS", 2048)
    monkeypatch.setattr(data, "SAMPLED_CHARACTERS", 64)
    (tmp_path / name).write_text("".join(f'"{letter * 30}"\n' * 100 for letter in "abc"))
    sample = text_in(tmp_path / name, source)
    assert all(sample.count(letter) > 300 for letter in "abc")
    assert sample == text_in(tmp_path / name, source)
    assert source.notes[0].startswith(f"2048 tokens were sampled from {tmp_path}")

    monkeypatch.setattr(files, "MOST_CHARACTERS", 5000)
    assert "c" not in text_in(tmp_path / name, source)
    assert "from the start of" in source.notes[-1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id;text\n1;hello\n", "Row 2 .*no column of 'id;text'.*--column"),
        ("a.csv", b"text\nhello, world\n", "Expected 1 fields in line 2"),
        ("a.csv", "text\né\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"", "Cannot read"),
        ("a.csv", b"text\n", "0 tokens"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.txt.gz", gzip.compress(b"text" * 999, mtime=0)[:-9], "Cannot read"),
        ("a.json", b'[{"text": "a"}, {"text": 3}]', "Record 2 .*not int"),
        ("a.json", b'[{"text": "a"}', "not valid JSON"),
        ("a.jsonl", b'{"messages": [{"speaker": "a"}]}', "Line 1 .*'role' and 'content'"),
        ("missing.csv", None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, content, message, source, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(qbackend.OptionError, match=message):
        text_in(tmp_path / name, source)


def test_quantize_measures_an_encoders_loss_on_a_named_column(source, tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    dense = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=300, initializer_range=0.1, **sizes)).eval()
    dense.save_pretrained(tmp_path / "bert")
    source.tokenizer.save_pretrained(tmp_path / "bert")
    WRITERS["a.csv"](file := tmp_path / "a.csv", [{"body": f"Line {number} of the table"} for number in range(20)])
    flags = ["--calibration", file, "--eval", file, "--column", "body", "--device", "cpu", "--json"]
    cli.app([*map(str, ["quantize", tmp_path / "bert", "-o", tmp_path / "out", *flags])], standalone_mode=False)
    loss = json.loads(capsys.readouterr().out)["loss"]

    ids = data.token_sequences(qbackend.DataFile(file, "body"), source)
    with torch.no_grad():
        before, after = (model.bert(ids)[0] for model in (dense, qbackend.load(tmp_path / "out", device="cpu")))
    expected = ((after - before).norm(dim=-1) / before.norm(dim=-1)).mean().item()
    assert 0.01 < loss["relative_error"] == pytest.approx(expected, rel=1e-3)
    assert loss["cosine_similarity"] == pytest.approx(torch.cosine_similarity(after, before, dim=-1).mean().item())
