"""A few numbers that tell whether two tensors differ by more than rounding. It has no gradient."""

from tapeless.ops.fingerprint.comparing import Fingerprint, rounding_of
from tapeless.ops.fingerprint.op import Table, dense_parts, fingerprints, is_ordinary, read

__all__ = [
    "Fingerprint",
    "Table",
    "dense_parts",
    "fingerprints",
    "is_ordinary",
    "read",
    "rounding_of",
]
