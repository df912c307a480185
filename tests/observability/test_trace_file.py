"""The trace's file: paths good and bad, and failures on the way."""

import os
import resource
import signal
import stat

import pytest

import cudarpc
from tests import internals
from tests.observability.traces import Trace


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("missing/trace.json", FileNotFoundError),
        (".", IsADirectoryError),
        ("", IsADirectoryError),
        ("new/", IsADirectoryError),
        ("file/trace.json", NotADirectoryError),
        ("pipe", OSError),
        ("x" * 300, OSError),
    ],
)
def test_a_bad_path_fails_before_the_work(tmp_path, monkeypatch, name, error):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    os.mkfifo("pipe")
    with pytest.raises(error, match="Cannot write a trace there") as raised, cudarpc.trace(name):
        pytest.fail("the block ran")
    assert raised.value.filename == os.path.realpath(name)
    assert sorted(os.listdir()) == ["file", "pipe"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"path": None}, TypeError), ({"max_events": 0}, ValueError), ({"max_events": "many"}, TypeError)],
)
def test_bad_arguments_are_named(path, arguments, error):
    with pytest.raises(error, match=next(iter(arguments))), cudarpc.trace(**{"path": path} | arguments):
        pytest.fail("the block ran")


@pytest.mark.parametrize("name", ["~/a b.json", "relative.json.gz", "link", "x" * 255])
def test_paths_work_as_people_type_them(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("target")
    with cudarpc.trace(name):
        os.chdir("/")
    assert Trace(tmp_path / name.removeprefix("~/")).workers == [f"process {os.getpid()}"]
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_file_is_replaced_only_at_the_end_even_by_an_exception(path, error):
    path.write_text("old")
    mode = stat.S_IMODE(path.stat().st_mode)
    with pytest.raises(error), cudarpc.trace(path):
        assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])
        raise error
    assert Trace(path).workers and list(path.parent.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize("raised", [None, ZeroDivisionError])
def test_a_failed_write_keeps_the_old_file_and_hides_no_exception(stage, path, raised):
    def program():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
        with cudarpc.trace(path):
            if raised:
                raise raised

    path.write_text("old")
    process = stage.puppet()
    with pytest.raises(raised or OSError):
        process.run(program)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])
    assert ["could not be written" in line for line in process.log()] == [True] * bool(raised)


def test_a_forked_child_neither_records_nor_writes(stage, path):
    def program():
        with cudarpc.trace(path):
            if child := os.fork():
                return os.waitpid(child, 0)[1], path.exists()
            recording = internals.module("_tensors.remat_hooks").TraceHook.watcher is not None
        os._exit(recording)

    assert stage.puppet().run(program) == (0, False)
    assert Trace(path).workers
