"""Forming a group, and each way in which that can fail."""

import os
import resource
import signal
import socket

import pytest
import torch
import torch.distributed as dist

import cudarpc
from cudarpc import rpc_sync
from tests import handlers, internals
from tests.puppets import eventually, free_port, join, together


def listening_hosts():
    """The addresses on which this process listens for TCP, other than the store's."""
    hosts = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            sock = socket.socket(fileno=os.dup(fd))
        except OSError:
            continue
        with sock:
            if sock.family != socket.AF_UNIX and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                hosts.add(sock.getsockname()[0].removeprefix("::ffff:"))
    return hosts


def test_env_rendezvous_takes_rank_and_size_from_the_environment(stage, monkeypatch):
    for name, value in {"MASTER_ADDR": "localhost", "MASTER_PORT": stage.port, "WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    puppets = []
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        puppets.append(stage.puppet())
        puppets[-1].start(cudarpc.init_rpc, f"w{rank}")
    assert [puppet.result() for puppet in puppets] == [None, None]
    assert together(puppets, handlers.worker_names) == [["w0", "w1"]] * 2
    assert puppets[0].run(listening_hosts) == {"127.0.0.1"}


def test_file_rendezvous_on_one_host_stays_on_loopback_and_survives_a_stale_file(stage, tmp_path):
    url = f"file://{tmp_path}/store"
    for _ in range(2):
        puppets = stage.group(["x", "y"], init_method=url)
        assert puppets[0].run(rpc_sync, "y", os.getpid) == puppets[1].pid
        assert puppets[1].run(listening_hosts) == {"127.0.0.1"}
        for puppet in puppets:
            puppet.kill()


@pytest.mark.parametrize("name", ["run #1", "what?", "a?b=c", "100%", "a%20b", "é [1];x"])
def test_a_file_address_with_odd_characters_as_typed_and_as_a_uri(stage, tmp_path, name):
    (tmp_path / name).mkdir()
    path = tmp_path / name / "store"
    typed = stage.joining("typed", -1, None, init_method=f"file://{path}?rank=0&world_size=2")
    assert stage.joined("uri", 1, 2, init_method=path.as_uri()).run(rpc_sync, 0, os.getpid) == typed.pid
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path]


def test_two_file_addresses_that_differ_after_a_hash_are_two_groups(stage, tmp_path):
    puppets = [stage.joined(name, -1, None, init_method=f"file://{tmp_path}/job#{name}") for name in "ab"]
    assert together(puppets, handlers.worker_names) == [["a"], ["b"]]


def test_a_group_of_one(stage):
    (alone,) = stage.group(["alone"])
    assert alone.run(rpc_sync, 0, os.getpid) == alone.pid
    alone.run(cudarpc.shutdown)


@pytest.mark.parametrize("graceful", [True, False])
@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_joining_again_after_shutdown(stage, tmp_path, scheme, graceful):
    options = stage.options | ({"init_method": f"file://{tmp_path}/store"} if scheme == "file" else {})

    def cycle(rank):
        for round_number in range(4):
            join(f"w{rank}-{round_number}", rank, 3, options)
            assert [cudarpc.get_worker_info(each).name for each in range(3)] == [
                f"w{each}-{round_number}" for each in range(3)
            ]
            if graceful:
                assert rpc_sync((rank + 1) % 3, cudarpc.get_worker_info).id == (rank + 1) % 3
            cudarpc.shutdown(graceful)

    puppets = [stage.puppet() for _ in range(3)]
    for rank, puppet in enumerate(puppets):
        puppet.start(cycle, rank)
    assert [puppet.result() for puppet in puppets] == [None] * 3


@pytest.mark.parametrize("process_group_first", [True, False])
def test_beside_a_process_group_on_the_same_port(stage, monkeypatch, process_group_first):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = stage.options

    def work(rank):
        steps = [
            lambda: dist.init_process_group("gloo", options["init_method"], rank=rank, world_size=2),
            lambda: join(f"w{rank}", rank, 2, options),
        ]
        for step in steps if process_group_first else reversed(steps):
            step()
        total = rpc_sync(1 - rank, torch.ones, (1,))
        cudarpc.shutdown()
        dist.all_reduce(total)
        return total.item()

    puppets = [stage.puppet() for _ in range(2)]
    for rank, puppet in enumerate(puppets):
        puppet.start(work, rank)
    assert [puppet.result() for puppet in puppets] == [2, 2]


def test_workers_with_different_transports_use_what_both_have(stage):
    own = {"shm": {"transport": "auto"}, "tcp": {"transport": "tcp"}, "grpc": {"transport": "grpc"}}
    shm, tcp, _ = stage.group(list(own), own)
    calls = (shm, "tcp"), (shm, "grpc"), (tcp, "grpc")
    assert [caller.run(internals.lane_name, to) for caller, to in calls] == ["tcp", "grpc", "grpc"]


def test_fixed_ports_and_separate_bind_and_advertise_addresses(stage):
    port, data_port = free_port(), free_port()
    own = {
        "x": {"port": port, "data_port": data_port, "bind_host": "127.0.0.2", "advertise_host": "127.0.0.2"}
    }
    _, y = stage.group(["x", "y"], own, transport="tcp")
    assert y.run(internals.lane_name, "x") == "tcp"
    for each in (port, data_port):
        socket.create_connection(("127.0.0.2", each)).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", each))


def test_ipv6(stage, transport):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    x, y = stage.group(["x", "y"], init_method=f"tcp://[::1]:{stage.port}", transport=transport)
    assert y.run(listening_hosts) == {"::1"}
    assert x.run(rpc_sync, "y", os.getpid) == y.pid


UNREACHABLE = {"bind_host": "127.0.0.1", "advertise_host": "127.0.0.3"}  # nothing listens there


@pytest.mark.parametrize("hidden", ["x", "y"])
def test_a_worker_that_can_only_dial_out_can_be_called(stage, hidden):
    x, y = stage.group(["x", "y"], {hidden: UNREACHABLE}, transport="tcp")
    assert [x.run(rpc_sync, "y", os.getpid), y.run(rpc_sync, "x", os.getpid)] == [y.pid, x.pid]


def test_a_later_worker_can_call_one_that_only_dials_out(stage):
    stage.joined("first", 0, None)
    hidden = stage.joined("hidden", 1, None, **UNREACHABLE)
    assert stage.joined("late", 2, None).run(rpc_sync, "hidden", os.getpid) == hidden.pid


def test_the_interface_variables(stage, monkeypatch):
    monkeypatch.setenv("TP_SOCKET_IFNAME", "no-such-nic")
    with pytest.raises(ValueError, match=r"TP_SOCKET_IFNAME='no-such-nic'.*lo"):
        stage.joined("x", 0, 1)


def test_a_peer_that_never_joins(stage):
    puppets = [stage.puppet(), stage.puppet()]
    together(puppets, int)  # both are running before either's time begins
    for rank, name in enumerate("xy"):
        stage.joining(name, rank, 4, puppets[rank], init_timeout=3)
    for puppet, name in zip(puppets, "xy", strict=True):
        with pytest.raises(cudarpc.RpcTimeoutError, match=f"'{name}'.*ranks 2, 3 never joined"):
            puppet.result()


def test_a_peer_that_gave_up_is_not_said_never_to_have_joined(stage):
    first, second = stage.puppet(), stage.puppet()
    together((first, second), int)
    stage.joining("x", 0, 3, first, init_timeout=5)
    stage.joining("y", 1, 3, second, init_timeout=3)
    with pytest.raises(cudarpc.RpcTimeoutError, match=r"worker 'y' has left.*; rank 2 never joined"):
        first.result()


def test_rank_0_never_starts(stage):
    with pytest.raises(
        cudarpc.RpcTimeoutError, match=f"rank 0 never joined.*store at 127.0.0.1 port {stage.port}"
    ):
        stage.joined("y", 1, 2, init_timeout=0.3)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_while_joining_and_then_joining_after_all(stage, rank):
    waiting = stage.joining("waiting", rank, 2)
    eventually(lambda: len(os.listdir(f"/proc/{waiting.pid}/task")) > 3)
    waiting.signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        waiting.result()
    stage.joining("waiting", rank, 2, waiting)
    assert stage.joined("other", 1 - rank, 2).run(rpc_sync, "waiting", os.getpid) == waiting.pid


@pytest.mark.parametrize(
    ("members", "text"),
    [
        ([("x", 0, 2), ("x", 1, 2)], "the name 'x' is used by both"),
        ([("x", 0, 3), ("y", 1, 3), ("y", 2, 3)], "the name 'y' is used by both"),
        ([("x", 0, 3), ("y", 1, 3), ("z", 1, 3)], "rank 1 is used by both"),
        ([("x", 0, 2), ("y", 1, 3)], "world_size=. but"),
    ],
)
def test_workers_that_disagree_all_fail_at_once(stage, members, text):
    for puppet in [stage.joining(*member) for member in members]:
        with pytest.raises(ValueError, match=text):
            puppet.result()


@pytest.mark.parametrize("world_size", [2, None])
def test_a_duplicate_name_does_not_disturb_a_running_group(stage, world_size):
    x = stage.joining("x", 0, world_size)
    y = stage.joined("y", 1, world_size)
    x.result()
    with pytest.raises(ValueError, match="the name 'y' is used"):
        stage.joined("y", 1, world_size)
    assert x.run(rpc_sync, "y", os.getpid) == y.pid


@pytest.mark.parametrize("option", ["port", "data_port"])
def test_a_taken_port(stage, option):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        with pytest.raises(
            cudarpc.RpcError, match=f"'x' cannot listen.*port {port}.*in use.*option {option}$"
        ):
            stage.joined("x", 0, 1, **{option: port})


def test_a_taken_store_port(stage):
    with (
        socket.create_server(("127.0.0.1", stage.port)),
        pytest.raises(cudarpc.RpcError, match=r"'x'.*in use"),
    ):
        stage.joined("x", 0, 2)


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"name": "has space"}, ValueError, "name"),
        ({"name": "x" * 128}, ValueError, "name"),
        ({"name": 3}, TypeError, "name"),
        ({"rank": 2}, ValueError, "rank must be from 0 to 1"),
        ({"rank": -1}, ValueError, "needs a rank"),
        ({"rank": "0"}, TypeError, "integers"),
        ({"world_size": 0}, ValueError, "world_size"),
        ({"backend": "gloo"}, TypeError, "BackendType"),
        ({"rpc_backend_options": {}}, TypeError, "RpcOptions"),
        ({"rpc_backend_options": cudarpc.RpcOptions()}, ValueError, "MASTER_ADDR"),
        ({"rpc_backend_options": cudarpc.RpcOptions(init_method="tcp://127.0.0.1")}, ValueError, "port"),
        ({"rpc_backend_options": cudarpc.RpcOptions(init_method="file://relative")}, ValueError, "file:///"),
        ({"rpc_backend_options": cudarpc.RpcOptions(init_method="gopher://x")}, ValueError, "gopher"),
        ({"rpc_backend_options": cudarpc.RpcOptions(devices=["cuda:99"])}, ValueError, "cuda:99"),
    ],
)
def test_bad_arguments(stage, monkeypatch, arguments, kind, text):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    good = {
        "name": "x",
        "rank": 0,
        "world_size": 2,
        "rpc_backend_options": cudarpc.RpcOptions(**stage.options),
    }
    with pytest.raises(kind, match=text):
        stage.puppet().run(cudarpc.init_rpc, **good | arguments)


def test_use_before_init_and_a_second_init(stage):
    puppet = stage.puppet()
    for action in (
        lambda: rpc_sync(0, int),
        lambda: cudarpc.RRef(1),
        cudarpc.shutdown,
        cudarpc.get_worker_info,
    ):
        with pytest.raises(RuntimeError, match="not been initialized"):
            puppet.run(action)
    stage.joined("x", 0, 1, puppet)
    with pytest.raises(RuntimeError, match="already initialized"):
        stage.joined("y", 0, 1, puppet)
    assert puppet.run(rpc_sync, "x", handlers.echo, (1,)) == 1


def be_condas_python():
    vars(os).pop("memfd_create", None)
    vars(os).pop("MFD_CLOEXEC", None)


def limit(kind):
    resource.setrlimit(kind, (100 << 30, 100 << 30))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("handicap", "lane"),
    [
        (be_condas_python, "shm"),
        (lambda: limit(resource.RLIMIT_AS), "tcp"),
        (lambda: limit(resource.RLIMIT_FSIZE), "tcp"),
    ],
    ids=["conda", "ulimit -v", "ulimit -f"],
)
def test_the_lane_of_a_worker_that_lacks_something(stage, handicap, lane, rank):
    puppets = [stage.puppet(), stage.puppet()]
    puppets[rank].run(handicap)
    for number, puppet in enumerate(puppets):
        stage.joining(f"w{number}", number, 2, puppet)
    for puppet in puppets:
        puppet.result()
    lanes = [puppets[0].run(internals.lane_name, "w1"), puppets[1].run(internals.lane_name, "w0")]
    assert lanes == [lane] * 2
