"""Whole programs, run as a user runs them."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


class Python:
    def __init__(self, directory):
        self.directory = directory
        self.environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
        self._started = []

    def write(self, name, source):
        (self.directory / name).write_text(textwrap.dedent(source))
        return name

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *map(str, arguments)]
        self._started.append(
            subprocess.Popen(
                command, cwd=self.directory, env=self.environment, text=True, process_group=0, **pipes
            )
        )
        return self._started[-1]

    def run(self, *arguments, status=0):
        process = self.start(*arguments)
        out, self.stderr = process.communicate(timeout=110)
        assert process.returncode == status, self.stderr
        return out.splitlines()

    def close(self):
        for process in self._started:
            with process:
                process.kill()


@pytest.fixture
def python(tmp_path):
    python = Python(tmp_path)
    yield python
    python.close()
