"""The equilibrium transformer: the research code's knobs, our rules and solver, and torchdeq."""

from tapeless.bench.equilibrium import accuracy, knobs, peer, rules, solvers
from tapeless.bench.equilibrium.workload import Workload
from tapeless.bench.schema import Section

__all__ = ["Workload", "missing_peers", "sections"]


def sections(full: bool, workload: Workload = Workload()) -> list[Section]:
    rounds = workload.rounds * (3 if full else 1)
    return [
        *knobs.sections(workload, rounds),
        rules.speed(workload, rounds),
        solvers.section(workload, 3 * rounds),
        accuracy.section(workload),
        rules.memory(workload),
    ]


def missing_peers() -> list[str]:
    return [] if peer.names() else ["torchdeq"]
