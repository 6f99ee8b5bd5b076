"""Cutting a step's inputs into tiles, where its operators show that this changes nothing."""

from tapeless.replay.tiling.cutting import Inputs, Tiling
from tapeless.replay.tiling.trial import is_on_trial
from tapeless.replay.tiling.verdicts import Verdict, forget, judge

__all__ = ["Inputs", "Tiling", "Verdict", "forget", "is_on_trial", "judge"]
