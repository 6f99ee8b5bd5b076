"""Fused operators. Each has a plain torch reference, which is its specification."""

from tapeless.ops.butterfly.op import butterfly
from tapeless.ops.tdp.op import tdp

__all__ = ["butterfly", "tdp"]
