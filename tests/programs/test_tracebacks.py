"""The tools that show an exception, on one that a worker has raised."""

import io
import pdb
import re
import sys
import traceback

import jupyter_client
import pytest
import rich.console
import rich.traceback

import cudarpc
from tests.programs.conftest import ROOT
from tests.puppets import TIMEOUT


def divide(numerator):
    unrelated = 1
    return unrelated + numerator / 0


def plain():
    divide(1)


def with_cause():
    try:
        divide(1)
    except ZeroDivisionError as error:
        raise KeyError("outer") from error


def with_context():
    try:
        divide(1)
    except ZeroDivisionError:
        raise KeyError("outer")  # noqa: B904


def in_a_group():
    try:
        divide(1)
    except ZeroDivisionError as error:
        raise ExceptionGroup("outer", [error, TypeError("other")]) from None


@pytest.fixture(params=[plain, with_cause, with_context, in_a_group])
def raised(request, _notebook_workers):
    with pytest.raises(Exception) as caught:
        cudarpc.rpc_sync("a", request.param)
    caught.function = request.param
    return caught


def test_the_traceback_module_shows_what_it_would_here(raised):
    def from_divide(error):
        text = "".join(traceback.format_exception(error))
        return re.search(r"(?s)line \d+, in divide\n.*?ZeroDivisionError", text)[0]

    with pytest.raises(raised.type) as local:
        raised.function()
    assert from_divide(raised.value) == from_divide(local.value)
    assert "~^~" in from_divide(raised.value)


@pytest.mark.parametrize("style", ["long", "short", "native"])
def test_pytest(raised, style):
    text = str(raised.getrepr(style=style, showlocals=True, funcargs=True))
    assert "return unrelated + numerator / 0" in text
    if style == "long" and raised.function is not in_a_group:  # for a group it uses the traceback module
        assert "def divide(numerator):\n        unrelated = 1\n>" in text


def test_rich(raised):
    console = rich.console.Console(file=io.StringIO(), width=200)
    console.print(
        rich.traceback.Traceback.from_exception(raised.type, raised.value, raised.tb, show_locals=True)
    )
    assert re.search(r"❱ +\d+ .*return unrelated \+ numerator / 0", console.file.getvalue())


def test_pdb(raised):
    output = io.StringIO()
    commands = io.StringIO("where\nlonglist\nargs\np 6 * 7\nup\nup\nquit\n")
    debugger = pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False)
    debugger.use_rawinput = False
    debugger.reset()
    tracer = sys.gettrace()
    try:
        debugger.interaction(None, raised.tb)
    finally:
        sys.settrace(tracer)
    text = output.getvalue()
    assert f"){raised.function.__name__}()" in text
    assert re.search(r"\d+ +->\s+(return unrelated|raise )", text)
    assert "42" in text
    assert "***" not in text


CELLS = """
import cudarpc, contextlib
cleanup = contextlib.ExitStack()
cleanup.enter_context(cudarpc.local_cluster(["a"]))
def divide(x):
    return x / 0
def wrapping():
    try:
        divide(1)
    except ZeroDivisionError as error:
        raise KeyError("outer") from error
def grouping():
    try:
        wrapping()
    except KeyError as error:
        raise ExceptionGroup("several", [error])
cache = {}
def remember(key):
    cache[key] = 0
    return len(cache)
"""


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Runs a cell in a real Jupyter kernel, and returns what it shows."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = jupyter_client.KernelManager(ip="127.0.0.1")
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    client.start_channels()

    def run(source):
        shown = []

        def show(message):
            content = message["content"]
            shown.extend([*content.get("traceback", ()), content.get("data", {}).get("text/plain", "")])
            shown.append(content.get("text", ""))  # an exception group is printed

        client.execute_interactive(source, timeout=TIMEOUT, output_hook=show, stop_on_error=False)
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(shown)).strip()

    try:
        client.wait_for_ready(timeout=TIMEOUT)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_jupyter_kernel(notebook):
    assert notebook(f"{CELLS}\nNone") == ""
    for mode in ("Context", "Verbose", "Plain"):
        notebook(f"%xmode {mode}")
        for call in ("divide, (1,)", "wrapping", "grouping"):
            shown = notebook(f"cudarpc.rpc_sync('a', {call})")
            assert "Raised on worker 'a'" in shown
            assert "return x / 0" in shown
    assert notebook("[cudarpc.rpc_sync('a', remember, (key,)) for key in 'xyz']") == "[1, 2, 3]"
    assert notebook("cleanup.close()") == ""
