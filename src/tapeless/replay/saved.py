"""Swapping the tensors that a step saves for handles, and filling those again from a replay."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tapeless.errors import ReplayError
from tapeless.ops import stream
from tapeless.replay.eager import never_compiled_hook
from tapeless.replay.step import Step


class Handle:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "capture", "tensor", "version")

    def __init__(self, capture: "Capture", tensor: Tensor) -> None:
        self.capture = capture
        self.tensor: Tensor | None = tensor
        self.version = tensor._version


References = list[weakref.ref[Handle]]


class Capture:
    """One run of a step. Its handles hold their tensors until ``release``, which must be called.

    After that, unpacking a handle calls ``rebuild``, which is to fill it again.
    """

    __slots__ = ("_handles", "_tensors", "rebuild", "step")

    def __init__(self, step: Step, rebuild: Callable[[], None] | None) -> None:
        self.step = step
        self.rebuild = rebuild
        self._handles: list[Handle] = []
        self._tensors: list[Tensor] = []

    def run(self, x: Tensor) -> Tensor:
        with saved_tensors_hooks(self._pack, _unpack):
            return self.step(x)

    def fingerprint(self, device: torch.device, backend: str) -> int:
        """A hash of what was saved: the tensors' sizes and a sample of each activation's values.

        The output's digest cannot see a difference that ends in a zero-initialised layer.
        """
        sizes = map(Tensor.numel, self._tensors)
        # Tensors outside the graph may be workspaces, whose contents are arbitrary.
        activations = [tensor for tensor in self._tensors if tensor.requires_grad]
        return hash((stream.digest_samples(activations, device, backend), *sizes))

    def references(self) -> References:
        return list(map(weakref.ref, self._handles))

    def hand_over(self, references: References) -> None:
        """Give this run's tensors to those of an earlier run's handles that are still wanted."""
        for reference, fresh in zip(references, self._handles, strict=True):
            if (handle := reference()) is not None:
                handle.tensor, handle.version = fresh.tensor, fresh.version

    def release(self) -> None:
        for handle in self._handles:
            handle.tensor = None
        self._handles.clear()
        self._tensors.clear()

    @never_compiled_hook
    def _pack(self, tensor: Tensor) -> Handle:
        handle = Handle(self, tensor)
        self._handles.append(handle)
        self._tensors.append(tensor)
        return handle


def empty(references: References) -> None:
    for reference in references:
        if (handle := reference()) is not None:
            handle.tensor = None


@never_compiled_hook
def _unpack(handle: Handle) -> Tensor:
    if handle.tensor is None and handle.capture.rebuild is not None:
        handle.capture.rebuild()
    tensor, name = handle.tensor, handle.capture.step.name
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
