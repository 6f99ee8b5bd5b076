"""Everything that decides a run's result, apart from its text."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from tapeless.equilibrium import Anderson, Implicit, Propagation
from tapeless.errors import CommandError
from tapeless.strategies import Invert, Store

VOCABULARY = 256
STRATEGIES = {"invert": Invert(), "store": Store()}
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MODELS = ("reversible", "equilibrium", "ordinary")

# One hard window would hold up the step, for a gradient that is mostly noise.
ADJOINT_SOLVER = Anderson(tol=5e-2, max_steps=40)
GRADIENTS = {
    "implicit": Implicit(ADJOINT_SOLVER),
    "propagation": Propagation(solver=ADJOINT_SOLVER),
}


def _option(default: Any, meaning: str, **extras: Any) -> Any:
    return field(default=default, metadata={"help": meaning, **extras})


@dataclass(frozen=True)
class Settings:
    """The flags of ``tapeless train``. Checkpoints store them, so new ones need defaults."""

    model: str = _option("reversible", "ordinary is a baseline", choices=MODELS)
    steps: int = _option(800, "optimizer steps in all", minimum=0)
    depth: int = _option(
        12,
        "pairs of attention and feed-forward branches",
        minimum=1,
        only=("reversible", "ordinary"),
        otherwise="1",
    )
    width: int = _option(64, "features of a stream or state", minimum=1)
    heads: int = _option(4, "attention heads; must divide the width", minimum=1)
    context: int = _option(64, "bytes in a training window", minimum=1)
    batch: int = _option(16, "windows in a step", minimum=1)
    optimizer: str = _option(
        "adamw",
        "muon takes the inner matrices, and leaves the rest to AdamW",
        choices=("adamw", "muon"),
        otherwise="muon",
    )
    learning_rate: float = _option(
        0.004, "the highest learning rate", minimum=0, otherwise="1/width, at most 1/64"
    )
    seed: int = _option(0, "seeds the weights, the batches and the sample", minimum=0)
    memory: str = _option(
        "invert", "how backward gets its activations", choices=STRATEGIES, only=("reversible",)
    )
    gradient: str = _option(
        "implicit", "an equilibrium model's rule", choices=GRADIENTS, only=("equilibrium",)
    )
    mode_limit: float = _option(
        0.8,
        "of the slowest-mode penalty; a higher one learns more, in slower and riskier solves",
        minimum=0,
        only=("equilibrium",),
    )
    precision: str = _option("float32", "the half types use autocast", choices=PRECISIONS)
    device: str = _option("cpu", "a torch device, such as cuda")

    def __post_init__(self) -> None:
        for each in fields(self):
            value, rules = getattr(self, each.name), each.metadata
            kind: type[Any] = type(each.default)
            if type(value) is not kind:
                requirement = f"of type {kind.__name__}"
            elif "minimum" in rules and not (rules["minimum"] <= value < 2**63):
                requirement = f"at least {rules['minimum']} and below 2^63"
            elif "choices" in rules and value not in rules["choices"]:
                requirement = f"one of {', '.join(rules['choices'])}"
            else:
                continue
            raise CommandError(f"{flag(each.name)} must be {requirement}, but got {value!r}.")
        if self.width % self.heads:
            raise CommandError(
                f"--width ({self.width}) must be a multiple of --heads ({self.heads}); change one."
            )

    @classmethod
    def for_new_run(cls, options: dict[str, Any]) -> "Settings":
        """``options`` are those that the user gave. The rest suit the model."""
        plain = cls(**options)
        if plain.model == "reversible":
            return plain
        defaults: dict[str, Any] = {
            "depth": 1,
            "optimizer": "muon",
            "learning_rate": 1 / max(plain.width, 64),
        }
        return cls(**defaults | options)

    def refuse_unused(self, names: Collection[str]) -> None:
        for each in fields(self):
            models = each.metadata.get("only", MODELS)
            if each.name in names and self.model not in models:
                raise CommandError(
                    f"{flag(each.name)} does nothing for --model {self.model}. Drop it, or use "
                    f"--model {' or '.join(models)}."
                )

    @property
    def memory_flags(self) -> str:
        """Those that a run's memory grows with, for a message."""
        if self.model == "equilibrium":
            return "--batch, --context or --width"
        return "--batch, --context, --width or --depth"

    @property
    def title(self) -> str:
        shape = (
            f"{self.gradient} gradients" if self.model == "equilibrium" else f"depth {self.depth}"
        )
        return f"{self.model} transformer, {shape}, width {self.width}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
