"""Replaces names inside torch's own modules.

The modules stay. So `import torch.distributed.rpc as rpc` may come before the switch, and a library can still
import a name that we have no version of.
"""

import functools
import importlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch.distributed.autograd as torch_autograd
import torch.distributed.rpc as torch_rpc
import torch.futures

import cudarpc
from cudarpc import autograd, functions
from cudarpc._base import _torch, options
from cudarpc._base.errors import RpcError
from cudarpc._rpc.refs.rref import RRef
from cudarpc._torch_rpc import torch_internals, waiting
from cudarpc._torch_rpc.after_import import after_import
from cudarpc._torch_rpc.children import switch_children
from cudarpc._torch_rpc.data_parallel import average_in_contexts
from cudarpc.agent import WorkerInfo

# These are slow to import and few programs use them. Each is a class, our module of it, and torch's two.
_ON_FIRST_USE = (
    ("DistributedOptimizer", "cudarpc.optim", "torch.distributed.optim", "torch.distributed.optim.optimizer"),
    ("RemoteModule", "cudarpc.nn", "torch.distributed.nn", "torch.distributed.nn.api.remote_module"),
)

_TORCHS_OWN = ("torch", "_remote_module_non_scriptable")  # torch generates the second

_lock = threading.Lock()
_replaced = False


def replace_torch_rpc() -> None:
    """Make `torch.distributed.rpc`, its autograd, `DistributedOptimizer` and `RemoteModule` cudarpc's.

    It holds for this process and the Python processes that it starts, and cannot be undone. Call it before
    importing the libraries that use torch RPC. If it is too late, it raises `RpcError` and changes nothing.
    """
    global _replaced
    with _lock:
        if not _replaced:
            ours = _replacements()
            _require_unused(set(ours))
            for module, name, value in _globals():
                if id(value) in ours:
                    setattr(module, name, ours[id(value)])
            for name, home, package, module_name in _ON_FIRST_USE:
                after_import(
                    package, functools.partial(_replace_on_first_use, name, home, package, module_name)
                )
            average_in_contexts()
            _replaced = True
    switch_children()


def _replacements() -> dict[int, object]:
    """Ours for each of torch's objects, by its `id`."""
    calls = "init_rpc shutdown rpc_sync rpc_async remote get_worker_info get_rpc_timeout"
    pairs = [
        *((getattr(torch_rpc, name), getattr(cudarpc, name)) for name in calls.split()),
        *(
            (getattr(torch_autograd, name), getattr(autograd, name))
            for name in ("context", "backward", "get_gradients")
        ),
        (torch_rpc.RRef, RRef),
        (torch_rpc.PyRRef, RRef),  # type: ignore[attr-defined]
        (torch_rpc.WorkerInfo, WorkerInfo),  # type: ignore[attr-defined]
        (torch_rpc.BackendType, options.BackendType),
        (torch_rpc.TensorPipeRpcBackendOptions, options.TensorPipeRpcBackendOptions),
        (torch_rpc.functions.async_execution, functions.async_execution),
        (torch_rpc.backend_registry.construct_rpc_backend_options, torch_internals.construct_options),
        (torch.futures.wait_all, waiting.wait_all),
        # `_require_initialized` and `_barrier` are written in terms of these.
        (_torch.is_rpc_agent_set, torch_internals.is_agent_set),
        (_torch.current_rpc_agent, torch_internals.current_agent),
        (_torch.rpc_all_gather, torch_internals.all_gather),
    ]
    return {id(theirs): ours for theirs, ours in pairs}


def _globals() -> Iterator[tuple[types.ModuleType, str, object]]:
    """Those of every loaded module but ours. It reads no attribute, which could make a lazy module load."""
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and module_name.partition(".")[0] != "cudarpc":
            for name, value in list(_namespace(module).items()):
                yield module, name, value


def _namespace(module: types.ModuleType) -> dict[str, Any]:
    return types.ModuleType.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def _require_unused(theirs: set[int]) -> None:
    """A library may have built on an object that it took from torch, so replacing its name is not enough."""
    advice = "Call it before anything else, or start the program with `cudarpc run`"
    if _torch.is_rpc_agent_set():
        raise RpcError(f"replace_torch_rpc() came too late: torch's own init_rpc has been called. {advice}")
    theirs -= {id(torch_rpc.functions.async_execution)}  # which marks a function just as ours does
    theirs -= {id(torch.futures.wait_all)}  # on which nothing is built
    theirs |= {
        id(getattr(sys.modules[each], name)) for name, _, each, _ in _ON_FIRST_USE if each in sys.modules
    }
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

    for module_name in module_names:
        namespace = vars(sys.modules[module_name])
        namespace.pop(name, None)
        namespace["__getattr__"] = functools.partial(look_up, module_name)
