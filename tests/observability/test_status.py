"""`cudarpc status`, and the service behind it."""

import json
import os
import re
import signal
import sys
import urllib.request

import grpc
import pytest
import torch
import trustme

import cudarpc
from cudarpc import remat
from cudarpc._proto.observability_pb2 import Challenge, GroupStatus, ProvenRequest, StatusRequest
from tests import handlers, internals, puppets
from tests.internals import GroupKey, main
from tests.observability.support import address_of, frozen, relayed, tls_flags
from tests.puppets import TOKEN, eventually

AWKWARD = 'a"b\n[bold red]c[/] :smile: \x1b[2J'


def rows_of(table):
    titles, *lines = (re.split(r"  +", line) for line in table.splitlines())
    return {cells[0]: dict(zip(titles, cells, strict=False)) for cells in lines if len(cells) > 1}


def states_of(line):
    return {worker["name"]: worker["state"] for worker in json.loads(line).get("workers", [])}


def test_the_table_and_the_json_show_a_busy_group(stage, command):
    def work():
        puppets.state["kept"] = cudarpc.remote("ps", lambda: remat.to(torch.ones(1024), "cpu+remat"))
        cudarpc.rpc_sync("ps", len, (bytes(1 << 20),))
        for _ in range(3):
            cudarpc.rpc_async("ps", handlers.pass_gate, ("held",))

    own = {"ps": {"remat_budget": "1MiB", "num_worker_threads": 1}, "far": {"transport": "tcp"}}
    trainer, ps, far = stage.group(["trainer", "ps", "far"], own)
    trainer.run(work)
    eventually(lambda: ps.run(handlers.noted) and ps.run(cudarpc.stats).calls_received == 5)
    code, out, err = command("status", address_of(far))
    assert (code, err) == (0, "")
    rows = rows_of(out)
    assert list(rows) == ["trainer", "ps", "far"]
    assert [row["LANES"] for row in rows.values()] == ["shm,tcp", "shm,tcp", "tcp"]
    assert [rows["trainer"][title] for title in ("IN FLIGHT", "MADE", "HOLDS", "REMAT")] == [
        "3",
        "5",
        "1",
        "-",
    ]
    assert [rows["ps"][title] for title in ("QUEUED", "RUNNING", "SERVED", "OWNS")] == ["2", "1", "5", "1"]
    assert re.fullmatch(r"1\.00\d MiB", rows["ps"]["RECEIVED"]) and rows["ps"]["REMAT"] == "cpu 4 KiB / 1 MiB"
    status = json.loads(command("status", address_of(far), "--json").out)
    assert (status["asked"], status["world_size"]) == ("far", 3)
    assert status["workers"][1]["address"] == rows["ps"]["ADDRESS"] == address_of(ps)
    assert status["workers"][1]["stats"]["remat"]["cpu"]["resident_bytes"] == 4096


def test_a_silent_or_lost_worker_is_a_row_that_says_so_in_plain_text(stage, command):
    a, b, c = stage.group(["a", "b:smile:", "c"])
    c.run(lambda: internals.worker().stop(AWKWARD))
    eventually(lambda: len(a.run(cudarpc.workers)) == 2)
    with frozen(b):
        code, out, _ = command("status", address_of(a), "--timeout", 1)
    assert code == 3
    assert {name: row["STATE"] for name, row in rows_of(out).items()} == {
        "a": "up",
        "b:smile:": "silent",
        "c": "lost",
    }
    assert out.splitlines()[-2:] == [
        "b:smile: is silent: it did not answer within 1 s",
        'c is lost: a"b [bold red]c[/] :smile: \\x1b[2J',
    ]
    out = command("status", address_of(a), "--json").out
    assert "\x1b" not in out and [each["detail"] for each in json.loads(out)["workers"]] == ["", "", AWKWARD]


def test_a_worker_that_left_a_group_of_no_fixed_size_is_not_missed(stage, command):
    a, b = stage.joined("a", 0, None), stage.joined("b", 1, None)
    b.run(cudarpc.shutdown)
    eventually(lambda: len(a.run(cudarpc.workers)) == 1)
    code, out, _ = command("status", address_of(a), "--json")
    assert (code, states_of(out)) == (0, {"a": "up"})


def test_the_group_is_found_from_addresses_as_people_know_them(stage, command, monkeypatch):
    a, _ = stage.group(["a", "b"])
    port = address_of(a).rpartition(":")[2]
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(stage.port))
    store = f"tcp://127.0.0.1:{stage.port}"
    for address in (
        [],
        ["env://"],
        [f"{store}/?rank=0"],
        [port],
        [f" :{port} "],
        [f"tcp://127.0.0.1:{port}"],
    ):
        assert states_of(command("status", "--json", *address).out) == {"a": "up", "b": "up"}, address
    assert a.log() == []
    monkeypatch.setenv("CUDARPC_TOKEN", "another")
    code, _, err = command("status")
    assert code == 1 and "have another token" in err


def test_a_file_is_only_read_and_its_dead_are_passed_over(stage, command, tmp_path):
    store, other = tmp_path / "store", tmp_path / "notes.txt"
    a, b = stage.group(["a", "b"], init_method=f"file://{store}")
    a.kill()
    eventually(lambda: len(b.run(cudarpc.workers)) == 1)
    other.write_text("precious")
    with frozen(b):  # so that only the command could write to the store
        before = store.read_bytes()
        assert command("status", f"file://{store}", "--timeout", 0.1).code == 1
        assert store.read_bytes() == before
    assert states_of(command("status", f"file://{store}", "--json").out) == {"a": "lost", "b": "up"}
    for path in (other, tmp_path / "missing", tmp_path):
        assert "No worker has joined" in command("status", f"file://{path}").err
    assert other.read_text() == "precious" and not (tmp_path / "missing").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "MASTER_ADDR"),
        *(
            ([text], "not an address")
            for text in ("node1", "a:0", "a:65536", "::1:80", "http://a:1", "\x1b:1")
        ),
        (["tcp://node1"], "not an address"),
        (["file://store"], "whole path"),
        (["node1", "--interval", "300"], "not an address"),
        ([":1", "--timeout", "nan"], "--timeout"),
        ([":1", "--interval", "0"], "--interval"),
        ([":1", "--tls-ca", "x"], "all of"),
    ],
)
def test_a_wrong_command_line_is_one_line_and_code_2(command, arguments, cause):
    code, out, err = command("status", *arguments)
    assert (code, out) == (2, "") and cause in err and err.strip().isprintable()


def test_the_token_is_never_sent_and_a_changed_answer_is_noticed(stage, command):
    address, seen = address_of(stage.joined("honest", 0, 1)), []
    with relayed(address, lambda data: seen.append(data) or data) as relay:
        assert command("status", relay).code == 0
    wire = b"".join(seen)
    assert b"honest" in wire and TOKEN.encode() not in wire and GroupKey(TOKEN)._secret not in wire
    with relayed(address, lambda data: data.replace(b"honest", b"forged")) as relay:
        code, out, err = command("status", relay)
    assert (code, out) == (1, "") and "not signed" in err


def test_it_works_over_tls_and_with_a_token_file(stage, command, tmp_path, monkeypatch):
    tls = handlers.tls_options(tmp_path, trustme.CA())
    a, _ = stage.group(["a", "b"], tls=tls)
    monkeypatch.setenv("CUDARPC_TOKEN", "the file comes first")
    (token := tmp_path / "token").write_text(TOKEN + "\n")
    token.chmod(0o600)
    out = command("status", address_of(a), "--json", "--token-file", token, *tls_flags(tls)).out
    assert states_of(out) == {"a": "up", "b": "up"}


def test_the_services_let_in_only_the_token_or_a_fresh_proof(stage):
    def call(method, request, token=None):
        metadata = [("authorization", f"Bearer {token}")] if token else []
        try:
            return channel.unary_unary(f"/cudarpc.v1.{method}")(
                request.SerializeToString(), metadata=metadata
            )
        except grpc.RpcError as error:
            return error.code().name

    def proven(token, body=b""):
        challenge = Challenge.FromString(call("ProvenStatus/GetChallenge", StatusRequest())).nonce
        proof = GroupKey(token).prove(b"status request", challenge, b"n", body)
        return ProvenRequest(request=body, challenge=challenge, nonce=b"n", proof=proof)

    address = address_of(stage.joined("server", -1, None, exposed_only=True))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert GroupStatus.FromString(call("Status/GetStatus", StatusRequest(), TOKEN)).asked == "server"
        assert call("Status/GetStatus", StatusRequest()) == "UNAUTHENTICATED"
        assert call("Status/GetStatus", StatusRequest(timeout=float("nan")), TOKEN) == "INVALID_ARGUMENT"
        assert call("ProvenStatus/GetStatus", proven("another")) == "UNAUTHENTICATED"
        assert call("ProvenStatus/GetStatus", proven(TOKEN, b"\xff")) == "INVALID_ARGUMENT"
        assert b"server" in call("ProvenStatus/GetStatus", request := proven(TOKEN))
        assert call("ProvenStatus/GetStatus", request) == "FAILED_PRECONDITION"


def run_into(output, arguments):
    os.environ["CUDARPC_TOKEN"] = TOKEN
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(output, "a", buffering=1) as sys.stdout:
        sys.stderr = sys.stdout
        return main(arguments)


def test_watching_outlasts_the_worker_that_was_asked_and_then_the_group(stage, tmp_path):
    def last_line():
        return [*output.read_text().split("\n")[-2:-1], "{}"][0]

    (output := tmp_path / "output").touch()
    a, b = stage.group(["a", "b"])
    watcher = stage.puppet()
    watcher.start(run_into, output, ["status", address_of(a), "--watch", "--json", "--interval", "0.02"])
    eventually(lambda: states_of(last_line()) == {"a": "up", "b": "up"})
    a.kill()
    eventually(lambda: states_of(last_line()) == {"a": "lost", "b": "up"})
    b.kill()
    eventually(lambda: "refuses connections" in json.loads(last_line()).get("error", ""))
    watcher.signal(signal.SIGINT)
    assert watcher.result() == 130


def test_a_worker_serves_metrics_on_loopback_and_a_taken_port_is_named(stage, tmp_path):
    def start(port):
        (output := tmp_path / str(port)).touch()
        worker = stage.puppet()
        group = ["--init-method", stage.options["init_method"], "--rank", "0"]
        worker.start(run_into, output, ["worker", *group, "--metrics-port", str(port)])
        return worker, output

    _, output = start(0)
    eventually(lambda: "is ready" in output.read_text())
    url, port = re.search(r"(http://127.0.0.1:(\d+)/metrics)", output.read_text()).groups()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        assert 'cudarpc_handler_slots{worker="worker0"} 16.0' in response.read().decode()
    second, output = start(port)
    assert second.result() == 1 and f"Cannot serve metrics at 127.0.0.1:{port}" in output.read_text()
