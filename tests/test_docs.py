"""The documentation's examples run and its links resolve.

Blocks marked `python` run as they stand, in order within a page. Those marked `py` are files, or parts of files.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
from helpers import tiny_model

import qbackend
from qbackend.conformance.suite import cases

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PLUGINS_PAGE = ROOT / "docs" / "plugins.md"

# A simulated device lasts as long as its process, so the backend example gets a process of its own.
LOAD_ON_SIMULATED_NPU = """
import host_device

npu = host_device.HostDevice("npu", {"synchronize": lambda: None})

import json

import example_backend
import qbackend
from qbackend.conformance.samples import tiny_model
from qbackend.core.registry import registry

registry().backends.pop("npu", None)  # the accelerator-backend plugin claims the device too, if it is installed
qbackend.register(example_backend)
print(json.dumps(qbackend.report(qbackend.load(tiny_model("llama"), "nf4", "npu")).to_dict()))
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def plugin_example(hook):
    """The source of the example that implements a hook."""
    (source,) = [block for block in blocks(PLUGINS_PAGE, "py") if f"def {hook}(" in block]
    return source


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors(target), link


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    text = page.read_text(encoding="utf-8")
    for path in re.findall(r"\b(?:benchmarks|configs|qbackend|tests)/[\w./-]+\.(?:py|json|yaml)\b", text):
        assert (ROOT / path).exists(), path


def test_every_public_name_and_report_key_is_documented():
    reference = prose(ROOT / "docs" / "api.md")
    assert [name for name in qbackend.__all__ if not re.search(rf"`{name}[`(]", reference)] == []
    facts = qbackend.report(qbackend.load(tiny_model("llama"), "nf4", "cpu", check=False)).to_dict()
    explained = prose(ROOT / "docs" / "report.md")
    assert [key for key in (*facts, *facts["check"], *facts["calls"]) if f"`{key}`" not in explained] == []


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    assert "qbackend" in names


def test_the_quantizer_tutorial_ends_in_a_passing_suite(tmp_path):
    site = tmp_path / "site"
    project = tmp_path / "project"
    project.mkdir()
    (project / "qbackend_uniform.py").write_text(plugin_example("qbackend_quantizers"))
    (project / "pyproject.toml").write_text(blocks(PLUGINS_PAGE, "toml")[0])
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, project], check=True)
    command = [sys.executable, "-m", "qbackend", "conformance", "--quant", "uniform4", "--device", "cpu", "--json"]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(site)}, capture_output=True, text=True)
    verdict = json.loads(result.stdout)
    assert verdict["failures"] == []
    assert verdict["support"] == {"cpu": {"uniform4": "native"}}


def test_the_kernel_example_conforms_and_is_selected():
    plugin = ModuleType("example_kernel")
    exec(plugin_example("qbackend_kernels"), vars(plugin))
    qbackend.register(plugin)

    outcomes = [case.run(seed=0) for case in cases("cpu", "int8-gptq", only="*/signed-int8/*")]
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    assert any(outcome.status == "passed" for outcome in outcomes)

    facts = qbackend.report(qbackend.load(tiny_model("llama"), "int8", "cpu", calibration=False)).to_dict()
    assert {layer["kernel"] for layer in facts["layers"].values()} == {"signed-int8"}
    assert facts["check"]["passed"]


def test_the_backend_example_loads_a_model_on_a_simulated_device(tmp_path):
    (tmp_path / "example_backend.py").write_text(plugin_example("qbackend_backends"))
    path = os.pathsep.join([str(tmp_path), str(ROOT / "tests" / "simulated" / "path")])
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", LOAD_ON_SIMULATED_NPU]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    facts = json.loads(result.stdout)
    assert facts["devices"] == ["npu:0"]
    assert facts["check"]["passed"]
