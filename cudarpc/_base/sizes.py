"""Byte counts: as people type and read them, and as pools round them."""

import math
import mmap
import operator
import re
from decimal import Decimal

_SIZE = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)


def parse_size(size: int | float | str, what: str) -> int:
    """The bytes in `size`, such as 4096, "2GiB" or "1.5 gb". Errors call it `what`."""
    problem = f"{what} must be a size such as 4096, '512MB' or '2GiB', not {size!r}"
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip())
        if match is None:
            raise ValueError(problem)
        digits, exponent, prefix, binary = match.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(Decimal(digits.replace("_", "") + exponent) * (1024 if binary else 1000) ** power)
    if isinstance(size, float):
        if not math.isfinite(size) or size < 0:
            raise ValueError(problem)
        return int(size)
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(problem)
    if size < 0:
        raise ValueError(problem)
    return operator.index(size)


def format_size(nbytes: int) -> str:
    """Text such as "1.5 GiB"."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.4g} {unit}"
    return f"{nbytes} B"


def size_class(size: int) -> int:
    """`size` rounded up to whole pages, and by at most a quarter, so that blocks can be reused."""
    step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 3))
    return -(-size // step) * step
