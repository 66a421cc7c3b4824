"""Opening a checkpoint must not reserve the dense model's size, even in memory that is never touched."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import tiny_model

import qbackend
from qbackend.checkpoints.pretrained import Checkpoint

UNDER_A_LIMIT = """
import resource, sys, psutil, qbackend

small, large, room = sys.argv[1:]
options = {"device": "cpu", "dtype": "float32", "check": False}
qbackend.load(small, **options)  # so that imports and threads have their address space
limit = psutil.Process().memory_info().vms + int(room)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
qbackend.plan(large, **options)
qbackend.load(large, **options)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_a_quantized_checkpoint_opens_in_less_address_space_than_its_dense_size(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    for name, changes in {"small": {}, "large": shape}.items():
        model = qbackend.load(tiny_model("llama", **changes), "nf4", "cpu", check=False)
        model.save_pretrained(tmp_path / name)
    room = 4 * model.num_parameters() * 3 // 4
    command = [sys.executable, "-c", UNDER_A_LIMIT, tmp_path / "small", tmp_path / "large", str(room)]
    # Each further thread or arena takes address space of its own.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_layers_that_stay_dense_are_not_widened_on_the_way(tmp_path):
    tiny_model("llama", tie_word_embeddings=False).bfloat16().save_pretrained(tmp_path)
    opened = Checkpoint(str(tmp_path), {}).open(torch.float32, layers=[])
    layers = {name: module for name, module in opened.model.named_modules() if isinstance(module, torch.nn.Linear)}
    assert {layer.weight.dtype for layer in layers.values()} == {torch.bfloat16}
    assert all(opened.stored_dtypes[f"{name}.weight"] == torch.bfloat16 for name in layers)
