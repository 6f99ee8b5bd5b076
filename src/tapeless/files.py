"""Writing results so that a crash leaves either the old file or the new one."""

import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_atomically(path: Path, data: bytes, *, outdating: Iterable[Path] = ()) -> None:
    """The ``outdating`` files are removed once the data is on disk, just before it is in place."""
    if path.exists() and not path.is_file():
        # A pipe or a device, such as /dev/stdout, must be written to and never replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for outdated in outdating:
            outdated.unlink(missing_ok=True)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, document: object) -> None:
    write_atomically(path, (json.dumps(document, indent=2, allow_nan=False) + "\n").encode())


def write_figure(path: Path, figure: "Figure") -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:] or "png", dpi=120)
    write_atomically(path, image.getvalue())
