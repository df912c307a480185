"""Removes each wait, poll and `record_stream` from the device path in turn, and expects a test to fail.

    python -m tests.sim.sweep_waits [PATTERN]

It takes some minutes, so it is run by hand. PATTERN picks removals by file, line and text.
They are found in the syntax tree, so a new wait joins the sweep by itself. It works on a copy.
Read the failure under each removal: one that has nothing to do with it proves nothing.
Some run on the emulator, in the Python that `make test-cuda` sets up or else in `$CUDA_PYTHON`.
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
CUDA_PYTHON = os.environ.get("CUDA_PYTHON", ROOT / ".venv-cuda/bin/python")
CORE = [f"sim/test_{name}.py" for name in ("future_rules", "rpc_scenarios", "rpc_references", "rpc_faults")]
SUITES = {
    "_devices/*.py": CORE,
    "_wire/device_values.py": CORE[1:],
    "_rpc/refs/owned.py": CORE[1:],
    "_rpc/turns.py": CORE[1:],
    "_rpc/batching/*.py": CORE[1:],
    "agent/_calls/*.py": CORE[1:],
    "agent/_transfers/*.py": ["sim/test_rpc_faults.py"],
    "futures/*.py": CORE,
    "_serving/*.py": ["sim/test_serving.py"],
    "autograd/*.py": ["sim/test_autograd_streams.py", "sim/test_rpc_scenarios.py"],
    "collectives/_member.py": ["sim/test_collectives.py"],
    "remat/_storage/*.py": ["remat/test_streams.py"],
}
ON_THE_EMULATOR = {
    "cupy": ["gpu/test_calls.py::test_cupy_scenario"],
    r"event_watcher|slots\.py": ["cuda/test_call_costs.py", "cuda/test_busy_streams.py"],
    "_member.*make_safe": ["cuda/test_nccl_order.py"],
}
"""By a pattern for the removal, the suites that take the place of its file's."""
ORDERING = {
    *("record", "record_stream", "wait_event", "wait_stream", "synchronize", "hold_back"),
    *("keep_for", "wait_when_freed", "order_current_streams", "make_safe_on_any_stream", "make_safe"),
    *("mark_work", "torch_waits_for_cupy", "cupy_waits_for_torch"),
}


def replacement(node):
    """What stands in for `node` once its ordering is gone, or None if it orders nothing."""
    if not isinstance(node, ast.Call):
        return None
    text = ast.unparse(node.func)
    name = text.rpartition(".")[2]
    if name in ("query", "ended"):
        return "True"
    if name in ("StreamGuard", "on_pool_streams"):
        return "__import__('contextlib').nullcontext()"
    if text == "self._future.wait":
        return (
            f"({text.removesuffix('.wait')}._await_completion(None), {text.removesuffix('wait')}value())[1]"
        )
    if name in ORDERING or (name == "wait" and "event" in text):
        return "__import__('types').SimpleNamespace()"
    return None


def removals(package):
    if stale := [pattern for pattern in SUITES if not any(package.glob(pattern))]:
        raise SystemExit(f"{stale} match no file")
    for path, suites in sorted(
        (path, SUITES[pattern]) for pattern in SUITES for path in package.glob(pattern)
    ):
        lines = path.read_bytes().splitlines(keepends=True)
        for node in ast.walk(ast.parse(b"".join(lines))):
            if (new := replacement(node)) is not None:
                before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
                after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
                description = f"{path.relative_to(package)}:{node.lineno} {ast.unparse(node)[:70]}"
                special = (ON_THE_EMULATOR[each] for each in ON_THE_EMULATOR if re.search(each, description))
                needed = next(special, suites)
                yield description, path, before + new.encode() + after, needed


def first_failure(copy, suites):
    command = [
        "-m",
        "pytest",
        "-qx",
        "--tb=no",
        "-p",
        "no:cacheprovider",
        *(f"tests/{each}" for each in suites),
    ]
    if suites[0].startswith(("gpu/", "cuda/")):
        command = [CUDA_PYTHON, "-B", "-m", "tests.emulator", *command]
    else:
        command = [sys.executable, "-B", *command]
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
            failure = first_failure(copy, suites)
            path.write_bytes(original)
            survivors += failure is None
            print(f"{description}\n    {failure or 'NO TEST FAILS'}", flush=True)
    sys.exit(f"{survivors} removals went unnoticed" if survivors else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
