"""One worker: an agent with the upper layers plugged in."""

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable

import torch

from cudarpc._base.device_sets import require_present
from cudarpc._base.errors import RpcTimeoutError
from cudarpc._base.options import RpcOptions
from cudarpc._observability.observability import Observability
from cudarpc._proto.worker_pb2 import Goodbye
from cudarpc._rpc.actors.names import ActorNames
from cudarpc._rpc.batching.queues import Batches
from cudarpc._rpc.refs.rref import wrap
from cudarpc._rpc.refs.snapshots import Snapshots
from cudarpc._rpc.refs.table import ReferenceTable
from cudarpc._rpc.shipping.shipper import Shipper
from cudarpc._rpc.streams.table import StreamTable
from cudarpc._serving.services import ServiceRegistry
from cudarpc._serving.serving import Serving
from cudarpc._wire.copying import receiving
from cudarpc._wire.sources.loaded import loaded
from cudarpc.agent import (
    Agent,
    Core,
    MisconfiguredError,
    RendezvousSettings,
    Security,
    check_name,
    new_member,
    running_call,
    with_free_rank,
)
from cudarpc.autograd._api import backward_from
from cudarpc.autograd._attaching import Attacher
from cudarpc.autograd._backward_hook import install_backward_hook
from cudarpc.autograd._engine import DistributedEngine


class Worker:
    """A worker's layers. Either `join` succeeds and `stop` is owed, or it fails and has cleaned up."""

    def __init__(
        self, name: str, rank: int, world_size: int | None, options: RpcOptions, check: Callable[[], None]
    ) -> None:
        """`check` is called while waiting for the group, and raises to give up."""
        check_name(name)
        options = copy.deepcopy(options)
        infer_devices = not options.devices
        if infer_devices:
            options.set_devices(device for device in _mapped_sources(options) if device.type != "cpu")
        require_present(tuple(options.devices))
        settings = settings_of(options, rank, world_size)
        set_remat_budget(options)
        self._stopping = threading.RLock()
        self._stopped = False
        security = Security(options)
        self.settings = settings = with_free_rank(settings, security.key, name, options.init_timeout, check)
        core = Core(new_member(name, settings, options), options, infer_devices)
        receiving.begin(core.roster.me.incarnation)
        core.roster.on_loss.append(lambda peer: receiving.forget(peer.incarnation))
        self.references = ReferenceTable(core, wrap)
        attacher = Attacher(core, install_backward_hook)
        self.agent = Agent(core, settings, security, self.references, attacher, check)
        self.autograd = DistributedEngine(self.agent, attacher)
        self.snapshots = Snapshots(self.agent, self.references)
        self.streams = StreamTable(self.agent, core.deferred)
        self.batches = Batches(self.agent)
        self.actor_names = ActorNames(self.agent, core.deferred)
        self.shipper = Shipper(self.agent)
        self.services = ServiceRegistry(self.agent)
        self.serving = Serving(self.agent, self.services)
        self.observability = Observability(
            self.agent, self.references, self.streams, self.batches, self.services, self.serving.counters
        )

    backward_from = staticmethod(backward_from)
    """For `RRef.backward`, which lies below autograd."""

    def join(self) -> None:
        try:
            loaded.start(lambda name, digest: self.agent.code.check_import(running_call.get(), name, digest))
            self.observability.start()
            self.agent.join()
            self.observability.joined()
        except MisconfiguredError:
            self._stop(Goodbye.KIND_MISCONFIGURED, self.agent.roster.conflict or "")
            raise
        except RpcTimeoutError as error:  # only the coordinator knows whom all have waited for
            self._stop(Goodbye.KIND_ABRUPT, f"its init_rpc failed: {error}")
            raise
        except BaseException:
            self._stop(Goodbye.KIND_ABRUPT, "its init_rpc failed")
            raise

    def shut_down(self, timeout: float) -> None:
        """Stop gracefully. If that times out or is interrupted, stop all the same."""
        kind = Goodbye.KIND_ABRUPT
        try:
            kind = self.agent.shutdown.wait(timeout)
        finally:
            self._stop(kind, "it has shut down")

    def leave(self, reason: str) -> None:
        """Stop an idle worker once its answers have been read. The group goes on without it."""
        self._stop(Goodbye.KIND_LEAVING, reason)

    def stop(self, reason: str) -> None:
        self._stop(Goodbye.KIND_ABRUPT, reason)

    def _stop(self, kind: Goodbye.Kind, reason: str) -> None:
        with self._stopping:  # a second thread waits for the first; a signal handler must not
            if self._stopped:
                return
            self._stopped = True
            with contextlib.ExitStack() as afterwards:
                afterwards.callback(loaded.stop)
                afterwards.callback(receiving.forget_all)
                afterwards.callback(self.references.stop)
                afterwards.callback(self.autograd.attacher.exports.clear)
                afterwards.callback(self.snapshots.stop)
                afterwards.callback(self.actor_names.stop)
                afterwards.callback(self.agent.stop, Goodbye(kind=kind, detail=reason))
                self.serving.drain()
                self.batches.stop()
                self.observability.stop(reason)


def settings_of(options: RpcOptions, rank: int, world_size: int | None) -> RendezvousSettings:
    if not options.exposed_only:
        settings = RendezvousSettings.parse(options.init_method, rank, world_size)
        return dataclasses.replace(settings, bind_host=options.bind_host)
    if world_size not in (None, -1, 1) or rank not in (-1, 0):
        raise ValueError("A worker with exposed_only joins no group, so leave out rank and world_size")
    return RendezvousSettings("", 0, None)


def _mapped_sources(options: RpcOptions) -> list[torch.device]:
    return [device for device_map in options.device_maps.values() for device in device_map]


def set_remat_budget(options: RpcOptions) -> None:
    """One size applies to each declared device, or with none declared to the CPU."""
    budget = options.remat_budget
    if budget is None:
        return
    from cudarpc import remat  # only now: loading it changes torch

    budgets = (
        budget
        if isinstance(budget, dict)
        else dict.fromkeys(options.devices or [torch.device("cpu")], budget)
    )
    for device, size in budgets.items():
        remat.set_budget(size, str(device))
