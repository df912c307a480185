"""The one global: this process's worker."""

from typing import TYPE_CHECKING

from cudarpc._base.errors import RpcError

if TYPE_CHECKING:
    from cudarpc._worker.worker import Worker

FORKED = (
    "This process was forked from a cudarpc worker, and cannot use RPC, nor that worker's references or "
    "futures. Fork before init_rpc, or start processes by the 'spawn' method"
)


class Process:
    """This process's state. Only `cudarpc._worker.lifecycle` changes it."""

    worker: "Worker | None" = None
    forked_from_worker = False


def current_worker() -> "Worker":
    worker = Process.worker
    if worker is None:
        raise RpcError(
            FORKED if Process.forked_from_worker else "RPC has not been initialized. Call init_rpc first"
        )
    return worker
