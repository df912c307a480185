"""Spells network addresses, and chooses where a worker listens. Finding an address sends no packet."""

import contextlib
import errno
import fcntl
import ipaddress
import os
import socket
import struct
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cudarpc._base.errors import RpcError

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


class SocketAddress(NamedTuple):
    """One end of a TCP connection, in a form that can be compared."""

    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


def address_of(socket_address: tuple[Any, ...]) -> SocketAddress:
    ip = ipaddress.ip_address(socket_address[0].partition("%")[0])
    return SocketAddress(
        getattr(ip, "ipv4_mapped", None) or ip, socket_address[1]
    )  # gRPC's sockets are all IPv6


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def dial_target(host: str, port: int) -> str:
    """gRPC reads a URI, in which a host named "unix" would be a scheme, and an IPv6 zone's % an escape."""
    return f"dns:///{urllib.parse.quote(endpoint(host, port), safe='[]:')}"


def host_id() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def is_loopback(host: str) -> bool:
    """Whether `host` says loopback in so many words. A host's own name often merely resolves to it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def address_towards(hosts: Iterable[str]) -> str | None:
    """This machine's address on the route to the first of `hosts` that is not reached by loopback."""
    for host in hosts:
        with contextlib.suppress(OSError, UnicodeError):
            for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
                with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(target)  # for UDP, this only consults the routing table
                    address: str = probe.getsockname()[0]
                    if not is_loopback(address) and "%" not in address:
                        return address
    return None


def address_from_environment() -> str | None:
    """The address of the interface that torch's variables name."""
    for variable in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if name := os.environ.get(variable, "").split(",")[0].strip():
            if address := _interface_address(name):
                return address
            known = ", ".join(name for _, name in socket.if_nameindex())
            raise ValueError(f"{variable}={name!r} is not an interface with an address. Interfaces: {known}")
    return None


def outward_address() -> str | None:
    """The address of the default route's interface, else of any but loopback."""
    names = [name for _, name in socket.if_nameindex()]
    with contextlib.suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        names = [route[0] for route in routes if route[1] == "00000000"] + names
    addresses = (address for address in map(_interface_address, names) if address)
    return next((address for address in addresses if not is_loopback(address)), None)


def _interface_address(name: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket() as sock:
        return socket.inet_ntoa(fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24])
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            address = ipaddress.IPv6Address(int(line.split()[0], 16))
            if line.split()[-1] == name and not address.is_link_local:
                return str(address)
    return None


def bound_socket(host: str, port: int, worker: str, option: str) -> socket.socket:
    """A socket bound to `host` and `port`, or an error that says which option to change."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(family))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
            sock.listen()
            on_failure.pop_all()
            return sock
    except OSError as error:
        culprit = option if error.errno in (errno.EADDRINUSE, errno.EACCES) else "bind_host"
        raise RpcError(
            f"Worker {worker!r} cannot listen on {host} port {port}: {error.strerror}. "
            f"Check the option {culprit}"
        ) from None


def store_listener(host: str, port: int, bind_host: str | None) -> socket.socket | None:
    """Where a store listens so that workers reach it at `host`.

    None leaves it to torch, which shares this process's store on that port, or else listens everywhere.
    """
    if is_wildcard(host) or is_wildcard(bind_host or ""):
        return None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    for family, _, _, _, address in sorted(found, key=lambda each: each[0] != socket.AF_INET):
        # A host's own name may resolve to loopback only here, and then says nothing of where others arrive.
        if is_loopback(host) or not address_of(address).ip.is_loopback:
            try:
                return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    break
    return None


def accepts_connections(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def port_is_free(port: int) -> bool:
    """Whether nothing listens on `port`, on any address of this host."""
    dual_stack = socket.has_dualstack_ipv6()
    try:
        with socket.socket(socket.AF_INET6 if dual_stack else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so only a listener is in its way
            if dual_stack:
                probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            probe.bind(("", port))
    except OSError:
        return False
    return True
