"""What all launchers share. tests/clusters has the real ssh, Slurm and Kubernetes."""

import os
import random
import signal
import sys

import numpy
import pytest
import torch

import cudarpc
from cudarpc import rpc_sync
from cudarpc.launchers import SSH, Command, Slurm
from tests.programs.conftest import ROOT
from tests.programs.stuck import get_stuck_and_fork
from tests.programs.test_launchers import is_running
from tests.puppets import eventually


def test_forked_workers_differ_as_fresh_ones_do(stage, tmp_path):
    def describe():
        draws = torch.rand(4).sum().item(), numpy.random.random(), random.random()
        return draws, os.getppid(), id(torch), os.getenv("CUDA_VISIBLE_DEVICES"), torch.get_num_threads()

    def run():
        env = {name: {"CUDA_VISIBLE_DEVICES": gpu} for gpu, name in enumerate("ab")}
        env["c"] = {"OMP_NUM_THREADS": 2, "MKL_NUM_THREADS": 2, "MKL_DYNAMIC": "false"}  # read as torch loads
        cluster = cudarpc.local_cluster(["a", "b", "c"], env=env)
        a, b, c = (rpc_sync(name, describe) for name in "abc")
        assert all(len(set(draws)) == 3 for draws in zip(a[0], b[0], c[0], strict=True))
        assert a[1:3] == b[1:3]  # one import of torch
        assert (a[3], b[3], a[4], c[4]) == ("0", "1", 1, 2)

        os.chdir(tmp_path)
        sys.path.append("late")
        cluster.restart("a")
        assert rpc_sync("a", lambda: (os.getcwd(), sys.path[-1])) == (str(tmp_path), "late")
        cudarpc.shutdown()  # in place of close
        eventually(lambda: not is_running(a[1]))
        cluster.close()

    stage.puppet().run(run)


def test_a_worker_behind_a_command_ends_with_a_killed_driver_that_has_forked(stage, tmp_path):
    # As with ssh, the worker's side is no child of the driver, and a login script prints.
    noisy = ["env", f"PYTHONPATH={ROOT}", "sh", "-c", 'printf "Welcome\\n\\377"; "$@"; exit', "sh"]
    driver, odd = stage.puppet(), "a 'b' $c\n"

    def start():
        os.environ["CUDARPC_TOKEN"] = "s3cret"
        cudarpc.cluster(Command({"far": noisy}), env={"far": {"ODD": odd}})
        assert [rpc_sync("far", os.getenv, (key,)) for key in ("ODD", "CUDARPC_TOKEN")] == [odd, None]
        return rpc_sync("far", os.getpid), rpc_sync("far", os.getppid)

    worker, supervisor = driver.run(start)
    child = driver.run(get_stuck_and_fork, "far", tmp_path / "stuck")
    try:
        driver.kill()
        eventually(lambda: not is_running(worker) and not is_running(supervisor))
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize(
    ("prefix", "python", "message"),
    [
        (["no-such-command"], None, "status 127. It printed:\n    no-such-command: No such file"),
        (["sh", "-c", r"printf 'out\033[2J\n'; echo err >&2; exit 3"], None, r"status 3.*out\\x1b\[2J"),
        ([], "/no/python", "/no/python: No such file"),
        (
            ["env", "PYTHONPATH=.", "sh", "-c", 'p=$1; shift; exec "$p" -S "$@"', "sh"],
            sys.executable,
            "0.1.0",
        ),
    ],
)
def test_a_host_that_fails_is_named_and_quoted(tmp_path, monkeypatch, prefix, python, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cudarpc.py").touch()
    with pytest.raises(cudarpc.RpcError, match=f"(?s)on the host of 'x'.*{message}"):
        cudarpc.cluster(Command({"x": prefix}, python=python))


def test_a_silent_host_is_given_up(tmp_path):
    silent = ["sh", "-c", f"echo $$ >{tmp_path}/pid; exec sleep 600"]
    with pytest.raises(cudarpc.RpcTimeoutError, match="from the host of 'x' within init_timeout"):
        cudarpc.cluster(Command({"x": silent}), options=cudarpc.RpcOptions(init_timeout=1))
    assert not (tmp_path / "pid").exists() or not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cudarpc.cluster(["gpu1"]), "SSH, Slurm or Command"),
        (lambda: SSH("gpu1"), "hosts must be a list"),
        (lambda: SSH([]), "at least one host"),
        (lambda: SSH(["a", "a"]), "workers_per_host"),
        (lambda: SSH(["a"], ssh_options="-p 22"), "ssh_options must be a list"),
        (lambda: SSH(["a"], gpus_per_worker=0.5), "whole number"),
        (lambda: Slurm(ntasks=4), "workers_per_node"),
        (lambda: Slurm(time=[1]), "'time'"),
        (lambda: Command({"x": "docker exec -i x"}), "command of 'x' must be a list"),
        (lambda: Command({"main": []}), "used twice"),
        (
            lambda: cudarpc.cluster(
                SSH(["a.invalid"], workers_per_host=2, gpus_per_worker=1, ssh_options=["-V"]),
                env={"worker1": {"CUDA_VISIBLE_DEVICES": "0"}},
            ),
            "the same list",
        ),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
