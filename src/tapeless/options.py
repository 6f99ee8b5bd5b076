"""Checking the plain options that layers, strategies and solvers take."""

import math
import numbers
import operator


def positive(name: str, value: int) -> int:
    return at_least(1, name, value)


def at_least(minimum: int, name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return operator.index(value)


def require_magnitude(name: str, value: object, *, may_be_zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not (0 < float(value) < math.inf or (may_be_zero and value == 0)):
        bound = "zero or more" if may_be_zero else "above zero"
        raise ValueError(f"{name} must be finite and {bound}, but got {value}.")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; choose from {', '.join(choices)}.")
