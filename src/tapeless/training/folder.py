"""The folder that holds a run."""

import warnings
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
        # Says which run was started here, until that run has a checkpoint.
        self.start = path / ".start.safetensors"
        self._lock = path / ".lock"

    def holds_a_run(self) -> bool:
        return any(file.exists() for file in (self.checkpoint, self.report, self.plot))

    def refuse_if_used(self) -> None:
        if self.holds_a_run():
            raise CommandError(
                f"{self.path} already holds a run. Pass --resume to go on with it, --overwrite to "
                "replace it, or another --out."
            )

    def load(self) -> checkpoint.Checkpoint:
        """The checkpoint, or the start of a run that stopped before it had one."""
        for file in (self.checkpoint, self.start):
            if file.exists():
                return checkpoint.load(file)
        raise CommandError(
            f"No checkpoint to resume in {self.path}. Check --out, or start the run with its text "
            "and flags and without --resume."
        )

    def warn_of_lost_replacement(self, resumed: checkpoint.Checkpoint) -> None:
        """Whoever killed an ``--overwrite`` early may believe that they are resuming it."""
        if not self.start.exists():
            return
        with suppress(CommandError):
            started = checkpoint.load(self.start)
            if (started.settings, started.text_sha256) == (resumed.settings, resumed.text_sha256):
                return
        warnings.warn(
            f"The run that was to replace the one in {self.path} was killed before its first "
            "checkpoint, so the earlier run goes on. To replace it, repeat the --overwrite.",
            stacklevel=1,
        )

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
                    if self.checkpoint.exists():
                        self.start.unlink(missing_ok=True)
                with suppress(OSError):
                    self._lock.unlink()
