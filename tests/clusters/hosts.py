import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import cudarpc
from tests.puppets import state

ROOT = Path(__file__).resolve().parents[2]
_CLONE_NEWNET = 0x40000000


def bind_over(target, path, text):
    """Only the sandbox sees it."""
    path.write_text(text)
    subprocess.run(["mount", "--bind", path, target], check=True)


def move_to(node):
    with open(f"/run/netns/{node}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def start_cluster(launcher, **arguments):
    state["cluster"] = cudarpc.cluster(launcher, **arguments)
    return state["cluster"].names


def started():
    return state["cluster"]


def launched():
    """The processes that a launcher has started, here or on any host."""
    return [pid for pid, text in _of_each_process("cmdline") if b"# cudarpc" in text]


def showing(secret):
    """The processes that have `secret` on their command line or in their environment."""
    return [
        pid
        for kind in ("cmdline", "environ")
        for pid, text in _of_each_process(kind)
        if secret.encode() in text
    ]


def _of_each_process(kind):
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            yield int(pid), Path(f"/proc/{pid}/{kind}").read_bytes()
