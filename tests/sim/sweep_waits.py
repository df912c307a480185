"""Removes each wait, poll and `record_stream` from the device path in turn, and expects a test to fail.

    python -m tests.sim.sweep_waits [PATTERN]

It takes some minutes, so it is run by hand. PATTERN picks removals by file, line and text.
They are found in the syntax tree, so a new wait joins the sweep by itself. It works on a copy.
Read the failure under each removal: one that has nothing to do with it proves nothing.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
CORE = [f"sim/test_{name}.py" for name in ("future_rules", "rpc_references", "rpc_scenarios", "rpc_faults")]
SUITES = {
    "_devices/*.py": CORE,
    "_wire/objects.py": CORE,
    "_refs/owned.py": CORE,
    "agent/_c*.py": CORE,
    "agent/_outboxes.py": ["sim/test_rpc_faults.py"],
    "futures/*.py": CORE,
    "_serving/*.py": ["sim/test_serving.py"],
    "autograd/*.py": ["sim/test_autograd_streams.py"],
    "collectives/_member.py": ["sim/test_collectives.py"],
    "remat/_memory.py": ["remat/test_streams.py"],
}
ORDERING = {
    *("record", "record_stream", "wait_event", "wait_stream", "synchronize", "finalize"),
    *("order_current_streams", "make_safe_on_any_stream", "make_safe", "_outlast", "_mark_work"),
    *("torch_waits_for_cupy", "cupy_waits_for_torch"),
}


def replacement(node):
    """What stands in for `node` once its ordering is gone, or None if it orders nothing."""
    if not isinstance(node, ast.Call):
        return None
    text = ast.unparse(node.func)
    name = text.rpartition(".")[2]
    if name == "query":
        return "True"
    if name in ("StreamGuard", "on_idle_streams"):
        return "__import__('contextlib').nullcontext()"
    if text == "self.device_bytes.wait" or text == "self._future.wait":
        return (
            f"({text.removesuffix('.wait')}._await_completion(None), {text.removesuffix('wait')}value())[1]"
        )
    if name in ORDERING or (name == "wait" and "event" in text):
        return "__import__('types').SimpleNamespace()"
    return None


def removals(package):
    for path, suites in sorted(
        (path, SUITES[pattern]) for pattern in SUITES for path in package.glob(pattern)
    ):
        lines = path.read_bytes().splitlines(keepends=True)
        for node in ast.walk(ast.parse(b"".join(lines))):
            if (new := replacement(node)) is not None:
                before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
                after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
                description = f"{path.relative_to(package)}:{node.lineno} {ast.unparse(node)[:70]}"
                yield description, path, before + new.encode() + after, suites


def first_failure(copy, suites, about_cupy=False):
    suites = [f"tests/{suite}" for suite in suites]
    command = [sys.executable, "-B", "-m", "pytest", "-qx", "--tb=no", "-p", "no:cacheprovider", *suites]
    command += ["-k", "cupy"] if about_cupy else []
    done = subprocess.run(
        command,
        cwd=copy,
        env=os.environ | {"PYTHONPATH": copy, "COLUMNS": "300"},
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1):
        raise SystemExit(done.stdout + done.stderr)
    return next((line for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))), None)


def main(wanted=""):
    survivors = 0
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("cudarpc", "protos", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        chosen = [each for each in removals(Path(copy, "cudarpc")) if re.search(wanted, each[0])]
        for needed in {tuple(suites) for *_, suites in chosen}:
            if failure := first_failure(copy, needed):
                raise SystemExit(f"{failure} fails with nothing removed")
        for description, path, source, suites in chosen:
            original = path.read_bytes()
            path.write_bytes(source)
            failure = first_failure(copy, suites, about_cupy="cupy" in description)
            path.write_bytes(original)
            survivors += failure is None
            print(f"{description}\n    {failure or 'NO TEST FAILS'}", flush=True)
    sys.exit(f"{survivors} removals went unnoticed" if survivors else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
