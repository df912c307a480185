"""Workers that die, freeze, stall and come back."""

import ctypes
import os
import signal

import pytest
import torch

import cudarpc
from cudarpc import remote, rpc_async, rpc_sync
from cudarpc.futures import wait_all
from tests import handlers
from tests.handlers import Tracked, echo
from tests.puppets import eventually, together


def names():
    return [worker.name for worker in cudarpc.workers()]


def await_workers(*expected):
    eventually(lambda: names() == list(expected))


def start_blocked_work(to):
    rref = remote(to, handlers.pass_gate, ("g",), timeout=0)
    calls = [
        rpc_async(to, handlers.pass_gate, ("g",), timeout=0),
        rref.to_here_async(0),
        rref.rpc_async(0).method(),
    ]
    handlers.keep("calls", calls)
    handlers.await_event(to, "at g", 2)


def errors_of_blocked_work():
    errors = []
    for call in handlers.kept["calls"]:
        with pytest.raises(cudarpc.WorkerLostError) as caught:
            call.wait()
        errors.append(str(caught.value))
    return errors


def test_a_killed_worker_fails_every_call_by_name_and_the_others_go_on(stage, transport):
    x, y, victim = stage.group(["x", "y", "victim"], transport=transport, dead_after=1000)
    x.run(start_blocked_work, "victim")
    victim.kill()
    assert all("worker 'victim'" in error for error in x.run(errors_of_blocked_work))
    y.run(await_workers, "x", "y")
    with pytest.raises(cudarpc.WorkerLostError, match="'victim'"):
        y.run(rpc_sync, "victim", int)
    assert x.run(rpc_sync, "y", os.getpid) == y.pid
    together([x, y], cudarpc.shutdown)
    assert any("WARNING" in line and "lost worker 'victim'" in line for line in x.log())


def test_a_worker_that_exits_in_a_handler(stage, transport):
    x, _ = stage.group(["x", "y"], transport=transport)
    with pytest.raises(cudarpc.WorkerLostError, match=r"_exit\(\) on worker 'y'"):
        x.run(rpc_sync, "y", os._exit, (1,))


def test_a_death_during_shutdown_does_not_hold_the_others_up(stage):
    first, *others = stage.group(["first", "y", "z"])
    for puppet in others:
        puppet.start(cudarpc.shutdown)
    first.kill()
    assert [puppet.result() for puppet in others] == [None, None]


def flood_until_lost(to):
    """Blocks for credit, since the worker takes nothing."""
    with pytest.raises(cudarpc.WorkerLostError, match=to):
        wait_all([rpc_async(to, echo, (torch.ones(1 << 20),), timeout=0) for _ in range(20)])


def test_a_frozen_worker_is_lost_and_is_told_when_it_thaws(stage, transport):
    x, frozen = stage.group(["x", "frozen"], transport=transport, dead_after=1, max_inflight_bytes="8MiB")
    x.run(start_blocked_work, "frozen")
    frozen.signal(signal.SIGSTOP)
    x.run(flood_until_lost, "frozen")
    assert all("dead_after" in error for error in x.run(errors_of_blocked_work))
    frozen.signal(signal.SIGCONT)
    eventually(lambda: any("declared this worker dead" in line for line in frozen.log()))
    with pytest.raises(cudarpc.WorkerLostError, match="declared this worker dead"):
        frozen.run(rpc_sync, "x", int)
    frozen.run(cudarpc.shutdown, graceful=False)
    stage.joined("frozen", 1, 2, frozen, transport=transport)
    assert x.run(rpc_sync, "frozen", os.getpid) == frozen.pid


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return "awake"


def test_a_handler_that_holds_the_gil_is_not_dead(stage, transport):
    x, y = stage.group(["x", "y"], transport=transport, dead_after=1)
    x.start(lambda: wait_all([rpc_async("y", hold_the_gil, (3,)), rpc_async("y", len, (bytes(30 << 20),))]))
    assert x.result() == ["awake", 30 << 20]
    assert y.run(rpc_sync, "x", hold_the_gil, (2,)) == "awake"


@pytest.mark.parametrize("world_size", [3, None])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_restarted_worker_is_a_new_incarnation(stage, world_size, rank):
    puppets = [stage.joining(f"w{each}", each, world_size) for each in range(3)]
    for puppet in puppets:
        puppet.result()
    survivor, name = puppets[1], f"w{rank}"
    survivor.run(await_workers, "w0", "w1", "w2")
    survivor.run(lambda: handlers.keep("old", remote(name, int)))
    puppets[rank].kill()
    survivor.run(lambda: eventually(lambda: name not in names()))
    assert survivor.run(rpc_sync, f"w{2 - rank}", echo, (1,)) == 1
    with pytest.raises(cudarpc.ReferenceLostError, match=name):
        survivor.run(lambda: handlers.kept["old"].to_here())
    puppets[rank] = stage.joined(name, rank, world_size)
    together(puppets, await_workers, "w0", "w1", "w2")
    assert survivor.run(rpc_sync, name, os.getpid) == puppets[rank].pid
    with pytest.raises(cudarpc.ReferenceLostError, match=f"'{name}' has been restarted"):
        survivor.run(lambda: handlers.kept["old"].to_here())
    together(puppets, cudarpc.shutdown)


def test_a_worker_rejoins_a_group_that_still_lacks_another(stage):
    x, y, z = stage.group(["x", "y", "z"])
    y.kill()
    z.kill()
    x.run(await_workers, "x")
    assert stage.joined("y", 1, 3).run(names) == ["x", "y"]


def test_a_dead_holders_references_are_freed_and_those_it_passed_on_are_not(stage):
    owner, holder, heir = stage.group(["owner", "holder", "heir"])
    holder.run(
        lambda: handlers.keep("refs", [remote("owner", Tracked, (label,)) for label in ("lost", "given")])
    )
    holder.run(lambda: [rref.rpc_sync().get_label() for rref in handlers.kept["refs"]])
    holder.run(lambda: rpc_sync("heir", handlers.keep, ("rref", handlers.kept["refs"][1])))
    holder.kill()
    eventually(lambda: not owner.run(handlers.is_alive, "lost"))
    assert heir.run(lambda: handlers.kept["rref"].rpc_sync().get_label()) == "given"
    heir.run(handlers.forget, "rref")
    eventually(lambda: not owner.run(handlers.is_alive, "given"))


def test_a_dead_callers_handlers_are_told(stage):
    def until_cancelled():
        handlers.note("started")
        eventually(lambda: cudarpc.current_call().cancelled)
        handlers.note("cancelled")

    server, client = stage.group(["server", "client"])
    client.start(rpc_sync, "server", until_cancelled)
    server.run(handlers.await_event, "server", "started")
    client.kill()
    server.run(handlers.await_event, "server", "cancelled")


def test_on_worker_change(stage):
    x = stage.joined("x", 0, None)
    x.run(
        lambda: (
            cudarpc.on_worker_change(lambda info, alive: handlers.note((info.name, alive, rpc_sync(0, int))))
            and None
        )
    )
    for _ in range(2):
        stage.joined("y", 1, None).kill()
        x.run(await_workers, "x")
    eventually(lambda: len(x.run(handlers.noted)) == 4)
    assert x.run(handlers.noted) == [("y", True, 0), ("y", False, 0)] * 2


def test_slots_limit_handlers_and_a_queued_call_that_is_cancelled_never_starts(stage):
    x, y = stage.group(["x", "y"], num_worker_threads=2)
    x.run(lambda: handlers.keep("busy", [rpc_async("y", handlers.pass_gate, ("g",)) for _ in range(3)]))
    eventually(lambda: y.run(handlers.noted) == ["at g"] * 2)
    assert x.run(lambda: rpc_async("y", handlers.note, ("cancelled",)).cancel())
    with pytest.raises(cudarpc.RpcTimeoutError):
        x.run(rpc_sync, "y", handlers.note, ("timed out",), timeout=0.2)
    x.run(lambda: eventually(lambda: len(cudarpc._api._current().agent.roster.find("y").outstanding) == 3))
    assert y.run(handlers.noted) == ["at g"] * 2
    y.run(handlers.open_gate, "g")
    together([x, y], cudarpc.shutdown)
    assert y.run(handlers.noted) == ["at g"] * 3


def test_a_fast_sender_waits_for_a_slow_worker(stage, transport):
    def flood():
        rpc_async("slow", handlers.pass_gate, ("g",))
        futures = []
        with pytest.raises(cudarpc.RpcTimeoutError, match=r"'slow' was not sent.*max_inflight_bytes"):
            for _ in range(100):
                futures.append(
                    rpc_async("slow", len, (torch.ones(1 << 18),), timeout=0 if len(futures) < 7 else 0.3)
                )
        handlers.keep("futures", futures)
        return len(futures)

    fast, slow = stage.group(
        ["fast", "slow"], transport=transport, max_inflight_bytes="8MiB", num_worker_threads=1
    )
    assert fast.run(flood) == 7
    fast.start(
        lambda: rpc_sync("slow", len, (torch.ones(1 << 24),))
    )  # larger than the limit, so it goes alone
    slow.run(handlers.open_gate, "g")
    assert fast.result() == 1 << 24
    assert fast.run(lambda: wait_all(handlers.kept["futures"])) == [1 << 18] * 7


class Bouncer:
    def bounce(self, load):
        return rpc_sync("x", bounce_back, (load,))


def bounce_back(load):
    return rpc_sync("y", len, (load,)) + handlers.kept["helper"].rpc_sync().count(load)


class Counter:
    def count(self, load):
        return len(load)


def test_nested_calls_get_through_a_full_window(stage, transport):
    def flood():
        handlers.keep("helper", cudarpc.actor("y", Counter))
        bouncer, load = cudarpc.actor("y", Bouncer).rpc_async(), torch.ones(1 << 16)
        futures = [bouncer.bounce(load) for _ in range(40)] + [
            rpc_async("y", Bouncer().bounce, (load,)) for _ in range(40)
        ]
        return wait_all(futures)

    x, _ = stage.group(["x", "y"], transport=transport, max_inflight_bytes="1MiB", num_worker_threads=1)
    assert x.run(flood) == [2 << 16] * 80


def test_a_message_over_either_workers_limit_is_refused(stage):
    small, large = stage.group(["small", "large"], {"small": {"max_message_bytes": "1 MB"}})
    for caller, callee in ((small, "large"), (large, "small")):
        with pytest.raises(cudarpc.MessageTooLargeError, match=f"worker '{callee}'.*max_message_bytes"):
            caller.run(lambda to: rpc_async(to, echo, (torch.ones(300_000),)), callee)
        with pytest.raises(cudarpc.MessageTooLargeError, match=f"result of.*worker '{callee}'"):
            caller.run(rpc_sync, callee, bytes, (2_000_000,))
        assert caller.run(rpc_sync, callee, lambda: len(bytes(2_000_000))) == 2_000_000


def test_too_many_waiting_handlers_are_refused_and_do_not_hang(stage):
    def wait_for_future():
        return handlers.kept["future"].wait()

    def flood():
        futures = [rpc_async("y", wait_for_future) for _ in range(100)]
        with pytest.raises(cudarpc.RpcError, match="'y' has 64 handlers waiting"):
            futures[-1].wait()
        handlers.keep("futures", futures)

    x, y = stage.group(["x", "y"])
    for module in (cudarpc.agent._executor, cudarpc.agent._callee):
        y.run(setattr, module, "MAX_WAITING_THREADS", 64)
    y.run(lambda: handlers.keep("future", cudarpc.CUDAFuture()))
    x.run(flood)
    y.run(lambda: handlers.kept["future"].set_result(1))
    assert x.run(lambda: sum(wait_all(handlers.kept["futures"][:60]))) == 60


@pytest.mark.parametrize(
    "wait",
    [
        lambda: rpc_sync("y", handlers.pass_gate, ("g",), timeout=0),
        lambda: remote("y", handlers.pass_gate, ("g",)).to_here(timeout=0),
        lambda: [rpc_async("y", handlers.pass_gate, ("g", bytes(1 << 20)), timeout=0) for _ in range(100)],
    ],
    ids=["call", "reference", "credit"],
)
def test_ctrl_c_ends_any_wait(stage, wait):
    x, y = stage.group(["x", "y"], max_inflight_bytes="2MiB", num_worker_threads=1)
    x.start(wait)
    eventually(lambda: y.run(handlers.noted))
    x.signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        x.result()
    y.run(handlers.open_gate, "g")
    assert x.run(rpc_sync, "y", echo, (1,)) == 1


def test_ctrl_c_at_any_moment_of_a_call_leaves_the_lane_sound(stage, transport):
    def interrupted_calls():
        armed = []  # not an Event, whose lock the handler could find held

        def interrupt(*_):
            if armed:
                armed.clear()
                raise KeyboardInterrupt

        def call_while_armed(tensor):  # Python 3.13 can let an interrupt of a `while` escape its `try`
            while armed:
                assert torch.equal(rpc_sync("y", echo, (tensor,)), tensor)

        signal.signal(signal.SIGALRM, interrupt)
        sent = [torch.arange(size) for size in (1, 50_000, 500_000)]
        for step in range(300):
            try:
                armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, 0.00002 * (step % 100 + 1), 0.01)
                call_while_armed(sent[step % 3])
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)

    x, y = stage.group(["x", "y"], transport=transport)
    x.run(interrupted_calls)
    together([x, y], cudarpc.shutdown)


def test_ctrl_c_during_remote_leaks_no_value(stage):
    def interrupted_remote():
        lane = cudarpc._api._current().agent.roster.find("y").lane
        send = lane.send
        lane.send = lambda *message: (
            signal.raise_signal(signal.SIGINT),
            delattr(lane, "send"),
            send(*message),
        )
        with pytest.raises(KeyboardInterrupt):
            remote("y", lambda: (Tracked("v"), handlers.note("made")))

    x, y = stage.group(["x", "y"])
    x.run(interrupted_remote)
    eventually(lambda: y.run(handlers.noted) and not y.run(handlers.is_alive, "v"))


def fork_a_child(work):
    """The child runs `work` when the parent says so, and reports what it returned."""
    go, report = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.read(go[0], 1)
            os.write(report[1], repr(work()).encode())
        except Exception as error:
            os.write(report[1], repr(error).encode())
        finally:
            os._exit(0)
    handlers.keep("child", (pid, go[1], report[0]))
    return pid


def childs_report():
    pid, go, report = handlers.kept["child"]
    os.write(go, b"!")
    text = os.read(report, 1000).decode()
    os.waitpid(pid, 0)
    return text


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: rpc_sync("y", int),
        lambda: handlers.kept["rref"].to_here(),
        lambda: handlers.kept["call"].wait(),
        lambda: cudarpc.init_rpc("child", None, 0, 1),
    ],
)
def test_rpc_in_a_forked_child_is_a_clear_error_and_the_parent_goes_on(stage, transport, misuse):
    x, y = stage.group(["x", "y"], transport=transport)
    x.run(lambda: handlers.keep("rref", remote("y", int)))
    x.run(lambda: handlers.keep("call", rpc_async("y", handlers.pass_gate, ("g",))))
    x.run(fork_a_child, misuse)
    y.run(handlers.open_gate, "g")
    assert "forked from a cudarpc worker" in x.run(childs_report)
    assert [x.run(lambda: handlers.kept["rref"].to_here()), y.run(rpc_sync, "x", int)] == [0, 0]
    together([x, y], cudarpc.shutdown)


def test_a_forked_child_does_not_keep_its_dead_parent_alive(stage, transport):
    for victim in (0, 1):  # one of the two dialled
        puppets = stage.group(["x", "y"], transport=transport, dead_after=1000)
        child = puppets[victim].run(fork_a_child, int)
        try:
            puppets[victim].signal(signal.SIGKILL)
            puppets[1 - victim].run(lambda: eventually(lambda: len(names()) == 1))
        finally:
            os.kill(child, signal.SIGKILL)
        stage.close()


def test_a_received_tensor_is_private_across_a_fork(stage):
    def childs_work():
        first, second = handlers.kept["written"], handlers.kept["dropped"]
        return first.add_(1).unique().tolist(), second.unique().tolist()

    x, _ = stage.group(["x", "y"])
    for name in ("written", "dropped"):
        x.run(lambda name: handlers.keep(name, rpc_sync("y", torch.ones, (1 << 18,))), name)
    x.run(fork_a_child, childs_work)
    x.run(handlers.forget, "dropped")
    x.run(lambda: [rpc_sync("y", torch.zeros, (1 << 18,)) for _ in range(5)] and None)
    assert x.run(childs_report) == "([2.0], [1.0])"
    assert x.run(lambda: handlers.kept["written"].unique().tolist()) == [1]


def test_a_data_loader_with_workers_runs_beside_calls(stage, transport):
    def train():
        data = rpc_sync("y", torch.ones, (64, 4096))
        loader = torch.utils.data.DataLoader(
            data, batch_size=16, num_workers=2, multiprocessing_context="fork"
        )
        return [rpc_sync("y", torch.sum, (batch,)).item() for _ in range(2) for batch in loader]

    x, y = stage.group(["x", "y"], transport=transport)
    assert x.run(train) == [16 * 4096] * 8
    together([x, y], cudarpc.shutdown)
