"""The one way by which tests reach cudarpc's private names, and a running worker's private state.

Only tests/logic, which tests private modules for themselves, and the generated protocol messages go round it.
"""

import importlib

from cudarpc._base.current import current_worker

worker = current_worker

_HOMES = {
    "launchers._output.folding": "Folding",
    "launchers._output.lines": "Lines",
    "_cli": "machine_checks main self_test",
    "_devices": "cuda_runtime ring_ends slots",
    "_devices.ring": "Ring",
    "_devices.streams": "StreamGuard",
    "_observability.clock": "Clock",
    "_serving.bearer": "BearerCheck",
    "_tensors": "Box",
    "_wire.objects": "Recipient encode",
    "agent._transfers": "shared_rings traffic",
    "_base.addresses": "accepts_connections host_id",
    "_base.auth": "GroupKey",
    "agent._transport.connecting.certificates": "issue",
    "agent._transport.connecting.handshake": "Handshake",
    "_base.memory_files": "new_memory_file",
    "autograd._engine": "current_engine",
    "collectives._backends": "Backends",
    "collectives._board": "Route",
    "futures._blocking": "this_thread",
    "remat._graph.liveness": "PeakCache",
    "remat._graph.pool": "Pool",
    "remat._graph.trace": "Drop Recorder Run Simulation",
    "remat._graph.values": "OpCall SMALL_BYTES Value",
    "remat._operators": "engine",
    "remat._operators.engine": "engine_for",
    "remat._policies": "coop schedule steps",
    "remat._policies.arena": "block_size",
    "remat._policies.coop": "Coop",
    "remat._policies.dtr": "Dtr SAMPLE_SIZE",
    "remat._policies.planner": "Eviction Plan plan",
    "remat._policies.steps": "Planned",
    "remat._tapes": "plans playback",
    "remat._storage": "capacity heap",
    "remat._storage.memory": "Memory",
    "remat._storage.tiers": "InHost",
    "weights._pieces": "fill_buckets",
    "weights._relays": "Schedule WINDOW",
}
"""The names that can be imported from here, by their module. Each is loaded on first use."""


def __getattr__(name):
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(__import__(f"cudarpc.{home}", fromlist=[name]), name)
    raise AttributeError(name)


def agent():
    return worker().agent


def peer(name):
    """It is connected, unless it is lost."""
    found = agent().roster.find(name)
    agent().roster.connect([found])
    return found


def credit_in_use(name):
    """The bytes of this worker's requests that it counts as queued at `name`."""
    return sum(agent().caller.destinations[peer(name)].credit.window.queued)


def credit_unreported(name):
    """The bytes of the requests of `name` that have left this worker's queue without its being told."""
    return sum(agent().callee.sources[peer(name)].window.unreported)


def waits_for_credit(name):
    return bool(agent().caller.destinations[peer(name)].credit.waiting)


def blocks_in_use(name):
    """The pooled blocks that this worker has lent to `name` or to itself, and has not got back."""
    lane, pool = peer(name).lane, agent()._pool
    lane.trim()
    pool.trim()
    return pool.lent + (len(lane._outgoing._lent) if lane.shares_memory else 0)


def lane_name(name):
    return peer(name).lane.name


def has_called_shutdown(name):
    return peer(name).info.id not in agent().group.latecomers(0)


def has_item(stream):
    return stream._reader.ready()


def is_waited_for(stream):
    return bool(stream._reader.waiters)


def module(name):
    """A private module, such as "agent._runtime.executor"."""
    return importlib.import_module(f"cudarpc.{name}")


def set_limit(module_name, constant, value):
    """Lower a limit in this process, so that a test can reach it."""
    assert hasattr(module(module_name), constant)
    setattr(module(module_name), constant, value)
