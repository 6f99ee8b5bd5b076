"""Custom autograd functions, which join their arguments to the graph without asking any mode.

A call of ``apply`` gets the twins. From torch 2.14 that is written in C++, and an alias that was
bound earlier, as ``f = Function.apply`` is on import, cannot be intercepted. The graph then ends in
the user's own weights, so backward passes their gradients on to the twins.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from tapeless import torch_private
from tapeless.errors import TapelessError
from tapeless.measure.backward import Backward
from tapeless.measure.fakes.twins import Twins
from tapeless.measure.patches import replaced

Leaves = list[Any]
"""The nodes that would write to the ``.grad`` of a user's own tensor, their ``variable``."""


@contextmanager
def swapping_arguments(swap: Callable[[Tensor], Tensor]) -> Iterator[None]:
    # An `apply` in Python calls that of its base, and so do its aliases.
    owner = Function.__base__ if isinstance(vars(Function)["apply"], classmethod) else Function
    original, swaps = inspect.getattr_static(owner, "apply"), [swap]

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def swapped(value: Any) -> Any:
            # A list keeps its identity, as the function may be meant to fill it.
            return swaps[0](value) if swaps and isinstance(value, Tensor) else value

        options = {name: swapped(value) for name, value in kwargs.items()}
        return original.__get__(None, function)(*map(swapped, args), **options)

    try:
        with replaced(owner, "apply", classmethod(apply)):
            yield
    finally:
        # A module that the step imports may have bound an alias of this one.
        swaps.clear()


def real_leaves(call: Backward, twins: Twins, first_node: int) -> Leaves:
    """Raises if backward would reach any more of the user's own graph."""
    found: dict[Any, None] = {}
    for node in call.nodes():
        if torch_private.node_number(node) < first_node:
            raise TapelessError(
                "The step hands a tensor from an earlier graph to an alias of a custom function's "
                "apply, to TorchScript or to a C++ extension, so backward would run that graph. "
                "Make the tensor inside the step, detach it, or use tapeless.profile."
            )
        for following, _ in node.next_functions:
            leaf = getattr(following, "variable", None)
            if leaf is None or twins.of(leaf) is leaf:
                continue
            if isinstance(node, BackwardCFunction):
                found[following] = None
            elif call.accumulates:
                raise TapelessError(
                    "The step hands a tensor that requires a gradient to TorchScript or a C++ "
                    "extension, so backward would write to its real .grad. Use tapeless.profile."
                )
    return list(found)


def run_backward(
    engine: Callable[..., Any], args: Any, kwargs: dict[str, Any], leaves: Leaves, twins: Twins
) -> Any:
    """``engine(*args, **kwargs)``, as if the graph ended in the twins of the ``leaves``."""
    others, inputs = args[:4], args[4]
    by_twin = {id(twins.of(each.variable)): each.variable for each in leaves}
    places = [place for place, each in enumerate(inputs) if id(each) in by_twin]
    wanted = (*inputs, *(by_twin[id(inputs[place])] for place in places))
    if kwargs["accumulate_grad"]:
        with ExitStack() as stack:
            taken: set[object] = set()
            for each in leaves:
                hook = functools.partial(_accumulate, twins.of(each.variable), taken)
                stack.callback(each.register_prehook(hook).remove)
            return engine(*others, wanted, *args[5:], **kwargs)
    if not places:
        return engine(*args, **kwargs)
    found = list(engine(*others, wanted, allow_unreachable=True, accumulate_grad=False))
    for place, part in zip(places, found[len(inputs) :], strict=True):
        if part is not None:
            found[place] = part if found[place] is None else found[place] + part
    return tuple(found[: len(inputs)])


def _accumulate(
    twin: Tensor, taken: set[object], gradients: Sequence[Tensor | None]
) -> tuple[None]:
    """As autograd would. Given None, the node then only calls the real tensor's hooks."""
    if (gradient := gradients[0]) is None or not twin.requires_grad:
        return (None,)
    if twin.grad is not None:
        twin.grad.add_(gradient)
    elif gradient.layout != torch.strided:
        twin.grad = gradient
    else:
        storage = weakref.ref(gradient.untyped_storage())
        is_fit = gradient.stride() == twin.stride() and storage not in taken
        twin.grad = gradient if is_fit else torch.empty_like(twin).copy_(gradient)
        taken.add(storage)
    return (None,)
