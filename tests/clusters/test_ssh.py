import os
import re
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
from jupyter_client.manager import KernelManager

import cudarpc
from cudarpc import rpc_sync, testing
from cudarpc.launchers import SSH
from tests.clusters.hosts import ROOT, bind_over, launched, move_to, showing, start_cluster, started
from tests.notebook import Notebook
from tests.programs.stuck import get_stuck_and_fork
from tests.puppets import TIMEOUT, eventually

ADDRESSES = {"node0": "10.77.0.10", "node1": "10.77.0.11", "node2": "10.77.0.12"}

LOGIN_SCRIPT = f"""
export PYTHONPATH={shlex.quote(str(ROOT))} CUDA_VISIBLE_DEVICES=4,5,GPU-6f,7 OMP_NUM_THREADS=1
export TMPDIR=~/tmp/$HOSTNAME; mkdir -p $TMPDIR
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
    (home / "bin").mkdir()
    (home / "bin/ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {config} "$@"\n')
    (home / "bin/ssh").chmod(0o755)
    environment = os.environ | {"PATH": f"{home}/bin:{os.environ['PATH']}"}  # in which ssh needs no options
    yield types.SimpleNamespace(home=home, options=["-F", config], environment=environment)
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
    example = [sys.executable, ROOT / "examples/parameter_server.py", "--hosts", "node0,node1", "--steps=20"]
    done = subprocess.run(
        network.command_on("node2", example), env=site.environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "2 servers, 2 trainers" in done.stdout
    assert not launched()


PROJECT = {
    ".env": "KEY=1",
    ".gitignore": "*.log",
    "run.log": "",
    "__init__.py": "from lab.work import *",
    "model.py": """
import torch

SCALE = 1111

class Net(torch.nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(8, 2, 16, dropout=0.0)

    def forward(self, x):
        return super().forward(x) * SCALE
""",
    "work.py": """
import logging, os, threading, warnings
import torch

gate = threading.Event()

def evaluate(seed, batch):
    from lab.model import Net
    torch.manual_seed(seed)
    return Net()(batch).detach()

def files():
    return sorted(set(os.listdir(os.path.dirname(__file__))) - {"__pycache__"})

def talk():
    print("a print \\x1b[2J")
    logging.getLogger("lab").warning("a log")
    warnings.warn("a warning")

def stick():
    gate.wait()

def release():
    gate.set()

def examine(batch):
    breakpoint()
    return len(batch)
""",
}


class Laptop(KernelManager):
    """A kernel behind NAT, with a disk that no host sees."""

    def __init__(self, network, folder):
        super().__init__(transport="ipc", ip=str(folder / "kernel"))
        self.network, self.disk = network, folder / "it's my disk ä"
        self.disk.mkdir()

    def format_kernel_cmd(self, extra_arguments=None):
        mount = 'mount -t tmpfs disk "$0" && cd "$0" && TMPDIR="$0" exec "$@"'
        kernel = [sys.executable, "-m", "ipykernel_launcher", "-f", self.connection_file]
        return self.network.command_on("node2", ["sh", "-c", mount, str(self.disk), *kernel])


@pytest.fixture
def notebook(network, site, tmp_path):
    laptop = Laptop(network, tmp_path)
    laptop.start_kernel(env=site.environment | {"PYTHONPATH": str(ROOT)})
    client = laptop.client()
    client.start_channels()
    client.wait_for_ready(TIMEOUT)
    yield Notebook(client)
    client.stop_channels()
    laptop.shutdown_kernel(now=True)


def test_a_whole_job_from_a_notebook(notebook):
    show = notebook.show
    show("%mkdir lab")
    for name, text in PROJECT.items():
        assert "Writing" in show(f"%%writefile lab/{name}\n{text}\n")
    show("import importlib, os, signal, torch, cudarpc, lab; from cudarpc.launchers import SSH")
    start = "cluster = cudarpc.cluster(SSH(['node0', 'node1']), code=[lab], max_restarts=1); cluster"
    assert show(start) == "<Cluster of worker1, worker2>"
    assert show("cudarpc.rpc_sync('worker2', lab.files)") == "['__init__.py', 'model.py', 'work.py']"
    show("batch = torch.randn(4, 3, 8)")
    far = "cudarpc.rpc_sync('worker2', lab.evaluate, (1, batch))"
    assert show(f"{far}.shape") == "torch.Size([4, 3, 8])"
    show("!echo >> lab/model.py")  # which only the worker has imported
    assert "cudarpc.ship(lab)" in show(far)
    agrees = f"torch.allclose({far}, lab.evaluate(1, batch))"
    assert show(f"cudarpc.ship(lab); {agrees}") == "True"

    show(f"%%writefile lab/model.py\n{PROJECT['model.py'].replace('1111', '2222')}")
    show("importlib.reload(lab.model)")
    assert "cudarpc.ship(lab)" in show(agrees)
    assert show(f"cudarpc.ship(lab); {agrees}") == "True"

    shown = show("cudarpc.rpc_sync('worker1', lab.talk)")
    for line in (r"a print \\x1b\[2J", "a log", ".*UserWarning: a warning"):
        assert re.search(rf"(?m)^\[worker1\] {line}$", shown), shown

    show("stuck = cudarpc.rpc_async('worker1', lambda: lab.stick())")
    stack = r"(?s)worker1.*lambda: lab\.stick.*in stick\n +gate\.wait\(\)"
    eventually(lambda: re.search(stack, show("print(cudarpc.stacks())")))
    assert show("cudarpc.rpc_sync('worker1', lab.release); stuck.wait()") == ""

    notebook.run("cudarpc.rpc_sync('worker2', lab.examine, (batch,))")
    for line in ("p batch.shape", "!batch = batch[:2]", "continue"):
        notebook.answer(line)
    assert re.fullmatch(
        r"(?s)Worker 'worker2' has stopped.*\ntorch.Size\(\[4, 3, 8\]\)\n2", notebook.output()
    )

    show("def in_a_cell():\n    breakpoint()\n    return lab.gate.wait()  # only the kernel has this line")
    notebook.run("cudarpc.rpc_sync('worker1', in_a_cell)")
    for line in ("longlist", "interact", "continue"):
        notebook.answer(line)
    assert re.search(r"(?s)1\s+def in_a_cell.*->.*only the kernel.*interact needs.*True$", notebook.output())

    mapping = """
with cudarpc.Executor(cluster.names, retries=1) as pool:
    results = list(pool.map(lab.evaluate, range(6), [cudarpc.put(batch)] * 6))
all(torch.allclose(result, lab.evaluate(seed, batch)) for seed, result in enumerate(results))
"""
    assert show(mapping) == "True"

    first = show("cluster.pid('worker2')")
    killing = "cudarpc.rpc_sync('worker2', lambda: os.kill(os.getpid(), signal.SIGKILL))"
    assert "WorkerLostError" in show(killing)
    show("cudarpc.wait_for_workers(['worker2'])")
    assert show(agrees).endswith("True")
    assert int(show("cudarpc.rpc_sync('worker2', os.getpid)")) != int(first)

    assert show("cluster.close()") == ""
    assert not launched()
    assert show(start) == "<Cluster of worker1, worker2>"
    assert launched()
    notebook.run("os.kill(os.getpid(), signal.SIGKILL)")
    eventually(lambda: not launched(), "that nothing is left")
