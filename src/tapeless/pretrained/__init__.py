"""Existing models in less memory. This follows transformers' conventions without importing it."""

from tapeless.pretrained.plan import Plan
from tapeless.pretrained.slimming import plan_of, slim, unslim

__all__ = ["Plan", "plan_of", "slim", "unslim"]
