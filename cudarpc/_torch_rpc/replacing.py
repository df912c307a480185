"""Replaces names inside torch's own modules, and makes the modules that torch no longer has.

A module that is there stays. So `import torch.distributed.rpc as rpc` may come before the switch, and a
library can still import a name that we have no version of.
"""

import functools
import importlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from cudarpc._base.errors import RpcError
from cudarpc._torch_rpc import names
from cudarpc._torch_rpc.after_import import after_import
from cudarpc._torch_rpc.children import switch_children
from cudarpc._torch_rpc.data_parallel import average_in_contexts
from cudarpc._torch_rpc.missing_modules import EmptyOnImport, loaded_or_empty

_TORCHS_OWN = ("torch", "_remote_module_non_scriptable")  # torch generates the second

_lock = threading.Lock()
_replaced = False


def replace_torch_rpc() -> None:
    """Make `torch.distributed.rpc`, its autograd, `DistributedOptimizer` and `RemoteModule` cudarpc's.

    It holds for this process and the Python processes that it starts, and cannot be undone. Call it before
    importing the libraries that use torch RPC. If it is too late, it raises `RpcError` and changes nothing.
    It also works on a torch that has no RPC of its own.
    """
    global _replaced
    with _lock:
        if not _replaced:
            _require_unused()
            _replace()
            _replaced = True
    switch_children()


def _replace() -> None:
    torch_has_rpc = _torchs(names.EXTENSION, names.IS_RUNNING) is not None
    ours = {id(theirs): replacement for _, theirs, replacement in _replacements()}
    for module, name, value in _globals():
        if id(value) in ours:
            setattr(module, name, ours[id(value)])
    for module_name, values in (names.REPLACED | names.CONSTANTS).items():
        namespace = vars(loaded_or_empty(module_name))
        namespace.update(values)
        if "__all__" in namespace:  # for `import *`
            namespace["__all__"] = sorted(name for name in {*namespace["__all__"], *values} if name[0] != "_")
    for name, home, package, module_name in names.ON_FIRST_USE:
        if not torch_has_rpc:
            sys.meta_path.insert(0, EmptyOnImport(module_name))  # a leftover file would fail to import
            after_import(module_name, functools.partial(_replace_on_first_use, name, home, module_name))
        after_import(package, functools.partial(_replace_on_first_use, name, home, package, module_name))
    if not torch_has_rpc:
        for module_name, values in names.SET_IF_AVAILABLE.items():
            if module_name in sys.modules:
                vars(sys.modules[module_name]).update(values)
    average_in_contexts()


def _torchs(module_name: str, name: str) -> Any:
    """Torch's own function or class of that name, or None. This imports nothing."""
    module = sys.modules.get(module_name)
    found = None if module is None else _namespace(module).get(name)
    return found if callable(found) else None


def _replacements() -> Iterator[tuple[str, object, object]]:
    """Each name that this torch has, with its object and ours."""
    for module_name, values in names.REPLACED.items():
        for name, ours in values.items():
            if (theirs := _torchs(module_name, name)) is not None:
                yield name, theirs, ours


def _globals() -> Iterator[tuple[types.ModuleType, str, object]]:
    """The globals of all loaded modules but ours. Reading an attribute could make a lazy module load."""
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and module_name.partition(".")[0] != "cudarpc":
            for name, value in list(_namespace(module).items()):
                yield module, name, value


def _namespace(module: types.ModuleType) -> dict[str, Any]:
    return types.ModuleType.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def _require_unused() -> None:
    """A library may have built on an object that it took from torch, so replacing its name is not enough."""
    advice = "Call it before anything else, or start the program with `cudarpc run`"
    is_running = _torchs(names.EXTENSION, names.IS_RUNNING)
    if is_running and is_running():
        raise RpcError(f"replace_torch_rpc() came too late: torch's own init_rpc has been called. {advice}")
    held = [each for name, each, _ in _replacements() if name not in names.HARMLESS_TO_HOLD]
    held += [_torchs(module_name, name) for name, _, _, module_name in names.ON_FIRST_USE]
    theirs = {id(each) for each in held if each is not None}
    for module, name, value in _globals():
        holder = str(_namespace(module).get("__name__"))
        if id(value) in theirs and holder.partition(".")[0] not in _TORCHS_OWN:
            raise RpcError(
                f"replace_torch_rpc() came too late: {holder} has imported torch's {name}. {advice}"
            )


def _replace_on_first_use(name: str, home: str, *module_names: str) -> None:
    def look_up(module_name: str, wanted: str) -> object:
        if wanted != name:
            raise AttributeError(f"module {module_name!r} has no attribute {wanted!r}")
        return getattr(importlib.import_module(home), name)

    for module_name in filter(sys.modules.get, module_names):
        namespace = vars(sys.modules[module_name])
        namespace.pop(name, None)
        namespace["__getattr__"] = functools.partial(look_up, module_name)
