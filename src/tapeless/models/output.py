"""What a language model returns."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class ModelOutput:
    """Train on ``loss + penalty``."""

    logits: Tensor
    """``(batch, tokens, vocab)``."""
    loss: Tensor | None
    """The mean cross-entropy in nats; None without targets."""
    penalty: Tensor
    """The model's regularisation term, or zero."""


# FSDP2, export and `check` find a model's tensors through torch's registry of containers.
torch.export.register_dataclass(ModelOutput, serialized_type_name="tapeless.models.ModelOutput")
