"""`cudarpc.stats`, the metrics made from it, and the log."""

import dataclasses
import json
import logging
import sys
import threading

import prometheus_client
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import cudarpc
from cudarpc import remat
from tests import handlers, puppets
from tests.handlers import echo
from tests.observability.support import frozen
from tests.puppets import TOKEN, eventually, hosting, together


def test_calls_bytes_and_lanes_are_counted_on_both_sides_and_asking_is_not(transport):
    with hosting(["a", "b"], transport=transport) as (a, _):
        cudarpc.rpc_sync("a", torch.sum, (torch.ones(100_000),))
        with pytest.raises(KeyError):
            cudarpc.rpc_sync("a", handlers.fail, (KeyError(),))
        theirs, ours = cudarpc.stats("a"), cudarpc.stats()
        assert cudarpc.stats(1).peers == cudarpc.stats(cudarpc.get_worker_info("a")).peers == theirs.peers
        assert cudarpc.stats("main").peers == ours.peers
    assert (theirs.name, theirs.rank, theirs.pid) == ("a", 1, a.pid)
    assert theirs.address.startswith("127.0.0.1:") and theirs.uptime > 0
    lane = "shm" if transport == "auto" else transport
    assert {name: peer.lane for name, peer in ours.peers.items()} == {"main": "self", "a": lane, "b": lane}
    assert (ours.calls_made, ours.calls_failed, ours.calls_received) == (2, 1, 0)
    assert (theirs.calls_made, theirs.calls_received, theirs.peers["main"].calls_received) == (0, 2, 2)
    assert 400_000 < ours.peers["a"].bytes_sent == theirs.bytes_received < 402_000
    assert 0 < ours.bytes_received == theirs.bytes_sent and ours.peers["b"].bytes_sent == 0
    assert json.loads(json.dumps(dataclasses.asdict(theirs)))["peers"]["main"]["calls_received"] == 2


def test_it_answers_when_every_slot_is_taken_and_all_credit_is_spent(stage):
    def flood():
        for _ in range(20):
            cudarpc.rpc_async("a", len, (bytes(5000),))

    def hold():
        for _ in range(3):
            cudarpc.rpc_async("a", handlers.pass_gate, ("held",))

    main, a = stage.group(["main", "a"], num_worker_threads=2, max_inflight_bytes="16KiB")
    main.run(hold)
    eventually(lambda: len(a.run(handlers.noted)) == 2)
    stats = main.run(cudarpc.stats, "a")
    assert (stats.handler_slots, stats.handlers_running, stats.handlers_queued) == (2, 2, 1)
    assert a.run(cudarpc.stats, "main").peers["a"].calls_in_flight == 3
    main.run(lambda: threading.Thread(target=flood).start())
    eventually(lambda: main.run(cudarpc.stats, "a").handlers_queued >= 3)
    assert main.run(cudarpc.stats).calls_made < 23
    a.run(handlers.open_gate, "held")
    eventually(lambda: main.run(cudarpc.stats, "a").calls_received == 23)
    eventually(lambda: (stats := a.run(cudarpc.stats)).handlers_queued == stats.handlers_running == 0)


def test_references_are_counted_until_they_are_dropped():
    def counts():
        return [
            (stats.references_owned, stats.references_held) for stats in map(cudarpc.stats, ("main", "a"))
        ]

    with hosting(["a"]):
        references = [cudarpc.remote("a", list) for _ in range(3)] + [cudarpc.RRef(1)]
        eventually(lambda: counts() == [(1, 4), (3, 0)])
        references.clear()
        eventually(lambda: counts() == [(0, 0), (0, 0)])


def test_remat_memory_is_read_while_an_operator_holds_the_device(stage):
    def occupy():
        puppets.state["x"] = remat.to(torch.ones(1000), "cpu+remat")
        puppets.state["y"] = puppets.state["x"].sin()
        remat.evict(puppets.state["y"])
        puppets.state["x"]._cell.engine.acquire()

    main, a = stage.group(["main", "a"], own_options={"a": {"remat_budget": "1MiB"}})
    a.run(occupy)
    assert dataclasses.astuple(main.run(cudarpc.stats, "a").remat["cpu"]) == (
        "cpu",
        1 << 20,
        4000,
        8000,
        0,
        1,
        0,
    )
    assert main.run(cudarpc.stats).remat == {}
    main.run(remat.set_budget, None)
    assert a.run(cudarpc.stats, "main").remat["cpu"].budget is None


def test_totals_survive_the_loss_and_the_restart_of_a_peer(stage):
    main, a = stage.group(["main", "a"])
    main.run(cudarpc.rpc_sync, "a", echo, (bytes(1000),))
    before = main.run(cudarpc.stats).peers["a"]
    a.kill()
    with pytest.raises(cudarpc.WorkerLostError, match="'a'"):
        main.run(cudarpc.stats, "a")
    assert main.run(cudarpc.stats).peers["a"] == dataclasses.replace(before, alive=False)
    stage.joined("a", 1, 2)
    eventually(lambda: main.run(cudarpc.stats).peers["a"] == before)
    main.run(cudarpc.rpc_sync, "a", echo, (bytes(1000),))
    after = main.run(cudarpc.stats)
    assert (after.calls_made, after.bytes_sent) == (2, 2 * before.bytes_sent)


def test_errors_name_their_cause(stage):
    with pytest.raises(cudarpc.RpcError, match="init_rpc"):
        cudarpc.stats()
    main, a = stage.group(["main", "a"])
    with pytest.raises(cudarpc.UnknownWorkerError, match="'nobody'"):
        main.run(cudarpc.stats, "nobody")
    with frozen(a), pytest.raises(cudarpc.RpcTimeoutError, match=r"'a' did not give its stats within 0.05 s"):
        main.run(cudarpc.stats, "a", timeout=0.05)
    assert main.run(cudarpc.stats, "a").name == "a"


def scrape():
    if "registry" not in puppets.state:
        puppets.state["registry"] = prometheus_client.CollectorRegistry(auto_describe=True)
        puppets.state["registry"].register(cudarpc.MetricsCollector())
    families = text_string_to_metric_families(
        prometheus_client.generate_latest(puppets.state["registry"]).decode()
    )
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): (family.type, sample.value)
        for family in families
        for sample in family.samples
    }


def test_metrics_follow_the_worker_from_before_it_starts(stage):
    main = stage.puppet()
    assert main.run(scrape) == {}
    main.run(remat.set_budget, "1MiB")
    assert main.run(scrape)["cudarpc_remat_budget_bytes", "cpu", ""] == ("gauge", 1 << 20)
    stage.joining("a:1", 1, 2)
    stage.joined("main", 0, 2, main)
    main.run(cudarpc.rpc_sync, "a:1", echo, (bytes(1000),))
    metrics, stats = main.run(scrape), main.run(cudarpc.stats)
    assert metrics["cudarpc_calls_made_total", "a:1", "main"] == ("counter", 1)
    assert metrics["cudarpc_sent_bytes_total", "a:1", "main"] == ("counter", stats.bytes_sent)
    assert metrics["cudarpc_peer_up", "a:1", "main"] == ("gauge", 1)
    assert metrics["cudarpc_handler_slots", "main"] == ("gauge", 16)


def test_metrics_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ImportError, match=r"\[prometheus\]"):
        cudarpc.MetricsCollector()


def test_the_log_is_silent_by_default_and_tells_the_story_when_asked(stage):
    quiet, chatty = stage.puppet(), stage.puppet()
    chatty.run(lambda: logging.getLogger("cudarpc").setLevel(logging.DEBUG))
    stage.joining("quiet", 0, 2, quiet)
    stage.joined("chatty", 1, 2, chatty)
    quiet.result()
    address = quiet.run(cudarpc.stats, "chatty").address
    quiet.run(cudarpc.rpc_sync, "chatty", echo, (1,))
    together([quiet, chatty], cudarpc.shutdown)
    assert quiet.log() == []
    options, *story = chatty.log()
    assert options.startswith("DEBUG") and "dead_after=10" in options and TOKEN not in options
    story = [line for line in story if "already connecting" not in line]  # if both dialled at once
    assert story[:2] == [
        "INFO: 'chatty' is connected to 'quiet' by the shm lane",
        f"INFO: Worker 'chatty', of rank 1, listens at {address}",
    ]
    assert "INFO: Worker 'chatty' is stopping, because it has shut down" in story
