"""Training steps of several kinds of model, with random weights."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from tapeless.bench.schema import OURS, Case, Trial
from tapeless.models import EquilibriumTransformer, ReversibleTransformer
from tapeless.pretrained import hub
from tapeless.training.ordinary import OrdinaryTransformer

Metrics = Callable[[], dict[str, float]]

_SMALL = {"vocab": 256, "width": 128, "heads": 4, "context": 128}
_LLAMA_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


class Workload(NamedTuple):
    step: Callable[[], None]
    model: nn.Module


def case(name: str, prepare: Callable[..., Metrics], *arguments: object) -> Case:
    """One row, whose figures come from the function that ``prepare(*arguments)`` returns."""

    def trials() -> Callable[[str], Trial]:
        return lambda _: Trial(list, prepare(*arguments), has_memory=False)

    is_missing = name.startswith("Llama") and importlib.util.find_spec("transformers") is None
    reason = "transformers is not installed" if is_missing else None
    return Case({"model": name}, [OURS], trials, tolerance=0, rounds=0, skip_reason=reason)


def _training(model: nn.Module, loss: Callable[[], Any], autocast: bool = False) -> Workload:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    device = next(model.parameters()).device.type

    def step() -> None:
        with torch.autocast("cpu" if device == "meta" else device, torch.bfloat16, autocast):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(step, model)


def _ours(kind: Callable[..., nn.Module], autocast: bool = False, **options: Any) -> Workload:
    model, tokens = kind(**_SMALL, **options), torch.randint(256, (8, 128))
    return _training(model, lambda: model(tokens, tokens).loss, autocast)


def _llama(
    sizes: tuple[int, ...], shape: tuple[int, int], *, checkpoints: bool, **options: Any
) -> Workload:
    import transformers

    fields: dict[str, Any] = dict(zip(_LLAMA_SIZES, sizes, strict=True))
    config = transformers.LlamaConfig(**fields, use_cache=False, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if checkpoints:
        hub.enable_checkpointing(model)
    tokens = torch.randint(sizes[0], shape)
    return _training(model, lambda: model(tokens, labels=tokens).loss)


def _convolutions() -> Workload:
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    x = torch.randn(8, 32, 64, 64)
    return _training(model, lambda: model(x).mean())


def _large_reversible() -> Workload:
    model = ReversibleTransformer(128256, 4096, 32, 4096, 36, dtype=torch.bfloat16)
    tokens = torch.randint(128256, (4, 4096))
    return _training(model, lambda: model(tokens, tokens).loss)


_SMOLLM = functools.partial(
    _llama, (49152, 576, 1536, 30, 9, 3), (4, 256), tie_word_embeddings=True
)

QUICK: dict[str, Callable[[], Workload]] = {
    "transformer": functools.partial(_ours, OrdinaryTransformer, depth=8),
    "transformer, autocast": functools.partial(_ours, OrdinaryTransformer, True, depth=8),
    "reversible": functools.partial(_ours, ReversibleTransformer, depth=8),
    "reversible, autocast": functools.partial(_ours, ReversibleTransformer, True, depth=8),
    "equilibrium": functools.partial(_ours, EquilibriumTransformer, penalties=()),
    "convolutions": _convolutions,
}
SLOW: dict[str, Callable[[], Workload]] = {
    "Llama 135M": functools.partial(_SMOLLM, checkpoints=False),
    "Llama 135M, checkpoints": functools.partial(_SMOLLM, checkpoints=True),
}
LARGE: dict[str, Callable[[], Workload]] = {
    "reversible": _large_reversible,
    "Llama, checkpoints": functools.partial(
        _llama, (128256, 4096, 14336, 32, 32, 8), (4, 4096), checkpoints=True, dtype=torch.bfloat16
    ),
}
