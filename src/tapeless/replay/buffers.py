"""Remembering a buffer's contents without keeping a copy of every mask and table."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from tapeless.backends import selection
from tapeless.ops.stream import has_values
from tapeless.replay.step import version_of

# Version counters miss BatchNorm's writes and those through `.data`, so a buffer is copied before
# a call and compared after it. A large one that passed once is then trusted to its counter.
_LARGE_BYTES = 256 * 1024
# Copies of vectors this small are always kept: they are statistics, which a later call may update.
_STATISTICS_BYTES = 32 * 1024

# For each large buffer, the modes (training or not) in which calls leave it alone.
_constant_in = WeakIdKeyDictionary()
_seen_changing = WeakIdKeyDictionary()


class BufferSnapshot:
    """Make it just before a call, and ``seal`` it just after."""

    __slots__ = ("_training", "_version", "buffer", "copy")

    def __init__(self, buffer: Tensor, training: bool) -> None:
        self.buffer = buffer
        self.copy: Tensor | None = None
        self._training = training
        self._version = 0
        if is_lazy(buffer):
            return
        self._version = version_of(buffer)
        if _is_always_copied(buffer) or (
            has_values(buffer) and training not in _constant_in.get(buffer, ())
        ):
            self.copy = buffer.detach().clone()

    def seal(self) -> None:
        buffer = self.buffer
        # Without values nothing was compared, so the buffer must not come to be trusted.
        if is_lazy(buffer) or _is_always_copied(buffer) or not has_values(buffer):
            return
        if version_of(buffer) != self._version or not self._matches_copy():
            _constant_in.pop(buffer, None)
            _seen_changing[buffer] = True
            return
        self.copy = None
        if _size(buffer) > _LARGE_BYTES and buffer not in _seen_changing:
            _constant_in.setdefault(buffer, set()).add(self._training)

    def stand_in(self) -> Tensor:
        """A tensor with the contents from before the call, which a replay may write to."""
        written_since = version_of(self.buffer) != self._version
        if self.copy is None and not written_since:
            return self.buffer
        # With no copy the old contents are lost, and verification decides whether they mattered.
        source = self.buffer if self.copy is None else self.copy
        return source.detach().clone().requires_grad_(self.buffer.requires_grad)

    def _matches_copy(self) -> bool:
        if self.copy is None or self.buffer.layout != torch.strided:
            return True
        return torch.equal(self.buffer, self.copy)


def is_copied_unpredicted(buffer: Tensor) -> bool:
    """Whether a first call holds a copy that a dry run does not make."""
    return not (is_lazy(buffer) or _is_always_copied(buffer))


def _size(buffer: Tensor) -> int:
    return buffer.numel() * buffer.element_size()


def _is_always_copied(buffer: Tensor) -> bool:
    # On a GPU, comparing would make every call wait for the device.
    if not buffer.is_cpu or selection.requested() == "triton":
        return _size(buffer) <= _LARGE_BYTES or buffer in _seen_changing
    return buffer.ndim <= 1 and _size(buffer) <= _STATISTICS_BYTES
