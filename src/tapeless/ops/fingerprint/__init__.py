"""A few numbers that tell whether two tensors differ by more than rounding. It has no gradient."""

from tapeless.ops.fingerprint.comparing import Fingerprint, are_identical, rounding_of
from tapeless.ops.fingerprint.op import dense_parts, fingerprints, is_ordinary
from tapeless.ops.fingerprint.pending import Pending, Table, read

__all__ = [
    "Fingerprint",
    "Pending",
    "Table",
    "are_identical",
    "dense_parts",
    "fingerprints",
    "is_ordinary",
    "read",
    "rounding_of",
]
