"""What a prediction cannot know."""

from typing import Any, NoReturn, Self

from tapeless.errors import TapelessError


class ValueNeeded(TapelessError):
    def __init__(self, operator: str) -> None:
        super().__init__(operator)
        self.operator = operator

    def __str__(self) -> str:
        return (
            f"The step depends on a tensor's values, through {self.operator}, and a prediction "
            "has none. Use tapeless.profile, which runs the step for real, or leave that part out."
        )


class Unknown:
    """The result of ``loss.item()``. It can be summed and logged, but must decide nothing."""

    def __init__(self, operator: str) -> None:
        self._operator = operator

    def __repr__(self) -> str:
        return "?"

    def __format__(self, _: str) -> str:
        return "?"

    def _same(self, *_: object) -> Self:
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueNeeded(self._operator)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueNeeded("a number from item()")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _same
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _same
    __neg__ = __pos__ = __abs__ = __round__ = _same
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __bool__ = __int__ = __index__ = __float__ = __complex__ = __hash__ = _refuse
