"""Loads NIXL and starts its agent, so that it listens where we say and leaves the process as it was."""

import contextlib
import ctypes
import functools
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
from cudarpc._native.core import NixlAgent

_RDMA_DEVICES = Path("/sys/class/infiniband")
_IDLE_WAKEUP_MICROSECONDS = 8_000
"""The longest stall if UCX loses a wake-up. NIXL fixes it when it starts, so it holds while idle too."""
_UCX_DEFAULTS = {
    "UCX_HANDLE_ERRORS": "none",  # or it takes over SIGSEGV and its kin
    "UCX_DEBUG_SIGNO": "0",  # and SIGHUP
    "UCX_TCP_CONN_NB": "y",  # or connecting to a host that is gone would hold the GIL
    "UCX_USE_MT_MUTEX": "y",  # or its thread spins for a time slice whenever it has preempted one of ours
}
_STRICT_LOCKING = 1
_ERRORS = {-1: "an invalid parameter", -2: "an error of UCX", -3: "an invalid state"}
_AGENTS_CALLS = (
    *("create_xfer_dlist", "xfer_dlist_add_desc", "destroy_xfer_dlist", "create_xfer_req", "post_xfer_req"),
    *("get_xfer_status", "release_xfer_req", "destroy_xfer_req", "destroy_agent"),
)


class _AgentConfig(ctypes.Structure):
    """`nixl_capi_agent_config_t`."""

    _fields_ = (
        ("has_progress_thread", ctypes.c_bool),
        ("has_listening_thread", ctypes.c_bool),
        ("port", ctypes.c_int),
        ("locking", ctypes.c_int),
        ("workers", ctypes.c_uint),
        ("progress_microseconds", ctypes.c_uint64),
        ("listening_microseconds", ctypes.c_uint64),
        ("has_telemetry", ctypes.c_bool),
    )


def find() -> Path | None:
    """NIXL's C library, if it is installed. The build for torch's CUDA is preferred."""
    for cuda in (_cuda_major(), "12", "13"):
        package = importlib.util.find_spec(f"nixl_cu{cuda}")
        if package and package.origin:
            path = Path(package.origin).parents[1] / f".{package.name}.mesonpy.libs/libnixl_capi.so"
            return path if path.exists() else None
    return None


def how_to_install() -> str:
    return f"Run: pip install nixl-cu{_cuda_major()} psutil"


@functools.cache
def _library() -> ctypes.CDLL:
    """Not the Python package, which needs the GIL, resets the process's logging, and spins while idle."""
    if (path := find()) is None or importlib.util.find_spec("psutil") is None:
        raise RpcError(f"transport='nixl' needs cudarpc's extra 'nixl'. {how_to_install()}")
    if "grpc_tools._protoc_compiler" in sys.modules:
        raise RpcError(
            "transport='nixl' cannot be used in a process that has imported grpc_tools.protoc: the two "
            "libraries clash, and loading NIXL would abort it. Run protoc as a command instead"
        )
    with _environment(_UCX_DEFAULTS):
        return ctypes.CDLL(str(path))


def call(name: str, *arguments: object) -> None:
    """Call `nixl_capi_<name>`. An integer goes as a word, which does for pointers, sizes and enums."""
    words = (ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments)
    if status := _library()[f"nixl_capi_{name}"](*words):
        raise error_of(name, status)


@contextlib.contextmanager
def made(kind: str, *arguments: object) -> Iterator[Any]:
    """A handle from `create_<kind>`, which is destroyed after the block."""
    call(f"create_{kind}", *arguments, ctypes.byref(handle := ctypes.c_void_p()))
    try:
        yield handle
    finally:
        call(f"destroy_{kind}", handle)


def taken(address: ctypes.c_void_p, size: int = -1) -> bytes:
    """The bytes that NIXL has allocated for its caller, which are freed."""
    try:
        return ctypes.string_at(address, size)
    finally:
        ctypes.CDLL(None).free(address)


def error_of(what: str, status: int) -> RuntimeError:
    return RuntimeError(f"NIXL's {what} failed with {_ERRORS.get(status, f'the status {status}')}")


def agents_calls() -> list[int]:
    """The addresses of the functions that a `NixlAgent` calls."""
    return [
        ctypes.cast(_library()[f"nixl_capi_{name}"], ctypes.c_void_p).value or 0 for name in _AGENTS_CALLS
    ]


def _cuda_major() -> str:
    return (torch.version.cuda or "12").partition(".")[0]


def rdma_ports() -> list[str]:
    """The RDMA ports that are up, under UCX's names for them, such as "mlx5_0:1"."""
    states = sorted(_RDMA_DEVICES.glob("*/ports/*/state"))
    return [
        f"{state.parents[2].name}:{state.parent.name}" for state in states if "ACTIVE" in state.read_text()
    ]


def start_agent(address: str) -> tuple[NixlAgent, list[int]]:
    """An agent on the interface that has `address`, and the sockets that it has opened."""
    calls, handle = agents_calls(), ctypes.c_void_p()
    config = _AgentConfig(
        has_progress_thread=True,  # over TCP, this thread answers the reads, and needs no GIL
        has_listening_thread=False,  # its metadata goes over our lanes, which are authenticated
        locking=_STRICT_LOCKING,
        workers=1,
        progress_microseconds=_IDLE_WAKEUP_MICROSECONDS,
    )
    before = _listeners()
    with _environment({**_UCX_DEFAULTS, **_network_for(address)}):
        try:
            # A new name each time, since NIXL takes a peer that has been restarted for the old one.
            name = f"cudarpc-{secrets.token_hex(8)}".encode()
            call("create_configured_agent", name, ctypes.byref(config), ctypes.byref(handle))
            agent = NixlAgent(handle.value or 0, calls)
            with made("params") as parameters, made("backend", handle, b"UCX", parameters):
                pass  # the agent keeps the back end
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
