"""The documentation's examples run. Blocks marked `python` run as they stand; those marked `py` are parts of files."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [x for x in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if blocks(x, "python")], ids=lambda x: x.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    assert "qbackend" in names


def test_the_plugin_tutorial_ends_in_a_passing_suite(tmp_path):
    page, site = ROOT / "docs" / "plugins.md", tmp_path / "site"
    (project := tmp_path / "project").mkdir()
    (project / "qbackend_uniform.py").write_text(blocks(page, "py")[0])
    (project / "pyproject.toml").write_text(blocks(page, "toml")[0])
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, project], check=True)
    command = [sys.executable, "-m", "qbackend", "conformance", "--quant", "uniform4", "--device", "cpu", "--json"]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(site)}, capture_output=True, text=True)
    found = json.loads(result.stdout)
    assert found["failures"] == []
    assert found["support"] == {"cpu": {"uniform4": "native"}}
