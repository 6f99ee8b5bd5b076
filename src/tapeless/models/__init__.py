"""Ready-made models."""

from tapeless.models.output import ModelOutput
from tapeless.models.reversible import ReversibleTransformer

__all__ = ["ModelOutput", "ReversibleTransformer"]
