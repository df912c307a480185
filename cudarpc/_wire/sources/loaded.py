"""Records the source of each of the user's modules as it is imported or reloaded.

A module is the user's unless it is cudarpc, or lies in the standard library or in a site-packages folder.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cudarpc._base.ipython import on_cell_event
from cudarpc._wire.main_module import MAIN_NAMES, describe_constant
from cudarpc._wire.sources import evidence

_SOURCES_KEPT_PER_FILE = 8
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


@dataclasses.dataclass(eq=False)
class LoadedModule:
    """What a module was made from."""

    module: weakref.ref[types.ModuleType]
    path: str
    source: str | None
    """None if the file had changed before it was read, or if a reload failed half way."""
    digest: bytes
    changed_ns: int
    """When the file had last changed, as of the latest look at it."""


def namespace_of(module: types.ModuleType) -> dict[str, Any]:
    """Unlike `vars`, it does not make a lazy module load."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def read_source(path: str | Path) -> str:
    return importlib.util.decode_source(Path(path).read_bytes())


def digest_of(source: str) -> bytes:
    return hashlib.sha256(source.encode(errors="backslashreplace")).digest()[:16]


def digest_on_disk(path: str | Path) -> bytes:
    """Of what an import would load now. It is empty if the file cannot be read."""
    try:
        return _digest_as_of(path, os.stat(path).st_ctime_ns)
    except (OSError, SyntaxError, ValueError):
        return b""


@functools.lru_cache(maxsize=1 << 15)
def _digest_as_of(path: str | Path, _changed_ns: int) -> bytes:
    return digest_of(read_source(path))


def is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path


def _is_users(name: str, path: str) -> bool:
    return not (is_installed(path) or name.partition(".")[0] in ("cudarpc", *MAIN_NAMES))


class LoadedModules:
    """The records of this process. Between `start` and `stop` it is a finder on `sys.meta_path`."""

    def __init__(self) -> None:
        self.version = 1
        """Rises whenever a record may have changed."""
        self.reloads = 0
        """Rises at each reload and at each cell of a notebook, after which the user expects edits to count.

        An edit at any other time must not disturb a job that is running.
        """
        self.check_import: Callable[[str, bytes], None] | None = None
        """Is given a module's name and digest before the module runs, and raises to prevent that."""
        self.claimed: set[str] = set()
        """Modules that another worker has as its user's, so that they are recorded even if installed here."""
        self.history: dict[str, list[str]] = {}
        """By file, the sources that were loaded from it, the latest last."""
        self.successors: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()
        """The module and the name of each function that `ship` has replaced, and somebody still holds."""
        self._records: dict[str, LoadedModule] = {}
        self._examined: dict[str, int] = {}
        self._noticed: weakref.WeakKeyDictionary[Any, types.CodeType] = weakref.WeakKeyDictionary()
        self._is_in_doubt = False
        self._undo = contextlib.ExitStack()

    def start(self, check_import: Callable[[str, bytes], None]) -> None:
        self.stop()
        self.check_import = check_import
        sys.meta_path.insert(0, self)
        self._undo.callback(on_cell_event("pre_run_cell", self._before_cell))
        self.refresh()

    def stop(self) -> None:
        self.check_import = None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # an import may be in it
        self._undo.close()

    def doubt(self) -> None:
        """Have every module looked at again before the records are next used."""
        self._is_in_doubt = True
        self.version += 1

    def notice(self, function: types.FunctionType) -> None:
        """A function that is new, or has new code, may show that its module was loaded in some other way."""
        code = function.__code__
        if self._noticed.get(function) is not code and _is_users(function.__module__, code.co_filename):
            self._noticed[function] = code
            self.refresh()

    def digests(self) -> dict[str, bytes]:
        """Of the user's modules, by name."""
        if self._is_in_doubt:
            self.refresh()
        records = ((name, self.find(name)) for name in self._records.copy())
        return {name: record.digest for name, record in records if record and _is_users(name, record.path)}

    def find(self, name: str) -> LoadedModule | None:
        """None unless a module of that name has been loaded from a source file."""
        module, record = sys.modules.get(name), self._records.get(name)
        if not issubclass(type(module), types.ModuleType):
            return None
        if record is not None and record.module() is module:
            return record
        assert module is not None
        return self._examine(name, module)

    def refresh(self) -> None:
        self._is_in_doubt = False
        for name, module in sys.modules.copy().items():
            if self._examined.get(name) != id(module) and issubclass(type(module), types.ModuleType):
                self._examined[name] = id(module)
                if _is_users(name, _source_path(name, module) or _STANDARD_LIBRARY):
                    self.find(name)
        for name, record in self._records.copy().items():
            if (loaded_module := record.module()) is not None and sys.modules.get(name) is loaded_module:
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    self._follow_patches(name, loaded_module, record)

    def record(self, name: str, module: types.ModuleType, path: str, source: str | None) -> LoadedModule:
        if source is None:  # two processes that have loaded the same lost source still agree
            functions = map(describe_constant, evidence.live_code(namespace_of(module)))
            digest = digest_of(repr(list(functions)))
        else:
            digest = digest_of(source)
            earlier = [each for each in self.history.get(path, ()) if each != source]
            self.history[path] = [*earlier, source][-_SOURCES_KEPT_PER_FILE:]
        record = self._records[name] = LoadedModule(weakref.ref(module), path, source, digest, 0)
        self.version += 1
        return record

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """What the later finders find, with a loader that records the source if it is the user's."""
        finders = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            if not hasattr(finder, "find_spec"):
                break
            if (spec := finder.find_spec(name, path, target)) is None:
                continue
            if spec.origin and (name in self.claimed or _is_users(name, spec.origin)):
                self.reloads += target is not None
                if type(spec.loader) is importlib.machinery.SourceFileLoader:
                    spec.loader = RecordingLoader(name, spec.origin)
                elif spec.origin.endswith(".py"):  # such as pytest's loader
                    self._records.pop(name, None)
                    self._examined.pop(name, None)
                    self.doubt()
            return spec
        return None

    def _before_cell(self) -> None:
        self.reloads += 1
        self.doubt()  # autoreload replaces the code of functions without importing anything

    def _examine(self, name: str, module: types.ModuleType) -> LoadedModule | None:
        """Record a module whose import we did not see."""
        if (path := _source_path(name, module)) is None:
            return None
        try:
            source = read_source(path)
            in_doubt = _is_compiled_plainly(module) and evidence.may_differ(path)
        except (OSError, SyntaxError, ValueError):
            return self.record(name, module, path, None) if os.path.isdir(os.path.dirname(path)) else None
        is_lost = in_doubt and not evidence.agrees(namespace_of(module), source, path)
        return self.record(name, module, path, None if is_lost else source)

    def _follow_patches(self, name: str, module: types.ModuleType, record: LoadedModule) -> None:
        """If the file has been edited, the edit may have been applied to the module without an import."""
        path, old, namespace = record.path, record.source, namespace_of(module)
        if (changed_ns := os.stat(path).st_ctime_ns) == record.changed_ns:
            return
        if (new := read_source(path)) == old:
            record.changed_ns = changed_ns
        elif old is not None and _is_compiled_plainly(module):
            has_old_functions = evidence.functions_agree(namespace, _compiled(old, path))
            if has_old_functions and evidence.constants_agree(namespace, old):
                return
            if evidence.functions_agree(namespace, _compiled(new, path)) and evidence.constants_agree(
                namespace, new
            ):
                self.record(name, module, path, new)
            elif not has_old_functions:
                self.record(name, module, path, None)


_compiled = functools.lru_cache(maxsize=32)(evidence.compile_source)


def _source_path(name: str, module: types.ModuleType) -> str | None:
    spec = namespace_of(module).get("__spec__")
    if not isinstance(spec, importlib.machinery.ModuleSpec) or spec.name != name:
        return None
    return spec.origin if isinstance(spec.origin, str) and spec.origin.endswith(".py") else None


def _is_compiled_plainly(module: types.ModuleType) -> bool:
    """Another loader may have rewritten the code, as pytest's does."""
    loader = getattr(namespace_of(module).get("__spec__"), "loader", None)
    return type(loader) in (importlib.machinery.SourceFileLoader, RecordingLoader)


class RecordingLoader(importlib.machinery.SourceFileLoader):
    """Loads one of the user's modules from exactly the source that it records."""

    def exec_module(self, module: types.ModuleType) -> None:
        began_ns = os.stat(self.path).st_ctime_ns
        trusts_cache = not evidence.outdates_cache(self.path)
        code = self.get_code(self.name)
        source = read_source(self.path)
        if code is None or not trusts_cache or os.stat(self.path).st_ctime_ns != began_ns:
            code = evidence.compile_source(source, self.path)
        if check := loaded.check_import:
            check(self.name, digest_of(source))
        loaded.record(self.name, module, self.path, source)
        try:
            exec(code, namespace_of(module))
        except BaseException:
            loaded.record(self.name, module, self.path, None)
            raise


loaded = LoadedModules()
