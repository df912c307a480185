"""What crosses between hosts, which are network namespaces with a recording relay between them."""

import contextlib
import datetime
import io
import json
import os
import sys
from pathlib import Path

import grpc
import psutil
import pytest
import torch
import torch.distributed as dist
import trustme
from cryptography import x509

import cudarpc
from cudarpc import rpc_sync
from cudarpc.collectives import Group
from tests import handlers, hosts, internals
from tests.hosts import Hosts, recorded, relay
from tests.puppets import TOKEN, together

STORE, PORT, DATA_PORT = 7000, 7001, 7002
NAMES = ("the-first-name", "the-second-name")
IN_ARGUMENT, IN_TENSOR = b"a marker in an argument", b"a marker in a tensor, 32 bytes. "


@pytest.fixture
def network(stage):
    return Hosts(stage)


def join_directly(stage, puppets, *own_options, **options):
    options["init_method"] = f"tcp://{puppets[0].address}:{STORE}"
    for rank, puppet in enumerate(puppets):
        own = own_options[rank] if own_options else {}
        stage.joining(NAMES[rank], rank, len(puppets), puppet, **options | own)


def relayed_pair(stage, network, **options):
    """Two workers on two hosts. All that they exchange, also with the store, goes through the switch."""
    pair = network.host(), network.host()
    for puppet in pair:
        puppet.relayed = network.relay_to(puppet, (STORE, PORT, DATA_PORT))
    for rank, (puppet, store) in enumerate(zip(pair, (pair[0].address, pair[0].relayed), strict=True)):
        addresses = {"bind_host": puppet.address, "advertise_host": puppet.relayed, "port": PORT}
        addresses |= {"data_port": DATA_PORT, "init_method": f"tcp://{store}:{STORE}"}
        stage.joining(NAMES[rank], rank, 2, puppet, **addresses, **options)
    for puppet in pair:
        puppet.result()
    return pair


def send_markers(to):
    tensor = torch.frombuffer(bytearray(IN_TENSOR * 100_000), dtype=torch.uint8)
    text, echoed = rpc_sync(to, handlers.echo, ((IN_ARGUMENT, tensor),))
    assert text == IN_ARGUMENT and torch.equal(echoed, tensor)
    return internals.lane_name(to)


def command(*arguments, token=TOKEN):
    os.environ["CUDARPC_TOKEN"] = token
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(out):
        return internals.main(list(arguments)), out.getvalue()


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def without_cryptography():
    sys.modules["cryptography"] = None


@pytest.mark.parametrize("trusted", [False, True], ids=["by default", "trusted"])
@pytest.mark.parametrize(("transport", "lane"), [("auto", "tcp"), ("grpc", "grpc")])
def test_calls_show_on_the_link_only_if_it_is_trusted(stage, network, transport, lane, trusted):
    first, second = relayed_pair(stage, network, transport=transport, trusted_network=trusted)
    assert first.run(send_markers, NAMES[1]) == second.run(send_markers, NAMES[0]) == lane
    link = network.switch.run(recorded)
    assert len(link) > 4 * len(IN_TENSOR) * 100_000 and b"cudarpc/address/1" in link
    assert [each in link for each in (IN_ARGUMENT, IN_TENSOR, NAMES[0].encode())] == [trusted] * 3
    assert TOKEN.encode() not in link


def test_the_store_tells_a_stranger_nothing(stage, network):
    def entries(address):
        store = dist.TCPStore(address, STORE, wait_for_workers=False)
        return {key: store.get(key) for key in store.list_keys()}

    first, second = relayed_pair(stage, network)
    first.run(send_markers, NAMES[1])
    stored = network.host().run(entries, first.address)
    assert sum(len(value) > 100 for value in stored.values()) >= 2
    everything = repr(stored).encode()
    secrets = (*NAMES, first.relayed, second.relayed, first.run(internals.host_id), cudarpc.__version__)
    for secret in (*map(str.encode, secrets), IN_ARGUMENT):
        assert secret not in everything and secret.hex().encode() not in everything


def test_a_byte_that_is_changed_on_the_way_ends_the_connection(stage, network):
    def flip_a_bit_of_large_writes():
        hosts.change = lambda data: (
            data[:-100] + bytes([data[-100] ^ 1]) + data[-99:] if data[9000:] else data
        )

    first, _ = relayed_pair(stage, network)
    network.switch.run(flip_a_bit_of_large_writes)
    with pytest.raises(cudarpc.WorkerLostError):
        first.run(send_markers, NAMES[1])


def test_status_and_doctor_are_encrypted_too(stage, network):
    first, _ = relayed_pair(stage, network)
    visitor = network.host()
    for address in (f"{first.relayed}:{PORT}", f"tcp://{first.relayed}:{STORE}"):
        code, out = visitor.run(command, "status", address, "--json")
        assert code == 0 and [each["name"] for each in json.loads(out)["workers"]] == list(NAMES), out
        assert visitor.run(command, "doctor", address, "--strict")[0] == 0
        code, out = visitor.run(command, "status", address, token="another " + TOKEN)
        assert code == 1 and "another token" in out
    assert NAMES[0].encode() not in network.switch.run(recorded)


def test_status_crosses_in_the_clear_only_when_told_to(stage, network):
    first, _ = relayed_pair(stage, network, trusted_network=True)
    visitor, address = network.host(), f"{first.relayed}:{PORT}"
    code, out = visitor.run(command, "status", address)
    assert code == 1 and "--trusted-network" in out
    assert visitor.run(command, "status", address, "--trusted-network")[0] == 0


def test_a_worker_that_only_serves_keeps_its_plain_clients_and_encrypts_its_status(stage, network):
    def ask(method, address, token=TOKEN):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                return channel.unary_unary(method)(b"", 10, [("authorization", f"Bearer {token}")])
            except grpc.RpcError as error:
                return error.code().name

    server, far = network.host(), network.host()
    options = {"exposed_only": True, "bind_host": "0.0.0.0", "port": PORT, "data_port": DATA_PORT}
    stage.joined(NAMES[0], -1, None, server, **options)
    status, direct = "/cudarpc.v1.Status/GetStatus", f"{server.address}:{PORT}"
    assert NAMES[0].encode() in network.beside(server).run(ask, status, f"127.0.0.1:{PORT}")
    assert far.run(ask, status, direct) == "PERMISSION_DENIED"
    assert far.run(ask, "/grpc.health.v1.Health/Check", direct) == b"\x08\x01"
    code, out = far.run(command, "status", f"{network.relay_to(server, (PORT, DATA_PORT))}:{PORT}")
    assert code == 0 and NAMES[0] in out and NAMES[0].encode() not in network.switch.run(recorded)


@pytest.mark.parametrize("trusted", [False, True], ids=["by default", "trusted"])
def test_loopback_that_is_a_tunnel_is_not_one_host(stage, network, trusted):
    near, far = network.host(), network.host()
    for port in (STORE, PORT, DATA_PORT):
        near.run(relay, (near.address, port), ("127.0.0.1", port))
        far.run(relay, ("127.0.0.1", port), (near.address, port))
    options = {"init_method": f"tcp://127.0.0.1:{STORE}", "trusted_network": trusted}
    stage.joined(NAMES[0], 0, None, near, port=PORT, data_port=DATA_PORT, **options)
    stage.joining(NAMES[1], 1, None, far, **options)
    if trusted:
        far.result()
        assert far.run(send_markers, NAMES[0]) == "tcp"
    else:
        with pytest.raises(cudarpc.AuthError, match=r"different hosts.*tunnel.*trusted_network"):
            far.result()
    assert (NAMES[1].encode() in far.run(recorded)) == trusted


def test_a_relay_cannot_pass_a_handshake_off_as_one_hosts(stage, network):
    """The relay mends the one field that gives the other host away, and the proof still fails."""

    def accept_any_scope():
        internals.Handshake.require_same_scope = lambda self, hello: None

    near, far = network.host(), network.host()
    for port in (STORE, PORT):
        near.run(relay, (near.address, port), ("127.0.0.1", port))
        far.run(relay, ("127.0.0.1", port), (near.address, port))
    near.run(accept_any_scope)
    stage.joined(NAMES[0], 0, None, near, port=PORT, init_method=f"tcp://127.0.0.1:{STORE}")
    with pytest.raises(cudarpc.AuthError):
        stage.joined(NAMES[1], 1, None, far, init_method=f"tcp://127.0.0.1:{STORE}")
    assert near.run(handlers.worker_names) == [NAMES[0]]


@pytest.mark.parametrize(("transport", "lane"), [("auto", "shm"), ("tcp", "tcp")])
def test_neighbours_that_other_hosts_can_reach_do_not_encrypt_their_calls(stage, network, transport, lane):
    first = network.host()
    stage.joined(NAMES[0], 0, None, first, init_method=f"tcp://{first.address}:{STORE}", transport=transport)
    second = network.beside(first)
    stage.joined(NAMES[1], 1, None, second, init_method=f"tcp://{first.address}:{STORE}", transport=transport)
    assert second.run(send_markers, NAMES[0]) == lane
    assert second.run(lambda: type(internals.peer(NAMES[0]).lane._pipe).__name__) == "socket"


def test_neighbours_encrypt_if_their_calls_leave_the_host(stage, network):
    first = network.host()
    options = {
        "init_method": f"tcp://{first.address}:{STORE}",
        "transport": "tcp",
        "bind_host": first.address,
    }
    relayed = network.relay_to(first, (PORT, DATA_PORT))
    stage.joined(NAMES[0], 0, None, first, advertise_host=relayed, port=PORT, data_port=DATA_PORT, **options)
    second = stage.joined(NAMES[1], 1, None, network.beside(first), **options)
    assert second.run(send_markers, NAMES[0]) == "tcp"
    link = network.switch.run(recorded)
    assert len(link) > len(IN_TENSOR) * 100_000 and IN_TENSOR not in link


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ("token", "the tokens differ"),
        ("trusted_network", "only one of the two has the option trusted_network"),
        ("tls", "only one of the two has the option tls"),
    ],
)
def test_both_workers_name_what_they_disagree_on(stage, network, tmp_path, odd, cause):
    pair = network.host(), network.host()
    values = {"token": "another " + TOKEN, "trusted_network": True}
    value = values.get(odd) or handlers.tls_options(tmp_path, trustme.CA(), host=pair[1].address)
    join_directly(stage, pair, {}, {odd: value})
    for puppet in pair:
        with pytest.raises(cudarpc.AuthError, match=cause):
            puppet.result()


@pytest.mark.parametrize("trusted", [False, True], ids=["by default", "trusted"])
def test_collectives_between_hosts_need_a_trusted_network(stage, network, trusted):
    def total():
        return Group(NAMES).all_reduce(torch.ones(1)).wait().item()

    join_directly(stage, pair := (network.host(), network.host()), trusted_network=trusted)
    for puppet in pair:
        puppet.result()
        puppet.start(total)
    for puppet in pair:
        if trusted:
            assert puppet.result() == 2
        else:
            with pytest.raises(cudarpc.MisconfiguredError, match=r"Gloo or NCCL.*trusted_network=True"):
                puppet.result()


def test_collectives_of_neighbours_listen_on_loopback(stage, network):
    def new_listeners():
        before, group = listening(), Group(NAMES)
        assert group.all_reduce(torch.ones(1)).wait().item() == 2
        return {each.ip for each in listening() - before}

    first = network.host()
    join_directly(stage, pair := (first, network.beside(first)), bind_host=first.address)
    for puppet in pair:
        puppet.result()
    assert together(pair, new_listeners) == [{"127.0.0.1"}] * 2


def test_nixl_between_hosts_needs_a_trusted_network(stage, network):
    join_directly(stage, pair := (network.host(), network.host()), transport="nixl")
    for puppet in pair:
        with pytest.raises(cudarpc.MisconfiguredError, match=r"NIXL.*trusted_network=True"):
            puppet.result()


@pytest.mark.parametrize(
    ("host", "options", "expected"),
    [
        ("127.0.0.1", {}, "127.0.0.1"),
        ("localhost", {}, "127.0.0.1"),
        ("10.9.0.1", {}, "10.9.0.1"),
        ("10.9.0.1", {"bind_host": "0.0.0.0"}, "::"),
    ],
)
def test_the_store_listens_only_where_it_is_needed_and_torch_can_share_it(
    stage, network, host, options, expected
):
    def share(url):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=url, rank=0, world_size=1)

    url = f"tcp://{host}:{STORE}"
    worker = stage.joined("alone", 0, 1, network.host(), init_method=url, **options)
    worker.run(share, url)
    assert {each.ip for each in worker.run(listening) if each.port == STORE} == {expected}


def test_only_a_connection_between_hosts_needs_cryptography(stage, network):
    first = network.host()
    neighbours = first, network.beside(first)
    together(neighbours, without_cryptography)
    for rank, puppet in enumerate(neighbours):
        stage.joining(NAMES[rank], rank, 2, puppet, transport="tcp")
    for puppet in neighbours:
        puppet.result()
    assert first.run(send_markers, NAMES[1]) == "tcp"
    first = network.host()  # of an open group, which others may join from anywhere
    first.run(without_cryptography)
    with pytest.raises(cudarpc.RpcError, match=r"trusted_network=True.*pip install cryptography"):
        stage.joined("first", 0, None, first, init_method=f"tcp://{first.address}:{STORE}")


def test_certificates_hold_whatever_the_clock_says_and_no_key_is_left_in_a_file(stage, network, tmp_path):
    def with_folders_in(folder):
        os.environ.update(HOME=folder, TMPDIR=folder, XDG_CONFIG_HOME=folder)
        os.chdir(folder)

    worker = network.host()
    worker.run(with_folders_in, str(tmp_path))
    stage.joined("alone", 0, None, worker, init_method=f"tcp://{worker.address}:{STORE}", token="short")
    assert not list(tmp_path.iterdir())
    assert not [each for each in Path(f"/proc/{worker.pid}/fd").iterdir() if "tls" in str(each.resolve())]
    assert [line for line in worker.log() if "WARNING" in line and "short token" in line]
    ours, _, authority = internals.issue(bytes(32), "authority", "host")
    for certificate in map(x509.load_pem_x509_certificate, (ours, authority)):
        assert certificate.not_valid_before_utc < datetime.datetime.fromtimestamp(0, datetime.UTC)
        assert certificate.not_valid_after_utc.year == 9999
