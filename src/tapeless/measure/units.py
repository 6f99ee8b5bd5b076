"""Figures as people read them."""

MEBIBYTE = 2**20


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", MEBIBYTE), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{count} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 3}f} ms"
