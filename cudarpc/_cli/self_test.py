"""The doctor's self-test: real calls from this process to a child on each lane."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch

from cudarpc import remat
from cudarpc._base.options import RpcOptions
from cudarpc._cli.errors import describe
from cudarpc._cli.findings import Finding
from cudarpc._observability.stats import stats
from cudarpc._rpc import api
from cudarpc.launchers._cluster import local_cluster

_TIMEOUT = 120
"""Seconds. On a network file system, a child may take most of that to import torch."""
_SIZES = (4, 20_000, 300_000)  # elements, for each of the three ways in which a tensor travels
_ROUND_TRIPS = 50
_NO_LANE = {
    "shm": "Calls on this host work, but more slowly. A sandbox may forbid memfd_create or Unix sockets",
    "tcp": "Calls work, but over gRPC, which is slower. A firewall may filter this machine's own ports",
}
_ON_FAILURE = "This should not happen. Report it, with this output"


class WrongResultError(Exception):
    """A self-test got an answer, but not the right one."""


def self_test(device: torch.device | None) -> Iterator[Finding]:
    """Each child is named for the lane that it should get."""
    own = {lane: RpcOptions(transport=lane) for lane in ("tcp", "grpc")}
    own |= {name: RpcOptions(devices=[device] if device else []) for name in ("main", "shm")}
    for options in own.values():
        options.init_timeout = options.rpc_timeout = _TIMEOUT
    try:
        with local_cluster(["shm", "tcp", "grpc"], worker_options=own):
            for lane in ("shm", "tcp", "grpc"):
                yield _attempt(f"{lane} lane", "lane-broken", _check_lane, lane)
            if device is not None:
                yield _attempt("streams", "streams-broken", _check_device, device)
            yield _attempt("remat", "remat-broken", _check_remat, device or torch.device("cpu"))
    except Exception as error:
        advice = "Fix any fault above. Workers need to start processes, and to listen on loopback"
        yield Finding("self-test", f"A local group failed: {describe(error)}", "fault", "no-group", advice)


def _attempt(name: str, code: str, check: Callable[..., Finding], subject: object) -> Finding:
    try:
        return check(subject)
    except Exception as error:
        return Finding(name, describe(error), "fault", code, _ON_FAILURE)


def _require_equal(got: torch.Tensor, wanted: torch.Tensor) -> None:
    if got.device != wanted.device or not torch.equal(got, wanted):
        raise WrongResultError(f"a tensor of {wanted.numel()} elements on {wanted.device} came back wrong")


def _check_lane(lane: str) -> Finding:
    for size in _SIZES:
        tensor = torch.arange(size, dtype=torch.float32)
        _require_equal(api.rpc_sync(lane, torch.neg, (tensor,)), -tensor)
    if (actual := stats().peers[lane].lane) != lane:
        text = f"It does not connect, so calls take the {actual} lane"
        return Finding(f"{lane} lane", text, "warning", "no-lane", _NO_LANE[lane])
    times = []
    for _ in range(_ROUND_TRIPS):
        began = time.perf_counter()
        api.rpc_sync(lane, int)
        times.append(time.perf_counter() - began)
    milliseconds = statistics.median(times) * 1000
    return Finding(f"{lane} lane", f"Tensors arrive intact, and an empty call takes {milliseconds:.2f} ms")


def _check_device(device: torch.device) -> Finding:
    for size in _SIZES:
        tensor = torch.arange(size, dtype=torch.float32).to(device)
        future = api.rpc_async("shm", torch.neg, (tensor * 2,)).then(lambda done: done.value() + 1)
        _require_equal(future.wait(_TIMEOUT), 1 - tensor * 2)
    return Finding("streams", f"Tensors on {device} go to another process, and back through a callback")


def _check_remat(device: torch.device) -> Finding:
    tensor = torch.arange(_SIZES[1], dtype=torch.float32).to(device)
    doubled = remat.to(tensor, f"{device}+remat") * 2
    if not remat.evict(doubled):
        raise WrongResultError("a computed tensor could not be evicted")
    _require_equal(remat.to(doubled, device), tensor * 2)
    return Finding("remat", f"A tensor on {device} is evicted and recomputed")
