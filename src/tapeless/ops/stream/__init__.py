"""Addition that can be undone bit for bit. Private to the replay engine; it has no gradient."""

from tapeless.ops.stream.op import (
    Anchors,
    Stream,
    add,
    can_sample,
    digest,
    digest_samples,
    has_kernels,
    has_values,
    start,
    subtract,
)

__all__ = [
    "Anchors",
    "Stream",
    "add",
    "can_sample",
    "digest",
    "digest_samples",
    "has_kernels",
    "has_values",
    "start",
    "subtract",
]
