"""This process's resident memory, as Linux counts it."""

import re
from pathlib import Path


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def reset_peak() -> int:
    """Restart the high-water mark, and return what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")
