"""The calls of autograd's engine that a step makes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from tapeless import torch_private
from tapeless.measure.patches import Finish, watched


class Backward(NamedTuple):
    roots: Sequence[Any]
    inputs: Sequence[Any]
    accumulates: bool
    """Whether it writes to ``.grad``, as ``backward`` does and ``autograd.grad`` does not."""

    def nodes(self) -> Iterator[Any]:
        pending: list[Any] = [
            each.grad_fn if isinstance(each, Tensor) else each.node for each in self.roots
        ]
        seen: set[Any] = {None}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                yield node
                pending += [following for following, _ in node.next_functions]

    def leaves(self) -> list[Tensor]:
        return [each.variable for each in self.nodes() if hasattr(each, "variable")]

    def is_part_of_forward(self) -> bool:
        """Whether a module is taking a derivative for its own result, as a solver does."""
        # Not this function's own frame, which would hold itself, and the step's variables too.
        frame: FrameType | None = sys._getframe(1)
        while not self.accumulates and frame is not None and frame.f_code is not run.__code__:
            if frame.f_code is torch_private.outer_call_module.__code__:
                return True
            frame = frame.f_back
        return False


def run(step: Callable[[], object]) -> None:
    """Marks on the stack where the step begins."""
    step()


def watching_backward(begin: Callable[[Backward], Finish | None]) -> AbstractContextManager[None]:
    def describe(roots: Any, *others: Any, accumulate_grad: bool, **_: Any) -> Finish | None:
        return begin(Backward(roots, others[3], accumulate_grad))

    return watched(*torch_private.home_of("run_backward"), describe)
