"""Tapeless's own errors. Wrong shapes, dtypes and options raise ValueError or TypeError."""


class TapelessError(RuntimeError):
    """Base class of the errors that tapeless defines."""


class ReplayError(TapelessError):
    """A step could not be run again faithfully, so its gradient would have been wrong."""


class ConvergenceError(TapelessError):
    """A solve did not reach its tolerance, so its result or gradient would have been wrong."""


class BudgetError(TapelessError):
    """No choice of ``slim``'s fits the budget. One of ``smallest_bytes`` would be met."""

    def __init__(self, message: str, smallest_bytes: int) -> None:
        super().__init__(message, smallest_bytes)
        self.smallest_bytes = smallest_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class BackendError(TapelessError):
    """A back end that was asked for by name cannot run."""


class CommandError(TapelessError):
    """A command cannot go on. The message is one line for its user, with the remedy."""
