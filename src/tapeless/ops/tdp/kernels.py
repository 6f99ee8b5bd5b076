"""A whole time-dependent parameter, and its gradients, from a back end's kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapeless.ops.memory import new_result
from tapeless.ops.tdp import native, reference
from tapeless.ops.tdp.blend import Blend, new_gradients

KERNELS = {"reference": reference, "native": native}


def evaluate(backend: str, blend: Blend, times: Tensor, dtype: torch.dtype) -> Tensor:
    """A flat row for each of the flat ``times``."""
    rows = new_result(times, (len(times), blend.tensors[0].numel()), dtype)
    KERNELS[backend].prepare_forward(blend.dense(), times, rows)()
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
    if any(wanted) or time_sums is not None:
        rows = gradient.reshape(len(times), blend.tensors[0].numel())
        KERNELS[backend].prepare_backward(blend.dense(), times, rows, targets, time_sums)()
    return targets
