import pickle

import pytest

import tapeless
from tapeless import Recompute


@pytest.mark.parametrize("name", ["Invert", "Store"])
def test_a_pickle_that_names_the_replay_package_opens(name):
    stored = f"ctapeless.replay.strategies\n{name}\n)\x81.".encode("latin-1")
    assert pickle.loads(stored) == getattr(tapeless, name)()


@pytest.mark.parametrize("name", ["slots", "tiles"])
@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1.0, TypeError), (True, TypeError)])
def test_recomputes_options_are_counts(name, value, error):
    assert getattr(Recompute(**{name: 3}), name) == 3
    with pytest.raises(error, match=name):
        Recompute(**{name: value})
