"""Counts the instructions of a call, which do not drift with the machine's speed. It needs valgrind.

The count is of user space, in both processes, over TCP and with no spinning. Valgrind has too little address
space for the shared-memory lane, and torch's shared-memory transport spins.
"""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import groups
from report import Figure, show

STEPS = {
    "empty call": 100,
    "1,000 pipelined calls": 1,
    "echo of 1 KiB": 100,
    "echo of 1 MiB": 10,
    "echo of 300 tensors of 16 KiB": 3,
}
CONTENDERS = {"tcp": {"spin": False}, "uv+basic": {}}

_CONTROLS = """
#include <valgrind/callgrind.h>
void begin(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
void report(const char *name) { CALLGRIND_DUMP_STATS_AT(name); }
"""


def figures(quick: bool = False) -> list[Figure]:
    if quick:
        return []
    if not shutil.which("valgrind"):
        print("Install valgrind to have instructions counted", file=sys.stderr)
        return []
    ours, theirs = map(count, CONTENDERS)
    group = "Instructions over TCP, times fewer than torch RPC's"
    counts = {name: f"{ours[name] / 1e3:,.0f} k; {theirs[name] / 1e3:,.0f} k" for name in STEPS}
    return [Figure(group, name, theirs[name] / ours[name], None, measured=counts[name]) for name in STEPS]


def count(contender: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/controls.so"
        compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(compiler, input=_CONTROLS, text=True, check=True)
        valgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--fair-sched=yes"]
        command = [*valgrind, f"--callgrind-out-file={folder}/counts.%p", sys.executable, __file__]
        port = str(groups.free_port())
        workers = [subprocess.Popen([*command, contender, str(rank), port, library]) for rank in range(2)]
        if any(worker.wait() for worker in workers):
            raise SystemExit(f"{contender} failed under valgrind")
        totals = dict.fromkeys(STEPS, 0.0)
        for text in map(Path.read_text, Path(folder).glob("counts.*")):
            if name := re.search(r"Trigger: Client Request: (.*)", text):
                totals[name[1]] += int(re.findall(r"(?m)^totals: (\d+)", text)[0]) / STEPS[name[1]]
    return totals


def control(library: str, function: str, name: str) -> None:
    getattr(ctypes.CDLL(library), function)(name.encode())


def _work(contender: str, rank: int, port: int, library: str) -> None:
    import rpc as rows

    rpc = groups.join(contender, rank, 2, port, **CONTENDERS[contender])
    for name, steps in STEPS.items() if rank == 0 else ():
        step = rows.ROWS[name].prepare(rpc)
        for function, times in (("begin", 1 + steps // 3), ("report", steps)):
            for _ in range(times):
                step()
            control(library, function, name)
            rpc.rpc_sync("w1", control, (library, function, name))
    rpc.shutdown()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _work(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    else:
        show(figures())
