"""A whole time-dependent parameter, and its gradients, from a back end's kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapeless.ops.tdp import native, reference
from tapeless.ops.tdp.blend import Blend, new_gradients

KERNELS = {"reference": reference, "native": native}


def evaluate(backend: str, blend: Blend, times: Tensor, dtype: torch.dtype) -> Tensor:
    """A flat row for each of the flat ``times``."""
    rows = times.new_empty((len(times), blend.tensors[0].numel()), dtype=dtype)
    KERNELS[backend].forward(blend.part(), times, rows)
    return rows


def differentiate(
    backend: str,
    blend: Blend,
    times: Tensor,
    gradient: Tensor,
    wanted: Sequence[bool],
    time_sums: Tensor | None,
) -> list[Tensor | None]:
    """The four tensors' gradients, given the rows'. The times' is added to ``time_sums``."""
    targets = new_gradients(blend.tensors, wanted)
    rows = gradient.reshape(len(times), blend.tensors[0].numel())
    KERNELS[backend].backward(blend.part(), times, rows, targets, time_sums)
    return targets
