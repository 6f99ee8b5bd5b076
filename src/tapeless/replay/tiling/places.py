"""Where the samples are in a storage, and so in any view of it.

A storage with a *sample stride* ``s`` holds sample ``position // s % batch`` at each position.
Both are in bytes, as a view may have another dtype.
"""

from enum import Enum
from typing import NamedTuple

from torch import Tensor


class Place(NamedTuple):
    """Index ``i`` of dimension ``dim`` belongs to sample ``i // run % batch``."""

    dim: int
    run: int

    def stride_in(self, tensor: Tensor) -> int:
        return byte_strides(tensor)[self.dim] * self.run


class Blend(Enum):
    """What depends on the samples, but has no place for them."""

    SUM = "A sum over the samples, so the tiles' values add up to the whole batch's."
    UNKNOWN = "Such as a kernel's workspace, or a view of part of the batch."


def byte_strides(tensor: Tensor) -> list[int]:
    return [stride * tensor.itemsize for stride in tensor.stride()]


def place_in(view: Tensor, stride: int, batch: int) -> Place | None:
    """None unless one dimension runs over all the samples, and no other moves between them."""
    period, found = stride * batch, None
    reach = int(view.storage_offset()) * view.itemsize % period + view.itemsize - 1
    for dim, (size, step) in enumerate(zip(view.shape, byte_strides(view), strict=True)):
        if size == 1 or step % period == 0:
            continue
        if found is None and stride % step == 0 and size * step % period == 0:
            found = Place(dim, stride // step)
            reach += stride - step
        else:
            reach += (size - 1) * step
    return found if reach < stride else None


class Repetition(NamedTuple):
    """A storage has the same values ``times`` over, ``stride`` bytes apart."""

    stride: int
    times: int

    def covers(self, stride: int, batch: int) -> bool:
        """Whether samples at that stride would all get the same."""
        return stride % self.stride == 0 and self.stride * self.times % (stride * batch) == 0
