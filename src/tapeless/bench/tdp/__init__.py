"""Time-dependent parameters beside eager and compiled torch, and their layers beside plain ones."""

from tapeless.bench.schema import Section
from tapeless.bench.tdp import layers, operator

__all__ = ["missing_peers", "sections"]


def sections(full: bool) -> list[Section]:
    return [*operator.sections(full), *layers.sections(full)]


def missing_peers() -> list[str]:
    return []
