"""Keeping samples that a solve gave up on out of the gradients of shared weights.

They get no gradient, but zero times NaN is NaN, so a sound sample takes each one's place.
"""

import torch
from torch import Tensor

from tapeless.equilibrium.force import Force
from tapeless.equilibrium.samples import spread


def standing_in(batch: Tensor, lost: Tensor) -> Tensor:
    sound = batch[lost.int().argmin()].detach()
    return torch.where(spread(lost, batch), sound.nan_to_num(0, 0, 0), batch)


def replace_inputs(force: Force, state: Tensor, x: Tensor, lost: Tensor) -> Tensor:
    """Returns ``x``, and changes the force's keywords. An input that all samples share is kept."""

    @torch.no_grad()
    def of_sound_samples(x: Tensor) -> Tensor:
        return force.rehearse(state, x)[~lost]

    expected = of_sound_samples(x)
    for name, value in force.keywords.items():
        if isinstance(value, Tensor) and value.shape[:1] == lost.shape:
            force.keywords[name] = standing_in(value, lost)
            if not torch.equal(of_sound_samples(x), expected):
                force.keywords[name] = value
    if x.shape[:1] != lost.shape:
        return x
    replaced = standing_in(x, lost)
    return replaced if torch.equal(of_sound_samples(replaced), expected) else x
