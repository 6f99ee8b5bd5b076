"""Noting, as a step runs, which module is at work and what each tensor is for."""

import bisect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tapeless import holdings, torch_private
from tapeless.eager import never_compiled_hook
from tapeless.measure import backward
from tapeless.measure.events import Kind, Label, Labelled, Log, Node, Place, Started
from tapeless.measure.labels import Labeller
from tapeless.measure.ledger import Ledger
from tapeless.measure.patches import Finish, watched
from tapeless.measure.reach import reach
from tapeless.measure.saved import SavedTensors


class Observer:
    def __init__(self, log: Log, model: nn.Module | None) -> None:
        self._log = log
        self.sees_this_thread = log.sees_this_thread
        self.modules = {} if model is None else dict(model.named_modules())
        self._names = {id(module): name for name, module in self.modules.items()}
        self._saved = SavedTensors(self)
        self._thread = threading.get_ident()
        self._has_started = False
        self._seen_threads: set[bool] = set()
        self._places = [Place()]
        # The number of autograd's next node, each time that the module at work changed.
        self._first_nodes: list[int] = []
        self._makers: list[str | None] = []
        self._labeller = Labeller(log, self.modules)
        self._leaving_optimizers: list[Finish] = []
        self.ledger = Ledger()
        self.calls: Counter[str] = Counter()

    def run(self, step: Callable[[], object]) -> None:
        """Call ``step`` twice. The first call only shows what the second starts with."""
        with self._watching():
            backward.run(step)
            if not self._labeller.has_met_optimizer() and _has_compiled():
                # One whose step is compiled calls no hook.
                self._labeller.meet_those_with_state(value for value, _ in reach(step))
            self._has_started = True
            self._log.note(Started())
            self._note(self._labeller.lasting())
            self._announce()
            with holdings.listening(self._declared), self._saved.watching():
                backward.run(step)
            self._note(self._labeller.lasting())

    def has_missed_the_work(self) -> bool:
        """Whether modules were called, but only on other threads."""
        return self._seen_threads == {False}

    def maker_of(self, node: Node) -> str | None:
        index = bisect.bisect_right(self._first_nodes, node.number)
        return self._makers[index - 1] if index else None

    def offered(self, tensor: Tensor) -> None:
        self._note(self._labeller.of_saved(tensor))

    def kept(self, tensors: list[Tensor]) -> object:
        self.ledger.saves += 1
        return self._receipt(tensors)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(watched(*torch_private.home_of("call_module"), self._begin_module))
            stack.enter_context(backward.watching_backward(self._begin_backward))
            stack.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
            yield

    def _declared(self, tensor: Tensor) -> object:
        self.offered(tensor)
        return self._receipt([tensor])

    def _receipt(self, tensors: list[Tensor]) -> object:
        return self.ledger.hold(self._labeller.without_parameters(tensors), self._places[-1].module)

    def _begin_module(self, module: nn.Module, /, *_: Any, **__: Any) -> Finish | None:
        self._seen_threads.add(is_seen := self.sees_this_thread())
        if not is_seen:
            return None
        # A compiled module stands for the one that it wraps.
        wrapped = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401
        name = self._names.get(id(module), self._names.get(id(wrapped)))
        place = self._places[-1]
        if name is None:
            self._labeller.meet(module)
        if not self._has_started:
            return None
        if name is not None and not place.in_backward:
            self.calls[name] += 1
        return self._enter(Place(place.module if name is None else name, place.in_backward))

    def _begin_backward(self, call: backward.Backward) -> Finish | None:
        if not self.sees_this_thread():
            return None
        if not self._has_started and _compiles_autograd():
            self._saved.do_without_hooks()
        receipts = self._saved.find_missed(call) if self._has_started else []
        place = self._places[-1]
        if call.is_part_of_forward() or (place.in_backward and not call.accumulates):
            return lambda _: receipts.clear()
        leaves = call.leaves() if call.accumulates else []
        for leaf in leaves:
            self._labeller.meet(leaf)
        if not self._has_started:
            return None
        leave = self._enter(Place(None, in_backward=True, in_node=True))

        def finish(gradients: Any) -> None:
            receipts.clear()
            self._note(self._labeller.of_leaves(leaves))
            for wanted, gradient in zip(call.inputs or (), gradients or (), strict=False):
                self._note(self._labeller.of([gradient], Kind.GRADIENTS, wanted))
            leave(None)

        return finish

    @never_compiled_hook
    def _before_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self.sees_this_thread():
            self._labeller.meet(optimizer)
            if self._has_started:
                name, in_backward = type(optimizer).__name__, self._places[-1].in_backward
                place = Place(None, in_backward, operator=f"{name}.step")
                self._leaving_optimizers.append(self._enter(place))

    @never_compiled_hook
    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if (
            not torch.compiler.is_compiling()
            and self.sees_this_thread()
            and self._leaving_optimizers
        ):
            self._note(self._labeller.of_state([optimizer]))
            self._leaving_optimizers.pop()(None)

    def _enter(self, place: Place) -> Finish:
        depth = len(self._places)
        self._places.append(place)
        self._announce()

        def leave(_result: object) -> None:
            del self._places[depth:]
            self._announce()

        return leave

    def _announce(self) -> None:
        place = self._places[-1]
        self._log.note(place)
        if threading.get_ident() == self._thread:
            self._first_nodes.append(torch_private.next_node_number())
            self._makers.append(place.module)

    def _note(self, labels: list[Label]) -> None:
        if labels:
            self._log.note(Labelled(labels))


def _has_compiled() -> bool:
    return torch_private.is_compiler_loaded() and "frames" in torch_private.compiler_counters


def _compiles_autograd() -> bool:
    return torch_private.is_autograd_compiler_loaded() and torch_private.compiles_autograd
