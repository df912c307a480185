"""Traces of calls, with real processes."""

import asyncio
import signal
import threading
import time

import pytest
import torch

import cudarpc
from tests import handlers, internals, puppets
from tests.handlers import echo
from tests.observability.traces import Trace
from tests.puppets import eventually, hosting, join

CALLER_PHASES = ["serialize", "wait for credit", "transfer request", "queue", "deserialize"]
CALLEE_PHASES = ["queue", "deserialize", "handler", "serialize", "transfer answer"]
AWKWARD = "a\"b'\\c\nd [bold red]e[/] \x1b[2Jf \x00 \udc80 é"


def relay(to):
    return cudarpc.rpc_sync(to, echo, (1,))


async def pause():
    await asyncio.sleep(0)


def hooked():
    agent = internals.agent()
    return [
        hook is not None
        for hook in (
            agent.caller.probe,
            agent.callee.probe,
            internals.module("_tensors.remat_hooks").TraceHook.watcher,
        )
    ]


def enter_trace(path):
    puppets.state["trace"] = cudarpc.trace(path)
    puppets.state["trace"].__enter__()


def leave_trace():
    puppets.state.pop("trace").__exit__(None, None, None)


def test_a_call_shows_on_both_workers_with_arrows_between(path, transport):
    with hosting(["a", "b"], transport=transport):
        with cudarpc.trace(path):
            cudarpc.rpc_sync("a", torch.neg, (torch.ones(100_000),))
            cudarpc.rpc_sync("a", relay, ("b",))
            cudarpc.stats("b")
        assert [cudarpc.rpc_sync(name, hooked) for name in ("main", "a", "b")] == [[False] * 3] * 3
    trace = Trace(path)
    assert {name: [span.name for span in trace.spans(name)] for name in trace.workers} == {
        "main": ["call neg", "call relay"],
        "a": ["serve neg", "serve relay", "call echo"],
        "b": ["serve echo"],
    }
    call, serve = trace.span("main", "call neg"), trace.span("a", "serve neg")
    assert (call.phases, serve.phases) == (CALLER_PHASES, CALLEE_PHASES)
    assert (call.args["callee"], serve.args["caller"]) == ("a", "main")
    assert 400_000 < call.args["request bytes"] < 401_000 and 400_000 < call.args["answer bytes"] < 401_000
    assert call.begin < serve.begin < serve.phase("handler").end < call.end
    assert (call.phase("transfer request"), serve.phase("queue")) in trace.arrows
    assert (serve.phase("transfer answer"), call.phase("queue")) in trace.arrows
    assert sorted(tail.worker + ">" + head.worker for tail, head in trace.arrows) == (
        ["a>b", "a>main", "a>main", "b>a", "main>a", "main>a"]
    )


def test_overlapping_calls_of_every_kind_nest_properly(path):
    def burst():
        cudarpc.futures.wait_all([cudarpc.rpc_async(to, echo, (1,)) for to in ["a", "main"] * 50])

    with hosting(["a"]), cudarpc.trace(path):
        threads = [threading.Thread(target=burst) for _ in range(3)]
        for thread in threads:
            thread.start()
        cudarpc.rpc_sync("a", pause)
        actor = cudarpc.actor("a", list)
        actor.rpc_sync().append(1)
        assert actor.to_here() == [1]
        for thread in threads:
            thread.join()
    trace = Trace(path)
    assert len(trace.spans("main", "call echo")) == 300
    assert len(trace.spans("a", "serve echo")) == len(trace.spans("main", "serve echo")) == 150
    served = {span.name for span in trace.spans("a")}
    assert served == {"serve echo", "serve pause", "serve list", "serve append", "serve to_here"}
    assert len(trace.arrows) == 2 * 304


def test_time_in_the_queue_is_told_from_time_in_the_handler(path):
    with hosting(["a"], num_worker_threads=1), cudarpc.trace(path):
        first = cudarpc.rpc_async("main", handlers.pass_gate, ("held",))
        eventually(lambda: "at held" in handlers.events)
        second = cudarpc.rpc_async("main", echo, (1,))
        handlers.open_gate("held")
        cudarpc.futures.wait_all([first, second])
    trace = Trace(path)
    running = trace.span("main", "serve pass_gate").phase("handler")
    queued = trace.span("main", "serve echo").phase("queue")
    assert running.begin < queued.begin < running.end < queued.end


def test_calls_that_fail_or_cross_the_ends_of_the_trace_say_so(path):
    def early():
        handlers.pass_gate("early")

    def late():
        handlers.pass_gate("late")

    with hosting(["a"]):
        before = cudarpc.rpc_async("a", early)
        handlers.await_event("a", "at early")
        with cudarpc.trace(path):
            cudarpc.rpc_sync("a", handlers.open_gate, ("early",))
            before.wait()
            with pytest.raises(KeyError):
                cudarpc.rpc_sync("a", handlers.fail, (KeyError("why"),))
            with pytest.raises(cudarpc.SerializationError):
                cudarpc.rpc_sync("a", id, (threading.Lock(),))
            after = cudarpc.rpc_async("a", late)
            handlers.await_event("a", "at late")
            with pytest.raises(cudarpc.RpcTimeoutError):
                cudarpc.rpc_sync("a", handlers.pass_gate, ("late",), timeout=0.01)
        cudarpc.rpc_sync("a", handlers.open_gate, ("late",))
        after.wait()
    trace = Trace(path)
    assert trace.span("a", "serve fail").args["error"] == "KeyError: why"
    assert trace.span("main", "call fail").args["error"] == "KeyError: why"
    assert trace.span("main", "call id").args["not sent"]
    assert trace.span("main", "call pass_gate").args["error"].startswith("RpcTimeoutError")
    assert trace.span("main", "call late").args["unfinished"]
    unfinished = trace.span("a", "serve late")
    assert (
        unfinished.args["unfinished"]
        and unfinished.phase("handler").end > trace.span("main", "call pass_gate").end
    )
    assert any(
        span.args["began before the trace"] and "handler" in span.phases
        for span in trace.spans("a", "serve a f")
    )


def test_names_stay_text(path):
    class Unspeakable(Exception):
        def __str__(self):
            return "a probe must not run this"

    def odd(long):
        raise Unspeakable("x" * 100_000 if long else AWKWARD)

    odd.__name__ = AWKWARD.replace("\0", "")
    with hosting(["a"]), cudarpc.trace(path):
        for long in (False, True):
            with pytest.raises(Unspeakable):
                cudarpc.rpc_sync("a", odd, (long,))
    short, long = Trace(path).spans("main")
    spelled = AWKWARD.replace("\udc80", "\\udc80")
    assert (short.name, short.args["error"]) == (
        "call " + spelled.replace("\0", ""),
        f"Unspeakable: {spelled}",
    )
    assert len(long.args["error"]) == 200


@pytest.mark.parametrize("skew", [3600 * 10**9, -(10**15)])
def test_a_worker_with_another_clock_is_put_on_ours(stage, path, skew):
    def skew_the_clock():
        true = time.monotonic_ns
        time.monotonic_ns = lambda: true() + skew

    def traced():
        with cudarpc.trace(path):
            began = time.monotonic()
            for _ in range(20):
                cudarpc.rpc_sync("a", echo, (1,))
            return time.monotonic() - began

    main, a = stage.group(["main", "a"])
    a.run(skew_the_clock)
    took = main.run(traced)
    trace = Trace(path)
    calls, handled = trace.spans("main"), [span.phase("handler") for span in trace.spans("a")]
    assert len(calls) == len(handled) == 20
    # The error is under half of the quickest round trip, and so under the slowest call.
    slack = max(call.end - call.begin for call in calls)
    assert slack < took * 1e6
    assert all(
        call.begin - slack < each.begin < call.end + slack for call, each in zip(calls, handled, strict=True)
    )


def test_a_worker_that_dies_leaves_its_events_and_one_that_joins_is_traced(stage, path):
    def fetched():
        (tracer,) = internals.module("_observability.observability").tracers.values()
        return any(b"echo" in batch for remote in tracer._remotes.values() for batch in remote.source.batches)

    main, a = stage.group(["main", "a"])
    main.run(enter_trace, path)
    main.run(relay, "a")
    eventually(lambda: main.run(fetched))
    a.kill()
    eventually(lambda: len(main.run(cudarpc.workers)) == 1)
    again = stage.joined("a", 1, 2)
    eventually(lambda: all(again.run(hooked)))
    again.run(relay, "main")
    main.run(leave_trace)
    trace = Trace(path)
    assert trace.workers == ["a", "a", "main"]
    assert [span.name for span in trace.spans("a")] == ["serve echo", "call echo"]
    (gone,) = trace.instants("a")
    assert gone["name"] == "gone" and gone["args"]["because"]


def test_a_worker_that_leaves_hands_over_its_last_events(stage, path):
    main, a = stage.joined("main", 0, None), stage.joined("a", 1, None)
    main.run(enter_trace, path)
    a.run(lambda: (relay("main"), cudarpc.shutdown()))
    main.run(leave_trace)
    assert Trace(path).span("a", "call echo").phases == CALLER_PHASES


def test_a_worker_that_does_not_answer_holds_nothing_up_and_stops_later(stage, path):
    def deafen():
        receivers = internals.agent().dispatcher.receivers
        puppets.state["receive"], puppets.state["unheard"] = receivers["observability_note"], []
        receivers["observability_note"] = lambda *note: puppets.state["unheard"].append(note)

    def catch_up():
        eventually(lambda: len(puppets.state["unheard"]) == 2)
        for note in puppets.state["unheard"]:
            puppets.state["receive"](*note)
        return hooked()

    def hurry():
        internals.agent().options.dead_after = 0.1

    main, a = stage.group(["main", "a"])
    main.run(enter_trace, path)
    a.run(deafen)
    main.run(hurry)
    main.run(leave_trace)
    assert [event["name"] for event in Trace(path).instants("a")] == ["no answer from here on"]
    assert ["lacks the last events of 'a'" in line for line in main.log()] == [True]
    assert not any(a.run(catch_up))


def test_the_others_stop_recording_when_the_tracer_dies(stage, path):
    main, a = stage.group(["main", "a"])
    main.run(enter_trace, path)
    assert all(a.run(hooked))
    main.signal(signal.SIGKILL)
    eventually(lambda: not any(a.run(hooked)))
    assert list(path.parent.iterdir()) == []


def test_traces_may_overlap_on_one_worker_and_on_several(stage, tmp_path):
    def traced():
        with cudarpc.trace(tmp_path / "outer"):
            cudarpc.rpc_sync("a", abs, (1,))
            with cudarpc.trace(tmp_path / "inner"):
                cudarpc.rpc_sync("a", str, (1,))
            cudarpc.rpc_sync("a", int, (1,))

    main, a = stage.group(["main", "a"])
    a.run(enter_trace, tmp_path / "theirs")
    main.run(traced)
    main.run(relay, "a")
    a.run(leave_trace)
    for file, names in {"inner": "str", "outer": "abs str int", "theirs": "abs str int echo"}.items():
        trace = Trace(tmp_path / file)
        assert [span.name for span in trace.spans("main")] == [f"call {name}" for name in names.split()]
        assert [span.name for span in trace.spans("a") if "began before the trace" not in span.args] == [
            f"serve {name}" for name in names.split()
        ]
    assert not any(a.run(hooked) + main.run(hooked))


@pytest.mark.parametrize("rank", [0, 1])
def test_rpc_may_start_and_stop_inside_the_trace(stage, path, rank):
    def traced(options):
        with cudarpc.trace(path):
            join("main", rank, 2, options)
            relay("a")
            cudarpc.shutdown()

    main = stage.puppet()
    main.start(traced, stage.options)
    stage.joined("a", 1 - rank, 2).run(cudarpc.shutdown)
    main.result()
    assert Trace(path).span("a", "serve echo").phases == CALLEE_PHASES
    assert main.log() == []


def test_each_worker_keeps_its_first_events_and_says_how_many_it_dropped(path, caplog):
    with hosting(["a"]), cudarpc.trace(path, max_events=70):
        for _ in range(100):
            relay("a")
    trace = Trace(path)
    assert 8 <= len(trace.spans("main")) <= 11 and 10 <= len(trace.spans("a")) <= 12
    (note,) = trace.instants("main")
    assert note["name"] == "max_events reached" and note["args"]["events dropped"] >= 630
    assert len(trace.instants("a", "max_events reached")) == 1
    assert ["max_events" in message for message in caplog.messages] == [True, True]


def test_many_events_pass_the_smallest_max_message_bytes(path):
    with hosting(["a"], max_message_bytes="4KiB"), cudarpc.trace(path):
        cudarpc.futures.wait_all([cudarpc.rpc_async("a", echo, (1,)) for _ in range(800)])
    assert len(Trace(path).spans("a", "serve echo")) == 800
