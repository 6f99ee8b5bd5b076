"""Noting, as a step runs, which module is at work and what each tensor is for."""

import bisect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tapeless import holdings
from tapeless.eager import never_compiled_hook
from tapeless.measure import backward
from tapeless.measure.events import Address, Kind, Label, Labelled, Log, Node, Place, Started
from tapeless.measure.ledger import Ledger
from tapeless.measure.patches import Finish, watched
from tapeless.measure.saved import SavedTensors

_next_node_number = torch._C._autograd._get_sequence_nr


class Observer:
    """It holds nothing of the step's strongly, or it would keep memory alive."""

    def __init__(self, log: Log, model: nn.Module | None) -> None:
        self._log, self._model = log, model
        self.sees_this_thread = log.sees_this_thread
        self.modules = {} if model is None else dict(model.named_modules())
        self._names = {id(module): name for name, module in self.modules.items()}
        self._saved = SavedTensors(self)
        self._thread = threading.get_ident()
        self._places = [Place()]
        # The number of autograd's next node, each time that the module at work changed.
        self._first_nodes: list[int] = []
        self._makers: list[str | None] = []
        self._called, self._optimizers = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._leaves, self._owners = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._weights: set[Address] = set()
        self.ledger = Ledger()
        self.calls: Counter[str] = Counter()

    def run(self, step: Callable[[], object]) -> None:
        """Call ``step`` twice. The first call shows what the second starts with, and releases."""
        self._label_lasting()
        with self._watching():
            backward.run(step)
            self.ledger, self.calls = Ledger(), Counter()
            self._log.note(Started())
            self._label_lasting()
            backward.run(step)
            self._label_lasting()

    def maker_of(self, node: Node) -> str | None:
        index = bisect.bisect_right(self._first_nodes, node.number)
        return self._makers[index - 1] if index else None

    def offered(self, tensor: Tensor) -> None:
        self._note(self._labels(tensor, Kind.WEIGHTS if _is_weight(tensor) else Kind.ACTIVATIONS))

    def kept(self, tensors: list[Tensor]) -> object:
        self.ledger.saves += 1
        return self._receipt(tensors)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(watched(nn.Module, "_call_impl", self._begin_module))
            stack.enter_context(backward.watching_backward(self._begin_backward))
            stack.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
            stack.enter_context(holdings.listening(self._declared))
            stack.enter_context(self._saved.watching())
            yield

    def _declared(self, tensor: Tensor) -> object:
        self.offered(tensor)
        return self._receipt([tensor])

    def _receipt(self, tensors: list[Tensor]) -> object:
        storages = [
            storage
            for tensor in tensors
            if not _is_weight(tensor)
            for storage in self._log.storages(tensor)
            if storage.address not in self._weights
        ]
        return self.ledger.hold(storages, self._places[-1].module)

    def _begin_module(self, module: nn.Module, /, *_: Any, **__: Any) -> Finish | None:
        if not self.sees_this_thread():
            return None
        name, place = self._names.get(id(module)), self._places[-1]
        if name is None:
            self._called[module] = True
        elif not place.in_backward:
            self.calls[name] += 1
        self._enter(Place(place.module if name is None else name, place.in_backward))
        return self._leave

    def _begin_backward(self, call: backward.Backward) -> Finish | None:
        if not self.sees_this_thread():
            return None
        receipts, place = self._saved.find_missed(call), self._places[-1]
        if call.is_part_of_forward() or (place.in_backward and not call.accumulates):
            return lambda _: receipts.clear()
        leaves = call.leaves() if call.accumulates else []
        self._leaves.update((leaf, True) for leaf in leaves)
        self._enter(Place(None, in_backward=True, in_node=True))

        def finish(gradients: Any) -> None:
            receipts.clear()
            self._note(label for leaf in leaves for label in self._labels_of_leaf(leaf))
            for wanted, gradient in zip(call.inputs or (), gradients or (), strict=False):
                if isinstance(wanted, Tensor) and gradient is not None:
                    self._note(self._labels(gradient, Kind.GRADIENTS, wanted))
            self._leave(None)

        return finish

    @never_compiled_hook
    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self.sees_this_thread():
            self._optimizers[optimizer] = True
            self._note(self._labels_of_optimizer(optimizer))

    def _enter(self, place: Place) -> None:
        self._places.append(place)
        self._announce()

    def _leave(self, _result: object) -> None:
        self._places.pop()
        self._announce()

    def _announce(self) -> None:
        place = self._places[-1]
        self._log.note(place)
        if threading.get_ident() == self._thread:
            self._first_nodes.append(_next_node_number())
            self._makers.append(place.module)

    def _label_lasting(self) -> None:
        """Weights, gradients and optimizer state, which may be older than the recording."""
        labels: list[Label] = []
        for name, module in self.modules.items():
            for weight in _own_tensors(module):
                self._owners.setdefault(weight, name)
                labels += self._labels_of_leaf(weight, is_weight=True)
        self._weights = {
            storage.address
            for weight in (() if self._model is None else self._model.parameters())
            for storage in self._log.storages(weight)
        }
        others = {id(part): part for module in list(self._called) for part in module.modules()}
        for module in others.values():
            for weight in _own_tensors(module):
                labels += self._labels_of_leaf(weight, is_weight=True)
        for leaf in list(self._leaves):
            labels += self._labels_of_leaf(leaf)
        for optimizer in list(self._optimizers):
            labels += self._labels_of_optimizer(optimizer)
        self._note(labels)

    def _labels_of_optimizer(self, optimizer: Optimizer) -> Iterator[Label]:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                yield from self._labels_of_leaf(weight, is_weight=True)
        for key, state in list(optimizer.state.items()):
            for tensor in tree_leaves(state):
                if isinstance(tensor, Tensor):
                    yield from self._labels(tensor, Kind.OPTIMIZER_STATE, key)

    def _labels_of_leaf(self, leaf: Tensor, is_weight: bool = False) -> list[Label]:
        labels = self._labels(leaf, Kind.WEIGHTS, leaf) if is_weight or _is_weight(leaf) else []
        if leaf.is_leaf and (gradient := leaf.grad) is not None:
            labels += self._labels(gradient, Kind.GRADIENTS, leaf)
        return labels

    def _labels(self, tensor: Tensor, kind: Kind, weight: object = None) -> list[Label]:
        owner = self._owners.get(self._log.original(weight)) if isinstance(weight, Tensor) else None
        return [Label(storage, kind, owner) for storage in self._log.storages(tensor)]

    def _note(self, labels: Iterable[Label]) -> None:
        if labels := list(labels):
            self._log.note(Labelled(labels))


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
