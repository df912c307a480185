"""`cudarpc doctor`, against servers of the tests' own with each thing wrong."""

import concurrent.futures
import contextlib
import errno
import json
import socket
import threading

import grpc
import pytest
import torch
import trustme

import cudarpc
from cudarpc._proto.observability_pb2 import Challenge
from tests import handlers, internals
from tests.internals import machine_checks, self_test
from tests.observability.support import address_of, frozen, listening, tls_flags
from tests.puppets import TIMEOUT, free_port, hosting


@pytest.fixture
def doctor(command):
    """Returns the codes of the warnings and faults, having checked the exit code and the advice."""

    def run(*arguments):
        code, out, err = command("doctor", "--json", *arguments)
        run.findings = [json.loads(line) for line in out.splitlines()]
        troubles = [each for each in run.findings if each["level"] != "ok"]
        assert err == "" and code == any(each["level"] == "fault" for each in troubles)
        assert all(each["advice"] for each in troubles)
        return [each["code"] for each in troubles]

    return run


@contextlib.contextmanager
def grpc_server(get_challenge=None):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        methods = (
            {"GetChallenge": grpc.unary_unary_rpc_method_handler(get_challenge)} if get_challenge else {}
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("cudarpc.v1.ProvenStatus", methods)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def test_a_healthy_worker_passes_each_step_and_a_group_each_worker(stage, doctor):
    a, b = stage.group(["a", "b"], {"b": {"transport": "grpc"}})
    assert doctor(address_of(a)) == []
    assert [each["check"] for each in doctor.findings] == ["connection", "grpc", "cudarpc", "data port"]
    assert doctor(stage.options["init_method"]) == [] and len(doctor.findings) == 3
    b.kill()
    assert doctor(stage.options["init_method"]) == ["refused"]
    assert doctor.findings[-1]["text"].startswith("b: ")


def test_a_name_that_does_not_resolve(doctor, command, monkeypatch):
    def getaddrinfo(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    assert doctor("node.invalid:1") == doctor("tcp://node.invalid:1") == ["unresolved"]
    assert "'node.invalid' does not resolve" in command("status", "node.invalid:1").err


def test_a_port_that_refuses_or_drops_or_has_no_route(doctor, command, monkeypatch):
    def create_connection(*_):
        raise OSError(errno.EHOSTUNREACH, "No route to host")

    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound.getsockname()[1]}"
        assert doctor(address) == doctor(f"tcp://{address}") == ["refused"]
        assert "refuses connections" in command("status", address).err
        bound.listen(0)
        with socket.create_connection(bound.getsockname()):  # the queue is now full, so SYNs are dropped
            assert doctor(address, "--timeout", 0.1) == ["timed-out"]
        monkeypatch.setattr(socket, "create_connection", create_connection)
        assert doctor(address) == ["unreachable"]


@pytest.mark.parametrize("reply", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n", b"SSH-2.0-\x1b[2J\r\n"])
def test_a_server_that_is_not_grpc(doctor, reply):
    with listening(lambda connection: (connection.recv(4096), connection.sendall(reply))) as address:
        assert doctor(address) == ["not-grpc"]
    assert ("web server" in doctor.findings[-1]["text"]) == reply.startswith(b"HTTP")


def test_the_wrong_port_of_the_right_job_and_a_frozen_worker(stage, doctor):
    a = stage.joined("a", 0, 1)
    address, data_port = address_of(a), a.run(lambda: internals.agent().direct.data_port)
    assert doctor(data_port, "--timeout", 1) == ["not-grpc"]
    assert doctor(stage.port, "--timeout", 0.2) in (["silent"], ["not-grpc"])
    assert stage.options["init_method"] in doctor.findings[-1]["advice"]
    with frozen(a):
        assert doctor(address, "--timeout", 0.1) == ["silent"]
    assert doctor(stage.options["init_method"]) == []


def test_a_store_that_nobody_has_joined(doctor):
    store = torch.distributed.TCPStore("127.0.0.1", port := free_port(), None, True, wait_for_workers=False)
    assert doctor(f"tcp://127.0.0.1:{port}") == ["no-workers"] and store.num_keys() == 0


@pytest.mark.parametrize(
    ("get_challenge", "code"),
    [
        (None, "not-cudarpc"),
        (lambda *_: b"\xff", "not-cudarpc"),
        (lambda *_: Challenge(version=99).SerializeToString(), "other-version"),
        (lambda _, context: context.abort(grpc.StatusCode.INTERNAL, "\x1b[2J"), "failed"),
    ],
)
def test_a_grpc_server_that_is_not_ours(doctor, command, get_challenge, code):
    with grpc_server(get_challenge) as address:
        assert doctor(address) == [code]
        assert "\x1b" not in command("doctor", address).out + command("status", address).err


def test_a_server_that_is_too_busy_to_answer(doctor):
    gate = threading.Event()
    with grpc_server(lambda *_: gate.wait(TIMEOUT) and b"") as address:
        codes = doctor(address, "--timeout", 0.5)
        gate.set()
    assert codes == ["busy"]


def test_each_way_in_which_tls_can_disagree(stage, doctor, tmp_path):
    def worker(**options):
        return address_of(stage.joined("a", -1, None, exposed_only=True, **options))

    ours, theirs = trustme.CA(), trustme.CA()
    good = handlers.tls_options(tmp_path / "good", ours)
    secure = worker(tls=good)
    assert doctor(secure, *tls_flags(good)) == []
    assert doctor(secure) == ["tls-only-there"]
    assert doctor(worker(), *tls_flags(good)) == ["tls-only-here"]
    assert doctor(secure, *tls_flags(handlers.tls_options(tmp_path / "u", ours, theirs))) == ["untrusted"]
    assert doctor(secure, *tls_flags(handlers.tls_options(tmp_path / "r", theirs, ours))) == ["rejected"]
    misnamed = worker(tls=handlers.tls_options(tmp_path / "m", ours, host="elsewhere.invalid"))
    assert doctor(misnamed, *tls_flags(good)) == ["wrong-host"]


def test_each_way_in_which_the_token_can_be_wrong(stage, doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "over there"))
    monkeypatch.delenv("CUDARPC_TOKEN")
    address = address_of(stage.joined("a", 0, 1, token=None))
    assert doctor(address) == []
    (token := tmp_path / "over there/cudarpc/token").chmod(0o644)
    assert doctor(address) == ["bad-token-file"] and f"chmod 600 '{token}'" in doctor.findings[-1]["advice"]
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "here"))
    assert doctor(address) == ["no-token"] and not (tmp_path / "here").exists()
    monkeypatch.setenv("CUDARPC_TOKEN", "another")
    assert doctor(address) == ["wrong-token"]


def test_a_blocked_data_port_is_a_warning(stage, doctor, command):
    def close_the_data_port():
        agent = internals.agent()
        agent._loop.run(agent.direct.stop()).result()

    a = stage.joined("a", 0, 1)
    a.run(close_the_data_port)
    assert doctor(address_of(a)) == ["data-port-blocked"]
    code, out, _ = command("doctor", address_of(a), "--strict")
    assert code == 1 and "WARNING  data port" in out and out.endswith("No faults and 1 warning.\n")


def test_a_port_that_another_job_has_taken_over(stage, doctor, tmp_path):
    store, port = f"file://{tmp_path}/store", free_port()
    stage.joined("a", 0, 1, init_method=store, port=port).kill()
    stage.joined("a", 0, 1, port=port)
    assert doctor(store) == ["replaced"]


@pytest.fixture
def quick_group(monkeypatch):
    """Gives the self-test puppets for children. tests/sim runs it with real ones."""

    def use(**transports):
        own = {lane: {"transport": transports.get(lane, lane)} for lane in ("tcp", "grpc")}
        own["shm"] = {"transport": transports.get("shm", "auto")}
        monkeypatch.setattr(self_test, "local_cluster", lambda names, **_: hosting(names, own))

    monkeypatch.setattr(machine_checks, "_NVIDIA_DRIVER", "")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    return use


def test_the_self_test_passes_and_notices_a_missing_lane_and_wrong_tensors(doctor, quick_group, monkeypatch):
    quick_group()
    assert doctor() == []
    assert [each["check"] for each in doctor.findings][-4:] == ["shm lane", "tcp lane", "grpc lane", "remat"]
    quick_group(shm="tcp")
    true = cudarpc.rpc_sync
    monkeypatch.setattr(
        internals.module("_rpc.api"), "rpc_sync", lambda to, *rest: true(to, *rest) + (to == "grpc")
    )
    assert doctor() == ["no-lane", "lane-broken"]


def test_faults_of_this_machine_are_named(doctor, quick_group, monkeypatch, tmp_path):
    def no_processes(*_, **__):
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    versions = {"cudarpc": "1", "torch": "2.9.1+cpu", "numpy": "2.0.0rc1"}
    monkeypatch.setattr(machine_checks, "version_of", versions.get)
    monkeypatch.setattr(
        "importlib.metadata.requires", lambda _: ["torch>=2.11", "numpy>=1.26", "x>=1; extra"]
    )
    monkeypatch.setattr(machine_checks.api_implementation, "Type", lambda: "python")
    monkeypatch.setattr(machine_checks, "_NVIDIA_DRIVER", __file__)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nothing0")
    monkeypatch.setattr("resource.getrlimit", lambda _: (256, 256))
    monkeypatch.setattr(self_test, "local_cluster", no_processes)
    assert doctor("--token-file", tmp_path / "missing") == (
        ["too-old", "slow-protobuf", "gpu-unused", "no-token", "bad-interface", "few-files", "no-group"]
    )
