"""One worker: an agent with the upper layers plugged in."""

import contextlib
import copy
import re
import threading

import torch

from cudarpc import remat
from cudarpc._devices.bounds import require_present
from cudarpc._options import RpcOptions
from cudarpc._proto.worker_pb2 import Goodbye
from cudarpc._refs.keeper import Keeper
from cudarpc._refs.rref import wrap
from cudarpc._serving.door import Door
from cudarpc._serving.serving import Serving
from cudarpc._watching.watch import Watch
from cudarpc.agent._agent import Agent
from cudarpc.agent._joining import MisconfiguredError
from cudarpc.agent._meeting import Meeting
from cudarpc.autograd._engine import Engine
from cudarpc.autograd._takeover import take_over_backward

_NAME = re.compile(r"[A-Za-z0-9_:.-]{1,127}")


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A worker's name must be a string, not {name!r}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"A worker's name is 1 to 127 letters, digits and any of _-:. and so cannot be {name!r}"
        )


class Worker:
    """After construction, either `join` succeeds and `stop` is owed, or it fails and has cleaned up."""

    def __init__(self, name: str, rank: int, world_size: int | None, options: RpcOptions) -> None:
        check_name(name)
        options = copy.deepcopy(options)
        infer_devices = not options.devices
        if infer_devices:
            options.set_devices(device for device in _mapped_sources(options) if device.type != "cpu")
        require_present(tuple(options.devices))
        meeting = meeting_of(options, rank, world_size)
        set_remat_budget(options)
        self.meeting = meeting
        self._stopping = threading.RLock()
        self._stopped = False
        self.agent = Agent(name, meeting, options)
        if infer_devices:
            self.agent.devices.infer_bounds()
        self.keeper = Keeper(self.agent, wrap)
        self.autograd = Engine(self.keeper, take_over_backward)
        self.door = Door(self.agent)
        self.serving = Serving(self.agent, self.door)
        self.watch = Watch(self.keeper, self.door, self.serving.tally)

    def join(self) -> None:
        try:
            self.watch.start()
            self.agent.join()
            self.watch.joined()
        except MisconfiguredError:
            self._stop(Goodbye.MANNER_MISCONFIGURED, self.agent.roster.conflict or "")
            raise
        except BaseException:
            self._stop(Goodbye.MANNER_ABRUPT, "its init_rpc failed")
            raise

    def shut_down(self, timeout: float) -> None:
        """Stop gracefully. If that times out or is interrupted, stop all the same."""
        manner = Goodbye.MANNER_ABRUPT
        try:
            manner = self.agent.shutdown.wait(timeout)
        finally:
            self._stop(manner, "it has shut down")

    def leave(self, reason: str) -> None:
        """Stop an idle worker once its answers have been read. The group goes on without it."""
        self._stop(Goodbye.MANNER_LEAVING, reason)

    def stop(self, reason: str) -> None:
        self._stop(Goodbye.MANNER_ABRUPT, reason)

    def _stop(self, manner: Goodbye.Manner, reason: str) -> None:
        with self._stopping:  # a second thread waits for the first; a signal handler must not
            if self._stopped:
                return
            self._stopped = True
            with contextlib.ExitStack() as afterwards:
                afterwards.callback(self.keeper.stop)
                afterwards.callback(self.agent.stop, Goodbye(manner=manner, detail=reason))
                self.serving.drain()
                self.watch.stop(reason)


def meeting_of(options: RpcOptions, rank: int, world_size: int | None) -> Meeting:
    if not options.exposed_only:
        return Meeting.parse(options.init_method, rank, world_size)
    if world_size not in (None, -1, 1) or rank not in (-1, 0):
        raise ValueError("A worker with exposed_only joins no group, so leave out rank and world_size")
    return Meeting("", 0, None)


def _mapped_sources(options: RpcOptions) -> list[torch.device]:
    return [device for device_map in options.device_maps.values() for device in device_map]


def set_remat_budget(options: RpcOptions) -> None:
    """One size applies to each declared device, or with none declared to the CPU."""
    budget = options.remat_budget
    if budget is None:
        return
    budgets = (
        budget
        if isinstance(budget, dict)
        else dict.fromkeys(options.devices or [torch.device("cpu")], budget)
    )
    for device, size in budgets.items():
        remat.set_budget(size, str(device))
