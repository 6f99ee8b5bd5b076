"""Complex numbers as two float64 tensors.

Each real operation is rounded once on every device. torch's complex products and quotients are
not, so with them a polygon's path would depend on the back end and on its place in the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Points:
    real: Tensor
    imaginary: Tensor

    def __add__(self, other: "Points") -> "Points":
        return Points(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: "Points") -> "Points":
        return Points(self.real - other.real, self.imaginary - other.imaginary)

    def __neg__(self) -> "Points":
        return Points(-self.real, -self.imaginary)

    def __mul__(self, other: "Points") -> "Points":
        return Points(
            self.real * other.real - self.imaginary * other.imaginary,
            self.real * other.imaginary + self.imaginary * other.real,
        )

    def conjugate(self) -> "Points":
        return Points(self.real, -self.imaginary)

    def squared_size(self) -> Tensor:
        return self.real * self.real + self.imaginary * self.imaginary

    def where(self, mask: Tensor, other: "Points") -> "Points":
        return Points(
            self.real.where(mask, other.real), self.imaginary.where(mask, other.imaginary)
        )


class Divisor:
    """Divides by ``d``. The result is NaN if its squared size overflows."""

    def __init__(self, d: Points) -> None:
        self.d, size = d, d.squared_size()
        self._inverse = size.detach().reciprocal()
        # Exactly one. It carries the derivative, which `1 / size` would take by way of a square
        # that underflows for large polygons.
        self._one = size.detach() / size

    def divide(self, a: Points) -> Points:
        real = a.real * self.d.real + a.imaginary * self.d.imaginary
        imaginary = a.imaginary * self.d.real - a.real * self.d.imaginary
        return Points(real * self._inverse * self._one, imaginary * self._inverse * self._one)


def split(x: Tensor) -> list[Points]:
    """The vertices of polygons in either layout."""
    if x.is_complex():
        # `.imag` of a lazily conjugated tensor has no batching rule.
        x = torch.cat(torch.view_as_real(x.resolve_conj()).unbind(-1), -1)
    parts = x.double().unbind(-1)
    vertices = len(parts) // 2
    return [Points(parts[index], parts[vertices + index]) for index in range(vertices)]


def join(vertices: Sequence[Points], dtype: torch.dtype) -> Tensor:
    reals = [each.real for each in vertices]
    imaginaries = [each.imaginary for each in vertices]
    if dtype.is_complex:
        parts = torch.stack((torch.stack(reals, -1), torch.stack(imaginaries, -1)), -1)
        return torch.view_as_complex(parts).to(dtype)
    return torch.stack(reals + imaginaries, -1).to(dtype)
