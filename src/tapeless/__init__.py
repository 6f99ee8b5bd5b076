"""Train deep PyTorch models without keeping the autograd tape."""

from importlib.metadata import version as _version

from tapeless import models, nn, ops, transforms
from tapeless.backends.selection import use_backend
from tapeless.checking import CheckResult, check
from tapeless.errors import BackendError, ReplayError, TapelessError
from tapeless.measure.profile import Profile, profile
from tapeless.strategies import Invert, Recompute, Store

__version__ = _version("tapeless")

__all__ = [
    "BackendError",
    "CheckResult",
    "Invert",
    "Profile",
    "Recompute",
    "ReplayError",
    "Store",
    "TapelessError",
    "check",
    "models",
    "nn",
    "ops",
    "profile",
    "transforms",
    "use_backend",
]
