"""Running out of memory, as a message for the user."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tapeless.errors import CommandError, is_out_of_memory


class Shortage(CommandError):
    """A command has run out of memory."""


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
