import os
import re
import subprocess
import sys

from tests.programs.conftest import ROOT


def test_the_data_parallel_example_learns_under_a_budget_and_exits_cleanly():
    command = [sys.executable, ROOT / "examples" / "data_parallel.py", "--epochs", "1", "--budget", "1.5MB"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (done.returncode, done.stderr) == (0, "")
    first, second = re.findall(r"accuracy ([\d.]+)%, weights sum to (\S+), (\d+) recomputations", done.stdout)
    assert float(first[0]) > 50 and int(first[2]) > 0
    assert first[:2] == second[:2]
