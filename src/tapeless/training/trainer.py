"""A model, its optimizer and the steps that train it."""

import math

import psutil
import torch
from torch import Tensor

from tapeless.backends.environment import device_failure
from tapeless.errors import CommandError
from tapeless.measure.units import format_bytes
from tapeless.models import ReversibleTransformer
from tapeless.training.corpus import IGNORED, Corpus
from tapeless.training.settings import PRECISIONS, STRATEGIES, VOCABULARY, Settings

_WARM_UP_STEPS = 50
_DECAY_START = 200
_SAMPLE_BYTES = 300
_PROMPT_BYTES = 24
_SAMPLE_TEMPERATURE = 0.7


class Trainer:
    def __init__(self, settings: Settings, corpus: Corpus) -> None:
        self.settings = settings
        self.corpus = corpus
        self.device = _usable_device(settings.device)
        _refuse_if_too_large(settings)
        torch.manual_seed(settings.seed)
        # Built on the CPU, so that a seed gives the same weights on every device.
        self.model = ReversibleTransformer(
            VOCABULARY,
            settings.width,
            settings.heads,
            settings.context,
            settings.depth,
            memory=STRATEGIES[settings.memory],
        ).to(self.device)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=(0.9, 0.98), fused=self.device.type in ("cpu", "cuda")
        )
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=settings.precision == "float16"
        )
        self.losses: list[float] = []

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    def step(self) -> None:
        self.optimizer.zero_grad()
        loss = self.loss(*self.corpus.batch(self.steps_done))
        value = self._finite(loss.item())
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = self._learning_rate()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.losses.append(value)

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        with self._autocast():
            loss: Tensor = self.model(tokens.to(self.device), targets.to(self.device)).loss
        return loss

    @torch.no_grad()
    def validation_loss(self) -> float:
        """In nats per byte."""
        total, count = 0.0, 0
        for tokens, targets in self.corpus.validation_batches():
            scored = int((targets != IGNORED).sum())
            total += self.loss(tokens, targets).item() * scored
            count += scored
        return self._finite(total / count)

    def sample(self) -> str:
        """The start of the validation text, continued by the model."""
        prompt = torch.tensor([self.corpus.validation[:_PROMPT_BYTES].tolist()], device=self.device)
        generator = torch.Generator(self.device).manual_seed(self.settings.seed)
        with self._autocast():
            tokens = self.model.generate(
                prompt, _SAMPLE_BYTES, temperature=_SAMPLE_TEMPERATURE, generator=generator
            )
        return bytes(tokens[0].tolist()).decode(errors="replace")

    def _learning_rate(self) -> float:
        """Independent of ``steps``, so that an extended run equals one planned that long."""
        step = self.steps_done + 1
        shape = min(step / _WARM_UP_STEPS, 1.0, math.sqrt(_DECAY_START / step))
        return self.settings.learning_rate * shape

    def _autocast(self) -> torch.autocast:
        dtype = PRECISIONS[self.settings.precision]
        reduced = dtype != torch.float32
        return torch.autocast(self.device.type, dtype if reduced else None, enabled=reduced)

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise CommandError(
                f"Training diverged: the loss is {loss} after {self.steps_done} steps. Use a lower "
                "--learning-rate, or --precision float32."
            )
        return loss


def _usable_device(name: str) -> torch.device:
    if (reason := device_failure(name)) is not None:
        raise CommandError(f"Cannot use --device {name} ({reason}). Try --device cpu.")
    return torch.device(name)


def _refuse_if_too_large(settings: Settings) -> None:
    """The system would kill the process rather than refuse the memory."""
    width, tokens = settings.width, settings.batch * settings.context
    weights = 12 * settings.depth * width**2 + (2 * VOCABULARY + settings.context) * width
    needed = 4 * weights
    if torch.device(settings.device).type == "cpu":
        # Weights, gradients and two moments; and the least that one branch and the logits take.
        needed = 4 * (4 * weights + tokens * (10 * width + 2 * VOCABULARY))
    if needed > (total := psutil.virtual_memory().total):
        raise CommandError(
            f"This run needs over {format_bytes(needed)} of memory, and the machine has "
            f"{format_bytes(total)}. Lower --width, --depth, --batch or --context."
        )
