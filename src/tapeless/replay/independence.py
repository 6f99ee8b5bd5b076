"""Whether a step gives the same in tiles as on the whole batch, found by trying two samples.

The pair must give what each gives alone. Then each in turn is filled with NaN, which passes even
through a weight of zero, and the other must not notice.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tapeless.ops.stream import has_values
from tapeless.replay import tiles, trial
from tapeless.replay.call import storages, tensors_of
from tapeless.replay.containers import contents, map_contents
from tapeless.replay.operators import Made, Refusal, require_same_rows
from tapeless.replay.step import Step
from tapeless.wrappers import distributed_types

_INTERACT = "lets its samples interact"
_OPTIONS = (bool, int, float, str)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_VERDICTS_PER_MODULE = 16


class Verdict(NamedTuple):
    refusal: str | None
    shared: Sequence[bool] | None = None
    """For each output tensor, whether all samples share it. None if the step is to run whole."""


_verdicts = WeakIdKeyDictionary()


def judge(step: Step, state: Sequence[Tensor]) -> Verdict:
    """Tries the step once for each kind of input and each setting of its modules' options."""
    modules = list(step.module.modules())
    if refusal := _obstacle(modules[1:] if step.owner is None else [step.owner, *modules]):
        return Verdict(refusal)
    known = _verdicts.setdefault(step.module, {})
    situation, is_real = _situation(modules, step, state), has_values(state[0])
    # Without values only part of the trial can be made, so a real verdict comes first.
    verdict: Verdict | None = known.get((situation, True)) or known.get((situation, is_real))
    if verdict is None:
        try:
            verdict = Verdict(None, _try(step, state))
        except _OnlyViews:
            return Verdict(None)
        except _Undecided as refusal:
            return Verdict(str(refusal))
        except Refusal as refusal:
            verdict = Verdict(str(refusal))
        if len(known) >= _VERDICTS_PER_MODULE:
            del known[next(iter(known))]
        known[situation, is_real] = verdict
    return verdict


def forget(module: nn.Module, *, keep_real: bool = False) -> None:
    known = _verdicts.pop(module, {})
    if keep_real:
        _verdicts[module] = {key: verdict for key, verdict in known.items() if key[1]}


class _Undecided(Refusal):
    """For this call alone."""


class _OnlyViews(Refusal):
    """Tiles would save nothing, and joining them would turn a view into a copy."""


def _obstacle(called: list[nn.Module]) -> str | None:
    wrappers = distributed_types()
    for module in called:
        if isinstance(module, wrappers):
            return "talks to other processes in each call"
        if any(each is not None and is_lazy(each) for each in module._parameters.values()):
            return "is not initialised yet"
        for hook in (hook for table in _HOOKS for hook in getattr(module, table).values()):
            # Those of transformers stay installed, and idle unless their outputs are asked for.
            if not getattr(hook, "__module__", "").startswith("transformers."):
                return "has a hook, which would see pieces of the batch"
    return None


def _situation(modules: list[nn.Module], step: Step, state: Sequence[Tensor]) -> Hashable:
    """All that a verdict is taken to depend on. Sizes are left out, as they vary with the batch."""
    batch = tiles.batch_size(state)

    def kind(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return (value.ndim, tiles.has_batch(value, batch)) if value.ndim else None
        if value is None or isinstance(value, bool | str):
            return value
        return value == 0 if isinstance(value, int | float) else type(value).__name__

    options = [
        value for each in modules for value in vars(each).values() if type(value) in _OPTIONS
    ]
    arguments = [
        (name, found)
        for name, value in step.kwargs.items()
        for found in map(kind, contents(value))
        if found is not None
    ]
    return (*map(type, modules), *options, *map(kind, state), *arguments)


def _try(step: Step, state: Sequence[Tensor]) -> list[bool]:
    """For each output tensor, whether all samples share it."""
    batch = tiles.batch_size(state)

    def rows(start: int, stop: int, spoiled: int | None = None) -> tiles.Inputs:
        def take(value: Any) -> Any:
            if not tiles.has_batch(value, batch):
                return value
            part = value.detach()[start:stop]
            part = part if spoiled is None else _spoil(part, spoiled)
            return part.requires_grad_(value.requires_grad)

        inputs: tiles.Inputs = map_contents((tuple(state), dict(step.kwargs)), take)
        return inputs

    custom_backwards: list[bool] = []

    def outputs(own: Sequence[Tensor], output: object) -> list[Tensor]:
        if set(storages(output)) <= set(storages(own)):
            raise _OnlyViews
        if not all(isinstance(each, Tensor | None) for each in tree_leaves(output)):
            raise Refusal("returns something other than tensors")
        custom_backwards.append(_has_custom_backward(tensors_of(output)))
        return tensors_of(output)

    made: dict[int, Made] = {2: {}, 1: {}}
    pair, first = (trial.run(step, rows(0, stop), outputs, made=made[stop]) for stop in made)
    shared = [_is_shared(both, one) for both, one in zip(pair, _as_many(first, pair), strict=True)]
    require_same_rows(made[2], made[1])
    if not has_values(state[0]):
        return shared
    if any(each.isnan().any() for each in pair):
        raise _Undecided("cannot be tried on values that are not finite")

    def require_sample(found: list[Tensor], row: int, sample: int) -> None:
        for mine, both, is_shared in zip(_as_many(found, pair), pair, shared, strict=True):
            _require_close(*((mine, both) if is_shared else (mine[row], both[sample])))

    require_sample(first, 0, 0)
    del first
    require_sample(trial.run(step, rows(1, 2), outputs), 0, 1)
    for sample in (0, 1):
        require_sample(trial.run(step, rows(0, 2, 1 - sample), outputs), sample, sample)
        if any(custom_backwards):
            _try_backward(step, rows(0, 2), shared, sample)
    return shared


def _try_backward(step: Step, inputs: tiles.Inputs, shared: list[bool], sample: int) -> None:
    """Torch's own derivatives mix samples only where their functions do. Others might anywhere."""

    def gradients(state: Sequence[Tensor], output: object) -> list[Tensor]:
        pairs = zip(tensors_of(output), shared, strict=True)
        roots = [each for each, is_shared in pairs if each.requires_grad and not is_shared]
        wanted = [each for each in state if each.requires_grad and tiles.has_batch(each, 2)]
        if not (roots and wanted):
            return []
        seeds = [_spoil(torch.ones_like(each), 1 - sample) for each in roots]
        return tensors_of(torch.autograd.grad(roots, wanted, seeds, allow_unused=True))

    if any(each[sample].isnan().any() for each in trial.run(step, inputs, gradients, saves=True)):
        raise Refusal(f"{_INTERACT} in backward")


def _has_custom_backward(outputs: list[Tensor]) -> bool:
    pending: list[Any] = [each.grad_fn for each in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            if isinstance(node, BackwardCFunction):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False


def _spoil(pair: Tensor, row: int) -> Tensor:
    spoiled = pair.clone()
    if pair.is_floating_point() or pair.is_complex():
        spoiled[row] = torch.nan
    else:
        spoiled[row] = ~pair[row] if pair.dtype == torch.bool else pair[row] // 2
    return spoiled


def _as_many(found: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
    if len(found) != len(expected):
        raise Refusal(_INTERACT)
    return found


def _is_shared(of_two: Tensor, of_one: Tensor) -> bool:
    if of_two.shape == of_one.shape:
        return True
    if of_two.shape[:1] != (2,) or of_one.shape != (1, *of_two.shape[1:]):
        raise Refusal("returns a tensor whose dimension 0 is not the batch")
    return False


def _require_close(found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape:
        raise Refusal(_INTERACT)
    if torch.equal(found, expected):
        return
    if not (found.is_floating_point() or found.is_complex()):
        raise Refusal(_INTERACT)
    precision, kind = torch.finfo(found.dtype).eps, found.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        precision = max(precision, torch.finfo(torch.get_autocast_dtype(kind)).eps)
    distance = (found - expected).masked_fill_(found == expected, 0).abs().max()
    if not distance <= precision**0.5 / 4 * expected.abs().nan_to_num(posinf=0).max():
        raise Refusal(_INTERACT)
