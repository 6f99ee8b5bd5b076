"""What each knob of ``compat.equilibrium.ep_step`` costs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tapeless.bench.equilibrium.exact import compare, gradient_of
from tapeless.bench.equilibrium.workload import Workload
from tapeless.bench.schema import Case, Section, Trial
from tapeless.compat.equilibrium import EQBlock, ep_step, relax

STANDARD = "standard"
BY_AUTOGRAD = "standard, autograd K"
BATCHES = (8, 24, 48)
# The standard knobs are ep_step's defaults.
KNOBS: dict[str, dict[str, Any]] = {
    STANDARD: {},
    "jacreg off": {"jacreg": 0},
    "resreg off": {"resreg": 0},
    "t1max off": {"t1max": 0},
    "t2sel 80": {"t2sel": 80},
    "t2sel 40": {"t2sel": 40},
    "plain nudge": {"holo": 0, "t2sel": 0},
}
FREE_PHASES = {"free phase, 150": 150, "free phase, 300": 300}

_TRACKING, _COMPILED, _HALF = "track", "compiled step", "bfloat16"
_EULER_STEP = 0.1


def sections(workload: Workload, rounds: int) -> list[Section]:
    def case(names: list[str], batch: int | None = None) -> Case:
        prepare = functools.partial(_prepare, workload, batch)
        return Case(workload.parameters(batch), names, prepare, tolerance=0, rounds=rounds)

    names = [*KNOBS, _TRACKING, *FREE_PHASES, _COMPILED, _HALF]
    title = (
        f"ep_step at {workload}, one knob changed at a time.\n"
        "Here and below, times include the penalties, and cosines leave them out."
    )
    batches = [case([STANDARD], batch) for batch in BATCHES]
    return [
        Section("knobs", title, [case(names)], "rows", baselines=[STANDARD]),
        Section("batches", "The standard knobs by batch size", batches, "rows", baselines=[]),
    ]


def trial(name: str, model: EQBlock, tokens: Tensor, targets: Tensor, exact: Tensor) -> Trial:
    model.track = name == _TRACKING
    if name == _COMPILED:
        model._cstep = torch.compile(lambda z, x: z + _EULER_STEP * model.tforce(z, x))
    if name == BY_AUTOGRAD:
        # A block with a hook may compute anything, so it gets no closed-form Jacobian.
        model.block.register_forward_hook(lambda *_: None)

    def gradient(**knobs: Any) -> Tensor:
        knobs |= KNOBS.get(name, {})
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=name == _HALF):
            return gradient_of(model, lambda: ep_step(model, tokens, targets, **knobs))

    def accuracy() -> dict[str, float]:
        return {"cosine": compare(gradient(jacreg=0, resreg=0), exact)["cosine"]}

    return Trial(lambda: [gradient()], accuracy, has_memory=False)


def _prepare(workload: Workload, batch: int | None) -> Callable[[str], Trial]:
    tokens, targets = workload.sample(batch)
    exact = workload.exact(batch=batch)

    def make(name: str) -> Trial:
        model = workload.model()
        if name not in FREE_PHASES:
            made = trial(name, model, tokens, targets, exact)
            return dataclasses.replace(made, samples=batch or 0)
        x = model.embed(tokens)
        steps = FREE_PHASES[name]
        return Trial(lambda: [relax(model, x, x, steps, _EULER_STEP)], has_memory=False)

    return make
