"""RPC for PyTorch on gRPC and protobuf, with stream-safe CUDA futures.

The names in `__all__`, here and in the modules that it lists, are the public interface. Each is loaded when
it is first used, so importing this package imports nothing else and changes nothing in the process.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cudarpc import (
        autograd,
        collectives,
        functions,
        futures,
        launchers,
        nn,
        optim,
        remat,
        sharding,
        testing,
        weights,
    )
    from cudarpc import huggingface as huggingface
    from cudarpc._base.errors import (
        AuthError,
        CallCancelledError,
        MessageTooLargeError,
        MisuseError,
        OwnerLostError,
        ReferenceLostError,
        RemoteError,
        RpcError,
        RpcTimeoutError,
        SerializationError,
        UnknownWorkerError,
        WorkerLostError,
    )
    from cudarpc._base.options import BackendType, RpcOptions, TensorPipeRpcBackendOptions, TlsOptions
    from cudarpc._devices.faults import DeviceOutOfMemoryError
    from cudarpc._observability.metrics import MetricsCollector
    from cudarpc._observability.stacks import HandlerStack, stacks
    from cudarpc._observability.stats import ClientStats, DeviceStats, PeerStats, WorkerStats, stats
    from cudarpc._observability.tracing import trace
    from cudarpc._rpc.actors.pool import ActorPool
    from cudarpc._rpc.api import (
        actor,
        current_call,
        drop_actor,
        get_actor,
        get_rpc_timeout,
        get_worker_info,
        is_available,
        on_worker_change,
        put,
        remote,
        rpc_async,
        rpc_stream,
        rpc_sync,
        wait_for_workers,
        workers,
    )
    from cudarpc._rpc.refs.rref import RRef
    from cudarpc._rpc.shipping.shipper import ship
    from cudarpc._rpc.streams.call_stream import CallStream
    from cudarpc._rpc.tasks.executor import Executor
    from cudarpc._serving.registry import expose
    from cudarpc._torch_rpc.replacing import replace_torch_rpc
    from cudarpc._worker.lifecycle import init_rpc, shutdown
    from cudarpc.agent import DeviceError, MisconfiguredError, WorkerInfo
    from cudarpc.futures import CUDAFuture
    from cudarpc.launchers._cluster import cluster, local_cluster

__version__ = "0.2.0"

__all__ = [
    "ActorPool",
    "AuthError",
    "BackendType",
    "CUDAFuture",
    "CallCancelledError",
    "CallStream",
    "ClientStats",
    "DeviceError",
    "DeviceOutOfMemoryError",
    "DeviceStats",
    "Executor",
    "HandlerStack",
    "MessageTooLargeError",
    "MetricsCollector",
    "MisconfiguredError",
    "MisuseError",
    "OwnerLostError",
    "PeerStats",
    "RRef",
    "ReferenceLostError",
    "RemoteError",
    "RpcError",
    "RpcOptions",
    "RpcTimeoutError",
    "SerializationError",
    "TensorPipeRpcBackendOptions",
    "TlsOptions",
    "UnknownWorkerError",
    "WorkerInfo",
    "WorkerLostError",
    "WorkerStats",
    "actor",
    "autograd",
    "cluster",
    "collectives",
    "current_call",
    "drop_actor",
    "expose",
    "functions",
    "futures",
    "get_actor",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "launchers",
    "local_cluster",
    "nn",
    "on_worker_change",
    "optim",
    "put",
    "remat",
    "remote",
    "replace_torch_rpc",
    "rpc_async",
    "rpc_stream",
    "rpc_sync",
    "sharding",
    "ship",
    "shutdown",
    "stacks",
    "stats",
    "testing",
    "trace",
    "wait_for_workers",
    "weights",
    "workers",
]

_HOMES = {
    "_rpc.actors.pool": "ActorPool",
    "_rpc.api": (
        "actor current_call drop_actor get_actor get_rpc_timeout get_worker_info is_available "
        "on_worker_change put remote rpc_async rpc_stream rpc_sync wait_for_workers workers "
    ),
    "launchers._cluster": "cluster local_cluster",
    "_devices.faults": "DeviceOutOfMemoryError",
    "_base.errors": (
        "AuthError CallCancelledError MessageTooLargeError ReferenceLostError RemoteError RpcError "
        "RpcTimeoutError SerializationError UnknownWorkerError WorkerLostError OwnerLostError MisuseError "
    ),
    "_observability.metrics": "MetricsCollector",
    "_observability.stacks": "HandlerStack stacks",
    "_observability.stats": "ClientStats DeviceStats PeerStats WorkerStats stats",
    "_observability.tracing": "trace",
    "_base.options": "BackendType RpcOptions TensorPipeRpcBackendOptions TlsOptions",
    "_rpc.shipping.shipper": "ship",
    "_rpc.refs.rref": "RRef",
    "_rpc.tasks.executor": "Executor",
    "_serving.registry": "expose",
    "_torch_rpc.replacing": "replace_torch_rpc",
    "_rpc.streams.call_stream": "CallStream",
    "_worker.lifecycle": "init_rpc shutdown",
    "agent": "DeviceError MisconfiguredError WorkerInfo",
    "futures": "CUDAFuture",
}
"""The module that defines each name. The other names in `__all__` are modules themselves."""


def _load(name: str) -> Any:
    if name not in __all__ and name != "huggingface":  # `import *` must not need transformers
        raise AttributeError(f"module 'cudarpc' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names.split()), None)
    module = importlib.import_module(f"cudarpc.{home or name}")
    return globals().setdefault(name, getattr(module, name) if home else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _load
