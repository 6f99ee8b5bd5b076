"""A training step by our gradient rules: its time beside the standard knobs', and its memory."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tapeless.bench.equilibrium import knobs, peer
from tapeless.bench.equilibrium.exact import compare, gradient_of
from tapeless.bench.equilibrium.workload import Workload
from tapeless.bench.schema import Case, Plot, Section, Trial
from tapeless.equilibrium import Anderson, Euler, Implicit, Propagation, Unroll
from tapeless.equilibrium.rules import GradientRule
from tapeless.models import EquilibriumTransformer
from tapeless.training.recipes import FREE_SOLVER
from tapeless.training.settings import ADJOINT_SOLVER

ITERATIONS = (20, 60, 200)
TURN_SECONDS = 0.3

_BARE, _COMPILED, _HALF = "Implicit, no penalty", "Implicit, compiled", "Implicit, bfloat16"
_TIGHT = "Implicit, tol 1e-4"
_RULES: dict[str, GradientRule] = {
    "Propagation": Propagation(solver=ADJOINT_SOLVER),
    "holomorphic": Propagation(points=4, solver=ADJOINT_SOLVER),
    **dict.fromkeys(("Implicit", _COMPILED, _HALF, _BARE), Implicit(ADJOINT_SOLVER)),
    _TIGHT: Implicit(),
}
_TOLERANCES = (FREE_SOLVER.tolerance(torch.float32), ADJOINT_SOLVER.tolerance(torch.float32))


def speed(workload: Workload, rounds: int) -> Section:
    baselines = [knobs.STANDARD, knobs.BY_AUTOGRAD]
    names = [*baselines, *_RULES, *peer.names()]
    prepare = functools.partial(_prepare_speed, workload)
    case = Case(workload.parameters(), names, prepare, 0, rounds, turn_seconds=TURN_SECONDS)
    title = (
        "A training step at the trainer's tolerances. torchdeq has no penalty.\n"
        "The standard knobs get K in closed form, as our rules do, or from autograd."
    )
    return Section("rules", title, [case], "rows", baselines=baselines)


def memory(workload: Workload) -> Section:
    names = ["Implicit", "Propagation", *peer.names()[:1], "Unroll"]
    cases = [
        Case(
            {"iterations": count}, names, functools.partial(_prepare_memory, workload, count), 0, 0
        )
        for count in ITERATIONS
    ]
    title = "Peak memory of a step without penalty, every solve held to these iterations"
    return Section("memory", title, cases, "columns", {"": Plot("peak_bytes", "iterations")})


def backward(
    model: EquilibriumTransformer, tokens: Tensor, targets: Tensor, half: bool = False
) -> None:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=half):
        output = model(tokens, targets)
    (output.loss + output.penalty).backward()


def _prepare_speed(workload: Workload) -> Callable[[str], Trial]:
    tokens, targets = workload.sample()
    exact = workload.exact()

    def make(name: str) -> Trial:
        model = workload.model()
        if name in peer.names():
            limits = (_TOLERANCES, FREE_SOLVER.max_steps)
            step = functools.partial(peer.backward, name, model, tokens, targets, *limits)
        elif name in _RULES:
            model.solver = Anderson() if name == _TIGHT else FREE_SOLVER
            model.gradient = _RULES[name]
            step = functools.partial(backward, model, tokens, targets, name == _HALF)
        else:
            return knobs.trial(name, model, tokens, targets, exact)
        if name == _COMPILED:
            model.block.compile()
        penalties, model.penalties = model.penalties, ()
        cosine = compare(gradient_of(model, step), exact)["cosine"]
        model.penalties = () if name == _BARE else penalties
        return Trial(
            lambda: [gradient_of(model, step)], lambda: {"cosine": cosine}, has_memory=False
        )

    return make


def _prepare_memory(workload: Workload, iterations: int) -> Callable[[str], Trial]:
    tokens, targets = workload.sample()
    rules = {
        "Implicit": Implicit(),
        "Propagation": Propagation(),
        "Unroll": Unroll(Euler(tol=0, max_steps=iterations)),
    }

    def make(name: str) -> Trial:
        model = workload.model()
        model.solver, model.on_failure = Anderson(tol=0, max_steps=iterations), "status"
        model.penalties = ()
        if name in rules:
            model.gradient = rules[name]
            step = functools.partial(backward, model, tokens, targets)
        else:
            step = functools.partial(
                peer.backward, name, model, tokens, targets, (0, 0), iterations
            )
        return Trial(lambda: [gradient_of(model, step)], comparable=False)

    return make
