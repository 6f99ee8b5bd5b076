"""The remedy for whatever takes most of a step's memory."""

import re
from typing import TYPE_CHECKING

from tapeless.measure.units import MEBIBYTE

if TYPE_CHECKING:
    from tapeless.measure.footprint import Footprint

_LOSS = re.compile(r"cross_?entropy|log_?softmax|nll_?loss", re.IGNORECASE)
# Weights are the hardest to shrink, so they are blamed last.
_MOSTLY = 0.8
_TRAINING_STATE = {
    (True, True): "Gradients and optimizer state are",
    (True, False): "Gradients are",
    (False, True): "The optimizer's state is",
    (False, False): "",
}


def advice(result: "Footprint") -> str | None:
    peak = result.at_peak
    if peak.total < MEBIBYTE:
        return None
    of_loss = [each for each in result.largest if _LOSS.search(each.operator)]
    loss = {
        kind: sum(each.bytes for each in of_loss if each.kind == kind)
        for kind in ("activations", "temporaries")
    }
    activations = peak.activations - loss["activations"]
    candidates = [
        (
            activations,
            f"Activations{' outside the loss' if of_loss else ''} are",
            _for_activations(result),
        ),
        (peak.temporaries - loss["temporaries"], "Temporaries are", _for_temporaries(result)),
        (
            sum(loss.values()),
            "The loss's tensors are",
            "Take the loss in chunks of tokens, as tapeless.slim and F.linear_cross_entropy do.",
        ),
        (
            peak.gradients + peak.optimizer_state,
            _TRAINING_STATE[bool(peak.gradients), bool(peak.optimizer_state)],
            "Train fewer weights: freeze layers, or use tapeless.nn.add_butterfly_adapters.",
        ),
        (
            peak.weights if peak.weights > _MOSTLY * peak.total else 0,
            "Weights are",
            "Only a narrower dtype, sharding or a smaller model saves much.",
        ),
    ]
    size, subject, remedy = max(candidates)
    return f"{subject} {size / peak.total:.0%} of the memory at the peak. {remedy}"


def _for_activations(result: "Footprint") -> str:
    if 2 * result.saved_bytes < result.at_peak.activations:
        return "Few of them are stored for long, so split the batch and accumulate gradients."
    return (
        "Recompute them with tapeless.slim(model), rebuild them with "
        "tapeless.nn.ReversibleSequence, or split the batch."
    )


def _for_temporaries(result: "Footprint") -> str:
    if result.peak_phase == "update":
        return "They come after backward, so try the optimizer's fused=True or foreach=False."
    return "Split the batch, or the largest operation, into parts."
