"""Polygon folds beside eager and compiled torch, a GRU and inversion without its check."""

from tapeless.bench.fold import accuracy, costs, standard
from tapeless.bench.schema import Section

__all__ = ["missing_peers", "sections"]


def sections(full: bool) -> list[Section]:
    return [standard.section(), *costs.sections(full), accuracy.section(full)]


def missing_peers() -> list[str]:
    return []
