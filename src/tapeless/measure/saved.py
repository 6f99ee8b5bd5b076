"""Seeing every tensor that autograd saves, whatever hooks the step has of its own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._C import _autograd

from tapeless.eager import never_compiled_hook, transparent
from tapeless.measure.backward import Backward
from tapeless.measure.patches import replaced, wrapping_functions
from tapeless.measure.storages import storages_of
from tapeless.trees import leaves

_Hook = Callable[[Any], Any]


class Listener(Protocol):
    def sees_this_thread(self) -> bool: ...

    def offered(self, tensor: Tensor) -> None:
        """An operator has saved this, though a hook may drop it."""

    def kept(self, tensors: list[Tensor]) -> object:
        """One save holds these, for as long as the result is alive."""


class SavedTensors:
    """Only the innermost hooks get a tensor, so each pair that is pushed is wrapped."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._push = _autograd._push_saved_tensors_default_hooks
        self._disable = _autograd._saved_tensors_hooks_disable
        self._enable = _autograd._saved_tensors_hooks_enable
        self._is_aside = self._has_missed_saves = False
        self._uses_hooks = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._uses_hooks:
            yield
            return
        outer = _autograd._top_saved_tensors_default_hooks(True)
        self._is_plain = outer is None
        self._own = self._wrapped(*(outer or (_keep, _unchanged)), counts=True)
        with ExitStack() as stack:
            stack.enter_context(wrapping_functions(self._apply))
            self._push(*self._own)
            stack.callback(_autograd._pop_saved_tensors_default_hooks)
            for name, replacement in (
                ("_push_saved_tensors_default_hooks", self._push_wrapped),
                ("_saved_tensors_hooks_disable", self._step_aside),
                ("_saved_tensors_hooks_enable", self._step_back),
            ):
                stack.enter_context(replaced(_autograd, name, replacement))
            yield

    def do_without_hooks(self) -> None:
        """Compiled autograd holds on to what hooks unpack, so they would raise the peak."""
        self._uses_hooks, self._has_missed_saves = False, True

    def find_missed(self, backward: Backward) -> list[object]:
        """Receipts for what was saved without our hooks, as it is under ``torch.func``."""
        if not self._has_missed_saves:
            return []
        saves = (each for node in backward.nodes() for each in _saves_of(node))
        tensors = [each.data for each in saves if each.unpack_hook is None]
        return [self._pack_missed(each) for each in tensors if each is not None]

    def _pack_missed(self, tensor: Tensor) -> object:
        self._listener.offered(tensor)
        return self._listener.kept([tensor])

    def _wrapped(self, pack: _Hook, unpack: _Hook, *, counts: bool) -> tuple[_Hook, _Hook]:
        @never_compiled_hook
        def pack_watched(tensor: Tensor) -> tuple[object, object]:
            self._listener.offered(tensor)
            packed = pack(tensor)
            if not counts:
                return packed, None
            held = [tensor] if pack is _keep else _tensors_in(packed, tensor)
            return packed, self._listener.kept(held) if held else None

        @never_compiled_hook
        def unpack_watched(pair: tuple[object, object]) -> Any:
            return unpack(pair[0])

        return pack_watched, unpack_watched

    @never_compiled_hook
    def _push_wrapped(self, pack: _Hook, unpack: _Hook) -> None:
        # The compiler looks for hooks that are modules, to build them into its graphs.
        if self._listener.sees_this_thread() and not isinstance(pack, nn.Module):
            # What a checkpoint's hooks hold during backward is recomputed, and was not kept for it.
            in_backward = torch._C._current_graph_task_id() != -1
            pack, unpack = self._wrapped(pack, unpack, counts=not in_backward)
        self._push(pack, unpack)

    @transparent
    def _apply(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A weight comes back from hooks without its attributes, such as a ``main_grad``."""
        if not self._would_lose_attributes(args):
            return apply(*args, **kwargs)
        self._has_missed_saves = True
        _autograd._pop_saved_tensors_default_hooks()
        try:
            return apply(*args, **kwargs)
        finally:
            self._push(*self._own)

    @never_compiled_hook
    def _would_lose_attributes(self, arguments: tuple[Any, ...]) -> bool:
        weights = (each for each in arguments if isinstance(each, nn.Parameter))
        has_any = any(not name.startswith("_") for each in weights for name in vars(each))
        return has_any and self._is_plain and self._is_on_top()

    def _is_on_top(self) -> bool:
        return _autograd._top_saved_tensors_default_hooks(True) == self._own

    @never_compiled_hook
    def _step_aside(self, *arguments: Any) -> None:
        if self._is_on_top():
            _autograd._pop_saved_tensors_default_hooks()
            self._is_aside = self._has_missed_saves = True
        self._disable(*arguments)

    @never_compiled_hook
    def _step_back(self) -> None:
        self._enable()
        if self._is_aside and self._listener.sees_this_thread():
            self._push(*self._own)
            self._is_aside = False


def _tensors_in(packed: object, original: Tensor) -> list[Tensor]:
    """An alias of the original is given as the original, which may be known as a weight."""
    found = [each for each in leaves(packed) if isinstance(each, Tensor)]
    return [original if storages_of(each) == storages_of(original) else each for each in found]


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    # A result would hold its own node, which holds it. A leaf must follow changes to its `.data`.
    return (
        tensor if tensor.is_leaf else tensor.detach(),
        0 if tensor.is_inference() else tensor._version,
    )


def _unchanged(kept: tuple[Tensor, int]) -> Tensor:
    tensor, version = kept
    # Autograd skips its own check of this for tensors that went through hooks.
    if not tensor.is_inference() and tensor._version != version:
        raise RuntimeError(
            "A tensor needed for the gradient was modified by an in-place operation."
        )
    return tensor


def _saves_of(node: Any) -> list[Any]:
    fields = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    return [each for each in leaves(fields) if each is not None]
