"""The binomial schedule against a search of all schedules."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tapeless import Recompute
from tapeless.nn import Chain
from tapeless.replay import schedule


@functools.cache
def fewest_advances(states, slots):
    """To visit the states from last to first, with the first one kept."""
    if states == 1 or slots == 1:
        return states * (states - 1) // 2
    return min(
        first + fewest_advances(states - first, slots - 1) + fewest_advances(first, slots)
        for first in range(1, states)
    )


@given(st.integers(1, 24), st.integers(1, 26))
def test_a_chain_makes_the_fewest_calls_that_its_slots_allow(depth, slots):
    calls, layer = [], nn.Tanh()
    layer.forward = lambda x: (calls.append(1), x.tanh())[1]
    Chain([layer] * depth, memory=Recompute(slots))(torch.ones(1, requires_grad=True)).backward()
    assert (
        len(calls) == schedule.forwards(depth, slots) == fewest_advances(depth + 1, slots) + depth
    )


@given(st.integers(1, 300), st.integers(1, 40))
def test_no_more_states_are_kept_than_there_are_slots(depth, slots):
    assert len(schedule.kept_on_the_way(0, depth, slots)) < slots
    assert max(schedule.states_held(depth, slots)) <= slots + 1


@pytest.mark.parametrize(("slots", "forwards"), [(None, 60), (30, 60), (7, 83), (1, 495)])
def test_thirty_layers(slots, forwards):
    assert schedule.forwards(30, slots) == forwards
