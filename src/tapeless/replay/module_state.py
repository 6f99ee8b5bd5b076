"""The modules of a step as one call found them: modes, buffers and weights."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tapeless.replay import attributes, slots
from tapeless.replay.ambient import Undo
from tapeless.replay.buffers import BufferSnapshot
from tapeless.replay.weights import Weights


class ModuleState:
    """Make it just before the call, and ``seal`` it just after."""

    __slots__ = ("_buffer_tables", "_modes", "_modules", "_snapshots", "weights")

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self._modes = [module.training for module in self._modules]
        self.weights = Weights(self._modules)
        self._buffer_tables = [_BufferTable(each) for each in self._modules if len(each._buffers)]
        self._snapshots: dict[int, BufferSnapshot] = {}
        for table in self._buffer_tables:
            for buffer in table.buffers.values():
                if buffer is not None and id(buffer) not in self._snapshots:
                    self._snapshots[id(buffer)] = BufferSnapshot(buffer, table.module.training)

    def seal(self) -> None:
        self.weights.seal()
        for table in self._buffer_tables:
            table.seal()
        for snapshot in self._snapshots.values():
            snapshot.seal()

    def is_buffer(self, tensor: Tensor) -> bool:
        return id(tensor) in self._snapshots

    def devices(self) -> set[torch.device]:
        return self.weights.devices() | {each.buffer.device for each in self._snapshots.values()}

    def copies(self) -> Iterator[Tensor]:
        return (each.copy for each in self._snapshots.values() if each.copy is not None)

    def apply(self) -> Undo:
        """Rewind the modules for one more call. The result undoes that, and the call's changes."""
        stand_ins = {key: snapshot.stand_in() for key, snapshot in self._snapshots.items()}
        swaps = slots.Swaps()
        for table in self._buffer_tables:
            for name, buffer in table.buffers.items():
                swaps.put(table.module._buffers, name, stand_ins.get(id(buffer)))
            for name, value in table.attributes.items():
                swaps.put(vars(table.module), name, value)
        modes = zip(self._modules, self._modes, strict=True)
        switched = [module for module, training in modes if module.training != training]
        _switch_modes(switched)
        unshield = attributes.shield(self._modules)

        def undo() -> None:
            unshield()
            _switch_modes(switched)
            swaps.undo()

        return undo


class _BufferTable:
    """A module's buffers and, if the call replaced one, the attributes that it replaced with it.

    A cached table and its length, for example, must be rewound together or not at all.
    """

    __slots__ = ("attributes", "buffers", "module")

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.buffers = dict(module._buffers.items())
        self.attributes: dict[str, Any] = vars(module).copy()

    def seal(self) -> None:
        before, self.attributes = self.attributes, {}
        now = self.module._buffers
        if any(slots.get(now, name) is not buffer for name, buffer in self.buffers.items()):
            for name, value in vars(self.module).items():
                earlier = slots.get(before, name)
                # An earlier side loss would keep the previous step's graph alive.
                if value is not earlier and not getattr(earlier, "requires_grad", False):
                    self.attributes[name] = earlier


def _switch_modes(modules: list[nn.Module]) -> None:
    for module in modules:
        module.training = not module.training
