import json
import os
import subprocess
import sys
from pathlib import Path

SIMULATOR = Path(__file__).parents[3] / "tests" / "simulated" / "path"
# In a module that every process imports at start, since the suite runs its cases in a worker.
STARTUP = "import host_device\ndevice = host_device.HostDevice('npu', {'synchronize': lambda: None})\n"


def test_the_suite_passes_on_a_simulated_device(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STARTUP)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(SIMULATOR)])}
    command = [sys.executable, "-m", "qbackend", "conformance", "--device", "npu", "--quant", "fp8", "--json"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:] or json.loads(result.stdout)["failures"]
    assert json.loads(result.stdout)["support"] == {"npu:0": {"fp8": "portable"}}
