import os
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import cudarpc
from cudarpc import rpc_sync
from cudarpc.launchers import Slurm
from tests.clusters.hosts import ROOT, launched, showing, start_cluster, started
from tests.programs.stuck import get_stuck_and_fork
from tests.puppets import eventually

# The GPUs are files, which Slurm hands out like real ones.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(10.77.0.1)
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node0 NodeAddr=10.77.0.10 CPUs=8 Gres=gpu:4
NodeName=node1 NodeAddr=10.77.0.11 CPUs=8 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def jobs():
    return slurm("squeue", "--noheader", "--format=%i").split()


@pytest.fixture(scope="module", autouse=True)
def _slurm(network):
    folder = network.scratch / "slurm"
    folder.mkdir()
    Path("/run/munge").mkdir()
    (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for index in range(4):
        (folder / f"gpu{index}").symlink_to("/dev/null")
    (folder / "key").write_bytes(secrets.token_bytes(64))
    (folder / "key").chmod(0o600)
    files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PYTHONPATH", str(ROOT))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files], **quiet)]
        eventually(Path("/run/munge/munge.socket.2").exists)
        commands = [network.command_on(node, ["slurmd", "-D"]) for node in ("node0", "node1")]
        daemons += [subprocess.Popen(each, **quiet) for each in (["slurmctld", "-D"], *commands)]
        eventually(lambda: slurm("sinfo", "--noheader", "--format=%D %T") == "2 idle\n", "that Slurm is up")
        yield
    for daemon in daemons:
        daemon.kill()
        daemon.wait()


@pytest.fixture(autouse=True)
def _nothing_is_left(_slurm):
    yield
    try:
        eventually(lambda: not jobs() and not launched(), "that nothing is left")
    finally:
        slurm("scancel", "--partition=main")


def describe():
    return socket.gethostname(), os.getenv("CUDA_VISIBLE_DEVICES")


def test_an_allocation_of_its_own(stage):
    driver, token = stage.puppet(), secrets.token_hex()
    driver.run(lambda: os.environ.update(CUDARPC_TOKEN=token))
    launcher = Slurm(2, workers_per_node=2, gpus_per_worker=2, cpus_per_task=2, time=5, comment="it's $a b")
    names = driver.run(start_cluster, launcher, options=cudarpc.RpcOptions(token=token))
    shares = [(node, gpus) for node in ("node0", "node1") for gpus in ("0,1", "2,3")]
    assert [driver.run(rpc_sync, name, describe) for name in names] == shares
    listing = slurm("scontrol", "--details", "show", "job")
    assert "Comment=it's $a b" in listing and "NumCPUs=8" in listing and "TimeLimit=00:05:00" in listing
    assert token not in listing and not showing(token)

    first = driver.run(rpc_sync, "worker4", os.getpid)
    os.kill(driver.run(rpc_sync, "worker4", os.getppid), signal.SIGKILL)  # the node's whole step
    eventually(lambda: first not in launched())
    for name in ("worker3", "worker4"):
        driver.run(lambda name=name: started().restart(name))
    assert driver.run(rpc_sync, "worker1", rpc_sync, ("worker4", describe)) == shares[3]
    driver.run(lambda: started().close())
    assert slurm("squeue", "--noheader", "--states=RUNNING") == ""


def test_a_killed_driver_leaves_no_job(stage, tmp_path):
    driver = stage.puppet()
    assert driver.run(start_cluster, Slurm()) == ["worker1"]
    child = driver.run(get_stuck_and_fork, "worker1", tmp_path / "stuck")
    assert len(jobs()) == 1
    driver.kill()
    eventually(lambda: not jobs() and not launched(), "that nothing is left")
    os.kill(child, signal.SIGKILL)


IN_A_JOB = """
import os, socket, cudarpc
with cudarpc.cluster(cudarpc.launchers.Slurm(gpus_per_worker=1, partition="unused")) as cluster:
    for name in cluster.names:
        print(*cudarpc.rpc_sync(name, lambda: (socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"])))
"""


def test_the_allocation_that_it_is_in(tmp_path):
    other = slurm(
        "sbatch", "--parsable", "-o/dev/null", "--gres=gpu:3", "--nodelist=node1", "--wrap=sleep 600"
    ).strip()
    eventually(lambda: slurm("squeue", "--noheader", "--states=RUNNING"))
    (tmp_path / "job").write_text(f"#!{sys.executable}\n{IN_A_JOB}")
    request = ["--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=2", "--gres=gpu:1"]
    subprocess.run(["sbatch", *request, f"--output={tmp_path}/out", tmp_path / "job"], check=True)
    eventually(lambda: jobs() == [other])
    slurm("scancel", other)
    assert (tmp_path / "out").read_text() == "node0 0\nnode1 3\n"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_wait_in_the_queue_is_shown_and_can_be_cancelled(how):
    waiting = "import cudarpc; cudarpc.cluster(cudarpc.launchers.Slurm(begin='now+1hour'))"
    with subprocess.Popen(
        [sys.executable, "-c", waiting], stderr=subprocess.PIPE, text=True, process_group=0
    ) as driver:
        report = driver.stderr.readline()
        assert f"for Slurm: job {jobs()[0]} is PENDING (BeginTime)" in report
        os.killpg(driver.pid, how)
        assert driver.stderr.read().count("KeyboardInterrupt") == (how == signal.SIGINT)
    assert how == signal.SIGKILL or not jobs()


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        (Slurm(partition="typo"), "did not grant.*invalid partition specified: typo"),
        (Slurm(python="/no/python"), "on the node 'node0'.*/no/python: No such file"),
        (Slurm(gpus_per_worker=2, gres="gpu:1"), "node 'node0' need 2 GPUs, but they can see 1"),
    ],
)
def test_a_refusal_is_quoted(stage, launcher, message):
    with pytest.raises(cudarpc.RpcError, match=f"(?s){message}"):
        stage.puppet().run(start_cluster, launcher)
