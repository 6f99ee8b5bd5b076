"""Fused operators. Each has a plain torch reference, which is its specification."""
