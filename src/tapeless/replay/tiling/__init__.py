"""Cutting a step's inputs into tiles, where its operators show that this changes nothing."""

from tapeless.replay.tiling.cutting import Inputs, Tiling
from tapeless.replay.tiling.verdicts import Verdict, forget, is_on_trial, judge

__all__ = ["Inputs", "Tiling", "Verdict", "forget", "is_on_trial", "judge"]
