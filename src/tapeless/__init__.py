"""Train deep PyTorch models without keeping the autograd tape."""

from importlib.metadata import version as _version

from tapeless import equilibrium, models, nn, ops, transforms
from tapeless.backends.selection import use_backend
from tapeless.checking import CheckResult, check
from tapeless.errors import BackendError, ConvergenceError, ReplayError, TapelessError
from tapeless.measure.compare import Comparison, compare
from tapeless.measure.predict import Prediction, predict
from tapeless.measure.profile import Profile, profile
from tapeless.strategies import Invert, Recompute, Store

__version__ = _version("tapeless")

__all__ = [
    "BackendError",
    "CheckResult",
    "Comparison",
    "ConvergenceError",
    "Invert",
    "Prediction",
    "Profile",
    "Recompute",
    "ReplayError",
    "Store",
    "TapelessError",
    "check",
    "compare",
    "equilibrium",
    "models",
    "nn",
    "ops",
    "predict",
    "profile",
    "transforms",
    "use_backend",
]
