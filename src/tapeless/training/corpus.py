"""A text as training batches and validation windows."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tapeless.errors import CommandError
from tapeless.models.language import IGNORED
from tapeless.training.settings import VOCABULARY, Settings

VALIDATION_LIMIT = 2**20

_BIGRAM_SMOOTHING = 0.1
_COUNTING_CHUNK = 2**22


class Corpus:
    """The first nine tenths of ``text`` train, and the last tenth validates."""

    def __init__(self, text: bytes, settings: Settings) -> None:
        needed = 10 * (settings.context + 1)
        if len(text) < needed:
            raise CommandError(
                f"The text is too short: {len(text):,} bytes, where --context {settings.context} "
                f"needs {needed:,}. Give more text or a smaller --context."
            )
        self.size = len(text)
        self.sha256 = hashlib.sha256(text).hexdigest()
        self._settings = settings
        split = len(text) * 9 // 10
        self.training, self.validation = np.split(np.frombuffer(text, np.uint8), [split])

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Tokens and targets. They depend on the seed and the step alone, so a run can resume."""
        random = np.random.default_rng([self._settings.seed, step])
        starts = random.integers(
            len(self.training) - self._settings.context, size=self._settings.batch
        )
        return self._windows(self.training, starts)

    def validation_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Adjacent windows over the last tenth, thinned evenly to ``VALIDATION_LIMIT`` bytes."""
        thinning = -(-len(self.validation) // VALIDATION_LIMIT)
        starts = np.arange(0, len(self.validation) - 1, self._settings.context * thinning)
        for first in range(0, len(starts), self._settings.batch):
            yield self._windows(self.validation, starts[first : first + self._settings.batch])

    def bigram_loss(self) -> float:
        """The validation loss of predicting each byte from the one before it."""
        counts = np.full(VOCABULARY**2, _BIGRAM_SMOOTHING)
        for start in range(0, len(self.training), _COUNTING_CHUNK):
            chunk = self.training[start : start + _COUNTING_CHUNK + 1].astype(np.intp)
            counts += np.bincount(chunk[:-1] * VOCABULARY + chunk[1:], minlength=len(counts))
        table = torch.from_numpy(counts).view(VOCABULARY, VOCABULARY)
        surprise = -(table / table.sum(1, keepdim=True)).log()
        losses = [
            surprise[tokens[targets != IGNORED], targets[targets != IGNORED]]
            for tokens, targets in self.validation_batches()
        ]
        return float(torch.cat(losses).mean())

    def _windows(self, text: NDArray[np.uint8], starts: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        positions = starts[:, None] + np.arange(self._settings.context + 1)
        windows = torch.from_numpy(text.take(positions, mode="clip").astype(np.int64))
        past_the_end = torch.from_numpy(positions[:, 1:] >= len(text))
        return windows[:, :-1], windows[:, 1:].masked_fill(past_the_end, IGNORED)
