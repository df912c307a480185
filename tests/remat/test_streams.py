import subprocess
import sys
from pathlib import Path


def test_on_the_simulated_device():
    """The simulator becomes the accelerator of the whole process, so its tests get one of their own."""
    here = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(here / "on_sim.py")]
    done = subprocess.run(command, cwd=here.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
