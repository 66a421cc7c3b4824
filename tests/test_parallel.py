"""Tensor parallelism, in real torchrun jobs over gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import needs_gpu, tiny_model
from test_docs import blocks

import qbackend

TESTS = Path(__file__).parent
ON_ANY_COUNT = ["the_fused_step_runs", "logits_are_those_of_one_process", "a_rank_holds_its_share_as_planned"]
ON_TWO = [
    "what_one_rank_does_alone_leaves_the_ranks_in_step",
    "a_check_that_fails_on_one_rank_turns_the_step_off_on_all",
    "ranks_sample_the_same_text_and_refuse_what_a_share_would_get_wrong",
    "a_stored_checkpoint_is_shared_or_refused",
    "what_cannot_be_cut_is_refused",
    "a_fault_on_one_rank_stops_all_with_its_reason",
]


def torchrun(ranks, *cases, script=TESTS / "ranks/cases.py"):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", script, *cases]
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True, timeout=400)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        pytest.param(2, ON_ANY_COUNT + ON_TWO, id="two"),
        pytest.param(4, ON_ANY_COUNT, id="four", marks=pytest.mark.slow),
        pytest.param(2, ["the_fused_step_follows_every_kind_of_plan"], id="plans", marks=pytest.mark.slow),
    ],
)
def test_ranks(ranks, cases):
    result = torchrun(ranks, *cases)
    assert result.returncode == 0, result.stderr[:6000]


@needs_gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_fused_step_over_nccl(ranks, monkeypatch):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    monkeypatch.setenv("TEST_DEVICE", "cuda")
    result = torchrun(ranks, "the_fused_step_runs")
    assert result.returncode == 0, result.stderr[:6000]


@pytest.mark.hub
@pytest.mark.slow
def test_the_documented_example(tmp_path, capsys):
    # In float32, where the order of the ranks' sums cannot tip a token.
    example = blocks(TESTS.parent / "docs/scaling.md", "py")[0].replace('"nf4"', '"nf4", device="cpu", dtype="float32"')
    (script := tmp_path / "answer.py").write_text(example)
    exec(example.replace(', parallel="tensor"', ""))
    alone, result = capsys.readouterr().out.strip(), torchrun(3, script=script)
    assert result.stdout.count(alone) == 3, result.stdout + result.stderr[:6000]


def test_a_rank_that_dies_ends_the_job():
    result = torchrun(2, "one_rank_dies")
    assert result.returncode != 0
    assert "the reason" in result.stderr


def test_without_torchrun():
    with pytest.raises(qbackend.OptionError, match="torchrun"):
        qbackend.load(tiny_model("llama"), "nf4", "cpu", parallel="tensor")
