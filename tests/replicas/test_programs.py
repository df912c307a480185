import re

from tests.programs.conftest import ROOT, python  # noqa: F401


def test_the_data_parallel_example_learns_under_a_budget(python):  # noqa: F811
    lines = python.run(ROOT / "examples" / "data_parallel.py", "--epochs", 1, "--budget", "1.5MB")
    results = re.findall(r"accuracy ([\d.]+)%, weights sum to (\S+), (\d+) recomputations", "\n".join(lines))
    (accuracy, checksum, recomputations), other = results
    assert float(accuracy) > 50 and int(recomputations) > 0
    assert other[:2] == (accuracy, checksum)
    assert python.stderr == ""
