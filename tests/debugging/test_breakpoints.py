"""`breakpoint()` in a handler, from a real terminal and from a real Jupyter kernel."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pexpect
import pytest
from jupyter_client.manager import start_new_kernel

import cudarpc
from tests.debugging import stopping
from tests.notebook import Notebook
from tests.puppets import TIMEOUT, eventually

START = (
    "import cudarpc; from cudarpc import *; from tests.debugging.stopping import *; "
    "cluster = local_cluster(['a', 'b'], max_restarts=1); print('started')"
)
PDB = r"\(Pdb\) "
SHORT = 1.0
ROOT = Path(__file__).parents[2]


class Terminal:
    """An interactive Python on a pseudo-terminal."""

    def __init__(self):
        variables = os.environ | {"PYTHON_BASIC_REPL": "1", "TERM": "dumb", "PYTHONBREAKPOINT": ""}
        self.child = pexpect.spawn(
            sys.executable, ["-q"], timeout=TIMEOUT, encoding="utf-8", echo=False, cwd=ROOT, env=variables
        )
        self.child.expect(">>> ")
        self.type(START)

    def type(self, line, until=">>> "):
        self.child.sendline(line)
        return self.read(until)

    def read(self, until=">>> "):
        self.child.expect(until)
        return self.child.before.replace("\r\n", "\n")


@pytest.fixture(scope="module")
def terminal():
    made = Terminal()
    yield made
    made.child.close(force=True)


def test_pdb_inspects_changes_and_steps(terminal):
    shown = terminal.type("rpc_sync('a', double, (21,))", PDB)
    assert re.match(
        r"\[a\] before 21\nWorker 'a' has stopped in double\(\)\n> .*stopping.py\(\d+\)double", shown
    )
    assert terminal.type("p number, cudarpc.get_worker_info().name", PDB) == "(21, 'a')\n"
    assert terminal.type("print('\\x1b[2J')", PDB) == "\\x1b[2J\n"
    assert terminal.type("where", PDB).count(".py(") == 1
    terminal.type("!number = 50", PDB)
    assert "return number" in terminal.type("until 13", PDB)
    assert "--Return--" in terminal.type("next", PDB)
    assert terminal.type("next").strip() == "100"  # a step out of the handler ends the session


def test_neither_the_call_nor_those_that_wait_for_it_time_out(terminal):
    terminal.type(f"it = actor('a', Actor); it.rpc_sync().next(); t = {SHORT}")
    calls = "it.rpc_async(t).stop(), it.rpc_async(t).next(), rpc_async('b', relay, ('a', 4, t), timeout=t)"
    terminal.type(f"futures.wait_all([{calls}]) + list(rpc_stream('b', items, timeout=t))", PDB)
    time.sleep(1.5 * SHORT)
    assert terminal.type("p 'one at a time'", PDB).count("has stopped") == 0
    assert "has stopped" in terminal.type("continue", PDB)
    assert "has stopped in items" in terminal.type("continue", PDB)
    time.sleep(1.5 * SHORT)
    assert "['stopped', 'next', 8, True]" in terminal.type("continue")
    assert "RpcTimeoutError" in terminal.type("import time; rpc_sync('a', time.sleep, (2,), timeout=0.01)")


def test_a_call_in_a_pools_queue_does_not_time_out(terminal):
    terminal.type("pool = ActorPool(['a'], Actor); pool.any().next().wait()")
    terminal.type(f"futures.wait_all([pool.any({SHORT}).stop(), pool.any({SHORT}).next()])", PDB)
    time.sleep(1.5 * SHORT)
    assert "['stopped', 'next']" in terminal.type("continue")


def test_an_async_handler_steps_over_an_await(terminal):
    terminal.type("rpc_sync('a', double_later, (4,))", PDB)
    assert "return number * 2" in terminal.type("until 19", PDB)
    assert terminal.type("continue").strip() == "8"


@pytest.mark.parametrize("key", ["quit\n", "\x04"])
def test_quitting_ends_the_call(terminal, key):
    terminal.type("rpc_sync('a', double, (1,))", PDB)
    terminal.child.send(key)
    assert "BdbQuit: The debugger was quit" in terminal.read()


def test_ctrl_c_ends_every_stopped_handler(terminal):
    calls = "calls = [rpc_async('a', double, (1,)), rpc_async('a', relay, ('b', 1, 0))]"
    terminal.type(f"{calls}; futures.wait_all(calls)", PDB)
    eventually(lambda: terminal.type("p cudarpc.stats('main').handlers_running", PDB).endswith("1\n"))
    terminal.child.sendintr()
    terminal.read("KeyboardInterrupt")
    terminal.read()
    for index in range(2):
        assert "BdbQuit" in terminal.type(f"calls[{index}].wait()")


def test_a_stop_waits_while_python_has_the_terminal(terminal):
    terminal.type("call = rpc_async('a', double, (3,))")
    terminal.read("has stopped")
    assert "42" in terminal.type("6 * 7")
    terminal.type("call.wait()", PDB)
    assert terminal.type("continue").strip() == "6"


def test_a_worker_that_dies_frees_the_terminal(terminal):
    pid = int(terminal.type("cluster.pid('b')"))
    terminal.type("rpc_sync('b', double, (1,))", PDB)
    os.kill(pid, signal.SIGKILL)
    assert "WorkerLostError" in terminal.read()
    terminal.type("rpc_sync('a', double, (1,))", PDB)
    assert terminal.type("continue").strip().endswith("2")


def test_outside_a_handler_it_is_pythons_own(terminal):
    terminal.type("double(5)", PDB)
    assert terminal.type("p number", PDB).strip() == "5"
    assert "10" in terminal.type("continue")


def test_a_driver_that_dies_leaves_no_stopped_worker(terminal):
    pid = int(terminal.type("cluster.pid('a')").split()[-1])
    terminal.type("rpc_sync('a', double, (1,))", PDB)
    terminal.child.kill(signal.SIGKILL)
    status = Path(f"/proc/{pid}/status")
    eventually(lambda: not status.exists() or "zombie" in status.read_text())


def test_with_no_driver_it_raises_and_the_users_settings_hold(stage):
    main, worker = stage.group(["main", "w"])
    with pytest.raises(cudarpc.RpcError, match="'w' has no driver to attach to"):
        main.run(cudarpc.rpc_sync, "w", stopping.double, (1,))
    worker.run(lambda: os.environ.update(PYTHONBREAKPOINT="0"))
    assert main.run(cudarpc.rpc_sync, "w", stopping.double, (1,)) == 2
    worker.run(cudarpc.shutdown, False)
    assert worker.run(lambda: sys.breakpointhook is sys.__breakpointhook__)


def test_a_notebook_shows_output_and_the_debugger_in_the_cell_that_runs():
    manager, client = start_new_kernel(startup_timeout=TIMEOUT, cwd=ROOT)
    try:
        notebook = Notebook(client)
        notebook.run(START)
        assert "started" in notebook.output()
        notebook.run("rpc_sync('a', print, ('hello',))")
        assert notebook.output() == "[a] hello\n"
        notebook.run("rpc_sync('a', double, (21,))")
        notebook.answer("p number + 100")
        notebook.answer("continue")
        assert re.fullmatch(r"(?s)\[a\] before 21\nWorker 'a' has stopped.*\n121\n42", notebook.output())

        notebook.run("rpc_async('a', relay, ('b', 1, 0)).wait()")
        notebook.prompt()
        manager.interrupt_kernel()
        assert "KeyboardInterrupt" in notebook.output()
        notebook.run("cluster.pid('b')")
        pid = int(notebook.output().split()[-1])
        notebook.run("rpc_sync('b', double, (1,))")
        notebook.prompt()
        os.kill(pid, signal.SIGKILL)
        assert "WorkerLostError" in notebook.output()
        notebook.run("input('yours')")  # no abandoned prompt takes this answer
        assert notebook.prompt() == "yours"
        client.input("mine")
        assert "'mine'" in notebook.output()

        notebook.run("rpc_sync('a', double, (1,))", allow_stdin=False)
        assert "no driver to attach to" in notebook.output()
        notebook.run("stacks('a')")
        assert "No handler is running." in notebook.output()
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
