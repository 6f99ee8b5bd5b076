"""Fused operators. Each has a plain torch reference, which is its specification."""

from tapeless.ops.butterfly.op import butterfly
from tapeless.ops.fold.diagnostics import FoldDiagnostics, diagnose_folds
from tapeless.ops.fold.op import fold_chain
from tapeless.ops.tdp.op import tdp

__all__ = ["FoldDiagnostics", "butterfly", "diagnose_folds", "fold_chain", "tdp"]
