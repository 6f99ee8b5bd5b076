"""The nudged phases of equilibrium propagation, as one problem for a solver.

Phase ``k`` of ``N`` has the nudge ``v * w**k`` with ``w = exp(2 pi i / N)``. Conjugate phases give
conjugate offsets, so ``N`` real channels hold them all: phase 0, then for even ``N`` the opposite
phase, then the real and imaginary parts of those above the axis. Offsets are divided by ``v``.
"""

import cmath

import torch
from torch import Tensor

from tapeless import dry_run
from tapeless.eager import uncompiled
from tapeless.equilibrium.jacobian import Jacobian
from tapeless.equilibrium.point import Point, Slope
from tapeless.equilibrium.samples import probe, sizes, spread, zeroed
from tapeless.errors import TapelessError, is_out_of_memory

_NOT_HOLOMORPHIC = (
    "Propagation with more than two points evaluates the force at complex states, but {}. Cast "
    "its weights to the state's dtype and avoid abs, conj, var and kinks, or use points=2."
)


class Phases:
    def __init__(
        self,
        point: Point,
        slope: Slope,
        nudges: Tensor,
        points: int,
        *,
        correct: bool,
        track: bool,
    ) -> None:
        self._point, self._slope = point, slope
        self._nudges = spread(nudges.to(point.state.dtype), point.state)
        # Without a slope there is nothing to solve, and any rounding would count as infinite.
        idle = sizes(point.grouped(slope.value)) == 0
        self._idle = idle if dry_run.ever(idle) else None
        self._correct, self._track = correct, track
        self._real = [1.0] if points % 2 else [1.0, -1.0]
        self._complex = [cmath.exp(2j * cmath.pi * k / points) for k in range(1, (points + 1) // 2)]
        self._points = points
        parts = [part for turn in self._complex for part in (turn.real, turn.imag)]
        shape = (points, *[1] * (point.state.ndim - 1))
        self._turns = point.state.new_tensor(self._real + parts).view(shape)
        # A complex phase stands for its conjugate too.
        self._counts = point.state.new_tensor([1] * len(self._real) + [2] * len(parts)).view(shape)

    def drive(self) -> Tensor:
        """The force on offsets of zero: ``(samples, channels, ...)``, as offsets are."""
        return -self._turns * self._slope.value[:, None]

    def estimate(self, offsets: Tensor) -> Tensor:
        return (offsets * (self._counts * self._turns / -self._points)).sum(1)

    def force(self, offsets: Tensor) -> Tensor:
        channels = offsets.unbind(1)
        real, parts = channels[: len(self._real)], channels[len(self._real) :]
        forces = [self._nudged(offset, turn) for offset, turn in zip(real, self._real, strict=True)]
        for *pair, turn in zip(parts[::2], parts[1::2], self._complex, strict=True):
            with uncompiled():
                value = self._nudged(torch.complex(*pair), turn)
            forces += [value.real, value.imag]
        if self._correct:
            for value, skew in zip(forces, self._corrections(channels), strict=True):
                value.sub_(skew)
        stacked = torch.stack(forces, 1)
        return stacked if self._idle is None else zeroed(stacked, self._idle)

    def _nudged(self, offset: Tensor, turn: complex) -> Tensor:
        point, slope = self._point, self._slope
        state = torch.addcmul(point.state, offset, self._nudges)
        change = (point.force_at(state) - point.value).div_(self._nudges)
        return change.sub_(slope.value if slope.at is None else slope.at(state), alpha=turn)

    def _corrections(self, channels: tuple[Tensor, ...]) -> list[Tensor]:
        jacobian = self._tracking(channels) if self._track else self._point.jacobian
        if self._points == 2:
            shared = _skew(jacobian, (channels[0] - channels[1]) / 2)
            return [shared, -shared]
        return [_skew(jacobian, channel) for channel in channels]

    def _tracking(self, channels: tuple[Tensor, ...]) -> Jacobian:
        """At the mean of the phases. A one-sided rule's other phase is the free one."""
        real = len(self._real)
        total = sum(channels[:real]) + 2 * sum(channels[real::2])
        mean = self._nudges * total / max(self._points, 2)
        return self._point.jacobian_at(self._point.state + mean)


def _skew(jacobian: Jacobian, offset: Tensor) -> Tensor:
    """Subtracting this turns the phases' ``J`` into the ``J^T`` that the gradient needs."""
    offset = offset.contiguous()
    return jacobian.jvp(offset) - jacobian.vjp(offset)


def require_holomorphic(point: Point) -> None:
    """A holomorphic force turns a small imaginary step into ``J`` times that step."""
    state = point.state
    direction = probe(state)
    lengths = sizes(state) / sizes(direction)
    step = spread(torch.where(lengths > 0, lengths * 1e-6, 1e-6).to(state.dtype), state) * direction
    try:
        with uncompiled():
            found = point.force_at(torch.complex(state, step))
    except (RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise TypeError(_NOT_HOLOMORPHIC.format(f"that failed ({error})")) from error
    expected = point.jacobian.jvp(step)
    if dry_run.ever(sizes(found.imag - expected) > 1e-3 * sizes(expected)):
        raise TapelessError(_NOT_HOLOMORPHIC.format("it is not holomorphic in the state"))
