import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import cudarpc
from cudarpc import rpc_sync, testing
from cudarpc.launchers import SSH
from tests.clusters.hosts import ROOT, bind_over, launched, move_to, showing, start_cluster, started
from tests.programs.stuck import get_stuck_and_fork
from tests.puppets import eventually

ADDRESSES = {"node0": "10.77.0.10", "node1": "10.77.0.11", "node2": "10.77.0.12"}

LOGIN_SCRIPT = f"""
export PYTHONPATH={shlex.quote(str(ROOT))} CUDA_VISIBLE_DEVICES=4,5,GPU-6f,7 OMP_NUM_THREADS=1
echo 'Welcome!'; printf 'No line ends here, and \\377 is no text'
"""


def nft_in_router(command):
    subprocess.run(["ip", "netns", "exec", "router", "nft", command], check=True)


@pytest.fixture(scope="module")
def site(network):
    home = network.scratch / "home"
    home.mkdir()
    Path("/run/sshd").mkdir()
    (home / ".bashrc").write_text(LOGIN_SCRIPT)
    bind_over(
        "/etc/passwd", home / "passwd", f"root:*:0:0::{home}:/bin/bash\nsshd:*:99:99::/run/sshd:/bin/false\n"
    )
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
    (home / "sshd_config").write_text(
        f"HostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\nStrictModes no\nPidFile none\n"
    )
    (home / "known_hosts").write_text(f"* {(home / 'host.pub').read_text()}")
    (home / "ssh config").write_text(
        "Host hidden\n HostName 10.77.0.11\n ProxyJump node0\n"
        f"Host *\n IdentityFile {home}/user\n IdentityAgent none\n UserKnownHostsFile {home}/known_hosts\n"
        " BatchMode yes\n RequestTTY force\n"
    )
    config = network.scratch / "ssh_config"  # ssh does not quote the path for its own jump
    config.write_text(f'Include "{home}/ssh config"\n')
    forwarding = "type nat hook prerouting priority -100; iifname eth0 tcp dport 22 dnat to 10.77.1.2"
    nft_in_router(f"table ip ssh {{ chain main {{ {forwarding}; }}; }}")
    sshd = ["/usr/sbin/sshd", "-D", "-f", home / "sshd_config"]
    servers = [subprocess.Popen(network.command_on(node, sshd)) for node in ADDRESSES]
    for address in ADDRESSES.values():
        eventually(lambda address=address: socket.socket().connect_ex((address, 22)) == 0)
    yield types.SimpleNamespace(home=home, options=["-F", config])
    for server in servers:
        server.terminate()
        server.wait()


@pytest.fixture
def driver(stage, site):
    """Behind NAT, where the hosts' packets are lost."""
    puppet = stage.puppet()
    puppet.run(move_to, "node2")
    yield puppet
    puppet.kill()
    eventually(lambda: not launched(), "that nothing is left")


def test_two_hosts_from_behind_nat(driver, site):
    python = site.home / 'it\'s $HOME `a` "b"; c' / "python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    token, odd = secrets.token_hex(), "a 'b' $c\n"
    launcher = SSH(
        ["node0", "hidden"],
        workers_per_host=2,
        gpus_per_worker=2,
        python=f"~/{python.relative_to(site.home)}",
        ssh_options=site.options,
    )
    names = driver.run(
        start_cluster,
        launcher,
        options=cudarpc.RpcOptions(token=token),
        worker_options={"worker2": cudarpc.RpcOptions(rpc_timeout=77)},
        env={"worker3": {"ODD": odd}},
    )
    assert names == ["worker1", "worker2", "worker3", "worker4"]
    assert launched() and not showing(token)

    def describe():
        return (
            socket.gethostname(),
            os.getenv("CUDA_VISIBLE_DEVICES"),
            os.getenv("ODD"),
            cudarpc.get_rpc_timeout(),
        )

    assert [driver.run(rpc_sync, name, describe) for name in names] == [
        ("node0", "4,5", None, 60),
        ("node0", "GPU-6f,7", None, 77),
        ("node1", "4,5", odd, 60),
        ("node1", "GPU-6f,7", None, 60),
    ]
    for callee in ("worker4", "main"):
        assert driver.run(rpc_sync, "worker1", rpc_sync, (callee, torch.neg, (torch.ones(1),))) == -1

    def disturb():
        cluster = started()
        with testing.frozen(cluster, "worker4"), pytest.raises(cudarpc.RpcTimeoutError):
            rpc_sync("worker4", int, timeout=0.2)
        old = cluster.pid("worker4")
        cluster.restart("worker4")
        assert old != cluster.pid("worker4") == rpc_sync("worker1", rpc_sync, ("worker4", os.getpid))
        assert rpc_sync("worker4", describe)[1] == "GPU-6f,7"
        cluster.close()
        assert not launched()

    driver.run(disturb)


def test_a_lone_worker_comes_back_after_its_connection_is_lost_and_ends_with_a_killed_driver(
    driver, site, tmp_path
):
    driver.run(start_cluster, SSH(["node0"], ssh_options=site.options), max_restarts=1)
    first = driver.run(rpc_sync, "worker1", os.getpid)
    (ssh,) = (pid for pid in launched() if Path(f"/proc/{pid}/comm").read_text() == "ssh\n")
    os.kill(ssh, signal.SIGINT)  # as Ctrl-C and a notebook's stop button do
    assert driver.run(rpc_sync, "worker1", os.getpid) == first
    os.kill(ssh, signal.SIGKILL)
    eventually(lambda: first not in launched() and driver.run(lambda: started().pid("worker1")) != first)
    driver.run(cudarpc.wait_for_workers, ["worker1"])
    child = driver.run(get_stuck_and_fork, "worker1", tmp_path / "stuck")
    driver.kill()
    eventually(lambda: not launched(), "that nothing is left")
    os.kill(child, signal.SIGKILL)


def test_a_host_that_does_not_know_its_public_address(stage, site):
    nft_in_router("add rule ip ssh main iifname eth0 dnat to 10.77.1.2")
    try:
        driver = stage.puppet()
        driver.run(move_to, "node0")
        # Nothing may dial the driver.
        options = {"main": cudarpc.RpcOptions(bind_host="127.0.0.1")}
        driver.run(start_cluster, SSH(["10.77.0.12"], ssh_options=site.options), worker_options=options)
        assert driver.run(rpc_sync, "worker1", socket.gethostname) == "node2"
        driver.run(lambda: started().close())
    finally:
        nft_in_router("flush table ip ssh")


def _python_with(folder, cudarpc_source):
    folder.mkdir()
    if cudarpc_source:
        (folder / "cudarpc.py").write_text(cudarpc_source)
    (folder / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={folder} exec {shlex.quote(sys.executable)} -S "$@"\n'
    )
    (folder / "python").chmod(0o755)
    return folder / "python"


@pytest.mark.parametrize(
    ("host", "python", "printed"),
    [
        ("10.77.0.1", None, "Connection refused"),
        ("nowhere", None, "Could not resolve hostname nowhere"),
        ("-oProxyCommand=touch ran", None, "hostname"),
        ("nobody@node1", None, "Permission denied"),
        ("node1", "no python", "no python: not found"),
        ("node1", "", "No module named 'cudarpc'"),
        (
            "node1",
            "__version__ = '0.0.7'",
            f"has cudarpc 0.0.7 .* the driver has cudarpc {cudarpc.__version__}",
        ),
    ],
)
def test_a_host_that_fails_is_named_and_quoted(driver, site, tmp_path, host, python, printed):
    if python not in (None, "no python"):
        python = _python_with(tmp_path / "other", python)
    hosts = [host] if python else ["node0", host]
    driver.run(os.chdir, tmp_path)
    with pytest.raises(cudarpc.RpcError, match=f"(?s)on the host '{host}'.*It printed:.*{printed}"):
        driver.run(start_cluster, SSH(hosts, python=python, ssh_options=site.options))
    assert not (tmp_path / "ran").exists()


def test_a_worker_that_cannot_join_is_named_and_quoted(driver, site):
    options = {"worker2": cudarpc.RpcOptions(bind_host="10.77.0.99")}
    message = "(?s)'worker2' exited with status 1 on the host 'node1'.*cannot listen on 10.77.0.99"
    with pytest.raises(cudarpc.RpcError, match=message):
        driver.run(start_cluster, SSH(["node0", "node1"], ssh_options=site.options), worker_options=options)


def test_the_parameter_server_example(network, site):
    path = site.home / "bin"
    path.mkdir()
    (path / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh {shlex.join(map(str, site.options))} "$@"\n')
    (path / "ssh").chmod(0o755)
    example = [sys.executable, ROOT / "examples/parameter_server.py", "--hosts", "node0,node1", "--steps=20"]
    environment = os.environ | {"PATH": f"{path}:{os.environ['PATH']}"}
    done = subprocess.run(
        network.command_on("node2", example), env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "2 servers, 2 trainers" in done.stdout
    assert not launched()
