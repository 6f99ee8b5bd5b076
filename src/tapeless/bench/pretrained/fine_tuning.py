"""One training step of a pretrained causal language model, on random tokens."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapeless.bench.schema import OURS, Case, Section, Trial
from tapeless.checking.gradients import relative_error
from tapeless.pretrained import hub, slim

PLAIN, CHECKPOINT, FUSED = "plain", "checkpointing", "+ fused loss"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The fastest size whose logits stay under the layers' peak.
_PEERS_CHUNK = 128


class Workload(NamedTuple):
    title: str
    model: str
    rank: int | None
    """Of LoRA; None trains every weight."""
    shape: tuple[int, int]
    budget: str


WORKLOADS = {
    "lora": Workload("SmolLM2-135M with rank-8 LoRA", SMOLLM, 8, (4, 256), "40MiB"),
    "full": Workload("SmolLM2-135M, every weight trained", SMOLLM, None, (4, 256), "360MiB"),
    "dropout": Workload(
        "distilgpt2 with dropout and rank-8 LoRA", "distilbert/distilgpt2", 8, (4, 256), "192MiB"
    ),
}


def sections(full: bool) -> list[Section]:
    missing = [each for each in ("transformers", "peft") if importlib.util.find_spec(each) is None]
    reason = "needs pip install 'tapeless[pretrained]'" if missing else None
    found = []
    for name, workload in list(WORKLOADS.items())[: None if full else 1]:
        peers = [PLAIN, CHECKPOINT, *([FUSED] if hasattr(F, "linear_cross_entropy") else [])]
        case = Case(
            {"model": workload.model},
            [*peers, OURS, f"{OURS}, {workload.budget}"],
            functools.partial(_prepare, workload),
            tolerance=1e-5,
            rounds=(9 if name == "lora" else 3) if full else 2,
            skip_reason=reason,
        )
        title = "{}: {} x {} tokens, float32".format(workload.title, *workload.shape)
        found.append(Section(name, title, [case], "rows", baselines=peers[1:], slowdowns=True))
    return found


def _prepare(workload: Workload) -> Callable[[str], Trial]:
    transformers = hub.require("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    original = transformers.AutoModelForCausalLM.from_pretrained(
        workload.model, dtype=torch.float32
    )
    original.config.use_cache = False
    tokens = torch.randint(original.config.vocab_size, workload.shape)
    if workload.rank is not None:
        original = hub.with_lora(original, workload.rank)
    original.to(tokens.device).train()
    weights = [each for each in original.parameters() if each.requires_grad]
    for weight in weights:
        # At LoRA's start, half of the gradients are zero.
        if workload.rank is not None and not weight.any():
            nn.init.normal_(weight, std=0.01)
        weight.grad = torch.zeros_like(weight)
    expected: list[Tensor] = []

    def trial(contender: str) -> Trial:
        model = copy.deepcopy(original, {id(each): each for each in original.parameters()})
        if contender in (CHECKPOINT, FUSED):
            hub.enable_checkpointing(model)
        elif contender == OURS:
            slim(model)
        elif contender != PLAIN:
            slim(model, budget=workload.budget, example=tokens)

        def step() -> list[Tensor]:
            torch.manual_seed(0)
            model.zero_grad(set_to_none=False)
            is_fused = contender == FUSED
            loss = _fused_loss(model, tokens) if is_fused else model(tokens, labels=tokens).loss
            loss.backward()
            return [loss]

        def accuracy() -> dict[str, float]:
            found = [weight.grad for weight in weights]
            if not expected:
                expected.extend(each.clone() for each in found)
            return {"gradient_error": relative_error(found, expected)}

        return Trial(step, accuracy)

    return trial


def _fused_loss(model: Any, tokens: Tensor) -> Tensor:
    language_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    hidden = language_model.base_model(tokens).last_hidden_state
    targets = F.pad(tokens[:, 1:], (0, 1), value=-100)
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=_PEERS_CHUNK, acc_policy="compact")
    weight = language_model.get_output_embeddings().weight
    return F.linear_cross_entropy(hidden.flatten(0, 1), weight, targets.flatten(), options=options)
