"""Python runs this at its start, in each process that descends from one which called `replace_torch_rpc`.

It waits until torch or cudarpc is imported, so a process that uses neither is no slower.
"""

import importlib.machinery
import importlib.util
import os
import sys
import types
import warnings

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_started = False


def _run(spec: importlib.machinery.ModuleSpec | None) -> types.ModuleType:
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _replace_torch_rpc() -> None:
    global _started
    if _started:
        return
    _started = True
    try:
        if "cudarpc" not in sys.modules and importlib.util.find_spec("cudarpc") is None:
            _run(importlib.util.spec_from_file_location("cudarpc", os.path.join(_PACKAGE, "__init__.py")))
        importlib.import_module("cudarpc").replace_torch_rpc()
    except ImportError as error:  # it may be another environment's Python, started for something else
        warnings.warn(
            f"{sys.executable} keeps torch's own RPC, since cudarpc fails there: {error}", stacklevel=1
        )


_hooks = _run(
    importlib.util.spec_from_file_location(
        "_cudarpc_after_import", os.path.join(_HERE, "..", "after_import.py")
    )
)
# Whichever comes first. If cudarpc's modules were the ones to import torch, they would be half loaded.
_hooks.after_import("torch", _replace_torch_rpc)
_hooks.after_import("cudarpc", _replace_torch_rpc)

_later = sys.path[[os.path.abspath(each) for each in sys.path].index(_HERE) + 1 :]
if _hidden := importlib.machinery.PathFinder.find_spec(
    "sitecustomize", [each for each in _later if each != _HERE]
):
    _run(_hidden)
