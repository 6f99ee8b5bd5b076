"""The allocator's own events, as torch's profiler records them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import RecordScope, _EventType
from torch.autograd import profiler

from tapeless.measure import noise
from tapeless.measure.blocks import history_of
from tapeless.measure.events import Allocated, Event, Node, Note, Released, Started, Storage
from tapeless.measure.patches import ProfilerBusy, exclusively, replaced
from tapeless.measure.storages import storages_of

_NOTE = "tapeless.note "
_EVALUATION = "autograd::engine::evaluate_function: "


def peak_bytes(step: Callable[[], object], *, warm_up: bool = True) -> int:
    """A profile's ``peak_bytes`` alone, from two calls, or from one without ``warm_up``."""
    log = AllocatorLog()
    with exclusively(), log.recording():
        if warm_up:
            step()
        log.note(Started())
        step()
    return history_of(log.events()).peak_bytes


class AllocatorLog:
    """A note is an empty event of the profiler's, so that both are timed by one clock."""

    def __init__(self) -> None:
        self._notes: list[Note] = []

    @staticmethod
    def require_free_profiler() -> None:
        if torch._C._autograd._profiler_enabled() or profiler._is_profiler_enabled:
            _refuse_second_profiler()

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.require_free_profiler()
        self._profiler: Any = profiler.profile(profile_memory=True, use_kineto=True)
        with (
            noise.silenced(),
            self._profiler,
            # Starting one inside the step would cancel this recording.
            replaced(profiler, "_prepare_profiler", _refuse_second_profiler),
        ):
            yield

    def sees_this_thread(self) -> bool:
        return torch._C._autograd._profiler_enabled()

    def storages(self, tensor: Tensor) -> list[Storage]:
        return storages_of(tensor)

    def original(self, tensor: Tensor) -> Tensor:
        return tensor

    def note(self, note: Note) -> None:
        with torch._C._profiler._RecordFunctionFast(f"{_NOTE}{len(self._notes)}"):
            self._notes.append(note)

    def events(self) -> list[Event]:
        timed: list[tuple[int, Event]] = []
        roots = self._profiler.kineto_results.experimental_event_tree()
        thread = next(each.start_tid for each in roots if each.name.startswith(_NOTE))
        pending: list[tuple[Any, str, Node | None]] = [(each, "", None) for each in roots[::-1]]
        while pending:
            event, operator, node = pending.pop()
            tag = event.tag
            if tag == _EventType.Allocation:
                timed.append((event.start_time_ns, _change(event.extra_fields, operator, node)))
            elif tag == _EventType.TorchOp:
                name = event.name
                if name.startswith(_NOTE):
                    timed.append((event.start_time_ns, self._notes[int(name[len(_NOTE) :])]))
                elif name.startswith(_EVALUATION):
                    # Each thread numbers the nodes that it makes, and only the step's are known.
                    if node is None or event.start_tid == thread:
                        node = Node(name[len(_EVALUATION) :], event.extra_fields.sequence_number)
                elif not operator and event.extra_fields.scope == RecordScope.FUNCTION:
                    operator = name.partition("::")[2]
                pending += [(child, operator, node) for child in event.children[::-1]]
        timed.sort(key=lambda pair: pair[0])
        return [event for _, event in timed]


def _change(fields: Any, operator: str, node: Node | None) -> Allocated | Released:
    size = fields.alloc_size
    storage = Storage((fields.device, fields.ptr), abs(size))
    return Allocated(storage, operator, node) if size > 0 else Released(storage)


def _refuse_second_profiler(*_: object, **__: object) -> None:
    raise ProfilerBusy(
        "Memory cannot be measured inside or around another profiler, as torch runs one at a time. "
        "Call this outside that profiler's block, on a step that starts none."
    )
