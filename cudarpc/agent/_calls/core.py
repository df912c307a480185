"""The parts of an agent that exist before it can make calls."""

import collections
import contextlib

from cudarpc._base.options import RpcOptions
from cudarpc._native.core import Dispatcher
from cudarpc._proto.worker_pb2 import Member
from cudarpc.agent._calls.counters import CallCounters, CountersByName
from cudarpc.agent._calls.releases import Releases
from cudarpc.agent._group.roster import Roster
from cudarpc.agent._runtime.deferred import Deferred
from cudarpc.agent._runtime.executor import HandlerPool
from cudarpc.agent._runtime.timers import Timers
from cudarpc.agent._transfers.traffic import DeviceTraffic

_STARVATION_SECONDS = 0.02


class Core:
    """A worker's peers, threads and devices. The layers that the codec needs are built on this alone."""

    def __init__(self, me: Member, options: RpcOptions, infers_devices: bool) -> None:
        self.options = options
        self.dispatcher = Dispatcher()
        self.roster = Roster(me, options, self.dispatcher.dispatch, infers_devices)
        self.counters: CountersByName = collections.defaultdict(CallCounters)
        self.devices = DeviceTraffic(self.roster, options)
        with contextlib.ExitStack() as on_failure:  # the system may refuse any of these threads
            self.timers = Timers("cudarpc-timers")
            on_failure.callback(self.timers.stop)
            self.deferred = Deferred("cudarpc-deferred")
            on_failure.callback(self.deferred.stop)
            self.releases = Releases()
            on_failure.callback(self.releases.stop)
            self.executor = HandlerPool(options.num_worker_threads, self._check_starvation_soon, options.spin)
            on_failure.pop_all()
        self.dispatcher.register({**self.roster.receivers, **self.devices.receivers})

    def stop(self) -> None:
        self.deferred.stop()
        self.releases.stop()
        self.devices.stop()
        self.timers.stop()
        self.executor.stop()

    def _check_starvation_soon(self) -> None:
        self.timers.after(_STARVATION_SECONDS, self.executor.relieve_starvation)
