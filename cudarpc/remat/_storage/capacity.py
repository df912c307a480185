"""How much memory a device has to spare."""

from collections.abc import Iterator
from pathlib import Path

import torch

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")

# For cgroups of version 2 and 1: the files with the limits and the use, and the line for the page cache.
_V2 = ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")
_V1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on `device`, counting caches that would give way."""
    if device.type == "cpu":
        rooms = (limit - used for limit, used in _cgroup_limits())
        return max(0, min([_numbers(_PROC / "meminfo")["MemAvailable:"] << 10, *rooms]))
    if device.type != "cuda":
        raise ValueError(f"The free memory of {device} is not known, so give its budget as a size")
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(
        0, min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    )


def host_bytes() -> int:
    """All the host memory that this process may use."""
    return min([_numbers(_PROC / "meminfo")["MemTotal:"] << 10, *(limit for limit, _ in _cgroup_limits())])


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process's cgroup and those above it, with its use. A container's is its root."""
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limits, usage, cache) = (_CGROUPS / "memory", _V1) if controllers else (_CGROUPS, _V2)
        relative = Path(path.lstrip("/"))
        for group in (root / each for each in (relative, *relative.parents)):
            for limit in ((group / name).read_text().strip() for name in limits if (group / name).exists()):
                if limit != "max":
                    counts = _numbers(group / "memory.stat")
                    yield int(limit), int((group / usage).read_text()) - sum(counts[name] for name in cache)


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}
