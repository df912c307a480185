"""Empty modules under torch's names, for a torch that has dropped its RPC."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Sequence


def loaded_or_empty(name: str) -> types.ModuleType:
    """The module `name` if it is loaded, or else a new one. Importing torch's might fail, or warn."""
    if (module := sys.modules.get(name)) is None:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
    parent, _, child = name.rpartition(".")
    setattr(importlib.import_module(parent), child, module)
    return module


class EmptyOnImport(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes a module import as an empty one, and so too each package above it that torch lacks."""

    def __init__(self, name: str) -> None:
        self._name = name

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == self._name or (
            self._name.startswith(f"{name}.") and not importlib.machinery.PathFinder.find_spec(name, path)
        ):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        pass
