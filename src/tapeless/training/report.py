"""What a finished run found, as a document and as a plot."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tapeless.backends import environment
from tapeless.training.costs import Cost, measure_costs
from tapeless.training.settings import Settings
from tapeless.training.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """Losses are in nats per byte."""

    validation_loss: float
    bigram_loss: float
    sample: str
    model: Cost
    plain_autograd: Cost | None
    parameters: int
    settings: Settings
    text_bytes: int
    text_sha256: str
    environment: dict[str, str | int | None]
    training_losses: list[float]
    unconverged_steps: list[int]
    """Counted from 1: the steps in which a solve fell short for any window."""
    unconverged_validation_windows: int
    processes: int
    sharded: bool

    @classmethod
    def of(cls, trainer: Trainer) -> "Report":
        validation_loss, unconverged_windows = trainer.validate()
        own, plain = measure_costs(trainer)
        return cls(
            validation_loss=validation_loss,
            bigram_loss=trainer.corpus.bigram_loss(),
            sample=trainer.sample(),
            model=own,
            plain_autograd=plain,
            parameters=sum(weight.numel() for weight in trainer.model.parameters()),
            settings=trainer.settings,
            text_bytes=trainer.corpus.size,
            text_sha256=trainer.corpus.sha256,
            environment=environment.describe(),
            training_losses=trainer.losses,
            unconverged_steps=trainer.unconverged_steps,
            unconverged_validation_windows=unconverged_windows,
            processes=trainer.team.size,
            sharded=trainer.placement.is_sharded,
        )

    def document(self) -> dict[str, Any]:
        header = {"format": "tapeless.train", "format_version": FORMAT_VERSION}
        return header | dataclasses.asdict(self)

    def figure(self) -> "Figure":
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4.2), layout="constrained")
        axes = figure.subplots()
        losses = np.array(self.training_losses)
        steps = np.arange(1, len(losses) + 1)
        window = len(losses) // 40
        axes.plot(steps, losses, color="C0", alpha=0.3 if window > 1 else 1, label="training")
        if window > 1:
            sums = np.concatenate([[0], losses.cumsum()])
            means = (sums[window:] - sums[:-window]) / window
            axes.plot(
                steps[window - 1 :] - window // 2, means, "C0", label=f"mean of {window} steps"
            )
        if self.unconverged_steps:
            # Along the foot, since a long run has enough of them to hide the curve.
            marked, foot = np.array(self.unconverged_steps), axes.get_xaxis_transform()
            heights = np.full(len(marked), 0.015)
            axes.plot(marked, heights, "|", color="C1", transform=foot, label="not converged")
        axes.axhline(
            self.bigram_loss, color="gray", ls="--", label=f"bigram {self.bigram_loss:.3f}"
        )
        label = f"validation {self.validation_loss:.3f}"
        axes.plot(len(losses), self.validation_loss, "o", color="C3", label=label)
        title = self.settings.title.capitalize()
        axes.set(xlabel="step", ylabel="loss (nats per byte)", title=title)
        axes.legend()
        axes.grid(alpha=0.3)
        return figure
