"""A step's keyword arguments as one call found them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from tapeless.replay.step import version_of


class Arguments:
    """Lists and dicts are copied, so that a replay neither sees nor makes later additions.

    Tensors are cut from the graph. A side loss among them would otherwise tie the tape and the
    graph into a cycle that Python's collector cannot see.
    """

    __slots__ = ("_values", "_watched", "modules")

    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        self.modules: list[nn.Module] = []
        self._watched: list[tuple[str, Tensor, int]] = []
        self._values = {name: self._remember(name, value) for name, value in kwargs.items()}

    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor, _ in self._watched]

    def changed(self) -> str | None:
        """An argument that has been written in place since just before the call, if any."""
        written = (name for name, tensor, version in self._watched if version_of(tensor) != version)
        return next(written, None)

    def for_replay(self) -> dict[str, Any]:
        return {name: map_leaves(value, lambda leaf: leaf) for name, value in self._values.items()}

    def _remember(self, name: str, argument: Any) -> Any:
        def remember(value: Any) -> Any:
            if isinstance(value, nn.Module):
                self.modules.append(value)
            elif isinstance(value, Tensor):
                if value.requires_grad and not isinstance(value, nn.Parameter):
                    value = value.detach().requires_grad_()
                self._watched.append((name, value, version_of(value)))
            return value

        return map_leaves(argument, remember)


def map_leaves(value: Any, visit: Callable[[Any], Any]) -> Any:
    """A copy of plain lists, tuples and dicts, with all else replaced by ``visit``'s result."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, visit) for item in value)
    if type(value) is dict:
        return {key: map_leaves(item, visit) for key, item in value.items()}
    return visit(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found
