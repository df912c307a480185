"""The names that the switch gives to torch's modules, and what each of them becomes.

They are set whether or not torch still has them, so nothing here depends on torch's own RPC.
"""

import cudarpc
from cudarpc import autograd, functions
from cudarpc._base.options import RpcOptions
from cudarpc._torch_rpc import torch_internals, waiting

RPC = "torch.distributed.rpc"
EXTENSION = "torch._C._distributed_rpc"
IS_RUNNING = "_is_current_rpc_agent_set"


def _public(module: object, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


_CALLS = _public(cudarpc, "RRef get_worker_info remote rpc_async rpc_sync shutdown")
_AGENT = _public(cudarpc, "WorkerInfo get_rpc_timeout") | {
    "PyRRef": cudarpc.RRef,
    IS_RUNNING: torch_internals.is_agent_set,
    "_get_current_rpc_agent": torch_internals.current_agent,
}
_GATHERING = {"AllGatherStates": torch_internals.AllGatherStates}
_OPTIONS = _public(cudarpc, "TensorPipeRpcBackendOptions")
_BACKENDS = _public(cudarpc, "BackendType") | {
    "construct_rpc_backend_options": torch_internals.construct_options
}
_PRIVATE = {
    "_all_gather": torch_internals.all_gather,
    "_barrier": torch_internals.barrier,
    "_require_initialized": torch_internals.require_initialized,
    # Torch's own would return as if they had done their work.
    "_use_rpc_pickler": torch_internals.refusing("_use_rpc_pickler", "Use copyreg or __reduce__"),
    "_wait_all": torch_internals.refusing("_wait_all", "Use torch.futures.wait_all"),
}

REPLACED: dict[str, dict[str, object]] = {
    RPC: _public(cudarpc, "init_rpc is_available") | _CALLS | _AGENT | _GATHERING | _OPTIONS | _BACKENDS,
    f"{RPC}.api": _CALLS | _AGENT | _GATHERING | _PRIVATE,
    f"{RPC}.backend_registry": _BACKENDS,
    f"{RPC}.functions": _public(functions, "async_execution"),
    f"{RPC}.options": _OPTIONS,
    EXTENSION: _AGENT,
    "torch.distributed.autograd": _public(autograd, "backward context get_gradients is_available"),
    "torch.futures": _public(waiting, "wait_all"),
}
"""By module, parents first. Each also takes the place of torch's object wherever that has been imported."""

HARMLESS_TO_HOLD = frozenset(
    {"AllGatherStates", "async_execution", "is_available", "wait_all", *_PRIVATE} - {"_all_gather"}
)
"""A library that took one of these from torch before the switch has built nothing wrong on it."""

CONSTANTS: dict[str, dict[str, object]] = {
    f"{RPC}.constants": {
        "DEFAULT_INIT_METHOD": RpcOptions().init_method,
        "DEFAULT_NUM_WORKER_THREADS": RpcOptions().num_worker_threads,
        "DEFAULT_RPC_TIMEOUT_SEC": RpcOptions().rpc_timeout,
        "DEFAULT_SHUTDOWN_TIMEOUT": 0,
        "UNSET_RPC_TIMEOUT": -1.0,
    }
}

SET_IF_AVAILABLE: dict[str, dict[str, object]] = {
    "torch.nn.parallel.distributed": {"RPC_AVAILABLE": True, "RRef": cudarpc.RRef},
    "torch.jit.annotations": {"RRef": cudarpc.RRef, "is_rref": lambda _annotation: False},
}
"""What torch's other modules define only if `is_available()` is true as they load, and use if it is later."""

ON_FIRST_USE = (
    ("DistributedOptimizer", "cudarpc.optim", "torch.distributed.optim", "torch.distributed.optim.optimizer"),
    ("RemoteModule", "cudarpc.nn", "torch.distributed.nn", "torch.distributed.nn.api.remote_module"),
)
"""Slow to import, and few programs use them. Each is a class, our module, torch's package and its module."""
