"""NCCL can deadlock unless all GPUs run the operations of all communicators in one order.

The emulator's NCCL would not, so these tests look at the order itself.
"""

import contextlib
import itertools
import os
import random
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cudarpc
from cudarpc.collectives import Group
from tests import emulator, internals, puppets
from tests.cuda.workers import PAIR, workers
from tests.puppets import eventually, together
from tests.replicas.support import group_threads

NAMES = ["a", "b", "c"]
GROUPS = [["c", "a", "b"], ["b", "a"]]


class Recording:
    """Torch's NCCL backend. It notes the size of each operation, and whether the one before had finished."""

    real = getattr(dist, "ProcessGroupNCCL", None)
    Options = getattr(real, "Options", None)

    def __init__(self, *arguments):
        self._backend = self.real(*arguments)
        self.abort, self.shutdown = self._backend.abort, self._backend.shutdown

    def __getattr__(self, name):
        def launch(tensors, *arguments):
            assert puppets.state.get("work") is None or puppets.state["work"].is_completed()
            puppets.state["launches"].append(tensors[0].nbytes)
            puppets.state["work"] = work = getattr(self._backend, name)(tensors, *arguments)
            return work

        return launch


def make_groups():
    me = cudarpc.get_worker_info().name
    if Recording.real is getattr(dist, "ProcessGroupNCCL2", None):
        dist.ProcessGroupNCCL2 = Recording
    dist.ProcessGroupNCCL = Recording
    torch.cuda.set_device(NAMES.index(me))
    puppets.state.update(launches=[], groups=[Group(names) for names in GROUPS if me in names])


def call_all_in_an_order_of_its_own():
    me = cudarpc.get_worker_info().name
    routes = [
        (group, number, route)
        for number, group in enumerate(puppets.state["groups"])
        for route in [None, *itertools.permutations(sorted(group.workers), 2)]
        if route is None or me in route
    ]
    random.Random(me).shuffle(routes)
    expected = {}
    for turn, (group, number, route) in itertools.product(range(2), routes):
        source, target = map(NAMES.index, route or "aa")
        tensor = torch.ones(1 + target + 3 * source + 9 * number + 18 * turn, device="cuda")
        if route is None:
            expected[group.all_reduce(tensor)] = group.size
        elif me == route[0]:
            expected[group.send(tensor * 5, route[1])] = None
        else:
            expected[group.recv(tensor, route[0])] = 5
    for future, value in expected.items():
        assert future.wait() is None if value is None else set(future.wait().tolist()) == {value}
    return puppets.state["launches"]


@pytest.fixture(scope="module")
def members():
    own = {name: {"devices": [index]} for index, name in enumerate(NAMES)}
    with workers(NAMES, {"gpus": 3}, own) as group:
        together(group, make_groups)
        yield group


def test_every_gpu_runs_one_operation_at_a_time_and_all_in_one_order(members):
    orders = together(members, call_all_in_an_order_of_its_own)
    assert [len(set(order)) for order in orders] == [16, 16, 10]
    for first, second in itertools.combinations(orders, 2):
        assert [each for each in first if each in second] == [each for each in second if each in first]


def test_an_error_of_nccls_own_fails_the_operation_and_not_the_process():
    def scenario():
        group, tensor = Group(["alone"]), torch.ones(4, device="cuda")
        group.all_reduce(tensor).wait()
        threads = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # it has ended
                threads.append((task / "comm").read_text().strip())
        assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
        emulator.fail_nccl()
        with pytest.raises(cudarpc.RpcError, match=r"NCCL error.* remote process exited"):
            group.all_reduce(tensor).wait()
        return threads

    with workers(["alone"], dead_after=0.3) as (alone,):
        assert "pt_nccl_watchdg" not in alone.run(scenario)


def test_a_member_that_dies_in_an_operation_leaves_the_gpus_to_other_groups(members):
    def start():
        puppets.state["launches"].clear()
        puppets.state["future"] = puppets.state["groups"][0].all_reduce(torch.ones(4, device="cuda"))

    def never_launch():
        Recording.allreduce = lambda *_: threading.Event().wait()

    def go_on():
        with pytest.raises(cudarpc.WorkerLostError, match="'c'"):
            puppets.state["future"].wait()
        puppets.state["work"] = None
        return puppets.state["groups"][1].all_reduce(torch.ones(1, device="cuda")).wait().item()

    *survivors, victim = members
    victim.run(never_launch)
    together(members, start)
    eventually(lambda: all(together(survivors, lambda: puppets.state["launches"])))
    victim.kill()
    assert together(survivors, go_on) == [2, 2]


def test_a_repeated_operation_starts_no_thread_and_leaves_gloo_alone():
    def scenario():
        group = Group(PAIR)
        tensor = torch.zeros(4, device=f"cuda:{group.rank}")
        internals.set_limit("collectives._member", "_IDLE_SECONDS", 600)
        group.all_reduce(tensor).wait()
        refuse = mock.Mock(side_effect=AssertionError)
        with (
            mock.patch.multiple(dist.ProcessGroupGloo, allgather=refuse, send=refuse, recv=refuse),
            mock.patch.object(internals.module("collectives._member"), "start_thread", refuse),
            mock.patch.object(internals.module("collectives._nccl"), "_SLOW_SECONDS", 600),
        ):
            for _ in range(5):
                group.all_reduce(tensor).wait()
            with pytest.raises(ValueError, match="disagree"):  # only one member repeats itself
                group.all_reduce(tensor[group.rank :]).wait()
            return group.all_reduce(tensor.fill_(1)).wait().tolist()

    with workers() as pair:
        assert together(pair, scenario) == [[2] * 4] * 2


def test_a_burst_takes_one_comparison_for_each_operation_and_still_finds_a_difference():
    def queue_up():
        group, backends = Group(PAIR), internals.module("collectives._backends").Backends
        tensors = [torch.ones(4 + (each == 6) * group.rank, device=f"cuda:{group.rank}") for each in range(8)]
        compare, compared, queued = backends.compare_calls, [], threading.Event()
        backends.compare_calls = lambda *args: (queued.wait(), compared.append(None), compare(*args))[2]
        futures = list(map(group.all_reduce, tensors))
        torch.cuda.synchronize(group.rank)
        queued.set()
        with pytest.raises(ValueError, match="disagree"):
            futures.pop(6).wait()
        return [each.wait().tolist() for each in futures], len(compared)

    with workers() as pair:
        assert together(pair, queue_up) == [([[2] * 4] * 7, 8 + 2 * 2)] * 2  # two more to begin each burst


def test_members_that_share_no_memory_compare_their_calls_over_gloo():
    def scenario():
        if cudarpc.get_worker_info().name == "callee":
            internals.module("_base.memory_files").MemoryFileAddress.open = lambda _: None
        group = Group(PAIR)
        tensor = torch.ones(4, device=f"cuda:{group.rank}")
        with pytest.raises(ValueError, match="disagree"):
            group.all_reduce(tensor[group.rank :]).wait()
        return group.all_reduce(tensor).wait().tolist()

    with workers() as pair:
        assert together(pair, scenario) == [[2] * 4] * 2


@pytest.mark.parametrize("ending", ["timeout", "timeout and a hanging abort", "network error"])
def test_an_operation_whose_peer_never_launches_fails(ending):
    def connect():
        group = puppets.state["group"] = Group(PAIR)
        group.all_reduce(torch.ones(1, device=f"cuda:{group.rank}")).wait()
        group._member._timeout = 0 if group.rank or ending == "network error" else 1

    def never_launch():
        emulator.hang_nccl_aborts()  # or its sockets would close, which ends the other's kernel here
        dist.ProcessGroupNCCL.allreduce = lambda *_: threading.Event().wait()
        puppets.state["group"].all_reduce(torch.ones(1, device="cuda:1"))

    def call():
        emulator.hang_nccl_aborts("hanging" in ending)
        future = puppets.state["group"].all_reduce(torch.ones(1, device="cuda:0"))
        if ending == "network error":
            eventually(lambda: emulator.counts()["ncclAllReduce"] == 2)
            internals.agent().options.dead_after = 0.1  # for which it would wait for another cause
            emulator.fail_nccl()
        with pytest.raises(cudarpc.RpcError, match="NCCL error" if "error" in ending else "took over 1 s"):
            future.wait(30)
        if "hanging" not in ending:
            eventually(lambda: not group_threads(), "that the kernel has ended")

    with workers() as pair:
        together(pair, connect)
        pair[1].run(never_launch)
        pair[0].run(call)
