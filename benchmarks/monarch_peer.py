"""Monarch as a contender: a client and one actor, in a network namespace that has only loopback.

The actor's endpoints are plain functions, and messages go over Unix sockets, which is Monarch's default.
"""

import importlib
import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import groups
import torch

FOLDER = Path(__file__).parents[1] / "build/monarch"
_NAMESPACE = ["unshare", "--map-root-user", "--net"]
_NO_TELEMETRY = {
    **dict.fromkeys(("ENABLE_OTEL_METRICS", "ENABLE_OTEL_TRACING", "ENABLE_RECORDER_TRACING"), "false"),
    "HYPERACTOR_MESSAGE_LATENCY_SAMPLING_RATE": "0",
    "MONARCH_PYTHON_LOG_TRACING": "0",
}
CONFIGURATIONS = {
    "monarch": {},
    "monarch, no telemetry": _NO_TELEMETRY,
    "monarch, no telemetry, 1 thread": _NO_TELEMETRY | {"MONARCH_TOKIO_WORKER_THREADS": "1"},
}
"""The environment variables of each."""


def obstacle() -> str:
    """Why Monarch cannot be run here, if it cannot."""
    if not (FOLDER / "monarch").is_dir():
        return f"it is not in {FOLDER}, where `make bench` installs it"
    tried = subprocess.run([*_NAMESPACE, "true"], capture_output=True, text=True, check=False)
    return f"it gets no network namespace: {tried.stderr.strip()}" if tried.returncode else ""


def start(configuration: str, pipe: Connection) -> BaseProcess:
    """The client, which obeys `pipe`."""
    client = groups.processes.Process(target=_enter_namespace, args=(configuration, pipe), daemon=True)
    client.start()
    return client


def _enter_namespace(configuration: str, pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), True)
    environment = os.environ | CONFIGURATIONS[configuration] | {"OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    os.execvpe(_NAMESPACE[0], [*_NAMESPACE, sys.executable, __file__, str(pipe.fileno())], environment)


def _spawn_actor() -> Any:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Monarch is run only where there is no network but loopback")
    monarch = importlib.import_module("monarch.actor")

    class Server(monarch.Actor):  # type: ignore[misc, name-defined]
        nothing = monarch.endpoint(lambda self: None)
        echo = monarch.endpoint(lambda self, value: value)
        pid = monarch.endpoint(lambda self: os.getpid())

    return monarch.this_host().spawn_procs(per_host={"actors": 1}).spawn("server", Server)


if __name__ == "__main__":
    from contest import obey

    torch.set_num_threads(1)
    server = _spawn_actor()
    obey(server, Connection(int(sys.argv[1])), [server.pid.call_one().get()])
