"""Puppets on hosts of their own: network namespaces on a bridge that leads nowhere else."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import threading

import pytest

_CLONE_NEWNET = 0x40000000
_recorded = []


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _leave_the_machines_network():
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return False
    _ip("link set lo up")
    return True


def _enter_network_of(pid):
    descriptor = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    assert not ctypes.CDLL(None).setns(descriptor, _CLONE_NEWNET)
    os.close(descriptor)


class Hosts:
    """Each namespace lasts as long as its puppets. `switch` is the puppet that has the bridge."""

    def __init__(self, stage):
        self._stage = stage
        self._count = 0
        if not shutil.which("ip"):
            pytest.skip("making network namespaces needs iproute2")
        self.switch = self._isolated()
        try:
            # Or its address would change with its ports, and hosts would keep the old one.
            self.switch.run(_ip, "link add hub address 02:00:00:00:00:01 type bridge", "link set hub up")
        except subprocess.CalledProcessError:
            pytest.skip("this kernel has no bridges")

    def host(self):
        """A puppet on a new host, which is at its `address`."""
        puppet = self._isolated()
        puppet.address, link = self._new_address(), f"to{self._count}"
        self.switch.run(
            _ip,
            f"link add {link} type veth peer name eth0 netns {puppet.pid}",
            f"link set {link} master hub up",
        )
        puppet.run(_ip, f"addr add {puppet.address}/24 dev eth0", "link set eth0 up")
        return puppet

    def beside(self, other):
        """Another puppet on the host of `other`."""
        puppet = self._stage.puppet()
        puppet.run(_enter_network_of, other.pid)
        puppet.address = other.address
        return puppet

    def relay_to(self, puppet, ports):
        """An address whose `ports` lead to those of `puppet`, and are recorded."""
        address = self._new_address()
        self.switch.run(_ip, f"addr add {address}/24 dev hub")
        for port in ports:
            self.switch.run(relay, (address, port), (puppet.address, port))
        return address

    def _new_address(self):
        self._count += 1
        return f"10.9.0.{self._count}"

    def _isolated(self):
        puppet = self._stage.puppet()
        if not puppet.run(_leave_the_machines_network):
            pytest.skip("making network namespaces needs root")
        return puppet


def relay(source, target):
    """In a puppet: pass each connection to `source` on to `target`, and record its bytes."""
    listener = socket.create_server(source)

    def copy(one, other):
        _recorded.append(seen := bytearray())
        with contextlib.suppress(OSError):
            while data := one.recv(1 << 16):
                seen += data
                other.sendall(change(data))
        with contextlib.suppress(OSError):
            other.shutdown(socket.SHUT_RDWR)

    def accept():
        while True:
            near, _ = listener.accept()
            try:
                far = socket.create_connection(target)
            except OSError:
                near.close()
                continue
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=copy, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def change(data):
    """What a relay passes on. A test may replace it."""
    return data


def recorded():
    """In a puppet: all that its relays have seen."""
    return b"".join(map(bytes, _recorded))
