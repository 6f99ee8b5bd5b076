"""Addition that can be undone bit for bit. Private to the replay engine; it has no gradient."""

from tapeless.ops.stream.op import (
    add,
    backend_for,
    can_sample,
    digest,
    digest_samples,
    has_kernels,
    has_values,
    start,
    subtract,
)
from tapeless.ops.stream.pool import Pool
from tapeless.ops.stream.state import Anchors, Digest, Stream

__all__ = [
    "Anchors",
    "Digest",
    "Pool",
    "Stream",
    "add",
    "backend_for",
    "can_sample",
    "digest",
    "digest_samples",
    "has_kernels",
    "has_values",
    "start",
    "subtract",
]
