"""Running a step so that it can be run again, and running it again."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from tapeless import holdings
from tapeless.errors import ReplayError
from tapeless.ops.stream import has_values
from tapeless.replay import saved
from tapeless.replay.ambient import RandomState, Settings
from tapeless.replay.module_state import ModuleState
from tapeless.replay.sharding import note_sharding
from tapeless.replay.step import Step, version_of

Result = TypeVar("Result")


class Record:
    """All that one call of a step depended on, apart from its input."""

    __slots__ = (
        "_arguments",
        "_backend",
        "_fingerprint",
        "_handles",
        "_input_requires_grad",
        "_module_state",
        "_random_state",
        "_receipts",
        "_settings",
        "_step",
    )

    def __init__(
        self, step: Step, x: Tensor, settings: Settings, backend: str, previous: "Record | None"
    ) -> None:
        self._step = step
        self._settings = settings
        self._backend = backend
        self._input_requires_grad = x.requires_grad
        self._module_state = ModuleState(step.module)
        self._arguments = [
            (name, value, version_of(value))
            for name, value in step.kwargs.items()
            if isinstance(value, Tensor)
        ]
        devices = {x.device, *self._module_state.devices()}
        devices.update(value.device for _, value, _ in self._arguments)
        self._random_state = RandomState(devices if has_values(x) else ())
        if previous is not None and previous._random_state == self._random_state:
            self._random_state = previous._random_state
        self._handles: saved.References = []
        self._fingerprint = 0
        self._receipts: list[object] = []

    def run(self, x: Tensor, rebuild: Callable[[], None]) -> Tensor:
        """The first call. Autograd calls ``rebuild`` when it needs a tensor that was saved."""
        capture = saved.Capture(self._step, rebuild)
        try:
            term = capture.run(x)
            self._handles = capture.references()
            self._fingerprint = capture.fingerprint(x.device, self._backend)
        finally:
            capture.release()
        self._module_state.seal()
        arguments = (value for _, value, _ in self._arguments)
        self._receipts = holdings.declare((*self._module_state.copies(), *arguments))
        return term

    def replay(self, x: Tensor, verify: Callable[[Tensor], Result], *, fill: bool) -> Result:
        """Run the step again and pass its output to ``verify``; then ``fill`` the handles."""
        self._refuse_if_written()
        capture = saved.Capture(self._step, rebuild=None)
        undos = [] if fill else [note_sharding(self._step.owner)]
        try:
            for state in (self._settings, self._random_state, self._module_state):
                undos.append(state.apply())
            result = verify(self._run_again(capture, x))
            if capture.fingerprint(x.device, self._backend) != self._fingerprint:
                raise self.mismatch("saved different tensors")
            if fill:
                capture.hand_over(self._handles)
            return result
        finally:
            capture.release()
            for undo in reversed(undos):
                undo()

    def empty_handles(self) -> None:
        saved.empty(self._handles)

    def mismatch(self, symptom: str) -> ReplayError:
        return ReplayError(
            f"{self._step.name} {symptom} when replayed for backward, so its gradient would be "
            "wrong. Look inside it for a private random generator, a cache, a counter, a removed "
            "hook, a nondeterministic kernel or a tensor changed since forward; or pass "
            "memory=Store()."
        )

    def _run_again(self, capture: saved.Capture, x: Tensor) -> Tensor:
        try:
            return capture.run(x.detach().requires_grad_(self._input_requires_grad))
        except (ReplayError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self.mismatch(f"raised {error!r}") from error

    def _refuse_if_written(self) -> None:
        written = [f"argument {name!r}" for name, t, v in self._arguments if version_of(t) != v]
        if weight := self._module_state.changed_weight():
            written.append(f"weight {weight}")
        if written:
            raise ReplayError(
                f"{self._step.name} cannot be replayed: its {written[0]} was changed in place "
                "between forward and backward. Call backward before the change, such as the "
                "optimizer's step, or change a clone."
            )
