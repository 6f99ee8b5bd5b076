"""Each gradient rule's error, on weights that hide no bias."""

import functools
from collections.abc import Callable

from tapeless.bench.equilibrium import rules
from tapeless.bench.equilibrium.exact import compare, gradient_of
from tapeless.bench.equilibrium.workload import LIGHT, Workload
from tapeless.bench.schema import Case, Section, Trial
from tapeless.equilibrium import Implicit, Propagation

_RULES = {
    "Implicit": Implicit(),
    "one-sided": Propagation(points=1),
    "symmetric": Propagation(),
    "symmetric, track": Propagation(track=True),
    "holomorphic": Propagation(points=4),
    "uncorrected": Propagation(correct=False),
}


def section(workload: Workload) -> Section:
    def prepare(precision: str) -> Callable[[str], Trial]:
        exact = workload.exact(LIGHT)

        def make(name: str) -> Trial:
            model = workload.model(LIGHT)
            if precision == "float64":
                model.double()
            model.gradient, model.penalties = _RULES[name], ()
            half = precision == "bfloat16"
            step = functools.partial(rules.backward, model, *workload.sample(), half)
            return Trial(list, lambda: compare(gradient_of(model, step), exact), has_memory=False)

        return make

    cases = [
        Case({"precision": precision}, list(_RULES), functools.partial(prepare, precision), 0, 0)
        for precision in ("float64", "float32", "bfloat16")
    ]
    title = (
        "Gradients at the default tolerances on lightly regularised weights, against\n"
        "float64 backpropagation through the converged iteration. bfloat16 is autocast."
    )
    return Section("accuracy", title, cases, "rows")
