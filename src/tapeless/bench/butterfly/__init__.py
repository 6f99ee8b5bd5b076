"""Butterflies beside stage loops, dense layers and the FFT, and adapters beside LoRA."""

from tapeless.bench.butterfly import adapter, multiply
from tapeless.bench.schema import Section

__all__ = ["missing_peers", "sections"]


def sections(full: bool) -> list[Section]:
    return [*multiply.sections(full), adapter.section(full)]


def missing_peers() -> list[str]:
    return []
