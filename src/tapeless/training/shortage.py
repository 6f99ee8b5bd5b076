"""Running out of memory, as a message for the user."""

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tapeless.errors import CommandError

# Only some of torch's allocators raise a class of their own. The others have these words.
_REFUSALS = re.compile(
    "DefaultCPUAllocator|bad.alloc|Cannot allocate memory|out of memory|_ALLOC_FAILED"
)


class Shortage(CommandError):
    """A command has run out of memory."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also if that is the cause of ``error``, as of a replay that failed."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (type(error) is RuntimeError and _REFUSALS.search(str(error)) is not None)
        or is_out_of_memory(error.__cause__)
    )


@contextmanager
def needing_memory(activity: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # The failed calls' tensors would outlive them, and a save may need the room.
        traceback.clear_frames(error.__traceback__)
        raise Shortage(f"Out of memory while {activity}. {remedy}") from None
