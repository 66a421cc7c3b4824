"""`load` and `plan` spell out their options for editors and `help()`. These tests keep the copies true."""

import ast
import inspect

import pytest
from helpers import tiny_model

import qbackend
from qbackend.loading.options import NAMES, Options, gather_options


@pytest.mark.parametrize("function", [qbackend.load, qbackend.plan])
def test_every_option_is_an_argument_that_defaults_to_none(function):
    parameters = inspect.signature(function).parameters
    assert parameters.keys() == {"model", "preset", "kwargs", *NAMES}
    assert all(parameters[name].default is None for name in NAMES)


def test_the_overloads_and_plan_have_the_same_options_and_types_as_load():
    module = ast.parse(inspect.getsource(inspect.getmodule(qbackend.load)))
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    assert [function.name for function in functions] == ["load", "load", "load", "plan"]
    for function in functions:
        del function.args.args[0]  # the model, in which the overloads differ
    assert len({ast.unparse(function.args) for function in functions}) == 1


def test_the_docstring_describes_every_argument():
    for name in inspect.signature(qbackend.load).parameters:
        assert f"{name}: " in qbackend.load.__doc__


def test_none_takes_the_presets_value_or_else_the_default(tmp_path):
    assert gather_options(dict.fromkeys([*NAMES, "preset"]) | {"kwargs": {}}) == Options()
    preset = tmp_path / "preset.yaml"
    preset.write_text("context: 32")
    model = tiny_model("llama")
    assert qbackend.plan(model, device="cpu", preset=preset, context=None).to_dict()["context"] == 32
    assert qbackend.plan(model, device="cpu", preset=preset, context=16).to_dict()["context"] == 16
