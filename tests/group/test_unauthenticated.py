"""Tokens, certificates, and what a connection without them can do, on workers that the tests start."""

import hashlib
import logging
import os
import pickle
import queue
import random
import socket
import stat
import struct
import sysconfig
from pathlib import Path

import grpc
import pytest
import trustme

import cudarpc
from cudarpc import rpc_sync
from cudarpc._proto.worker_pb2 import (
    PROTOCOL_VERSION_CURRENT,
    Credentials,
    Envelope,
    Hello,
    Introduction,
    Member,
    Packet,
    Refusal,
)
from tests import handlers, internals
from tests.internals import GroupKey
from tests.puppets import TOKEN, together

SESSION = "/cudarpc.v1.Worker/Session"


def addresses():
    agent = internals.agent()
    return agent.roster.me.incarnation, agent.roster.me.port, agent.direct.data_port, agent.direct.unix_socket


@pytest.fixture
def target(stage):
    """A worker with a peer. Afterwards it must have run nothing, and must still serve that peer."""
    worker, peer = stage.group(["target", "peer"])
    yield worker.run(addresses)
    assert peer.run(rpc_sync, "target", handlers.noted) == []
    assert [info.name for info in worker.run(cudarpc.workers)] == ["target", "peer"]
    assert not [line for line in worker.log() if not line.startswith(("DEBUG", "INFO"))]


def request_frame():
    """A well-formed call, which leaves a trace if it is ever unpickled."""

    class Trace:
        def __reduce__(self):
            return handlers.note, ("unpickled",)

    data = Envelope(kind=Envelope.KIND_REQUEST, call_id=1, pickle=pickle.dumps(Trace())).SerializeToString()
    return struct.pack("<I", len(data)) + data


def converse(port, packets):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        session = channel.stream_stream(SESSION, None, Packet.FromString)
        raw = (each if isinstance(each, bytes) else each.SerializeToString() for each in packets)
        return list(session(raw, timeout=30))


def hello(incarnation, version=PROTOCOL_VERSION_CURRENT):
    digest = hashlib.sha256(bytes(32) + internals.host_id().encode()).digest()
    return Packet(hello=Hello(version=version, nonce=bytes(32), addressee=incarnation, scope_digest=digest))


def test_a_call_without_a_handshake_is_refused(target):
    incarnation, port, *_ = target
    call = Packet(frames=request_frame())
    for packets in ([call], [hello(incarnation), call], [b"\xff" * 50], []):
        assert converse(port, packets)[-1].HasField("refusal")


def credentials(token, addressee, servers_nonce):
    member = Member(name="guest", rank=1, incarnation=b"12345678", world_size=2)
    member.cudarpc_version, member.python_version = cudarpc.__version__, sysconfig.get_python_version()
    introduction = Introduction(member=member).SerializeToString()
    context = internals.host_id().encode(), addressee, bytes(32), b"", servers_nonce
    proof = GroupKey(token).prove(b"dialler", *context, introduction)
    return Packet(credentials=Credentials(introduction=introduction, proof=proof))


def test_a_wrong_token_and_a_replayed_handshake_are_refused(target):
    incarnation, port, *_ = target
    nonces = []

    def answering(token):
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            outbox = queue.SimpleQueue()
            outbox.put(hello(incarnation))
            answers = channel.stream_stream(SESSION, Packet.SerializeToString, Packet.FromString)(
                iter(outbox.get, None)
            )
            nonces.append(next(answers).hello.nonce)
            outbox.put(credentials(token, incarnation, nonces[-1]))
            outbox.put(None)
            return next(answers).refusal.reason

    assert answering("wrong") == Refusal.REASON_TOKEN
    assert answering(TOKEN) == Refusal.REASON_TAKEN  # past the token, and stopped only by its rank
    replay = [hello(incarnation), credentials(TOKEN, incarnation, nonces[-1]), Packet(frames=request_frame())]
    assert converse(port, replay)[-1].refusal.reason == Refusal.REASON_TOKEN


def test_another_protocol_version_gets_a_clear_refusal(target):
    incarnation, port, *_ = target
    (answer,) = converse(port, [hello(incarnation, version=1)])
    assert answer.refusal.reason == Refusal.REASON_VERSION
    assert f"version 1 met version {PROTOCOL_VERSION_CURRENT}" in answer.refusal.detail


def test_junk_on_any_port_costs_only_that_connection(target):
    _, port, data_port, unix_socket = target
    rng = random.Random(0)
    doors = [(socket.AF_INET, ("127.0.0.1", each)) for each in (port, data_port)]
    for family, address in [*doors, (socket.AF_UNIX, "\0" + unix_socket)]:
        for junk in (
            request_frame() * 10,
            rng.randbytes(5000),
            b"\xff" * 200,
            b"GET / HTTP/1.1\r\n\r\n" * 10,
        ):
            with socket.socket(family) as sock:
                sock.settimeout(30)
                sock.connect(address)
                sock.sendall(junk)
                received = b""
                try:
                    while data := sock.recv(1000):
                        received += data
                except ConnectionResetError:
                    pass
                assert len(received) < 200


def test_silent_connections_keep_nobody_out(stage):
    first = stage.joined("first", 0, None, transport="tcp")
    _, port, data_port, _ = first.run(addresses)
    silent = [socket.create_connection(("127.0.0.1", each)) for each in (port, data_port) for _ in range(300)]
    try:
        second = stage.joined("second", 1, None, transport="tcp")
        assert second.run(lambda: internals.lane_name("first")) == "tcp"
    finally:
        for sock in silent:
            sock.close()


@pytest.mark.parametrize(
    "junk",
    [b"\xff\xff\xff\xff", b"\x03\0\0\0\xff\xff\xff", Envelope(kind=1, part_sizes=[1 << 60]), Envelope()],
    ids=["huge envelope", "garbled envelope", "huge part", "no content"],
)
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_peers_garbled_frame_costs_only_that_peer(stage, transport, junk):
    if isinstance(junk, Envelope):
        junk = struct.pack("<I", junk.ByteSize()) + junk.SerializeToString()
    target, good, bad = stage.group(["target", "good", "bad"], transport=transport)
    bad.run(lambda: internals.peer("target").lane._writer.write([junk]))
    with pytest.raises(cudarpc.WorkerLostError):
        bad.run(rpc_sync, "target", int)
    assert good.run(rpc_sync, "target", os.getpid) == target.pid


def test_workers_with_different_tokens_cannot_form_a_group(stage):
    puppets = {"rank 1": stage.joining("x", 0, 2), "rank 0": stage.joining("y", 1, 2, token="another")}
    for other, puppet in puppets.items():
        with pytest.raises(cudarpc.AuthError, match=f"'{other}': the tokens differ.*CUDARPC_TOKEN"):
            puppet.result()


def test_a_wrong_token_neither_joins_nor_spoils_an_open_group(stage):
    x = stage.joined("x", 0, None)
    with pytest.raises(cudarpc.AuthError, match="'rank 0': the tokens differ"):
        stage.joined("stranger", 1, None, token="another")
    assert stage.joined("y", 1, None).run(rpc_sync, "x", os.getpid) == x.pid


def test_with_no_token_given_a_private_file_is_made_and_shared(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    stage.group(["x", "y", "z"], token=None)
    (path,) = (tmp_path / "cudarpc").iterdir()
    assert (path.name, stat.S_IMODE(path.stat().st_mode)) == ("token", 0o600)
    assert len(path.read_text()) > 60


def write_token_file(directory, monkeypatch, content, mode=0o600):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(directory))
    (directory / "cudarpc").mkdir()
    (directory / "cudarpc" / "token").write_bytes(content)
    (directory / "cudarpc" / "token").chmod(mode)


@pytest.mark.parametrize("content", [b"s3cret\n", b"s3cret\r\n", b"\xef\xbb\xbfs3cret"])
def test_a_token_file_as_editors_save_it_equals_the_variable_and_the_option(
    stage, tmp_path, monkeypatch, content
):
    write_token_file(tmp_path, monkeypatch, content)
    puppets = [stage.joining("file", 0, 3, token=None), stage.joining("option", 1, 3, token="s3cret")]
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("CUDARPC_TOKEN", "s3cret\n")
    puppets.append(stage.joining("variable", 2, 3, token=None))
    assert [puppet.result() for puppet in puppets] == [None] * 3


@pytest.mark.parametrize(
    ("content", "mode", "text"),
    [
        (b"\n", 0o600, "is empty"),
        (b"s3cret", 0o644, "chmod 600"),
        ("s3cret".encode("utf-16"), 0o600, "Save it as UTF-8"),
    ],
)
def test_a_bad_token_file(stage, tmp_path, monkeypatch, content, mode, text):
    write_token_file(tmp_path, monkeypatch, content, mode)
    with pytest.raises(cudarpc.AuthError, match=text):
        stage.joined("x", 0, 1, token=None)


def test_the_token_shows_in_no_log_repr_or_store(stage, tmp_path):
    puppets = [stage.puppet() for _ in range(2)]
    together(puppets, lambda: logging.getLogger("cudarpc").setLevel(logging.DEBUG))
    for rank, puppet in enumerate(puppets):
        stage.joining(f"w{rank}", rank, 2, puppet, init_method=f"file://{tmp_path}/store")
    for puppet in puppets:
        puppet.result()
    shown = [
        *puppets[0].log(),
        repr(cudarpc.RpcOptions(token=TOKEN)),
        Path(tmp_path, "store").read_text("latin-1"),
    ]
    assert any("is connected to" in text for text in shown)
    assert not [text for text in shown if TOKEN in text or TOKEN.encode().hex() in text]


def test_mutual_tls(stage, tmp_path, transport):
    tls = handlers.tls_options(tmp_path, trustme.CA())
    x, y = stage.group(["x", "y"], transport=transport, tls=tls)
    assert x.run(rpc_sync, "y", os.getpid) == y.pid
    incarnation, port, data_port, _ = x.run(addresses)
    with pytest.raises(grpc.RpcError):
        converse(port, [hello(incarnation)])
    if data_port:  # in plain text, the listener would speak first
        with socket.create_connection(("127.0.0.1", data_port), timeout=30) as sock:
            sock.sendall(bytes(5))
            assert len(sock.recv(100)) < 32


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("its own is untrusted", "does not accept this worker's certificate"),
        ("it distrusts the group", "not trusted here"),
        ("it has none", "only one of the two has the option tls"),
        ("the group has none", "only one of the two has the option tls"),
        ("the group's is for another host", "not trusted here.*mismatch"),
    ],
)
def test_no_way_round_tls(stage, tmp_path, case, text):
    authority, other = trustme.CA(), trustme.CA()
    good = handlers.tls_options(tmp_path / "good", authority)
    group_tls, guest_tls = {
        "its own is untrusted": (good, handlers.tls_options(tmp_path / "1", other, authority)),
        "it distrusts the group": (good, handlers.tls_options(tmp_path / "2", authority, other)),
        "it has none": (good, None),
        "the group has none": (None, good),
        "the group's is for another host": (
            handlers.tls_options(tmp_path / "3", authority, host="other.test"),
            good,
        ),
    }[case]
    member = stage.joined("member", 0, None, tls=group_tls)
    with pytest.raises(cudarpc.AuthError, match=f"'member'.*{text}"):
        stage.joined("guest", 1, None, tls=guest_tls)
    assert len(member.run(cudarpc.workers)) == 1


def test_files_that_are_no_certificates(stage, tmp_path):
    good = handlers.tls_options(tmp_path, trustme.CA())
    with pytest.raises(ValueError, match="not a PEM certificate and its unencrypted key"):
        stage.joined("x", 0, 1, tls=cudarpc.TlsOptions(good.key, good.cert, good.ca))
    with pytest.raises(ValueError, match="holds no PEM certificate"):
        stage.joined("x", 0, 1, tls=cudarpc.TlsOptions(good.cert, good.key, good.key))
