"""Trainable butterflies that start as exact transforms of the last axis."""

from tapeless.transforms.exact import circulant, fft, hadamard, ifft
from tapeless.transforms.module import Transform

__all__ = ["Transform", "circulant", "fft", "hadamard", "ifft"]
