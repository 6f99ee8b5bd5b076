"""Fine-tune distilgpt2 on a text file with butterfly adapters, then with LoRA, and compare them.

Both see the same batches and adapt the same layers. The last tenth of the text is held out.
Needs `pip install transformers peft`.
"""

import argparse
import copy
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from torch import Tensor

import tapeless

LAYERS = ["c_attn", "c_proj", "c_fc"]
BATCH, CONTEXT, HELD_OUT_WINDOWS = 4, 128, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="any GPT-2, or its folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--blocks", type=int, default=2, help="butterflies in each adapter")
    parser.add_argument("--butterfly-learning-rate", type=float, default=3e-3)
    parser.add_argument("--lora-learning-rate", type=float, default=3e-3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if min(options.steps, options.blocks) < 1:
        parser.error("--steps and --blocks must be at least 1")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=options.device)
    if len(tokens) < 10 * CONTEXT:
        parser.error(f"{options.text} has {len(tokens)} tokens; {10 * CONTEXT} are needed")
    split = len(tokens) * 9 // 10
    training, windows = tokens[:split], tokens[split:].unfold(0, CONTEXT, CONTEXT)
    held_out = windows[:: max(1, len(windows) // HELD_OUT_WINDOWS)][:HELD_OUT_WINDOWS]
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(options.model).to(options.device)

    figures = ("trained weights", "seconds a step", "held-out loss")
    table = Table("", *(Column(name, justify="right") for name in figures), box=None)
    table.add_row("pretrained", "", "", f"{mean_loss(pretrained, held_out):.3f}")

    model = copy.deepcopy(pretrained)
    tapeless.nn.add_butterfly_adapters(model, LAYERS, blocks=options.blocks)
    costs = train(model, training, options.steps, options.butterfly_learning_rate)
    tapeless.nn.merge_butterfly_adapters(model)
    table.add_row("butterfly adapters", *costs, f"{mean_loss(model, held_out):.3f}")

    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=LAYERS, fan_in_fan_out=True)
    model = peft.get_peft_model(pretrained, config)
    costs = train(model, training, options.steps, options.lora_learning_rate)
    table.add_row("LoRA, rank 8", *costs, f"{mean_loss(model.merge_and_unload(), held_out):.3f}")
    Console().print(table)


def train(model: Any, tokens: Tensor, steps: int, learning_rate: float) -> tuple[str, str]:
    """Returns the number of trained weights and the time of a step, for the table."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, lr=learning_rate)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    windows = tokens.unfold(0, CONTEXT, 1)
    starts = torch.randint(len(windows), (steps, BATCH), generator=torch.Generator().manual_seed(0))
    model.eval()  # A run this short does not overfit, so dropout would only slow it.
    began = time.perf_counter()
    for batch in track(starts, "training", transient=True, console=Console(stderr=True)):
        optimizer.zero_grad()
        loss_of(model, windows[batch]).backward()
        optimizer.step()
        decay.step()
    seconds = (time.perf_counter() - began) / steps
    return f"{sum(weight.numel() for weight in weights):,}", f"{seconds:.2f}"


def loss_of(model: Any, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def mean_loss(model: Any, windows: Tensor) -> float:
    """In nats a token."""
    model.eval()
    total = sum(loss_of(model, batch).item() * len(batch) for batch in windows.split(BATCH))
    return total / len(windows)


if __name__ == "__main__":
    main()
