"""Anderson's extrapolation, and the safeguards that keep it from wandering off."""

import torch
from torch import Tensor

from tapeless.equilibrium.progress import Progress
from tapeless.equilibrium.samples import sizes

_PLAIN_STEPS = 3
_RIDGE = 1e-4
# A force this many times the least so far sends its group back there.
_SETBACK = 20
_SHORTEST_STEP = 1e-9
# Steps without a new least force, after which a group follows the flow for a while.
_PATIENCE = 10
_FALLBACK_STEPS = 10
_FALLBACK_SHARE = 0.5
_STALLED_TURN = 0.05


class History:
    """Each group's last changes of the force, at unit length, and the moves that went with them."""

    def __init__(self, like: Tensor, length: int) -> None:
        groups, features = like.shape
        # The last row holds the force itself, so that one product gives all the inner products.
        self._turns = like.new_zeros(groups, length + 1, features)
        self._moves = like.new_zeros(groups, length, features)
        self._ridge = _RIDGE * torch.eye(length, dtype=like.dtype, device=like.device)
        self._length = length
        self._slot = 0
        self._target = like

    def add(self, force: Tensor, target: Tensor, usable: Tensor) -> Tensor:
        """Returns how far the force has changed."""
        turn, move = self._turns[:, self._slot], self._moves[:, self._slot]
        torch.sub(force, self._turns[:, -1], out=turn)
        torch.sub(target, self._target, out=move)
        change = sizes(turn)
        inverse = (usable / change).to(turn.dtype).nan_to_num_(0, 0, 0)[:, None]
        turn.mul_(inverse)
        move.mul_(inverse)
        self._turns[:, -1] = force
        self._target = target
        self._slot = (self._slot + 1) % self._length
        return change

    def clear(self, groups: Tensor) -> None:
        self._turns[groups, :-1] = 0
        self._moves[groups] = 0

    def correction(self) -> Tensor:
        """The mix of past moves whose changes of force best add up to the present force."""
        products = self._turns[:, :-1] @ self._turns.mT
        weights, _ = torch.linalg.solve_ex(products[..., :-1] + self._ridge, products[..., -1:])
        result: Tensor = (weights.mT @ self._moves).squeeze(1)
        return result


class Mixer:
    def __init__(self, progress: Progress, step: float, history: int) -> None:
        self._progress = progress
        self._history = History(progress.state, history)
        self._step = torch.full_like(progress.state[:, 0], step)
        self._shortest = step * _SHORTEST_STEP
        # Counts up. Below zero the group follows the flow; from zero it takes plain steps.
        self._age = torch.zeros_like(progress.steps)
        self._idle = torch.zeros_like(progress.steps)

    def propose(self) -> Tensor:
        progress = self._progress
        step = torch.where(self._age < 0, self._step * _FALLBACK_SHARE, self._step)
        target = torch.addcmul(progress.state, progress.force, step[:, None])
        change = self._history.add(progress.force, target, self._age >= _PLAIN_STEPS - 1)
        self._idle = (self._idle + 1).masked_fill_(
            progress.improved | (self._age < _PLAIN_STEPS), 0
        )
        setback = ~(progress.size <= _SETBACK * progress.best_size)
        stalled = (self._age > _PLAIN_STEPS) & (change < _STALLED_TURN * progress.size)
        lost = self._idle >= _PATIENCE
        troubled = (setback | stalled | lost) & progress.moving
        if troubled.any():
            target = self._recover(target, troubled, setback & troubled, lost & troubled)
        mixed = target - self._history.correction()
        proposal = torch.where((self._age >= _PLAIN_STEPS)[:, None], mixed, target)
        self._age += 1
        return proposal

    def _recover(self, target: Tensor, troubled: Tensor, setback: Tensor, lost: Tensor) -> Tensor:
        progress = self._progress
        self._history.clear(troubled)
        too_long = setback & (self._age <= _PLAIN_STEPS)
        self._step = torch.where(too_long, self._step / 4, self._step)
        progress.abandon(too_long & (self._step < self._shortest))
        self._age.masked_fill_(troubled, 0)
        self._age.masked_fill_(lost | (setback & ~too_long), -_FALLBACK_STEPS)
        return torch.where(setback[:, None], progress.best_state, target)
