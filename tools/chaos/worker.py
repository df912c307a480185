"""What torchrun starts. It forks a worker for each order, so that a kill does not end the whole launch."""

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Client
from typing import Any

import cudarpc
from tools.chaos.workload import Workload

_PATIENCE = 30


def serve(control: str, names: list[str], seed: str, options: dict[str, Any]) -> None:
    rank = int(os.environ["RANK"])
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {seed} %(message)s", force=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    with Client(control) as driver:
        driver.send((rank, os.getpid()))
        cudarpc.init_rpc(names[rank], rpc_backend_options=cudarpc.RpcOptions(**options))
        cudarpc.actor(names[rank], list, name=names[rank])
        driver.send("joined")
        orders = {"view": _view, "lanes": _lanes, "call": _call, "names": _names}
        while (order := driver.recv())[0] != "finish":
            if order[0] == "work":
                workload = Workload(names, f"{seed}/{os.getpid()}")
            else:
                driver.send(orders[order[0]](*order[1:]))
        workload.finish(_PATIENCE)
        cudarpc.shutdown(timeout=_PATIENCE)
        driver.send((workload.outcomes, workload.blamed, workload.problems()))


def _view() -> set[str]:
    return {worker.name for worker in cudarpc.workers()}


def _lanes() -> dict[str, str]:
    peers = cudarpc.stats().peers
    return {
        name: peer.lane for name, peer in peers.items() if peer.alive and peer.lane not in ("self", "none")
    }


def _call(name: str) -> str:
    try:
        return cudarpc.rpc_sync(name, cudarpc.get_worker_info, timeout=0).name
    except cudarpc.WorkerLostError:
        return "lost"


def _names(names: list[str]) -> set[str]:
    """Each worker has an actor of its own name. These are the ones that can be found."""
    found = set()
    for name in names:
        with contextlib.suppress(ValueError):
            found.add(cudarpc.get_actor(name).owner_name())
    return found


def main(control: str) -> None:
    with Client(control) as driver, contextlib.suppress(EOFError):
        driver.send((int(os.environ["RANK"]), os.getpid()))
        while True:
            multiprocessing.get_context("fork").Process(target=serve, args=(control, *driver.recv())).start()


if __name__ == "__main__":
    main(sys.argv[1])
