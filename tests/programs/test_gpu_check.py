"""How `make gpu-check` treats checks that fail or hang, and a machine that lacks something."""

import tomllib
from pathlib import Path

from tests.programs.conftest import ROOT
from tests.puppets import eventually, free_port
from tools.gpu_check import packages, running
from tools.gpu_check.running import Check, run_all

HANGS = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if child := os.fork():
    print(child, flush=True)
time.sleep(100)
"""


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_it_goes_on_after_a_failure_and_reports_each_check(tmp_path):
    checks = [Check("fails", 1, ["-c", "1 / 0"]), Check("passes", 1, ["-c", "print(6 * 7)"])]
    assert not run_all(checks, 100, tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    for text in ("| fails | failed with status 1 |", "| passes | passed |", "ZeroDivisionError", "    42\n"):
        assert text in report
    assert run_all(checks[1:], 100, tmp_path / "report.md")


def test_a_check_that_hangs_is_ended_with_its_children_and_leaves_time_for_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "GRACE", 0.1)
    hangs, passes = Check("hangs", 1, ["-Sc", HANGS]), Check("passes", 1, ["-Sc", ""])
    run_all([hangs, passes], 4, tmp_path / "report.md")
    assert (hangs.verdict, passes.verdict) == ("ran out of time", "passed")
    eventually(lambda: has_ended(int(hangs.output)))


def test_with_no_gpu_it_fails_at_once_and_says_why(python):
    python.environment["CUDA_VISIBLE_DEVICES"] = ""
    printed = python.run("-m", "tools.gpu_check", "--report=report.md", status=1)
    assert any(line.endswith("finds no CUDA device.") for line in printed)
    assert "| The demo | not run |" in (python.directory / "report.md").read_text()


def test_it_says_what_to_install(python):
    hide = "import runpy, sys; sys.modules['rich'] = sys.modules['grpc_health'] = None; "
    python.run("-c", hide + "runpy.run_module('tools.gpu_check.packages', run_name='__main__')", status=1)
    assert python.stderr.endswith(" -m pip install rich\n")


def test_it_looks_for_every_dependency():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {each.partition(">")[0] for each in declared} - set(packages.NEEDED) == {
        "cryptography",
        "grpcio-health-checking",
        "grpcio-reflection",
    }


def test_a_worker_runs_without_the_packages_that_it_does_not_look_for(python):
    script = f"""
        import sys, torch, cudarpc
        sys.modules["grpc_health"] = sys.modules["grpc_reflection"] = None
        sys.modules["cryptography"] = None
        cudarpc.init_rpc("a", None, 0, 1, cudarpc.RpcOptions(init_method="tcp://127.0.0.1:{free_port()}"))
        weights, sums = torch.zeros(3), []
        for _ in range(2):
            weights.data += 1  # which only a hash of the captured tensor shows
            sums.append(cudarpc.rpc_sync("a", lambda: weights.sum().item()))
        print(sums)
        cudarpc.shutdown()
    """
    assert python.run(python.write("script.py", script)) == ["[3.0, 6.0]"]
