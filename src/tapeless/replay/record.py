"""Running a step so that it can be run again, and running it again."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tapeless import holdings
from tapeless.errors import ReplayError
from tapeless.ops.stream import Digest, has_values
from tapeless.replay import saved
from tapeless.replay.ambient import RandomState, Settings
from tapeless.replay.arguments import Arguments
from tapeless.replay.module_state import ModuleState
from tapeless.replay.sharding import note_sharding
from tapeless.replay.step import Step
from tapeless.replay.verification import Verifier

Result = TypeVar("Result")

OTHER_OUTPUT, _OTHER_SAVES = "gave a different output", "saved different tensors"


class Record:
    """All that one call of a step depended on, apart from its input."""

    def __init__(self, step: Step, settings: Settings, backend: str, verifier: Verifier) -> None:
        # The caller's own arguments are not kept; see `Arguments`.
        self._step = step.with_arguments({})
        self._settings = settings
        self._backend = backend
        self._verifier = verifier
        self._arguments = Arguments(step.kwargs)
        self._modules = ModuleState([step.module, *self._arguments.modules])

    def run(self, call: Step, state: Sequence[Tensor], rebuild: Callable[[], None]) -> Any:
        """The first call. Autograd calls ``rebuild`` when it needs a tensor that was saved."""
        x = state[0]
        self._requires_grad = [each.requires_grad for each in state]
        # A tensor that is given twice must be one object in a replay too.
        identities = list(map(id, state))
        self._first_places = list(map(identities.index, identities))
        self._as_arguments = list(map(self._arguments.stand_in_for, state))
        arguments = self._arguments.tensors()
        devices = {*self._modules.devices(), *(each.device for each in (*state, *arguments))}
        self._random_state = RandomState(devices if has_values(x) else ())
        capture = saved.Capture(call.name, rebuild)
        try:
            output = capture.run(call, state)
            self._fingerprint = capture.fingerprint(x.device, self._backend)
            # Holding a buffer costs nothing, and a custom backward may mean to write to it.
            self._handles = capture.references(pin=self._modules.is_buffer)
        finally:
            capture.release()
        self._modules.seal()
        self._receipts = holdings.declare((*self._modules.copies(), *arguments))
        return output

    def replay(
        self, state: Sequence[Tensor], verify: Callable[[Any], Result], *, fill: bool
    ) -> Result:
        """Run the step again and pass its output to ``verify``; then ``fill`` the handles."""
        self._refuse_if_written()
        capture = saved.Capture(self._step.name, rebuild=None)
        owner = self._step.owner
        undos = [] if fill else [note_sharding(self._step.module if owner is None else owner)]
        try:
            for part in (self._settings, self._random_state, self._modules, self._modules.weights):
                undos.append(part.apply())
            result = verify(self._run_again(capture, state))
            digest = capture.digest_like(self._fingerprint, state[0].device, self._backend)
            if digest is None:
                raise self.mismatch(_OTHER_SAVES)
            self.require_equal(digest, self._fingerprint.digest, _OTHER_SAVES)
            if fill:
                capture.hand_over(self._handles)
                self._verifier.handles = self._handles
            return result
        finally:
            capture.release()
            for undo in reversed(undos):
                undo()

    def empty_handles(self) -> None:
        saved.empty(self._handles)

    def is_wanted(self) -> bool:
        """Whether autograd still holds any of the handles."""
        return any(reference and reference() for reference in self._handles)

    def saved_sizes(self) -> list[int]:
        return self._fingerprint.sizes

    def mismatch(self, symptom: str) -> ReplayError:
        return self._verifier.failure(self._step.name, symptom)

    def require_equal(self, found: Digest, expected: Digest, symptom: str) -> None:
        self._verifier.require_equal(found, expected, self._step.name, symptom)

    def _run_again(self, capture: saved.Capture, state: Sequence[Tensor]) -> Any:
        call = self._step.with_arguments(self._arguments.for_replay())
        inputs = [
            x.detach().requires_grad_(is_needed) if argument is None else argument
            for x, is_needed, argument in zip(
                state, self._requires_grad, self._as_arguments, strict=True
            )
        ]
        try:
            return capture.run(call, [inputs[place] for place in self._first_places])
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
