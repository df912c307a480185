"""Three hosts, as network namespaces on a bridge that leads nowhere else.

node0 and node1 are on the bridge, and node2 is behind a router that masquerades. As on Debian, each
host's own name resolves to 127.0.1.1 there.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

NODES = ("node0", "node1", "node2")

_PUBLIC, _PRIVATE = "10.77.0", "10.77.1"
_EDGES = {"node0": "node0", "node1": "node1", "node2": "router"}
_ADDRESSES = {node: f"{_PUBLIC}.{10 + index}" for index, node in enumerate(NODES)}
_INSIDE = "CUDARPC_CHAOS_INSIDE"
# What the host's /etc has would send look-ups to its name server.
_ENTER = (
    'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && hostname "$3" '
    '&& shift 3 && exec "$@"'
)


def in_sandbox() -> bool:
    """Whether this process descends from one that `enter_sandbox` started."""
    return _INSIDE in os.environ


def enter_sandbox() -> None:
    """Start this program anew as process 1 of its own namespaces. However it ends, all in them ends too."""
    if in_sandbox() and os.getpid() == 1:
        return
    if os.geteuid():
        sys.exit("This makes network namespaces, so it needs root")
    if missing := [tool for tool in ("ip", "nft", "unshare") if not shutil.which(tool)]:
        sys.exit(f"This needs {', '.join(missing)}: apt-get install iproute2 nftables util-linux")
    unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    probe = subprocess.run([*unshare, "true"], capture_output=True, text=True)
    if probe.returncode:
        sys.exit(f"Namespaces cannot be made. A container needs --privileged. {probe.stderr}")
    os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})


class Network:
    def __init__(self) -> None:
        if not in_sandbox():
            raise RuntimeError("Outside a sandbox, this would change the machine's own mounts and network")
        _run("mount -t tmpfs chaos /run")
        self.scratch = Path("/run/chaos")
        self.scratch.mkdir()
        (self.scratch / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        _run("ip link add hub type bridge", f"ip addr add {_PUBLIC}.1/24 dev hub", "ip link set hub up")
        _run("sysctl -qw net.ipv4.ip_forward=0")
        for name in (*NODES, "router"):
            _run(f"ip netns add {name}", f"ip -n {name} link set lo up")
        for node, edge in _EDGES.items():
            _run(
                f"ip link add {edge} type veth peer name eth0 netns {edge}",
                f"ip link set {edge} master hub up",
            )
            _bring_up(edge, "eth0", _ADDRESSES[node])
            hosts = [f"{'127.0.1.1' if other == node else _ADDRESSES[other]} {other}\n" for other in NODES]
            (self.scratch / node).write_text("127.0.0.1 localhost\n" + "".join(hosts))
        self._put_behind_router("node2")

    def command_on(self, node: str, command: Iterable[str]) -> list[str]:
        files = [str(self.scratch / node), str(self.scratch / "nsswitch.conf")]
        enter = ["unshare", "--mount", "--uts", "sh", "-c", _ENTER, "sh", *files, node]
        return ["ip", "netns", "exec", node, *enter, *command]

    def cut(self, one: str, other: str) -> None:
        """Lose every packet between two nodes, silently."""
        for here, there in ((one, other), (other, one)):
            _filter(_EDGES[here], f"ip saddr {_ADDRESSES[there]} drop")

    def open_only(self, ports: Iterable[int]) -> None:
        """Let new connections from other nodes reach only these ports."""
        allowed = ", ".join(map(str, ports))
        for edge in _EDGES.values():
            _filter(edge, f"iifname eth0 ct state new tcp dport != {{ {allowed} }} drop")

    def heal(self) -> None:
        for edge in _EDGES.values():
            _nft(edge, "table ip faults {}\ndelete table ip faults")

    def _put_behind_router(self, node: str) -> None:
        _run(f"ip -n router link add inside type veth peer name eth0 netns {node}")
        _bring_up("router", "inside", f"{_PRIVATE}.1")
        _bring_up(node, "eth0", f"{_PRIVATE}.2")
        _run(
            f"ip -n {node} route add {_PUBLIC}.0/24 via {_PRIVATE}.1",
            "ip netns exec router sysctl -qw net.ipv4.ip_forward=1",
        )
        _nft("router", _table("nat", "nat hook postrouting priority 100", "oifname eth0 masquerade"))
        for other in NODES:
            if other != node:  # the hub does not forward, so dialling the private address times out
                _run(f"ip -n {other} route add {_PRIVATE}.0/24 via {_PUBLIC}.1")


def _bring_up(namespace: str, interface: str, address: str) -> None:
    _run(
        f"ip -n {namespace} addr add {address}/24 dev {interface}",
        f"ip -n {namespace} link set {interface} up",
    )


def _filter(namespace: str, rule: str) -> None:
    _nft(namespace, _table("faults", "filter hook prerouting priority 0", rule))


def _table(name: str, hook: str, rule: str) -> str:
    return f"table ip {name} {{\n chain main {{\n type {hook};\n {rule}\n }}\n}}"


def _nft(namespace: str, script: str) -> None:
    subprocess.run(["ip", "netns", "exec", namespace, "nft", "-f", "-"], input=script, text=True, check=True)


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
