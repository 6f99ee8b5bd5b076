"""A linear layer whose per-sample weights exist only a tile at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapeless.ops.arguments import is_autocasting
from tapeless.ops.recomputed import Gradients, Recomputed
from tapeless.ops.tdp import kernels, reference
from tapeless.ops.tdp.blend import COMPUTE_TYPES, new_gradients, new_time_sums, times_gradient
from tapeless.ops.tdp.samples import Samples, by_sample, checked, dtype_error
from tapeless.ops.tdp.tiling import Tiling


def linear(x: Tensor, parameters: list[Tensor], times: Tensor | float) -> Tensor:
    """The weight is ``(in, out)``. Under autocast its tiles are built in the lower precision."""
    x, *others = checked([x, *parameters], times, weight_axes=2)
    if is_autocasting(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    elif x.dtype != parameters[0].dtype:
        raise dtype_error(x, parameters[0])
    return _LINEAR([x, *others])


def _plain(tensors: Sequence[Tensor]) -> Tensor:
    x, weight, bias, times = Samples.of(tensors)
    y = x @ reference.plain(weight, times).to(x.dtype)
    if bias is not None:
        y = y + reference.plain(bias, times).to(x.dtype)[:, None]
    return y.reshape((*tensors[0].shape[:-1], y.shape[-1]))


def _empty(tensors: Sequence[Tensor]) -> Tensor:
    x, weight = checked(tensors[:-1], tensors[-1], weight_axes=2)[:2]
    return x.new_empty((*x.shape[:-1], weight.shape[1]))


def _forward(backend: str, tensors: Sequence[Tensor], out: Tensor) -> None:
    if not out.numel():
        return
    x, weight, bias, times = Samples.of(tensors)
    y = by_sample(out, times)
    tiling = Tiling(x, y.shape[2])
    parts = [weight.part(rows) for rows in tiling.slices]
    for group in tiling.groups:
        target, group_times = y[group], times[group]
        total = _for_sums(target) if len(parts) > 1 else target
        for rows, part in zip(tiling.slices, parts, strict=True):
            tile = tiling.tile(group, rows)
            kernels.KERNELS[backend].forward(part, group_times, tile.flatten(1))
            _add_product(total, x[group, :, rows], tile, is_first=rows.start == 0)
        if bias is not None:
            total += kernels.evaluate(backend, bias, group_times, total.dtype)[:, None]
        if total is not target:
            target.copy_(total)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.dtype == left.dtype:
        total.baddbmm_(left, right, beta=0 if is_first else 1)
    else:
        (total.copy_ if is_first else total.add_)(torch.bmm(left, right))


def _backward(
    backend: str, tensors: Sequence[Tensor], gradient: Tensor, wanted: Sequence[bool]
) -> Gradients:
    gradients = new_gradients(tensors, wanted)
    if not gradient.numel():
        return [None if each is None else each.zero_() for each in gradients]
    samples = Samples.of(tensors)
    gradient, times = by_sample(gradient, samples.times), samples.times
    time_sums = new_time_sums(times) if wanted[-1] else None
    if samples.bias is not None and any(wanted[5:]):
        kernels.KERNELS[backend].backward(
            samples.bias.part(), times, gradient.sum(1), gradients[5:9], time_sums
        )
    _through_weight(backend, samples, gradient, gradients[0], gradients[1:5], time_sums)
    return [*gradients[:-1], times_gradient(time_sums, tensors[-1])]


def _through_weight(
    backend: str,
    samples: Samples,
    gradient: Tensor,
    input_gradient: Tensor | None,
    targets: Gradients,
    time_sums: Tensor | None,
) -> None:
    x, weight, _, times = samples
    kernel = kernels.KERNELS[backend]
    needs_weight = time_sums is not None or any(each is not None for each in targets)
    if not needs_weight and input_gradient is None:
        return
    tiling = Tiling(x, gradient.shape[2])
    for rows in tiling.slices:
        part = weight.part(rows)
        pieces = sums = [None if each is None else each[rows] for each in targets]
        if len(tiling.groups) > 1:
            sums = [None if each is None else _for_sums(each) for each in pieces]
        for group in tiling.groups:
            incoming, tile = gradient[group].contiguous(), tiling.tile(group, rows)
            if needs_weight:
                # The tile holds the weights' gradient, until the kernel puts the weights there.
                torch.bmm(x[group, :, rows].mT, incoming, out=tile)
                kernel.backward(
                    part,
                    times[group],
                    tile.flatten(1),
                    sums,
                    None if time_sums is None else time_sums[group],
                    accumulate=group.start > 0,
                    refill=input_gradient is not None,
                )
            else:
                kernel.forward(part, times[group], tile.flatten(1))
            if input_gradient is not None:
                _multiply(incoming, tile.mT, input_gradient.view(x.shape)[group, :, rows])
        for piece, total in zip(pieces, sums, strict=True):
            if piece is not None and total is not None and total is not piece:
                piece.copy_(total)


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    # With a strided result, torch would multiply one sample at a time.
    if out.is_contiguous():
        torch.bmm(left, right, out=out)
    else:
        out.copy_(torch.bmm(left, right))


def _for_sums(result: Tensor) -> Tensor:
    """Where a result is added up over tiles: itself, unless a half type would round each sum."""
    dtype = COMPUTE_TYPES[result.dtype]
    return result if result.dtype == dtype else result.new_empty(result.shape, dtype=dtype)


_LINEAR = Recomputed(
    "tdp_linear", "", plain=_plain, empty=_empty, forward=_forward, backward=_backward
)
