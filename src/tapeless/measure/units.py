"""Figures as people read them."""

MEBIBYTE = 2**20

_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": MEBIBYTE, "KiB": 2**10}


def unit_for(count: int) -> tuple[str, int]:
    """The name and size of the largest unit that ``count`` bytes fill."""
    return next(((name, size) for name, size in _UNITS.items() if abs(count) >= size), ("B", 1))


def format_bytes(count: int) -> str:
    unit, size = unit_for(count)
    return f"{count / size:.{2 if size > MEBIBYTE else 1 if size > 1 else 0}f} {unit}"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 3}f} ms"
