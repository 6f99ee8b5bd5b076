"""The twiddles of the exact transforms, worked out in float64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tapeless.nn import twiddles
from tapeless.options import positive, require_choice
from tapeless.transforms.module import Transform

_Device = torch.device | str | None

# The power of n by which each of torch.fft's conventions divides the forward transform.
_NORM_POWERS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}


def fft(
    n: int, *, norm: str = "backward", device: _Device = None, dtype: torch.dtype | None = None
) -> Transform:
    """A module that starts as ``torch.fft.fft(x, norm=norm)`` on ``n`` points.

    A power of two is one block and a bit reversal. Any other ``n`` is two blocks of at least twice
    its size, by Bluestein's method.
    """
    return _fourier(n, False, norm, device, dtype)


def ifft(
    n: int, *, norm: str = "backward", device: _Device = None, dtype: torch.dtype | None = None
) -> Transform:
    """A module that starts as ``torch.fft.ifft(x, norm=norm)`` on ``n`` points. See ``fft``."""
    return _fourier(n, True, norm, device, dtype)


def hadamard(
    n: int, *, normalized: bool = False, device: _Device = None, dtype: torch.dtype | None = None
) -> Transform:
    """A module that starts as ``scipy.linalg.hadamard(n)``, over ``sqrt(n)`` if ``normalized``."""
    n = positive("n", n)
    stages = twiddles.stage_count(n)
    if n != 2**stages:
        raise ValueError(f"n must be a power of two, but got {n}; pad the input to {2**stages}.")
    matrix = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device="cpu")
    block = (matrix * math.sqrt(0.5 if normalized else 1)).repeat(stages, n // 2, 1, 1)
    twiddle = _placed([block], device, twiddles.weight_dtype(dtype, complex=False))
    return Transform(twiddle, n, real=not twiddle.is_complex())


def circulant(
    column: Tensor | Sequence[complex], *, device: _Device = None, dtype: torch.dtype | None = None
) -> Transform:
    """A module that starts as ``scipy.linalg.circulant(column)``, a circular convolution.

    It is two complex blocks, of at least twice the length unless that is a power of two. A real
    column gives a real map. The device and the precision default to the column's.
    """
    given = torch.as_tensor(column, device=getattr(column, "device", "cpu")).detach()
    if given.dim() != 1 or len(given) == 0:
        raise ValueError(f"The column must have shape (n,), n >= 1, but got {tuple(given.shape)}.")
    if dtype is None and (given.is_floating_point() or given.is_complex()):
        dtype = torch.promote_types(given.dtype, torch.float32)
    if device is None and isinstance(column, Tensor):
        device = column.device
    # Python's numbers are read again, so that they keep all their digits.
    values = torch.as_tensor(column, dtype=torch.complex128, device="cpu").detach()
    n = len(values)
    if n == 1 or n != 2 ** twiddles.stage_count(n):
        values = _wrapped(values, values[1:])
    twiddle = _placed(_convolution(values), device, twiddles.weight_dtype(dtype, complex=True))
    return Transform(twiddle, n, real=not given.is_complex())


def _fourier(
    n: int, inverse: bool, norm: str, device: _Device, dtype: torch.dtype | None
) -> Transform:
    n = positive("n", n)
    require_choice("norm", norm, tuple(_NORM_POWERS))
    power = 1 - _NORM_POWERS[norm] if inverse else _NORM_POWERS[norm]
    stages = twiddles.stage_count(n)
    order = None
    if n == 2**stages:
        blocks, order = [_fourier_block(stages) / 2**power], _bit_reversal(stages)
    else:
        # As 2jk = j^2 + k^2 - (k - j)^2, the transform is a convolution between two chirps.
        index = torch.arange(n, device="cpu")
        chirp = torch.exp(-1j * math.pi * (index**2 % (2 * n)).double() / n)
        blocks = _convolution(_wrapped(chirp, chirp[1:].flip(0)).conj() / n**power)
        blocks[0][0, :n, :, 0] *= chirp[:, None]
        blocks[1][-1, :n, 0, :] *= chirp[:, None]
    if inverse:
        blocks = [block.conj() for block in blocks]
    twiddle = _placed(blocks, device, twiddles.weight_dtype(dtype, complex=True))
    return Transform(twiddle, n, order=order)


def _fourier_block(stages: int) -> Tensor:
    """Decimation in frequency: decreasing strides, and a result in bit-reversed order."""
    strides = 2 ** torch.arange(stages, device="cpu").flip(0)[:, None]
    pairs = torch.arange(2**stages // 2, device="cpu")
    roots = torch.exp(-1j * math.pi * (pairs % strides).double() / strides)
    ones = torch.ones_like(roots)
    return twiddles.matrices(ones, ones, roots, -roots)


def _bit_reversal(stages: int) -> Tensor:
    order = torch.zeros(1, dtype=torch.int64, device="cpu")
    for _ in range(stages):
        order = torch.cat((2 * order, 2 * order + 1))
    return order


def _convolution(column: Tensor) -> list[Tensor]:
    """A unitary transform scaled by the spectrum, then its inverse; their reversals cancel."""
    stages = twiddles.stage_count(len(column))
    there = _fourier_block(stages) * math.sqrt(0.5)
    back = there.mH.flip(0).resolve_conj()
    there[-1] *= torch.fft.fft(column)[_bit_reversal(stages)].view(-1, 2, 1)
    return [there, back]


def _wrapped(column: Tensor, above: Tensor) -> Tensor:
    """The column of a circulant whose corner is the Toeplitz matrix with this first column, and
    with ``above`` on its upper diagonals from the farthest in. Its length is a power of two.
    """
    size = 2 ** twiddles.stage_count(2 * len(column))
    return torch.cat((column, column.new_zeros(size - len(column) - len(above)), above))


def _placed(blocks: list[Tensor], device: _Device, dtype: torch.dtype) -> Tensor:
    twiddle = torch.stack(blocks)[None]
    return torch.empty(twiddle.shape, device=device, dtype=dtype).copy_(twiddle)
