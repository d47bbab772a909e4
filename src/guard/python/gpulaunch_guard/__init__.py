"""The guard: the part of gpulaunch that runs inside each Python worker. See docs/guard.md.

`startup` installs the hooks. A hook imports the module that does its work when it is first needed.

All modules follow two rules, so that the script behaves as it does without the guard:

- No error may reach the script. Every hook runs inside `errors.ignore_errors`.
- The modules that load at the start import only `__future__`, `os` and Python's C modules. If the
  guard imported `signal`, `socket`, `json` or `typing`, a script that has its own file of that name
  would get the wrong module. That is why they use `_signal`, `_socket` and their own `TYPE_CHECKING`.

This file holds the importer for the other modules.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Tracebacks show the guard's files as `<gpulaunch guard: NAME.py>`.
FILE_PREFIX = "<gpulaunch guard: "


class MemoryImporter:
    """Imports this package's modules from sources that it reads from the archive at the start.

    The archive may be unreadable later: the process can run out of descriptors, change its user,
    or outlive the launcher.
    """

    def __init__(self, folder: str, package_spec: Any) -> None:
        read = package_spec.loader.get_data
        files = read(f"{folder}/modules.txt").decode().split()
        self.sources = {file: read(f"{folder}/{file}") for file in files}
        self.spec_class: type[ModuleSpec] = type(package_spec)

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        file = name.rpartition(".")[2] + ".py"
        if file not in self.sources:
            return None
        return self.spec_class(name, self, loader_state=file)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Lets Python create an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        file = module.__spec__.loader_state
        exec(compile(self.sources[file], f"{FILE_PREFIX}{file}>", "exec", dont_inherit=True), vars(module))


sys.path_importer_cache[__path__[0]] = MemoryImporter(__path__[0], __spec__)
