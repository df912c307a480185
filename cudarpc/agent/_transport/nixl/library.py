"""Loads NIXL and starts its agent, so that it listens where we say and leaves the process as it was."""

import contextlib
import importlib.machinery
import importlib.util
import ipaddress
import os
import secrets
import socket
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from cudarpc._base.errors import RpcError

_RDMA_DEVICES = Path("/sys/class/infiniband")
_IDLE_WAKEUP_MICROSECONDS = 8_000
"""The longest stall if UCX loses a wake-up. NIXL fixes it when it starts, so it holds while idle too."""
_UCX_DEFAULTS = {
    "UCX_HANDLE_ERRORS": "none",  # or it takes over SIGSEGV and its kin
    "UCX_DEBUG_SIGNO": "0",  # and SIGHUP
    "UCX_TCP_CONN_NB": "y",  # or connecting to a host that is gone would hold the GIL
}


def find() -> importlib.machinery.ModuleSpec | None:
    """NIXL's compiled module, if it is installed. The build for torch's CUDA is preferred."""
    for cuda in (_cuda_major(), "12", "13"):
        package = importlib.util.find_spec(f"nixl_cu{cuda}")
        if package and (where := package.submodule_search_locations):
            return importlib.machinery.PathFinder.find_spec(f"{package.name}._bindings", where)
    return None


def how_to_install() -> str:
    return f"Run: pip install nixl-cu{_cuda_major()} psutil"


def load() -> Any:
    """The compiled module, without the Python package around it.

    Importing that resets the process's logging, and its agents cannot be kept from spinning while idle.
    """
    spec = find()
    if spec is None or spec.loader is None or importlib.util.find_spec("psutil") is None:
        raise RpcError(f"transport='nixl' needs cudarpc's extra 'nixl'. {how_to_install()}")
    if spec.name not in sys.modules:
        if "grpc_tools._protoc_compiler" in sys.modules:
            raise RpcError(
                "transport='nixl' cannot be used in a process that has imported grpc_tools.protoc: the two "
                "libraries clash, and loading NIXL would abort it. Run protoc as a command instead"
            )
        with _environment(_UCX_DEFAULTS):
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        sys.modules[spec.name] = module
    return sys.modules[spec.name]


def _cuda_major() -> str:
    return (torch.version.cuda or "12").partition(".")[0]


def rdma_ports() -> list[str]:
    """The RDMA ports that are up, under UCX's names for them, such as "mlx5_0:1"."""
    states = sorted(_RDMA_DEVICES.glob("*/ports/*/state"))
    return [
        f"{state.parents[2].name}:{state.parent.name}" for state in states if "ACTIVE" in state.read_text()
    ]


def start_agent(bindings: Any, address: str) -> tuple[Any, list[int]]:
    """An agent on the interface that has `address`, and the sockets that it has opened."""
    config = bindings.nixlAgentConfig()
    config.useListenThread = False  # its metadata goes over our lanes, which are authenticated
    config.useProgThread = True  # over TCP, this thread answers the reads, and needs no GIL
    config.pthrDelay = _IDLE_WAKEUP_MICROSECONDS
    config.syncMode = bindings.NIXL_THREAD_SYNC_STRICT
    before = _listeners()
    with _environment({**_UCX_DEFAULTS, **_network_for(address)}):
        try:
            # A new name each time, since NIXL takes a peer that has been restarted for the old one.
            agent = bindings.nixlAgent(f"cudarpc-{secrets.token_hex(8)}", config)
            agent.createBackend("UCX", {})
        except Exception as error:
            devices = os.environ["UCX_NET_DEVICES"]
            raise RpcError(f"NIXL cannot start UCX on the devices {devices}: {error}") from None
    listeners = sorted(_listeners() - before)
    for fd in listeners:
        os.set_inheritable(fd, False)
    return agent, listeners


def _network_for(address: str) -> dict[str, str]:
    """Left alone, UCX listens on every interface, and between processes of one host uses shared memory."""
    import psutil  # it comes with the extra

    ip = ipaddress.ip_address(address)
    interfaces = [
        name
        for name, entries in psutil.net_if_addrs().items()
        if ip.is_unspecified
        or (ip.is_loopback and name == "lo")
        or any(each.address == address for each in entries)
    ]
    if not interfaces:
        raise RpcError(f"NIXL cannot listen on {address}, which is the address of no interface")
    return {
        "UCX_NET_DEVICES": ",".join(interfaces + ([] if ip.is_loopback else rdma_ports())),
        "UCX_TCP_AF_PRIO": "inet6" if ip.version == 6 else "inet",
        "UCX_TLS": "^sm,cuda_ipc",
    }


@contextlib.contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """UCX has no other way in. What the user has set wins."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _listeners() -> set[int]:
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode) and os.get_inheritable(fd):  # Python's and gRPC's are not
                with socket.socket(fileno=os.dup(fd)) as duplicate:
                    if duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.add(fd)
    return found
