"""Byte counts: as people type and read them, and as pools round them."""

import math
import mmap
import numbers
import operator
import re
from decimal import Decimal
from typing import Any

_SIZE = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d{1,2})?\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)
_LEAST_ROUNDED = 1024


def parse_size(size: int | float | str, what: str) -> int:
    """The bytes in `size`, such as 4096, 2e9, "2GiB" or "1.5 gb". Errors call it `what`.

    A computed size, such as `0.3 * total`, is rounded down. A small fraction, such as 0.8, 1.0 or 7.5, is
    refused, because it was meant as a share of memory or has lost its unit.
    """
    problem = f"{what} must be a size such as 4096, '512MB' or '2GiB', not {size!r}"
    number, unit = _parse_text(size, problem) if isinstance(size, str) else (_parse_number(size, problem), 1)
    nbytes = number * unit
    if not 0 <= nbytes < math.inf:
        raise ValueError(problem)
    looks_like_a_share = 0 < nbytes <= 1 and not isinstance(nbytes, int)
    if looks_like_a_share or (unit == 1 and nbytes < _LEAST_ROUNDED and nbytes % 1):
        raise ValueError(f"{problem}. A number counts bytes, and is not a share of memory")
    return int(nbytes)


def _parse_text(text: str, problem: str) -> tuple[int | Decimal, int]:
    """The number in `text`, and the bytes of its unit."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(problem)
    digits, exponent, prefix, binary = match.groups("")
    number = digits.replace("_", "") + exponent
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(number) if number.isdigit() else Decimal(number), (1024 if binary else 1000) ** power


def _parse_number(number: Any, problem: str) -> int | float:
    if isinstance(number, bool):
        raise TypeError(problem)
    try:
        return operator.index(number)
    except TypeError:
        if not isinstance(number, numbers.Real):
            raise TypeError(problem) from None
    return float(number)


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
