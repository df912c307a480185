"""Runs the repository's scripts from a checkout that need not be installed."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_script(path, *arguments, also_on_path=()):
    """Returns what it printed."""
    search = [*map(str, also_on_path), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search), "COLUMNS": "160"}
    done = subprocess.run(
        [sys.executable, ROOT / path, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
