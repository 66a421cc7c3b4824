import json
import os
import subprocess
import sys
from pathlib import Path

SIMULATOR = Path(__file__).parents[3] / "tests" / "simulated" / "path"
# In a module that every process imports at start, since the suite runs its cases in a worker.
STARTUP = "import host_device\ndevice = host_device.HostDevice('npu', {'synchronize': lambda: None})\n"
GENERATE = """
import qbackend
import torch
from qbackend.conformance import samples

for device in ("npu", "cpu"):
    torch.manual_seed(0)
    model = qbackend.load(samples.tiny_model("qwen3moe"), "nf4", device, dtype="float32")
    text = model.generate(samples.tokens().to(device), max_new_tokens=4)
    print(text.tolist(), qbackend.report(model).to_dict()["calls"]["fused"])
"""


def run_on_simulated_device(folder, *arguments):
    (folder / "sitecustomize.py").write_text(STARTUP)
    path = [str(folder), str(SIMULATOR), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_a_model_generates_in_the_fused_step(tmp_path):
    result = run_on_simulated_device(tmp_path, "-W", "error::RuntimeWarning", "-c", GENERATE)
    assert result.returncode == 0, result.stderr[-2000:]
    on_device, on_cpu = result.stdout.splitlines()
    assert on_device == on_cpu
    assert on_device.endswith(" 1")


def test_the_suite_passes_on_a_simulated_device(tmp_path):
    options = ["--device", "npu", "--quant", "fp8", "--only", "kernel/*", "--json"]
    result = run_on_simulated_device(tmp_path, "-m", "qbackend", "conformance", *options)
    assert result.returncode == 0, result.stderr[-2000:] or json.loads(result.stdout)["failures"]
    assert json.loads(result.stdout)["support"] == {"npu:0": {"fp8": "portable"}}
