"""Fused operators. Each has a plain torch reference, which is its specification."""

from tapeless.ops.butterfly.op import butterfly

__all__ = ["butterfly"]
