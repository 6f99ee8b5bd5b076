import pickle

import pytest
from torch import nn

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


def test_a_reversible_sequence_refuses_recompute():
    with pytest.raises(TypeError, match=r"Invert\(\) or tapeless.Store\(\), but got Recompute"):
        tapeless.nn.ReversibleSequence([(nn.Tanh(), nn.Tanh())], memory=Recompute())
