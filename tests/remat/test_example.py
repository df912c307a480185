import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "remat_resnet.py"


def test_the_resnet_example_learns_within_its_budget():
    command = [sys.executable, EXAMPLE, "--device", "cpu", "--steps", "2"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    steps = re.findall(r"loss ([\d.]+), peak (\d+) MiB, \d+ evictions, (\d+) recomputations", output)
    (first, _, _), (second, peak, recomputations) = (map(float, step) for step in steps)
    assert second < first and peak <= 260 and recomputations > 0
