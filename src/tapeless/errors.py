"""Tapeless's own errors. Wrong shapes, dtypes and options raise ValueError or TypeError."""

import errno
import re

import torch

# Only some of torch's allocators raise a class of their own. The others have these words.
_OUT_OF_MEMORY = re.compile(
    "DefaultCPUAllocator|bad.alloc|Cannot allocate memory|out of memory|_ALLOC_FAILED"
)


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


class TorchVersionError(TapelessError):
    """The torch that is installed lacks something that one feature needs."""


class CommandError(TapelessError):
    """A command cannot go on. The message is one line for its user, with the remedy."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also if that is the cause of ``error``."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (type(error) is RuntimeError and _OUT_OF_MEMORY.search(str(error)) is not None)
        or is_out_of_memory(error.__cause__)
    )
