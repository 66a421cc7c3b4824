"""What `qbackend exec` runs: `python -m qbackend.tools.launch OPTIONS (script | module) NAME ARGUMENTS...`.

transformers is patched when the program imports it, and no sooner, so that the program can still set the environment
variables which torch and transformers read as they are imported.
"""

import json
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from qbackend.loading.patch import opt_in

PATCHED_MODULE = "transformers.modeling_utils"


class _PatchOnImport:
    """A finder for `sys.meta_path`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == PATCHED_MODULE else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            opt_in(module.PreTrainedModel, self._options)

        loader.exec_module = execute_and_patch
        return spec


def main() -> None:
    """Run the program as `python` would."""
    options, kind, name, *arguments = sys.argv[1:]
    sys.meta_path.insert(0, _PatchOnImport(json.loads(options)))
    sys.argv = [name, *arguments]
    if kind == "module":
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(name))
        runpy.run_path(name, run_name="__main__")


if __name__ == "__main__":
    main()
