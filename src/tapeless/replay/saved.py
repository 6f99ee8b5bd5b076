"""Swapping the tensors that a step saves for handles, and filling those again from a replay."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from tapeless.eager import never_compiled_hook
from tapeless.errors import ReplayError
from tapeless.ops import stream
from tapeless.replay.step import Step

next_node_number = torch._C._autograd._get_sequence_nr


class Handle:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "capture", "tensor", "version")

    def __init__(self, capture: "Capture", tensor: Tensor) -> None:
        self.capture = capture
        self.tensor: Tensor | None = tensor
        self.version = tensor._version


References = list[weakref.ref[Handle] | None]


class Fingerprint(NamedTuple):
    """The saved tensors' sizes, and a hash of a sample of each activation among them.

    The output's digest cannot see a difference that ends in a zero-initialised layer.
    """

    sizes: list[int]
    sampled: list[int]
    digest: stream.Digest


class Capture:
    """One run of a step. Its handles hold their tensors until ``release``, which must be called.

    After that, unpacking a handle calls ``rebuild``, which is to fill it again.
    """

    __slots__ = ("_handles", "_nodes", "_tensors", "name", "rebuild")

    def __init__(self, name: str, rebuild: Callable[[], None] | None) -> None:
        self.name = name
        self.rebuild = rebuild
        self._handles: list[Handle] = []
        self._tensors: list[Tensor] = []
        self._nodes: list[int] = []

    def run(self, step: Step, state: Sequence[Tensor]) -> Any:
        with saved_tensors_hooks(self._pack, _unpack):
            return step(*state)

    def fingerprint(self, device: torch.device, backend: str) -> Fingerprint:
        sampled = [
            index
            for index, tensor in enumerate(self._tensors)
            if (tensor.requires_grad or self._is_operand(index))
            and not isinstance(tensor._base, nn.Parameter)
            and stream.can_sample(tensor, device)
        ]
        digest = stream.digest_samples([self._tensors[index] for index in sampled], backend)
        return Fingerprint(self._sizes(), sampled, digest)

    def digest_like(
        self, first: Fingerprint, device: torch.device, backend: str
    ) -> stream.Digest | None:
        """Of the same samples; None if these tensors do not have them."""
        if self._sizes() != first.sizes:
            return None
        tensors = [self._tensors[index] for index in first.sampled]
        readable = all(stream.can_sample(tensor, device) for tensor in tensors)
        return stream.digest_samples(tensors, backend) if readable else None

    def _sizes(self) -> list[int]:
        return list(map(Tensor.numel, self._tensors))

    def _is_operand(self, index: int) -> bool:
        """Whether a tensor outside the graph was saved alone, or just before a weight.

        That is how a product with a weight saves its other factor. The rest may be a kernel's
        workspaces, whose contents are arbitrary.
        """
        nodes = self._nodes
        if index and nodes[index - 1] == nodes[index]:
            return False
        alone = index + 1 == len(nodes) or nodes[index + 1] != nodes[index]
        return alone or isinstance(self._tensors[index + 1], nn.Parameter)

    def references(self, pin: Callable[[Tensor], bool]) -> References:
        """The handles that a replay must fill. Those whose tensor is ``pin``ned keep it."""
        references: References = list(map(weakref.ref, self._handles))
        for index in reversed(range(len(references))):
            if pin(self._tensors[index]):
                references[index] = None
                del self._handles[index]
        return references

    def hand_over(self, references: References) -> None:
        """Give this run's tensors to those of an earlier run's handles that are still wanted."""
        for reference, fresh in zip(references, self._handles, strict=True):
            if reference and (handle := reference()):
                handle.tensor, handle.version = fresh.tensor, fresh.version

    def release(self) -> None:
        for handle in self._handles:
            handle.tensor = None
        self._handles.clear()
        self._tensors.clear()
        self._nodes.clear()

    @never_compiled_hook
    def _pack(self, tensor: Tensor) -> Handle:
        handle = Handle(self, tensor)
        self._handles.append(handle)
        self._tensors.append(tensor)
        self._nodes.append(next_node_number())
        return handle


def rebuild_on_arrival(
    output: Tensor, first_node: int, rebuild: Callable[..., bool | None], *args: int
) -> None:
    """Replay as soon as the gradient arrives, if the step that began at ``first_node`` made this.

    An optimizer that steps during backward may update a trailing bias before any saved tensor is
    asked for. ``rebuild`` is a method, whose object only the handles may keep alive. If it
    returns true, the step gets NaN in place of the gradient.
    """
    if output.grad_fn is not None and output.grad_fn._sequence_nr() >= first_node:
        hook = functools.partial(_call_if_alive, weakref.WeakMethod(rebuild), args)
        output.grad_fn.register_prehook(hook)


@never_compiled_hook
def _call_if_alive(
    method: Callable[[], Any], args: Sequence[int], gradients: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...] | None:
    if (alive := method()) is not None and alive(*args):
        return tuple(None if each is None else each * math.nan for each in gradients)
    return None


def empty(references: References) -> None:
    for reference in references:
        if reference and (handle := reference()):
            handle.tensor = None


@never_compiled_hook
def _unpack(handle: Handle) -> Tensor:
    name, rebuild = handle.capture.name, handle.capture.rebuild
    # A loop, since another device's thread may move the tape on between filling and reading.
    while (tensor := handle.tensor) is None and rebuild is not None:
        rebuild()
    if tensor is None:
        raise ReplayError(
            f"Backward reached a tensor that {name} made while it was being replayed. A branch "
            "runs again during backward, so a list that it appends to must be cleared before each "
            "forward; or assign the tensor to an attribute of the branch."
        )
    # Autograd skips its own check of this for tensors that went through hooks.
    if tensor._version != handle.version:
        raise ReplayError(
            f"A tensor of shape {tuple(tensor.shape)} that {name} needs for its gradient was "
            "modified by an in-place operation. Make that operation out of place."
        )
    return tensor
