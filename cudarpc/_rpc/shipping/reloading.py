"""Makes the modules that are already imported run a shipment's files.

A module that has changed runs again in place, as in `importlib.reload`. So do the shipment's modules that
import it as they load, since they may have computed anything from it. If a changed file is no loaded module,
so does each module that looks for files, since it may hold what it has read, or the old folder's path.
The others keep their state.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cudarpc._base.ipython import current_shell
from cudarpc._wire.main_module import MAIN_NAMES, CachedFunction
from cudarpc._wire.sources.loaded import (
    RecordingLoader,
    digest_of,
    is_installed,
    loaded,
    namespace_of,
    read_source,
)
from cudarpc._wire.sources.reach import Imports, imports_of

_DEFINITIONS = (types.FunctionType, CachedFunction, type)


class Tree(NamedTuple):
    """A shipment in the host's cache."""

    folder: Path
    files: list[str]
    previous: Path | None
    """The folder of the shipment that it replaces."""
    changed: set[str]
    """The files in which it differs from that."""


def module_files(files: Mapping[str, Path]) -> dict[str, Path]:
    """By the name under which each is imported."""
    found = {}
    for name in sorted(files, key=lambda name: name.endswith("__init__.py")):  # a package hides a module
        parts = name.removesuffix(".py").removesuffix("/__init__").split("/")
        if name.endswith(".py") and not any("." in part for part in parts):
            found[".".join(parts)] = files[name]
    return {
        name: path for name, path in found.items() if name.partition(".")[0] not in (*MAIN_NAMES, "cudarpc")
    }


def reload_own(files: Mapping[str, Path], changed: Collection[str]) -> None:
    """On the worker that ships. Only the modules that came from these very files are concerned."""
    modules = module_files(files)
    ours = {name: path for name, path in modules.items() if _is_loaded_from(name, path)}
    _forget_deleted({name.partition(".")[0] for name in ours}, modules, ())
    _reload_changed(ours, _includes_data(changed, files, ours))


def switch_to(trees: Sequence[Tree]) -> None:
    """On a worker that receives."""
    files = {name: tree.folder / name for tree in trees for name in tree.files}
    previous = tuple(f"{tree.previous}/" for tree in trees if tree.previous)
    folders = [str(tree.folder) for tree in reversed(trees)]
    sys.path[:] = folders + [each for each in sys.path if each not in folders and f"{each}/" not in previous]
    modules = module_files(files)
    _forget_deleted({name.partition(".")[0] for name in modules}, modules, previous)
    # A folder's queue.py is no new version of the standard library's.
    present = {name: path for name, path in modules.items() if _is_replaceable(name)}
    for name, path in present.items():
        _move(name, path)
    changed = [name for tree in trees for name in tree.changed]
    _reload_changed(present, _includes_data(changed, files, present))


def _includes_data(changed: Collection[str], files: Mapping[str, Path], modules: Mapping[str, Path]) -> bool:
    """A Python file that is not imported may be read, or be run as a script."""
    sources = set(modules.values())
    return any(files.get(name) not in sources for name in changed)


def _is_replaceable(name: str) -> bool:
    record = loaded.find(name)
    return record is not None and not (
        is_installed(record.path) and name.partition(".")[0] in sys.stdlib_module_names
    )


def _is_loaded_from(name: str, path: Path) -> bool:
    record = loaded.find(name)
    return record is not None and os.path.realpath(record.path) == os.path.realpath(path)


def _forget_deleted(packages: set[str], modules: Mapping[str, Path], previous: tuple[str, ...]) -> None:
    importlib.invalidate_caches()
    for name, module in sys.modules.copy().items():
        if name in modules or not issubclass(type(module), types.ModuleType):
            continue
        path = namespace_of(module).get("__file__")
        if not (isinstance(path, str) and path.endswith(".py")):
            continue
        if path.startswith(previous) or (name.partition(".")[0] in packages and not os.path.exists(path)):
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            if getattr(sys.modules.get(package), "__dict__", {}).get(attribute) is module:
                delattr(sys.modules[package], attribute)


def _move(name: str, path: Path) -> None:
    """Have a module look beside `path` for its submodules and its data, whether or not it runs again."""
    spec = importlib.util.spec_from_file_location(name, path, loader=RecordingLoader(name, str(path)))
    assert spec is not None
    namespace = namespace_of(sys.modules[name])
    namespace.update(__spec__=spec, __loader__=spec.loader, __file__=str(path), __package__=spec.parent)
    namespace.pop("__cached__", None)
    if spec.submodule_search_locations is not None:
        namespace["__path__"] = spec.submodule_search_locations


def _reload_changed(modules: Mapping[str, Path], has_new_data: bool) -> None:
    sources = {name: read_source(path) for name, path in modules.items()}
    loaded.refresh()
    changed = {name for name in modules if _digest(name) != digest_of(sources[name])}
    for name in changed:  # a syntax error is raised before anything has changed
        compile(sources[name], modules[name], "exec", dont_inherit=True)
    if has_new_data:
        changed |= {name for name in modules if _imports(name, sources[name]).find_files}
    if not changed:
        return
    needs = {name: set(_imported_at_load(name, sources[name], modules)) for name in modules}
    outdated = set(changed)
    while more := {name for name in modules if needs[name] & outdated} - outdated:
        outdated |= more
    # A module enters `sys.modules` for good when its import ends. So this meets cycles as the imports did.
    order: list[str] = []
    for name in reversed([name for name in sys.modules.copy() if name in outdated]):
        _add_after_needs(name, needs, outdated, order)
    for index, name in enumerate(order):
        try:
            _reload(name, modules[name])
        except BaseException:
            for each in order[index:]:  # so that no call runs them, and the next `ship` tries again
                loaded.record(each, sys.modules[each], str(modules[each]), None)
            raise


def _digest(name: str) -> bytes | None:
    record = loaded.find(name)
    return None if record is None else record.digest


def _imports(name: str, source: str) -> Imports:
    return imports_of(source, namespace_of(sys.modules[name]).get("__package__") or "")


def _imported_at_load(name: str, source: str, modules: Mapping[str, Path]) -> Iterator[str]:
    for base, member in _imports(name, source).at_load:
        yield f"{base}.{member}" if f"{base}.{member}" in modules else base


def _add_after_needs(name: str, needs: Mapping[str, set[str]], left: set[str], order: list[str]) -> None:
    if name in left:
        left.remove(name)
        for need in sorted(needs[name]):
            _add_after_needs(need, needs, left, order)
        order.append(name)


def _reload(name: str, path: Path) -> None:
    module = sys.modules[name]
    namespace = namespace_of(module)
    before = namespace.copy()
    RecordingLoader(name, str(path)).exec_module(module)
    replaced = {key: old for key, old in before.items() if namespace.get(key, old) is not old}
    successors = {
        id(old): namespace[key]
        for key, old in replaced.items()
        if issubclass(type(old), _DEFINITIONS) and old.__module__ == name
    }
    for key, old in replaced.items():
        if id(old) in successors and not isinstance(old, type):
            loaded.successors[old] = (name, key)
    for other in {"__main__", *loaded.digests()} - {name}:
        theirs = namespace_of(sys.modules[other])
        taken = _taken_from(name, other)
        for key, value in theirs.copy().items():
            if id(value) in successors:
                theirs[key] = successors[id(value)]
            elif (key in taken or "*" in taken) and replaced.get(key, replaced) is value:
                theirs[key] = namespace[key]


def _taken_from(name: str, other: str) -> set[str]:
    """The names in `other`'s statements `from name import ...`."""
    package, taken = namespace_of(sys.modules[other]).get("__package__") or "", set()
    for source in _sources_of(other):
        with contextlib.suppress(SyntaxError, ValueError):  # a cell that failed
            taken |= {member for base, member in imports_of(source, package).at_load if base == name}
    return taken


def _sources_of(name: str) -> list[str]:
    if name != "__main__":
        record = loaded.find(name)
        return [record.source] if record and record.source else []
    if (shell := current_shell()) is not None:
        return list(shell.history_manager.input_hist_parsed)
    with contextlib.suppress(KeyError, OSError, SyntaxError, ValueError):
        return [read_source(vars(sys.modules[name])["__file__"])]
    return []
