"""Reversible sequences beside stored autograd, checkpointing and the earlier libraries."""

from tapeless.bench.reversible import grid, transformer
from tapeless.bench.reversible.contenders import missing_peers
from tapeless.bench.schema import Section

__all__ = ["missing_peers", "sections"]


def sections(full: bool) -> list[Section]:
    return [*transformer.sections(full), *grid.sections(full)]
