"""A step's keyword arguments as one call found them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tapeless.replay.containers import map_contents
from tapeless.replay.step import version_of


class Arguments:
    """Containers are copied, so that a replay neither sees nor makes later additions.

    Tensors are cut from the graph. A side loss among them would otherwise tie the tape and the
    graph into a cycle that Python's collector cannot see.
    """

    __slots__ = ("_stand_ins", "_values", "_watched", "modules")

    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        self.modules: list[nn.Module] = []
        self._watched: list[tuple[str, Tensor, int]] = []
        self._stand_ins: dict[int, Tensor] = {}
        self._values = {name: self._remember(name, value) for name, value in kwargs.items()}

    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor, _ in self._watched]

    def stand_in_for(self, tensor: Tensor) -> Tensor | None:
        """What replays get for it, if it is an argument. Only while the call's own are alive."""
        return self._stand_ins.get(id(tensor))

    def changed(self) -> str | None:
        """An argument that has been written in place since just before the call, if any."""
        written = (name for name, tensor, version in self._watched if version_of(tensor) != version)
        return next(written, None)

    def for_replay(self) -> dict[str, Any]:
        return {
            name: map_contents(value, lambda leaf: leaf) for name, value in self._values.items()
        }

    def _remember(self, name: str, argument: Any) -> Any:
        def remember(value: Any) -> Any:
            if isinstance(value, nn.Module):
                self.modules.append(value)
            elif isinstance(value, Tensor):
                # One stand-in for a tensor given twice: attention asks whether `key is value`.
                if id(value) not in self._stand_ins:
                    is_cut = value.requires_grad and not isinstance(value, nn.Parameter)
                    stand_in = value.detach().requires_grad_() if is_cut else value
                    self._stand_ins[id(value)] = stand_in
                    self._watched.append((name, stand_in, version_of(stand_in)))
                return self._stand_ins[id(value)]
            return value

        return map_contents(argument, remember)
