"""The trained model and the batch that every row shares."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tapeless.bench.equilibrium.exact import exact_gradient
from tapeless.bench.schema import Parameters
from tapeless.compat.equilibrium import EQBlock
from tapeless.equilibrium import SlowestMode
from tapeless.equilibrium.penalties import Penalty
from tapeless.errors import CommandError
from tapeless.models import EquilibriumTransformer
from tapeless.training.corpus import Corpus
from tapeless.training.settings import Settings
from tapeless.training.text import default_text
from tapeless.training.trainer import Trainer

# Lets the slowest mode keep most of its size in a step, which is where a biased rule shows.
LIGHT = (SlowestMode(limit=0.85),)


@dataclass(frozen=True)
class Workload:
    """The flags of ``tapeless bench equilibrium``."""

    width: int = field(default=64, metadata={"help": "features of the state"})
    heads: int = field(default=4, metadata={"help": "attention heads"})
    context: int = field(default=32, metadata={"help": "tokens in a sample"})
    batch: int = field(default=16, metadata={"help": "samples in a step"})
    steps: int = field(default=400, metadata={"help": "of training, before anything is measured"})
    rounds: int = field(default=5, metadata={"help": "timed turns of a row; --full triples them"})

    def __post_init__(self) -> None:
        if self.rounds < 1:
            raise CommandError(f"--rounds must be at least 1, but got {self.rounds}.")
        self.corpus(self.batch)

    def __str__(self) -> str:
        return f"width {self.width}, {self.heads} heads, {self.batch} x {self.context} tokens"

    def parameters(self, batch: int | None = None) -> Parameters:
        names = ("width", "heads", "context", "steps")
        return {name: getattr(self, name) for name in names} | {"batch": batch or self.batch}

    def settings(self, batch: int, device: str = "cpu") -> Settings:
        options = self.parameters(batch) | {"model": "equilibrium", "device": device}
        return Settings.for_new_run(options)

    def corpus(self, batch: int) -> Corpus:
        return Corpus(default_text(), self.settings(batch))

    def model(self, penalties: Sequence[Penalty] | None = None) -> EQBlock:
        """A copy of what ``tapeless train`` makes, trained with ``penalties`` if given."""
        return copy.deepcopy(_trained(self, penalties, str(torch.get_default_device())))

    def sample(self, batch: int | None = None) -> tuple[Tensor, Tensor]:
        """The batch that training would take next."""
        tokens, targets = self.corpus(batch or self.batch).batch(self.steps)
        device = torch.get_default_device()
        return tokens.to(device), targets.to(device)

    def exact(self, penalties: Sequence[Penalty] | None = None, batch: int | None = None) -> Tensor:
        """The exact gradient of that model on that batch."""
        return _exact(self, penalties, batch or self.batch, str(torch.get_default_device()))


@functools.lru_cache(maxsize=8)
def _exact(
    workload: Workload, penalties: Sequence[Penalty] | None, batch: int, device: str
) -> Tensor:
    return exact_gradient(_trained(workload, penalties, device), *workload.sample(batch))


@functools.lru_cache(maxsize=2)
def _trained(workload: Workload, penalties: Sequence[Penalty] | None, device: str) -> EQBlock:
    trainer = Trainer(workload.settings(workload.batch, device), workload.corpus(workload.batch))
    assert isinstance(trainer.model, EquilibriumTransformer)
    if penalties is not None:
        trainer.model.penalties = penalties
    for _ in range(workload.steps):
        trainer.step()
    model = EQBlock(workload.width, workload.heads, 0, workload.context).to(device)
    model.load_state_dict(trainer.model.state_dict())
    return model
