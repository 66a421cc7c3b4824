import ast
import re
from pathlib import Path

import pytest

import qbackend
from qbackend import plugin
from qbackend.core.registry import BUILT_INS, registry
from qbackend.tools import inventory

ROOT = Path(__file__).parents[1]
HEADER = "import qbackend\nfrom qbackend.plugin import hookimpl\nqbackend_api = 1\n"
OWN = "class Own(qbackend.FP8):\n    name = 'own'\n"


def test_broken_plugins_are_reported_and_the_rest_keep_working(install_plugin, tmp_path, monkeypatch):
    install_plugin("a_missing", "import no_such_module")
    install_plugin("b_old", "qbackend_api = 0")
    install_plugin("c_twin", HEADER + OWN + "qbackend_quantizers = hookimpl(lambda: [Own(), qbackend.NF4()])")
    install_plugin("d_typo", HEADER + "qbackend_kernals = hookimpl(lambda: [])")
    install_plugin("e_class", HEADER + "qbackend_quantizers = hookimpl(lambda: [qbackend.NF4])")
    install_plugin("f_fine", HEADER + OWN + "qbackend_quantizers = hookimpl(lambda: [Own()])")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(inventory, "registry", registry.__wrapped__)
    found = qbackend.devices().to_dict()
    reasons = [
        "no_such_module",
        "qbackend_api = 0",
        "'nf4' is already registered",
        "qbackend_kernals",
        "not a Quantizer",
    ]
    assert all(reason in text for reason, text in zip(reasons, found["broken_plugins"].values(), strict=True))
    assert {"nf4", "own"} <= set(found["quantizers"])


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)


@pytest.mark.parametrize("name", [*BUILT_INS, *(str(path.relative_to(ROOT)) for path in ROOT.glob("plugins/*/*.py"))])
def test_plugins_import_only_the_public_interface(name):
    home = ROOT / (name if name.endswith(".py") else name.replace(".", "/"))
    files = list(home.rglob("*.py")) if home.is_dir() else [home.with_suffix(".py")]
    public = {("qbackend.plugin", item) for item in plugin.__all__} | {("qbackend", item) for item in qbackend.__all__}
    used = {pair for path in files for pair in imports_in(path) if re.match(r"qbackend\b", pair[0])}
    assert used
    assert {pair for pair in used if not pair[0].startswith(name)} <= public
