"""The profiler and the predictor beside the allocator's own events and an unwatched step."""

from tapeless.bench.measure import accuracy, costs
from tapeless.bench.schema import Section

__all__ = ["missing_peers", "sections"]


def sections(full: bool) -> list[Section]:
    return [accuracy.section(full), costs.overhead(full), costs.large()]


def missing_peers() -> list[str]:
    return []
