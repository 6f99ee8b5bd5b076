"""Testing a user's module against stored autograd."""

from tapeless.checking.verdict import CheckResult, check

__all__ = ["CheckResult", "check"]
