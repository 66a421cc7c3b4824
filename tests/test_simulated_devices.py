"""Runs the cases in `simulated/cases`, each file in a process of its own with a simulated device on its path."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest

SIMULATED = Path(__file__).parent / "simulated"

pytestmark = pytest.mark.skipif(find_spec("habana_frameworks") is not None, reason="a real bridge is installed")


def python(*arguments, **variables):
    path = os.pathsep.join([str(SIMULATED / "path"), *filter(None, [os.environ.get("PYTHONPATH")])])
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # optimum-habana runs pip
    environment = {**os.environ, "PYTHONPATH": path, "PATH": programs, "CUDA_VISIBLE_DEVICES": "", **variables}
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("cases", sorted({path.stem for path in (SIMULATED / "cases").glob("*.py")} - {"conftest"}))
def test_cases(cases):
    if cases == "optimum_habana" and not any(distributions(name="optimum-habana")):
        pytest.skip("optimum-habana is not installed; `make test-transformers-4` runs this")
    result = python("-m", "pytest", "-q", "--tb=short", "--show-capture=no", SIMULATED / "cases" / f"{cases}.py")
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]


def test_a_bridge_that_fails_to_import_is_explained():
    result = python("-m", "qbackend", "devices", "--json", SIMULATED_WRONG_TORCH="1")
    assert "fails to import" in result.stdout
    assert "major/minor" in result.stdout
    assert '"device": "cpu"' in result.stdout
