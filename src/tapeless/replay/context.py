"""All that one call of a user's code depends on, apart from its input."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tapeless.ops.stream import has_values
from tapeless.replay import hooks
from tapeless.replay.hooks import Hooks
from tapeless.replay.moment import Moment, Rewound
from tapeless.replay.randomness import RandomState, has_other_threads
from tapeless.replay.reach import reach_of
from tapeless.replay.saved import Capture
from tapeless.replay.settings import Settings
from tapeless.replay.step import Step
from tapeless.replay.tensors import habits_of
from tapeless.undoing import Undos, set_attribute

# DataParallel's replicas share their tables of hooks, and every module shares the global ones.
_HOOKS_LOCK: Any = threading.RLock()


class Context:
    """Make it just before the call, and ``seal`` it just after, before ``undos`` run."""

    def __init__(
        self,
        undos: Undos,
        step: Step,
        state: Sequence[Tensor],
        settings: Settings,
        capture: Capture,
    ) -> None:
        self._settings = settings
        self._lock = _lock_for(step)
        _hold(undos, self._lock)
        root, kwargs = step.root, dict(step.kwargs)
        self.roots = id(step.module), id(root), id(kwargs)
        self.habits = habits_of(step.module)
        snapshot, shut, borrowed = reach_of(step.module, root, [kwargs, *settings.function_modes])
        tensors = [*state, *(each for each, _ in snapshot.tensors.values())]
        devices = {each.device for each in tensors} if has_values(state[0]) else ()
        self.random_state = RandomState(devices)
        modules = [each for each in snapshot.holders.values() if isinstance(each.value, nn.Module)]
        self.hooks: Hooks | None = None
        hooked = [each for each in modules if any(hooks.tables_of(each.value))]
        if hooked or any(hooks.global_tables()):
            uncalled = step.module if step.owner is None else None
            modules_ = [each.value for each in hooked]
            self.hooks = Hooks(undos, modules_, uncalled, self.random_state, settings)
            self.hooks.serve(undos, capture)
            for each in hooked:
                snapshot.take(each.value, each.kind)
        self._lazy = [each.value for each in hooked if hooks.has_lazy_tensors(each.value)]
        self._mode = step.module.training if has_values(state[0]) else None
        is_first = self._mode is not None and self._mode not in self.habits.modes
        self.moment = Moment(snapshot, self.habits, state=state, shut=shut, is_first=is_first)
        self.moment.borrowed = borrowed
        self._next_handle = RemovableHandle.next_id

    def seal(self) -> None:
        self.has_drawn = self.random_state.has_advanced()
        self._registers_hooks = RemovableHandle.next_id != self._next_handle
        while self._lazy:
            self.moment.accept_attributes(self._lazy.pop())
        self.moment.seal()
        if self.hooks is not None:
            self.hooks.seal()
        if self._mode is not None:
            self.habits.modes.add(self._mode)

    def rewind(
        self, undos: Undos, state: Sequence[Tensor], capture: Capture, *, draws: bool
    ) -> tuple[nn.Module, nn.Module, dict[str, Any], Rewound]:
        """The step's module, its root and its arguments, as the first call found them."""
        _hold(undos, self._lock)
        if draws:
            self.random_state.apply(undos)
        self._settings.apply(undos)
        if self.hooks is None:
            hooks.without_global_hooks(undos)
        else:
            self.hooks.rewind(undos, capture, rewinds_random_state=draws)
        rewound = self.moment.rewind(undos, state)
        if self._registers_hooks:
            remove_new_hooks(undos)
        module, root, kwargs = (rewound.objects[key] for key in self.roots)
        return module, root, kwargs, rewound


def _lock_for(step: Step) -> Any:
    """Threads that share a module take turns, as its state is swapped while one runs it."""
    # An enclosing step holds the lock, and may wait for this one's backward on another thread.
    if not has_other_threads() or _HOOKS_LOCK._is_owned():
        return None
    tables = [table for each in step.root.modules() for table in hooks.tables_of(each)]
    return _HOOKS_LOCK if any((*tables, *hooks.global_tables())) else habits_of(step.module).lock


def _hold(undos: Undos, lock: Any) -> None:
    if lock is not None:
        held: list[bool] = []
        undos.append(lambda: held and held.pop() and lock.release())
        held.append(lock.acquire())


def remove_new_hooks(undos: Undos) -> None:
    """A step that hooks the gradient of a weight, or of any tensor, has done so in forward.

    Torch keeps no list of the hooks on tensors and nodes, but makes a handle for each.
    """
    made: list[RemovableHandle] = []
    original, thread = RemovableHandle.__init__, threading.get_ident()

    @functools.wraps(original)
    def noting(handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        original(handle, *args, **kwargs)
        if threading.get_ident() == thread:
            made.append(handle)

    def remove_all() -> None:
        for handle in made:
            handle.remove()

    undos.append(remove_all)
    set_attribute(undos, RemovableHandle, "__init__", noting)
