"""Figures as people read and type them."""

import math
import numbers
import re
from fractions import Fraction

MEBIBYTE = 2**20

_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": MEBIBYTE, "KiB": 2**10}
_SIZE = re.compile(
    r"(?P<number>(\d+(_\d+)*\.?\d*|\.\d+)(e\+?\d{1,2})?)\s*(bytes?|b|(?P<prefix>[kmgt])(?P<suffix>ib?|b)?)?"
)


def parse_bytes(name: str, size: object) -> int:
    """``GB`` is 10**9 bytes. ``GiB`` and a bare ``g``, as Docker and Slurm read it, are 2**30."""
    examples = "such as '2GiB', '2 GB', '1.5g' or a number of bytes"
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f"{name} must be a size, {examples}, but got {size!r}.")
    count = 0
    if not isinstance(size, str):
        count = math.floor(float(size)) if math.isfinite(size) else 0
    elif match := _SIZE.fullmatch(size.strip().lower()):
        power = 1 + "kmgt".index(match["prefix"]) if match["prefix"] else 0
        count = int(Fraction(match["number"]) * (1000 if match["suffix"] == "b" else 1024) ** power)
    if count < 1:
        raise ValueError(f"{name} must be a positive size, {examples}, but got {size!r}.")
    return count


def unit_for(count: int) -> tuple[str, int]:
    """The name and size of the largest unit that ``count`` bytes fill."""
    return next(((name, size) for name, size in _UNITS.items() if abs(count) >= size), ("B", 1))


def format_bytes(count: int, *, round_up: bool = False) -> str:
    unit, size = unit_for(count)
    digits = 2 if size > MEBIBYTE else 1 if size > 1 else 0
    value = -(-count * 10**digits // size) / 10**digits if round_up else count / size
    return f"{value:.{digits}f} {unit}"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 3}f} ms"
