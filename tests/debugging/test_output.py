"""What workers print reaches the driver."""

import contextlib
import ctypes
import logging
import os
import random
import re
import subprocess
import sys
import threading
import warnings

import pytest

import cudarpc
from cudarpc.launchers import Command
from tests.debugging import stopping
from tests.internals import Folding, Lines
from tests.puppets import eventually


@pytest.fixture(scope="module")
def cluster():
    with cudarpc.local_cluster(6) as started:
        yield started


class Screen:
    """This process's standard output and error. While `open` is clear, a write blocks."""

    def __init__(self):
        self.text = ""
        self.open = threading.Event()
        self.open.set()

    def write(self, text):
        self.open.wait()
        self.text += text

    def flush(self):
        pass

    def lines_until(self, last):
        eventually(lambda: last in self.text[-10_000:], last)
        return self.text.splitlines()


@contextlib.contextmanager
def screens():
    with contextlib.redirect_stdout(Screen()) as out, contextlib.redirect_stderr(Screen()) as err:
        yield out, err


def speak():
    print("printed é")
    ctypes.CDLL(None).printf(b"from C\n")
    subprocess.run(["echo", "from a child"], check=True)
    os.write(1, b"\x1b]0;title\x07\xff\x08\n")
    logging.getLogger("user").warning("logged")
    warnings.warn("warned", stacklevel=1)
    print("no newline", end="", flush=True)


def test_prints_logs_and_warnings_are_marked_and_stay_text(cluster):
    with screens() as (out, err):
        cudarpc.rpc_sync("worker1", speak)
        expected = ["printed é", "from C", "from a child", "\\x1b]0;title\\x07\ufffd\\x08", "no newline"]
        assert out.lines_until("no newline") == [f"[worker1] {line}" for line in expected]
        assert re.match(r"\[worker1\] logged\n\[worker1\] .*UserWarning: warned", err.text)


def test_a_line_from_many_workers_is_folded(cluster):
    def count(line):
        names, more = re.fullmatch(r"\[(.*?)(?: and (\d+) more)?\] same", line).groups()
        return len(names.split(", ")) + int(more or 0)

    with screens() as (out, _):
        cudarpc.futures.wait_all([cudarpc.rpc_async(name, print, ("same",)) for name in cluster.names])
        eventually(lambda: sum(map(count, out.text.splitlines())) == 6)
        assert len(out.text.splitlines()) < 6


def flood():
    for _ in range(640):
        os.write(1, (b"x" * 99 + b"\n") * 1000)
    print("the end")


def test_a_flood_neither_blocks_its_worker_nor_piles_up(cluster):
    with screens() as (out, _):
        out.open.clear()
        try:
            cudarpc.rpc_sync("worker1", flood)
        finally:
            out.open.set()
        assert out.lines_until("the end")[-1] == "[worker1] the end"
        assert "were dropped" in out.text
        assert len(out.text) < 5 << 20


def test_a_driver_with_no_terminal_refuses_a_breakpoint(cluster):
    if os.isatty(0):
        pytest.skip("pytest has left the terminal open")
    with pytest.raises(cudarpc.RpcError, match="the driver has no terminal or notebook"):
        cudarpc.rpc_sync("worker1", stopping.double, (1,))


def test_a_crash_says_where_and_a_restarted_worker_is_heard(cluster):
    with screens() as (out, err):
        with pytest.raises(cudarpc.WorkerLostError):
            cudarpc.rpc_sync("worker2", ctypes.string_at, (0,))
        assert "[worker2] Fatal Python error: Segmentation fault" in err.lines_until("string_at")
        cluster.restart("worker2")
        cudarpc.rpc_sync("worker2", print, ("back",))
        assert "[worker2] back" in out.lines_until("back")


def test_closing_shows_the_last_lines(cluster):
    with screens() as (out, _):
        cudarpc.rpc_sync("worker1", print, ("\n".join(map(str, range(30_000))),))
        cluster.close()
    assert out.text.splitlines() == [f"[worker1] {number}" for number in range(30_000)]


def test_a_far_cluster_gets_its_code_again_after_a_restart_and_can_be_quiet(
    cluster, tmp_path, capfd, monkeypatch
):
    cluster.close()
    (tmp_path / "only_here.py").write_text("def hello():\n    print('quiet')\n    return 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    module = __import__("only_here")
    options = {"code": [module], "forward_output": False, "env": {"far": {"TMPDIR": tmp_path}}}
    try:
        with cudarpc.cluster(Command({"far": []}), **options) as far:
            assert cudarpc.rpc_sync("far", module.hello) == 7
            far.restart("far")
            assert cudarpc.rpc_sync("far", module.hello) == 7
    finally:
        del sys.modules["only_here"]
    assert "quiet" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("form", ["\r{}%", "\n\r{}%\x1b[A", "\n\n\r{}%\x1b[A\x1b[A"])
def test_a_progress_bar_shows_now_and_then(form):
    lines, shown = Lines(), []
    for percent in range(101):
        now = percent / 10
        for part in re.split(r"(?=\r|\x1b)", form.format(percent)):  # tqdm flushes after each
            shown += lines.feed(part.encode(), now) + lines.overdue(now)
    shown += lines.feed(b"\nnext\n", 11) + lines.finish()
    assert shown[-2:] == ["100%", "next"]
    assert 4 <= len(shown) <= 6


def test_folding_loses_nothing_and_keeps_each_workers_order():
    rng = random.Random(0)
    for _ in range(200):
        folding, shown, printed = Folding(), [], {name: [] for name in "abc"}
        for step in range(40):
            name, text = rng.choice("abc"), rng.choice("vwxyz")
            printed[name].append(text)
            shown += folding.add(name, (text, False), step / 20) + folding.overdue(step / 20)
        shown += folding.finish()
        for name, texts in printed.items():
            assert [line[-1] for line, _ in shown if name in line[:-1]] == texts
