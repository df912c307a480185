"""Workers with different versions of cudarpc or of Python."""

import os
import subprocess
import sys

import pytest

import cudarpc
from tests import handlers, internals
from tests.programs.conftest import ROOT
from tests.puppets import eventually

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
OURS = f"cudarpc {cudarpc.__version__} on Python {PYTHON}"


def claim(version=cudarpc.__version__, python=PYTHON, protocol=None):
    internals.set_limit("agent._agent", "__version__", version)
    internals.set_limit("agent._agent", "python_version", lambda: python)
    for module in ("handshake", "sessions") if protocol else ():
        internals.set_limit(f"agent._transport.connecting.{module}", "PROTOCOL_VERSION_CURRENT", protocol)


def odd_puppet(stage, **versions):
    puppet = stage.puppet()
    puppet.run(claim, **versions)
    return puppet


@pytest.mark.parametrize(
    ("versions", "rank", "theirs"),
    [
        ({"python": "3.9"}, 0, f"cudarpc {cudarpc.__version__} on Python 3.9"),
        ({"version": "7.0.1"}, 1, f"cudarpc 7.0.1 on Python {PYTHON}"),
        ({"version": "", "python": "", "protocol": 2}, 0, "cudarpc 0.1.0"),
    ],
    ids=["python", "cudarpc", "protocol"],
)
def test_both_workers_fail_and_name_both_versions(stage, versions, rank, theirs):
    odd = stage.joining("odd", rank, 2, odd_puppet(stage, **versions))
    for puppet in (stage.joining("usual", 1 - rank, 2), odd):
        with pytest.raises(cudarpc.MisconfiguredError) as caught:
            puppet.result()
        assert f"'usual' has {OURS}" in str(caught.value) and f"'odd' has {theirs}" in str(caught.value)


def test_a_running_group_warns_and_goes_on_taking_others(stage):
    first = stage.joined("first", 0, None)
    odd = stage.joining("odd", 1, None, odd_puppet(stage, python="3.9"))
    with pytest.raises(cudarpc.MisconfiguredError, match=r"Python 3\.9"):
        odd.result()
    assert eventually(lambda: [line for line in first.log() if "WARNING" in line and "Python 3.9" in line])
    assert stage.joined("second", 1, None).run(handlers.worker_names) == ["first", "second"]


def test_a_store_file_from_before_an_upgrade_is_no_obstacle(stage, tmp_path):
    url = f"file://{tmp_path}/store"
    stage.joined("x", 0, 1, odd_puppet(stage, version="", protocol=2), init_method=url).kill()
    x, y = stage.group(["x", "y"], init_method=url)
    assert x.run(cudarpc.rpc_sync, "y", os.getpid) == y.pid


def test_the_core_refuses_to_load_with_the_gil_off():
    source = "import sys; sys._is_gil_enabled = lambda: False; import cudarpc._native.core"
    ran = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, cwd=ROOT, timeout=60)
    assert ran.returncode == 1 and "ImportError: cudarpc needs the GIL" in ran.stderr
