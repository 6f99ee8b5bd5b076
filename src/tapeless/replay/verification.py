"""Comparing a replay's digests with the first call's, without waiting for a device each time."""

import functools
import sys

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.errors import ReplayError
from tapeless.ops.stream import Digest
from tapeless.replay import saved

_NO_BACKWARD = -1

# The latest backward pass in which NaN took the place of a gradient. Its results cannot be taken
# for right ones, so it need not raise, and a loss scaler can skip it.
_spoilt_backward: int | None = None


class Verifier:
    """For one tape. Digests that are on a device are read together, when backward ends."""

    def __init__(self) -> None:
        self.has_lost_states = False
        self.handles: saved.References | None = None
        """Those filled last. None once they have been emptied for being wrong."""
        self._pending: list[tuple[Tensor, Tensor, str, str]] = []
        self._failure: tuple[str, str] | None = None
        self._watched_backward = _NO_BACKWARD

    def require_equal(self, found: Digest, expected: Digest, name: str, symptom: str) -> None:
        if self.has_lost_states or dry_run.state.is_active:
            return
        if isinstance(found, Tensor) and isinstance(expected, Tensor):
            self._pending.append((found, expected, name, symptom))
        elif (int(found) - int(expected)) & 0xFFFFFFFF:
            raise self.failure(name, symptom)

    def failure(self, name: str, symptom: str) -> ReplayError:
        """An earlier mismatch, not yet read, comes first: it gave this step a wrong input."""
        self._read()
        return (
            _overflow() if self.has_lost_states else _mismatch(*(self._failure or (name, symptom)))
        )

    def spoils_gradient(self) -> bool:
        """If so, the caller must put NaN in the place of a step's gradient."""
        global _spoilt_backward
        if self.has_lost_states:
            _spoilt_backward = torch._C._current_graph_task_id()
        return self.has_lost_states

    def vouch(self) -> None:
        """Call this before autograd gets a replay's tensors, even those of an earlier backward."""
        if not (self._pending or self._failure or self.has_lost_states):
            return
        backward = torch._C._current_graph_task_id()
        if backward == _NO_BACKWARD or _drops_callbacks():
            self._judge(_NO_BACKWARD)
        elif backward != self._watched_backward:
            self._watched_backward = backward
            judge = functools.partial(self._judge, backward)
            torch.autograd.Variable._execution_engine.queue_callback(judge)

    def _judge(self, backward: int) -> None:
        self._watched_backward = _NO_BACKWARD
        self._read()
        # The tape has moved on from a wrong replay, so it stays failed.
        if self._failure is None and not self.has_lost_states:
            return
        # Autograd would take these without asking again.
        saved.empty(self.handles or [])
        self.handles = None
        if backward == _NO_BACKWARD or backward != _spoilt_backward:
            raise _overflow() if self._failure is None else _mismatch(*self._failure)

    def _read(self) -> None:
        pending, self._pending = self._pending, []
        if not pending or self._failure is not None:
            return
        device = pending[0][0].device
        digests = torch.stack([each.to(device) for entry in pending for each in entry[:2]])
        pairs = zip(pending, digests.view(-1, 2).tolist(), strict=True)
        self._failure = next((entry[2:] for entry, pair in pairs if pair[0] != pair[1]), None)


def _drops_callbacks() -> bool:
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return compiler is not None and compiler.in_compiled_autograd_region


def _mismatch(name: str, symptom: str) -> ReplayError:
    return ReplayError(
        f"{name} {symptom} when replayed for backward, so its gradient would be wrong. Look inside "
        "it for a private random generator, a cache, a counter, a lazy or scripted module's first "
        "calls, a nondeterministic kernel (see torch.use_deterministic_algorithms), or a hook, "
        "flag or tensor changed since forward; or pass memory=Store()."
    )


def _overflow() -> ReplayError:
    return ReplayError(
        "Much of a reversible sequence's stream became infinite or NaN, and the GPU had no room to "
        "keep what it was before, which this gradient needs. Skip backward when the output is not "
        "finite, or pass memory=Recompute()."
    )
