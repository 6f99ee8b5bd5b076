"""Stand-ins that outlive a prediction, in places that no snapshot covers."""

import functools
import gc
import warnings

from tapeless.measure.fakes.operators import FakeLog
from tapeless.measure.fakes.snapshots import holds_stand_in
from tapeless.measure.fakes.twins import Twins


def settle(log: FakeLog, twins: Twins) -> None:
    """Clear the ``functools`` caches that hold one, and warn of any that is left."""
    twins.forget()
    if not log.survivors():
        return
    for each in gc.get_objects():
        if type(each) is functools._lru_cache_wrapper and holds_stand_in(_cached(each), twins):
            each.cache_clear()
    gc.collect()
    if survivors := log.survivors():
        warnings.warn(
            f"The step has kept a fake tensor, made by {survivors[0]}, where predict cannot put "
            "things back, such as in a cache. A real step will fail on it, so clear that first.",
            stacklevel=5,
        )


def _cached(cache: "functools._lru_cache_wrapper[object]") -> list[object]:
    """Its keys and results, which only the collector can list."""
    if not cache.cache_info().currsize:
        return []
    own = {id(cache.__wrapped__), id(vars(cache))}
    return [each for each in gc.get_referents(cache) if id(each) not in own]
