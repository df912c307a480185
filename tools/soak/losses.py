"""How soon a dead worker is missed, and that a busy one is not, with the default options."""

import contextlib
import ctypes
import signal
import statistics
import time
from collections.abc import Iterator

import cudarpc
from tests import handlers
from tests.puppets import Stage

_KILLS = 10
_GIL_SECONDS = 60


def _time_of_loss() -> float:
    with contextlib.suppress(cudarpc.WorkerLostError):
        cudarpc.rpc_sync("victim", handlers.pass_gate, ("never",), timeout=0)
        raise AssertionError("the call returned")
    return time.monotonic()


def _seconds_to_loss(transport: str, number: signal.Signals) -> float:
    with contextlib.closing(Stage()) as stage:
        caller, victim = stage.group(["caller", "victim"], transport=transport)
        caller.start(_time_of_loss)
        victim.run(handlers.await_event, "victim", "at never")
        start = time.monotonic()
        victim.signal(number)
        return float(caller.result() - start)


def run(transport: str) -> Iterator[str]:
    kills = [_seconds_to_loss(transport, signal.SIGKILL) for _ in range(_KILLS)]
    freeze = _seconds_to_loss(transport, signal.SIGSTOP)
    print(
        f"{transport}: WorkerLostError {statistics.median(kills) * 1000:.0f} ms after a kill "
        f"(worst of {_KILLS}: {max(kills) * 1000:.0f} ms), and {freeze:.1f} s after a freeze"
    )
    if max(kills) > 1:
        yield f"a kill took {max(kills):.2f} s to notice"
    if not 0.9 < freeze / cudarpc.RpcOptions().dead_after < 1.3:
        yield f"a freeze took {freeze:.1f} s to notice"


def _sleep_holding_the_gil() -> None:
    ctypes.PyDLL(None).sleep(_GIL_SECONDS)


def hold_the_gil(transport: str) -> Iterator[str]:
    with contextlib.closing(Stage()) as stage:
        caller, _ = stage.group(["caller", "busy"], transport=transport)
        start = time.monotonic()
        try:
            caller.run(cudarpc.rpc_sync, "busy", _sleep_holding_the_gil, timeout=2 * _GIL_SECONDS)
            print(f"{transport}: a handler held the GIL and answered after {time.monotonic() - start:.0f} s")
        except cudarpc.RpcError as error:
            yield str(error)
