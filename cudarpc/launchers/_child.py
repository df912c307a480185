"""What the process of a cluster's worker runs."""

import ast
import contextlib
import ctypes
import dataclasses
import faulthandler
import importlib
import os
import pickle
import signal
import sys
import threading
import tokenize
import types

import torch

from cudarpc._base import cores
from cudarpc._base.options import RpcOptions
from cudarpc._observability import breakpoints
from cudarpc._wire import main_module
from cudarpc._worker import lifecycle
from cudarpc.launchers._debugging import session

_PR_SET_PDEATHSIG = 1
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


@dataclasses.dataclass
class Inheritance:
    """What a worker on the driver's machine takes over from it."""

    folder: str
    path: list[str]
    argv: list[str]
    main: tuple[str, str | None] | None
    """The path and package of a script to import."""


@dataclasses.dataclass
class Orders:
    """What the driver tells a worker: who it is, and how to join."""

    name: str
    rank: int
    world_size: int
    options: RpcOptions
    neighbors: int
    """How many processes of the cluster share its host's cores, itself included."""
    inheritance: Inheritance | None = None


def importable_main() -> tuple[str, str | None] | None:
    """This process's script, if it defines anything and importing it would not start another cluster.

    Children import such a script as `mp.spawn`'s do, so that its functions keep state in their globals.
    """
    module = sys.modules["__main__"]
    path = getattr(module, "__file__", None)
    frame: types.FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and not (frame.f_globals is vars(module) and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if frame is None or path is None or not main_module.definitions():
        return None
    with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(path) as source:
        for node in ast.parse(source.read()).body:
            guard = isinstance(node, ast.If) and ast.unparse(node.test) in _GUARDS
            if guard and node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0):  # type: ignore[attr-defined]
                return os.path.abspath(path), module.__package__
    return None


def die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def reseed() -> None:
    """Forked workers must not draw the same numbers. Python sees to `random`, and CUDA is yet to start."""
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def main() -> None:
    """In a worker that has a Python of its own."""
    run(sys.stdin.buffer.read())


def run(pickled: bytes) -> None:
    orders: Orders = pickle.loads(pickled)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _buffer_c_output_by_line()
    faulthandler.enable()  # a crash then says where
    breakpoints.hook.attach = session.attach
    cores.share_host(orders.neighbors)
    importlib.invalidate_caches()  # the supervisor may have listed its folders long ago
    if inherited := orders.inheritance:
        os.chdir(inherited.folder)
        sys.path[:], sys.argv[:] = inherited.path, inherited.argv
        if inherited.main is not None:
            _import_script(*inherited.main)
    lifecycle.init_rpc(orders.name, None, orders.rank, orders.world_size, orders.options)
    lifecycle.shutdown()


def _buffer_c_output_by_line() -> None:
    libc = ctypes.CDLL(None)
    libc.setlinebuf(ctypes.c_void_p.in_dll(libc, "stdout"))


def _import_script(path: str, package: str | None) -> None:
    module = types.ModuleType("__mp_main__")
    module.__file__, module.__package__ = path, package
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec")
    exec(code, vars(module))
