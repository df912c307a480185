import os
import re
import signal
from pathlib import Path

import pytest

import cudarpc
from tests.programs.conftest import ROOT
from tests.puppets import eventually, free_port

# As a user of torch RPC would write it: state in module globals, which cannot even be pickled.
PORTED = """
    import os, sys, threading
    import torch
    import torch.multiprocessing as mp
    import cudarpc as rpc

    lock = threading.Lock()
    total = 0

    class Tally:
        def add(self, amount):
            return add(amount)

    def add(amount):
        global total
        with lock:
            total += amount
            return total, Tally()

    def work():
        rpc.rpc_sync("worker1", add, args=(1,))
        theirs, tally = rpc.remote("worker1", Tally).rpc_sync().add(torch.tensor(2))
        print("result", int(theirs), total, type(tally) is Tally, rpc.rpc_sync("worker1", lambda: "lambda"))
        Tally.add = lambda self, amount: "patched"
        print(rpc.rpc_sync("worker1", Tally().add, args=(1,)))

    def run(rank):
        options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4, rpc_timeout=30)
        rpc.init_rpc(f"worker{rank}", rpc.BackendType.TENSORPIPE, rank, 2, options)
        if rank == 0:
            work()
        rpc.shutdown()

    if __name__ == "__main__":
        if sys.argv[1] == "torchrun":
            run(int(os.environ["RANK"]))
        elif sys.argv[1] == "spawn":
            mp.spawn(run, nprocs=2)
        else:
            with rpc.local_cluster(1):
                work()
"""


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "local_cluster"])
def test_one_script_under_every_launcher(python, launcher):
    port = free_port()
    python.environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [*(torchrun if launcher == "torchrun" else ()), python.write("ported.py", PORTED), launcher]
    assert python.run(*command) == ["result 3 0 True lambda", "patched"]
    assert launcher == "torchrun" or python.stderr == ""


def test_the_readmes_first_example(python):
    code, output = re.search(
        r"```python\n(.*?# -> (tensor[^\n]*).*?)```", (ROOT / "README.md").read_text(), re.S
    ).groups()
    assert python.run(python.write("first.py", code))[0] == output
    assert python.stderr == ""


NOTEBOOK = """
import dataclasses, os, sys, cudarpc
sys.path.append("library")
import helper

shared, own = cudarpc.RpcOptions(rpc_timeout=9), {"x": cudarpc.RpcOptions(rpc_timeout=7)}
with cudarpc.local_cluster(["x"], shared, own) as cluster:
    same_pid = cluster.pid("x") == cudarpc.rpc_sync("x", os.getpid)
    print(cluster.names, same_pid, cudarpc.rpc_sync("x", helper.answer))
    print(cudarpc.get_rpc_timeout(), cudarpc.rpc_sync("x", cudarpc.get_rpc_timeout))
    scale = 2

    @dataclasses.dataclass
    class Point:
        x: int

        def scaled(self):
            return Point(self.x * scale)

    first = cudarpc.rpc_sync("x", Point.scaled, (Point(1),))
    scale = 3
    print(first == Point(2), cudarpc.rpc_sync("x", Point.scaled, (first,)), first.scaled())
    for step in (1, 2):
        exec(f"def version(): return {step}")
        print(cudarpc.rpc_sync("x", version))

    def count():
        global scale
        scale += 1
        return scale

    print(cudarpc.rpc_sync("x", count), cudarpc.rpc_sync("x", count), scale)
    old = cluster.pid("x")
    cluster.restart("x")
    print(old != cluster.pid("x") == cudarpc.rpc_sync("x", os.getpid))
"""


def test_a_cluster_from_a_notebook(python):
    (python.directory / "library").mkdir()
    python.write("library/helper.py", "def answer(): return 42")
    lines = ["['x'] True 42", "9.0 7.0", "True Point(x=6) Point(x=6)", "1", "2", "4 5 3", "True"]
    assert python.run("-c", NOTEBOOK) == lines


DEFINED_LATE = """
    import sys, threading, cudarpc
    rank = int(sys.argv[1])
    cudarpc.init_rpc(f"w{rank}", None, rank, 2, cudarpc.RpcOptions(init_method=sys.argv[2]))
    lock, home = threading.Lock(), f"w{rank}"

    def same():
        return home

    def same_with_a_lock():
        with lock:
            return home

    if rank == 0:
        def different():
            return "w0's code"
    else:
        def different():
            return "w1's code"

    if rank == 0:
        while not cudarpc.rpc_sync(1, eval, ("hasattr(__import__('__main__'), 'different')", {})):
            pass
        print(*(cudarpc.rpc_sync(1, each) for each in (same, same_with_a_lock, different)))
    cudarpc.shutdown()
"""


def test_definitions_made_after_init_resolve_to_the_callees_own_if_the_code_is_the_same(python):
    script = python.write("late.py", DEFINED_LATE)
    url = f"file://{python.directory}/store"
    callee = python.start(script, 1, url)
    assert python.run(script, 0, url) == ["w1 w1 w0's code"]
    assert callee.wait(60) == 0


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


BUSY_CLUSTER = """
import ctypes, cudarpc
with cudarpc.local_cluster(1, cudarpc.RpcOptions(token="s3cret")) as cluster:
    print(cluster.pid("worker1"))
    cudarpc.rpc_sync("worker1", lambda: (print("busy"), ctypes.PyDLL(None).sleep(100)), timeout=0)
"""


@pytest.mark.parametrize("how", ["killed", "Ctrl-C"])
def test_children_end_with_their_parent_even_if_they_hold_the_gil(python, how):
    parent = python.start(python.write("busy.py", BUSY_CLUSTER))
    child = int(parent.stdout.readline())
    assert parent.stdout.readline() == "[worker1] busy\n"
    assert (
        b"s3cret"
        not in Path(f"/proc/{child}/cmdline").read_bytes() + Path(f"/proc/{child}/environ").read_bytes()
    )
    parent.kill() if how == "killed" else os.killpg(parent.pid, signal.SIGINT)
    eventually(lambda: not is_running(child))
    assert parent.communicate(timeout=60)[1].count("KeyboardInterrupt") == (how == "Ctrl-C")


def test_exiting_without_shutdown_does_not_hang(python):
    source = """
        import threading, cudarpc
        cudarpc.init_rpc("x", None, 0, 1, cudarpc.RpcOptions(init_method="file://%s/store"))
        future = cudarpc.rpc_async("x", lambda: threading.Event().wait())
        rref = cudarpc.remote("x", int)
        print(rref.to_here())
    """
    assert python.run(python.write("exits.py", source % python.directory)) == ["0"]
    assert python.stderr == ""


def test_importing_starts_no_thread_and_opens_no_socket(python):
    source = """
        import os, torch
        def usage():
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
        before = usage()
        import cudarpc
        print(usage() == before, torch.cuda.is_initialized())
    """
    assert python.run(python.write("imports.py", source)) == ["True False"]


def test_a_child_that_cannot_join_is_an_error_at_once():
    bad = {"x": cudarpc.RpcOptions(devices=["cuda:99"])}
    with (
        pytest.raises(cudarpc.RpcError, match="'x' exited with status 1"),
        cudarpc.local_cluster(["x"], None, bad),
    ):
        pytest.fail("the cluster started")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("x",), "count or a list"),
        ((-1,), "negative"),
        ((["x", "x"],), "'x' is used twice"),
        ((["main"],), "'main' is used twice"),
        ((["a b"],), "name"),
        ((1, {}), "RpcOptions"),
        ((1, None, {"typo": cudarpc.RpcOptions()}), "'typo'"),
    ],
)
def test_bad_arguments_to_local_cluster(arguments, text):
    with pytest.raises((TypeError, ValueError), match=text), cudarpc.local_cluster(*arguments):
        pytest.fail("the cluster started")
