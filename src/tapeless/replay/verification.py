"""Comparing a replay's digests with the first call's, without waiting for a device each time."""

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.errors import ReplayError
from tapeless.ops.stream import Digest


def mismatch(name: str, symptom: str) -> ReplayError:
    return ReplayError(
        f"{name} {symptom} when replayed for backward, so its gradient would be wrong. Look inside "
        "it for a private random generator, a cache, a counter, a lazy or scripted module's first "
        "calls, a nondeterministic kernel (see torch.use_deterministic_algorithms), or a hook, "
        "flag or tensor changed since forward; or pass memory=Store()."
    )


class Verifier:
    """For one tape. Digests that are on a device are read together, when backward ends."""

    def __init__(self) -> None:
        self.is_on = True
        self._pending: list[tuple[Tensor, Tensor, str, str]] = []
        self._failure: tuple[str, str] | None = None
        self._watched_backward = -1

    def require_equal(self, found: Digest, expected: Digest, name: str, symptom: str) -> None:
        if not self.is_on or dry_run.state.is_active:
            return
        if isinstance(found, Tensor) and isinstance(expected, Tensor):
            self._pending.append((found, expected, name, symptom))
        elif (int(found) - int(expected)) & 0xFFFFFFFF:
            raise self.failure(name, symptom)

    def failure(self, name: str, symptom: str) -> ReplayError:
        """An earlier mismatch, not yet read, comes first: it gave this step a wrong input."""
        self._read()
        return mismatch(*(self._failure or (name, symptom)))

    def vouch(self) -> None:
        """Call this before autograd gets a replay's tensors, even those of an earlier backward."""
        backward = torch._C._current_graph_task_id()
        if self._failure is not None or backward == -1:
            self._raise_if_failed()
        elif self._pending and backward != self._watched_backward:
            self._watched_backward = backward
            torch.autograd.Variable._execution_engine.queue_callback(self._raise_if_failed)

    def _raise_if_failed(self) -> None:
        self._watched_backward = -1
        self._read()
        # The tape has moved on from the wrong replay, so it stays failed.
        if self._failure is not None:
            raise mismatch(*self._failure)

    def _read(self) -> None:
        pending, self._pending = self._pending, []
        if not pending or self._failure is not None:
            return
        device = pending[0][0].device
        digests = torch.stack([each.to(device) for entry in pending for each in entry[:2]])
        pairs = zip(pending, digests.view(-1, 2).tolist(), strict=True)
        self._failure = next((entry[2:] for entry, pair in pairs if pair[0] != pair[1]), None)
