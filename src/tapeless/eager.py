"""Keeping our own bookkeeping out of traced graphs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import _TorchDispatchModeKey

P = ParamSpec("P")
R = TypeVar("R")

_FRAMES = torch._C._dynamo.eval_frame


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """``torch.compiler.disable``, without importing the compiler for programs that don't use it."""
    disabled: Callable[P, R] | None = None

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal disabled
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if disabled is None:
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    return wrapper


def never_compiled_hook(function: Callable[P, R]) -> Callable[P, R]:
    """For functions that are never traced into: marks the code, so a call costs nothing more."""
    return _marked(function, callees=_FRAMES._FrameAction.SKIP)


def transparent(function: Callable[P, R]) -> Callable[P, R]:
    """Likewise, but what the function calls is compiled as if it were not there."""
    return _marked(function, callees=_FRAMES._FrameAction.DEFAULT)


def _marked(function: Callable[P, R], callees: Any) -> Callable[P, R]:
    strategy = _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, callees)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_capturing_graph() -> bool:
    """Whether a tracer that cannot break its graph, or see a native kernel, is recording."""
    if torch.compiler.is_dynamo_compiling():
        # In torch 2.11, `is_exporting()` is true under torch.compile as well.
        return torch.compiler._is_exporting_flag
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return True
    return torch._C._get_dispatch_mode(_TorchDispatchModeKey.PROXY) is not None
