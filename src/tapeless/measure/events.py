"""What is recorded of a step, whether it runs on real tensors or on fake ones."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Address = tuple[torch.device, int]


class Kind(enum.IntEnum):
    """What a block of memory is for. Of several labels, the greatest counts."""

    TEMPORARIES = 0
    ACTIVATIONS = 1
    GRADIENTS = 2
    OPTIMIZER_STATE = 3
    WEIGHTS = 4


class Storage(NamedTuple):
    address: Address
    size: int


class Node(NamedTuple):
    """A node of autograd's graph."""

    name: str
    number: int


class Allocated(NamedTuple):
    storage: Storage
    operator: str
    node: Node | None
    """The one that backward was running."""


class Released(NamedTuple):
    storage: Storage


class Label(NamedTuple):
    storage: Storage
    kind: Kind
    module: str | None = None
    """Whose weight this is, or is the gradient or the optimizer's state of."""


class Labelled(NamedTuple):
    labels: Sequence[Label]


class Place(NamedTuple):
    """Where the step is from now on."""

    module: str | None = None
    """The innermost of the model's modules that is being called."""
    in_backward: bool = False
    in_node: bool = False
    """Whether autograd's engine, and no module, is the innermost caller."""
    operator: str = ""
    """If given, the name for all that is allocated here."""


class Started:
    """The measured call begins here. No other note comes before it."""


Note = Labelled | Place | Started
Event = Allocated | Released | Note


class Log(Protocol):
    """Records allocations, and keeps notes in order among them."""

    def note(self, note: Note) -> None: ...

    def storages(self, tensor: Tensor) -> list[Storage]: ...

    def original(self, tensor: Tensor) -> Tensor:
        """The user's own tensor, if this one stands in for it."""

    def sees_this_thread(self) -> bool: ...
