"""What a budget was planned for, so that a step outside that is warned of."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tapeless.ops.arguments import is_autocasting


@dataclass
class Envelope:
    """While it is open, it grows to hold what it is shown. Then each method gives any breach."""

    is_open: bool = True
    _shapes: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    _autocasts: set[torch.dtype | None] = field(default_factory=set)
    _has_run_unlabelled: bool = False

    def check_state(self, stack: int, state: Tensor) -> str | None:
        """Each dimension counts alone, since attention can cost the square of one."""
        key, kind = (stack, state.ndim), state.device.type
        autocast = torch.get_autocast_dtype(kind) if is_autocasting(kind) else None
        largest = list(map(max, state.shape, self._shapes.get(key, state.shape)))
        if self.is_open:
            self._shapes[key] = largest
            self._autocasts.add(autocast)
        elif largest != self._shapes.get(key):
            return (
                "A batch is larger than slim's example, so it may exceed the budget. Give slim "
                "the largest batch as its example."
            )
        elif autocast not in self._autocasts:
            return (
                "Autocast is not as it was when slim planned, so a step may exceed the budget. "
                "Call slim inside the same torch.autocast as the training step."
            )
        return None

    def check_unlabelled(self) -> str | None:
        self._has_run_unlabelled |= self.is_open
        if self._has_run_unlabelled:
            return None
        return (
            "The model was not given labels, so its logits are whole and may exceed the budget. "
            "Pass it the labels. Trainer keeps them if it has a label_smoothing_factor or a "
            "compute_loss_func."
        )
