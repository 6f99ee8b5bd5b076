"""The time to reach a residual."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tapeless.bench.equilibrium import peer
from tapeless.bench.equilibrium.workload import LIGHT, Workload
from tapeless.bench.schema import OURS, Case, Parameters, Section, Trial
from tapeless.equilibrium import Anderson, Euler
from tapeless.equilibrium.samples import sizes
from tapeless.nn import Equilibrium

RESIDUALS = (1e-3, 1e-5)

_EULER = "Euler, step 0.1"
_PENALTIES = {"default": None, "light": LIGHT}
_PEER_STEPS = 300


def section(workload: Workload, rounds: int) -> Section:
    def case(penalty: str, tol: float) -> Case:
        parameters: Parameters = {"penalty": penalty, "to": f"{tol:.0e}"}
        prepare = functools.partial(_prepare, workload, penalty, tol)
        return Case(parameters, [OURS, *peer.names(), _EULER], prepare, 0, rounds)

    cases = [case(penalty, tol) for penalty in _PENALTIES for tol in RESIDUALS]
    title = "The free phase to a residual, on weights trained with either penalty"
    return Section("solvers", title, cases, "rows", speed_ups=True)


def _prepare(workload: Workload, penalty: str, tol: float) -> Callable[[str], Trial]:
    model = workload.model(_PENALTIES[penalty]).requires_grad_(False)
    x = model.embed(workload.sample()[0])
    ours = {OURS: Anderson(tol=tol, step=model.block.plain_step), _EULER: Euler(tol=tol)}

    def make(name: str) -> Trial:
        solve: Callable[[], Tensor]
        if name in ours:
            solve = functools.partial(Equilibrium(model.block, solver=ours[name]), x, x)
        else:
            solve = functools.partial(peer.solve, name, model, x, tol, _PEER_STEPS)

        def accuracy() -> dict[str, float]:
            calls: list[None] = []
            with model.block.register_forward_hook(lambda *_: calls.append(None)):
                z = solve()
            residual = float((sizes(model.force(z, x)) / sizes(z)).max())
            return {"evaluations": len(calls), "residual": residual}

        return Trial(torch.no_grad()(lambda: [solve()]), accuracy, has_memory=False)

    return make
