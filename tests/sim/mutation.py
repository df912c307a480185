"""Imports a private copy of part of cudarpc with one piece of its source replaced. No file changes."""

import contextlib
import importlib
import importlib.machinery
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import cudarpc

PACKAGE = Path(cudarpc.__file__).parent


@dataclass(frozen=True)
class Mutation:
    path: str  # relative to the package
    old: str
    new: str

    def source(self):
        text = (PACKAGE / self.path).read_text()
        if text.count(self.old) != 1:
            raise LookupError(f"{self.path} has {self.old!r} {text.count(self.old)} times, not once")
        return text.replace(self.old, self.new)


class _MutatedModule(importlib.machinery.SourceFileLoader):
    """Finds and loads the one module that differs, bypassing the bytecode cache."""

    def __init__(self, mutation):
        name = ".".join(["cudarpc", *Path(mutation.path).with_suffix("").parts])
        super().__init__(name, str(PACKAGE / mutation.path))
        self._code = compile(mutation.source(), self.path, "exec")

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, origin=self.path) if name == self.name else None

    def get_code(self, name):
        return self._code


def _unload():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "cudarpc"}


@contextlib.contextmanager
def mutated(mutation, module):
    """A new copy of `module` and of all that it imports from cudarpc, with `mutation` applied."""
    loader = _MutatedModule(mutation)
    originals = _unload()
    sys.meta_path.insert(0, loader)
    try:
        package = sys.modules["cudarpc"] = types.ModuleType("cudarpc")  # empty, so the rest is not imported
        package.__path__ = [str(PACKAGE)]
        copy = importlib.import_module(module)
        if loader.name not in sys.modules:
            raise LookupError(f"{module} does not import {mutation.path}")
        yield copy
    finally:
        sys.meta_path.remove(loader)
        _unload()
        sys.modules.update(originals)
