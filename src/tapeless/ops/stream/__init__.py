"""Addition that can be undone bit for bit. Private to the replay engine; it has no gradient."""

from tapeless.ops.stream.op import add, backend_for, has_kernels, has_values, start, subtract
from tapeless.ops.stream.pool import Pool
from tapeless.ops.stream.state import Anchors, Stream

__all__ = [
    "Anchors",
    "Pool",
    "Stream",
    "add",
    "backend_for",
    "has_kernels",
    "has_values",
    "start",
    "subtract",
]
