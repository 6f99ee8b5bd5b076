"""Following the samples through the backward of custom autograd functions.

torch's own derivatives mix samples only where their functions do. Others might anywhere.
"""

from typing import Any

import torch
from torch import Tensor

from tapeless import torch_private
from tapeless.replay.tiling.places import Blend, Place
from tapeless.replay.tiling.program import Program
from tapeless.replay.tiling.refusal import Refusal


def follow(node: Any, program: Program, *, is_whole: bool) -> None:
    """A sample's gradient must stay its own, and a shared tensor's must be a sum over samples."""
    operators, samples = program.operators, program.operators.samples

    def place_of_gradient(tensor: Tensor | None) -> Place | Blend:
        return (None if tensor is None else samples.place(tensor)) or Blend.SUM

    gradients: list[Tensor | None] = []
    for index in range(len(torch_private.gradient_forms(node))):
        gradient = None
        if (output := program.edges.get((node, index))) is not None:
            gradient = operators.fakes.like(output)
            operators.stand_in(gradient, place_of_gradient(output), is_writable=True)
            program.name(gradient, ("gradient", len(program.lines), index))
        gradients.append(gradient)
    samples.allows_sums = True
    with torch.no_grad(), program.running():
        found = node.apply(*gradients)
    found = found if isinstance(found, tuple) else (found,)
    wanted = [each for each, needs in zip(found, node.needs_input_grad, strict=False) if needs]
    program.hand_back("its gradients", wanted)
    if not is_whole:
        return
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    for gradient, edge in zip(wanted, edges, strict=True):
        if gradient is None or samples.is_zero(gradient):
            continue
        source = program.edges.get(edge, getattr(edge[0], "variable", None))
        expected, place = place_of_gradient(source), samples.place(gradient)
        if isinstance(place, Place) and (source is None or gradient.shape != source.shape):
            # Autograd sums a gradient over the dimensions that its tensor was broadcast along.
            shape = torch_private.gradient_forms(edge[0])[edge[1]].shape
            dim = place.dim - (gradient.ndim - len(shape))
            place = Blend.SUM if dim < 0 or shape[dim] == 1 else Place(dim, place.run)
        if place != expected:
            raise Refusal("gives a gradient that tiles would change")
