"""The folder that holds a run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from tapeless.errors import CommandError
from tapeless.training import checkpoint


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.safetensors"
        self.report = path / "report.json"
        self.plot = path / "loss.png"
        self._lock = path / ".lock"

    def holds_a_run(self) -> bool:
        return any(file.exists() for file in (self.checkpoint, self.report, self.plot))

    def refuse_if_used(self) -> None:
        if self.holds_a_run():
            raise CommandError(
                f"{self.path} already holds a run. Pass --resume to go on with it, --overwrite to "
                "replace it, or another --out."
            )

    def load(self) -> checkpoint.Checkpoint | None:
        """The run to resume; None for one that was killed while writing its first checkpoint."""
        if self.checkpoint.exists():
            return checkpoint.load(self.checkpoint)
        if self._lock.exists() and not self.holds_a_run():
            return None
        raise CommandError(
            f"No checkpoint to resume in {self.path}. Check --out, or drop --resume."
        )

    def discard_results(self) -> None:
        self.report.unlink(missing_ok=True)
        self.plot.unlink(missing_ok=True)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder and keep other runs out. The system frees the claim of a killed run."""
        if self.path.exists() and not self.path.is_dir():
            raise CommandError(f"--out must be a folder, but {self.path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._lock).acquire(timeout=0)
        except filelock.Timeout:
            raise CommandError(
                f"Another run is using {self.path}. Wait for it, or pass another --out."
            ) from None
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):
                    self._lock.unlink()
