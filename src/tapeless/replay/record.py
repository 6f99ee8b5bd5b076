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
from tapeless.replay.arguments import Arguments
from tapeless.replay.module_state import ModuleState
from tapeless.replay.sharding import note_sharding
from tapeless.replay.step import Step

Result = TypeVar("Result")


class Record:
    """All that one call of a step depended on, apart from its input."""

    def __init__(self, step: Step, settings: Settings, backend: str) -> None:
        # The caller's own arguments are not kept; see `Arguments`.
        self._step = step.with_arguments({})
        self._settings = settings
        self._backend = backend
        self._arguments = Arguments(step.kwargs)
        self._modules = ModuleState([step.module, *self._arguments.modules])

    def run(self, call: Step, x: Tensor, rebuild: Callable[[], None]) -> Tensor:
        """The first call. Autograd calls ``rebuild`` when it needs a tensor that was saved."""
        self._input_requires_grad = x.requires_grad
        arguments = self._arguments.tensors()
        devices = {x.device, *self._modules.devices(), *(each.device for each in arguments)}
        self._random_state = RandomState(devices if has_values(x) else ())
        capture = saved.Capture(call.name, rebuild)
        try:
            term = capture.run(call, x)
            self._fingerprint = capture.fingerprint(x.device, self._backend)
            # Holding a buffer costs nothing, and a custom backward may mean to write to it.
            self._handles = capture.references(pin=self._modules.is_buffer)
        finally:
            capture.release()
        self._modules.seal()
        self._receipts = holdings.declare((*self._modules.copies(), *arguments))
        return term

    def replay(self, x: Tensor, verify: Callable[[Tensor], Result], *, fill: bool) -> Result:
        """Run the step again and pass its output to ``verify``; then ``fill`` the handles."""
        self._refuse_if_written()
        capture = saved.Capture(self._step.name, rebuild=None)
        undos = [] if fill else [note_sharding(self._step.owner)]
        try:
            for state in (self._settings, self._random_state, self._modules, self._modules.weights):
                undos.append(state.apply())
            result = verify(self._run_again(capture, x))
            if not capture.matches(self._fingerprint, x.device, self._backend):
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
            "wrong. Look inside it for a private random generator, a cache, a counter, a lazy or "
            "scripted module's first calls, a nondeterministic kernel (see "
            "torch.use_deterministic_algorithms), or a hook, flag or tensor changed since "
            "forward; or pass memory=Store()."
        )

    def _run_again(self, capture: saved.Capture, x: Tensor) -> Tensor:
        call = self._step.with_arguments(self._arguments.for_replay())
        try:
            return capture.run(call, x.detach().requires_grad_(self._input_requires_grad))
        except (ReplayError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self.mismatch(f"raised {error!r}") from error

    def _refuse_if_written(self) -> None:
        argument, weight = self._arguments.changed(), self._modules.weights.changed()
        if argument or weight:
            written = f"argument {argument!r}" if argument else f"weight {weight}"
            raise ReplayError(
                f"{self._step.name} cannot be replayed: its {written} was changed in place "
                "between forward and backward. Call backward before the change, such as the "
                "optimizer's step, or change a clone."
            )
