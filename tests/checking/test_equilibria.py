"""check compares an equilibrium layer's rule with exact gradients."""

import pytest
import torch

import tapeless
from tapeless.equilibrium import Anderson, Euler, Implicit, Propagation
from tapeless.nn import Equilibrium

from forces import Tanh, inputs, trained, windows


def test_a_sound_rule_passes_with_its_error_and_leaves_the_model_alone():
    model = trained(gradient=Propagation(solver=Anderson(tol=1e-2)), solver=Anderson(tol=1e-3))
    before = dict(vars(model))
    result = tapeless.check(model, *windows(2))
    assert result.ok
    assert 1e-4 < result.gradient_error < 0.02
    assert vars(model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient": Propagation(correct=False)}, "keep correct=True"),
        ({"solver": Euler(max_steps=3), "on_failure": "status"}, "raise max_steps"),
        ({"gradient": Implicit(Euler(max_steps=3))}, "adjoint solve did not converge"),
    ],
)
def test_a_wrong_rule_fails(options, message):
    result = tapeless.check(Equilibrium(Tanh(), **options), inputs(dtype=torch.float32))
    assert not result.ok
    assert message in result.problem
