"""A model, its optimizer and the steps that train it."""

import copy
import math

import psutil
import torch
from torch import Tensor

from tapeless.backends.environment import device_failure
from tapeless.errors import CommandError
from tapeless.measure.units import format_bytes
from tapeless.models import EquilibriumTransformer, ModelOutput
from tapeless.models.language import IGNORED, LanguageModel
from tapeless.training.corpus import Corpus
from tapeless.training.recipes import RECIPES
from tapeless.training.settings import PRECISIONS, VOCABULARY, Settings

_WARM_UP_STEPS = 50
_DECAY_START = 200
# The running mean of the weights looks back about one part in this many of the steps so far.
_AVERAGING_PARTS = 17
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
        self._recipe = RECIPES[settings.model]
        # Built on the CPU, so that a seed gives the same weights on every device.
        self.model = self._recipe.build(settings).to(self.device)
        # What is validated, sampled and saved for use.
        self.result = copy.deepcopy(self.model) if self._recipe.averages else self.model
        # Every model has its two embeddings first, so checkpoints can number weights in its order.
        weights = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(
            [{"params": weights[:2]}, {"params": weights[2:]}],
            betas=(self._recipe.momentum, 0.98),
            fused=self.device.type in ("cpu", "cuda"),
        )
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=settings.precision == "float16"
        )
        self.losses: list[float] = []
        self.unconverged_steps: list[int] = []

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    def step(self) -> None:
        """A step whose solves fell short is still taken: its penalty is what restores them."""
        self.optimizer.zero_grad()
        loss, penalty = self.objective(*self.corpus.batch(self.steps_done))
        value = self._finite(loss.item())
        self.scaler.scale(loss + penalty).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        embeddings, others = self.optimizer.param_groups
        others["lr"] = self._learning_rate()
        embeddings["lr"] = others["lr"] * self._recipe.embedding_gain
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.losses.append(value)
        if _unconverged_samples(self.model):
            self.unconverged_steps.append(self.steps_done)
        if self.result is not self.model:
            self._average()

    def objective(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the penalty."""
        output = self._call(self.model, tokens, targets)
        assert output.loss is not None
        return output.loss, output.penalty

    @torch.no_grad()
    def validate(self) -> tuple[float, int]:
        """The loss in nats per byte, and the number of windows whose solve did not converge."""
        total, count, unconverged = 0.0, 0, 0
        for tokens, targets in self.corpus.validation_batches():
            loss = self._call(self.result, tokens, targets).loss
            assert loss is not None
            scored = int((targets != IGNORED).sum())
            total += loss.item() * scored
            count += scored
            unconverged += _unconverged_samples(self.result)
        return self._finite(total / count), unconverged

    def sample(self) -> str:
        """The start of the validation text, continued by the model."""
        prompt = torch.tensor([self.corpus.validation[:_PROMPT_BYTES].tolist()], device=self.device)
        generator = torch.Generator(self.device).manual_seed(self.settings.seed)
        with self.autocast():
            tokens = self.result.generate(
                prompt, _SAMPLE_BYTES, temperature=_SAMPLE_TEMPERATURE, generator=generator
            )
        return bytes(tokens[0].tolist()).decode(errors="replace")

    def _call(self, model: LanguageModel, tokens: Tensor, targets: Tensor) -> ModelOutput:
        with self.autocast():
            output: ModelOutput = model(tokens.to(self.device), targets.to(self.device))
        return output

    @torch.no_grad()
    def _average(self) -> None:
        share = _AVERAGING_PARTS / (self.steps_done + _AVERAGING_PARTS - 1)
        for mean, weight in zip(self.result.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(weight, share)

    def _learning_rate(self) -> float:
        """Independent of ``steps``, so that an extended run equals one planned that long."""
        step = self.steps_done + 1
        shape = min(step / _WARM_UP_STEPS, 1.0, math.sqrt(_DECAY_START / step))
        return self.settings.learning_rate * shape

    def autocast(self) -> torch.autocast:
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


def _unconverged_samples(model: LanguageModel) -> int:
    """In either solve of its latest call."""
    if not isinstance(model, EquilibriumTransformer):
        return 0
    reports = filter(None, (model.forward_report, model.backward_report))
    return int(torch.stack([~report.converged for report in reports]).any(0).sum())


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
        # Weights, gradients and two moments; and the least that activations and logits take.
        streams = {"reversible": 10, "equilibrium": 40, "ordinary": 16 * settings.depth}
        needed = 4 * (4 * weights + tokens * (streams[settings.model] * width + 2 * VOCABULARY))
    if needed > (total := psutil.virtual_memory().total):
        raise CommandError(
            f"This run needs over {format_bytes(needed)} of memory, and the machine has "
            f"{format_bytes(total)}. Lower --width, --depth, --batch or --context."
        )
