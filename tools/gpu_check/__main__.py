"""Runs the GPU tests, the demo and the benchmarks in this Python, and writes one report.

It installs nothing and needs no network. It goes on after a failure, and ends within ten minutes.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tools.gpu_check.running import Check, run_all

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 560

PYTEST = ("-m", "pytest", "-v", "-rs", "--tb=short", "-p", "no:cacheprovider")


def checks(small: bool) -> list[Check]:
    """The weights are a guess at each one's seconds on a GPU."""
    remat_sizes = ["--small"] if small else []
    call_sizes = ["--rounds=1", "--seconds=0", "--size=3MiB"] if small else ["--rounds=2", "--seconds=0.5"]
    names = ("demo", "calls", "graphs", "transfers", "training", "split_model")
    demo, calls, graphs, transfers, training, split = named = [f"tests/gpu/test_{name}.py" for name in names]
    the_rest = ["tests/gpu", *(f"--ignore={path}" for path in named)]
    return [
        Check("The packages", 2, ["-m", "tools.gpu_check.packages"], essential=True),
        Check("The machine", 15, ["-m", "tools.gpu_check.machine"], essential=True),
        Check("The compiled core", 90, ["setup.py", "--quiet", "build_ext", "--inplace"]),
        Check("The demo", 45, [*PYTEST, "-s", demo]),
        Check("Calls, futures and CuPy", 100, [*PYTEST, calls]),
        Check("Graph capture", 35, [*PYTEST, graphs]),
        Check("Backward, remat, collectives and pushes", 50, [*PYTEST, training]),
        Check("A split model", 40, [*PYTEST, split]),
        Check("Calls and pushes against bare copies", 70, ["benchmarks/gpu.py", *call_sizes]),
        Check("Remat and offloading against eager", 70, ["benchmarks/gpu_remat.py", *remat_sizes]),
        Check(
            "Offloading and a split model against a bare copy",
            45,
            ["benchmarks/gpu_weights.py", *remat_sizes],
        ),
        Check("IPC, host memory and the other transports", 80, [*PYTEST, transfers]),
        Check("Globals, faults and NIXL", 45, [*PYTEST, *the_rest]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    parser.add_argument("--small", action="store_true", help="tiny benchmarks, as for the emulator")
    arguments = parser.parse_args()
    report = arguments.report.resolve()
    report.parent.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(path), PYTHONUNBUFFERED="1", COLUMNS="130")
    os.environ.setdefault("CUDARPC_TEST_TIMEOUT", "40")  # so that one hang leaves time for other tests
    with tempfile.TemporaryDirectory() as os.environ["XDG_CONFIG_HOME"]:  # leaves the user's token alone
        passed = run_all(checks(arguments.small), SECONDS, report)
    print(f"The report is {report}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
