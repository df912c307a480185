"""What a process holds and has spent, read from outside so that reading costs it nothing."""

import dataclasses
import os
import time
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Usage:
    mebibytes: float
    descriptors: int
    threads: int
    cpu_seconds: float


def usage_of(pid: int) -> Usage:
    process = Path("/proc", str(pid))
    resident_pages = int((process / "statm").read_text().split()[1])
    cpu_clock = (~pid << 3) | 2  # what clock_getcpuclockid(3) returns
    return Usage(
        resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        len(os.listdir(process / "fd")),
        len(os.listdir(process / "task")),
        time.clock_gettime(cpu_clock),
    )
