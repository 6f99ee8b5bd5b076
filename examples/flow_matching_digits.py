"""Train a reversible flow-matching model on scikit-learn's digits, and save a picture of samples.

The model has no time embedding: time reaches it only through its weights.
Needs `pip install scikit-learn`.
"""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.nn import functional

import tapeless
from tapeless.nn import TimeDependentLayerNorm, TimeDependentLinear, TimeDependentRMSNorm

SIDE, PATCH, DIGITS = 8, 2, 10
WIDTH, HEADS, BATCH = 64, 4, 64
SAMPLES_PER_DIGIT, SHOWN_PER_DIGIT, SOLVER_STEPS = 50, 8, 32


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = TimeDependentLayerNorm(WIDTH)
        self.project = TimeDependentLinear(WIDTH, 3 * WIDTH)
        self.merge = TimeDependentLinear(WIDTH, WIDTH)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        heads = self.project(self.norm(x, times), times).unflatten(-1, (3, HEADS, -1))
        mixed = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        return self.merge(mixed.transpose(1, 2).flatten(2), times)


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = TimeDependentRMSNorm(WIDTH)
        self.widen = TimeDependentLinear(WIDTH, 2 * WIDTH)
        self.narrow = TimeDependentLinear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        return self.narrow(functional.gelu(self.widen(self.norm(x, times), times)), times)


class Velocity(nn.Module):
    """Where an image is heading, at some progress from noise (zero) to a digit (one)."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embed = TimeDependentLinear(PATCH**2, 2 * WIDTH)
        self.positions = nn.Parameter(0.05 * torch.randn((SIDE // PATCH) ** 2, 2 * WIDTH))
        self.digits = nn.Parameter(0.05 * torch.randn(DIGITS, 1, 2 * WIDTH))
        pairs = [(Attention(), FeedForward()) for _ in range(depth)]
        self.stack = tapeless.nn.ReversibleSequence(pairs)
        self.norm = TimeDependentLayerNorm(2 * WIDTH)
        self.head = TimeDependentLinear(2 * WIDTH, PATCH**2)

    def forward(self, images: Tensor, digits: Tensor, progress: Tensor) -> Tensor:
        # The sigmoids start with a slope of one, so this spans most of their rise.
        times = 6 * progress - 3
        patches = functional.unfold(images, PATCH, stride=PATCH).mT
        x = self.embed(patches, times) + self.positions + self.digits[digits]
        x = self.stack(x, arg_route=(True, True), times=times)
        return functional.fold(self.head(self.norm(x, times), times).mT, SIDE, PATCH, stride=PATCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("digits.png"), help="the PNG to write")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--depth", type=int, default=4, help="pairs of attention and feed-forward")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if min(options.steps, options.depth) < 1:
        parser.error("--steps and --depth must be at least 1")
    if options.out.is_dir() or not options.out.parent.is_dir():
        parser.error(f"--out must name a file in a folder that exists, not {options.out}")

    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 8 - 1).float().view(-1, 1, SIDE, SIDE).to(options.device)
    digits = torch.tensor(labels, device=options.device)
    model = Velocity(options.depth).to(options.device)
    train(model, images, digits, options.steps)

    wanted = torch.arange(DIGITS, device=options.device).repeat(SAMPLES_PER_DIGIT)
    samples, images, digits = sample(model, wanted).cpu(), images.cpu(), digits.cpu()
    draw(samples, images, digits).savefig(options.out, format="png")
    read = SVC().fit(images.flatten(1), digits).predict(samples.flatten(1))
    print(f"a classifier reads {(read == wanted.cpu().numpy()).mean():.0%} of samples as intended")
    print(f"wrote {options.out}")


def loss_of(model: Velocity, images: Tensor, digits: Tensor) -> Tensor:
    """On a random batch, each image a random way along a straight line from noise."""
    batch = torch.randint(len(images), (BATCH,), device=images.device)
    ends, progress = images[batch], torch.rand(BATCH, device=images.device)
    starts = torch.randn_like(ends)
    between = torch.lerp(starts, ends, progress.view(-1, 1, 1, 1))
    return functional.mse_loss(model(between, digits[batch], progress), ends - starts)


def train(model: Velocity, images: Tensor, digits: Tensor, steps: int) -> None:
    decayed, others = [], []
    for name, parameter in model.named_parameters():
        (others if ".nodecay_" in name else decayed).append(parameter)
    groups = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=5e-3, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 1 - step / steps)
    )
    losses, began = [], time.perf_counter()
    for _ in track(range(steps), "training", transient=True, console=Console(stderr=True)):
        optimizer.zero_grad()
        loss = loss_of(model, images, digits)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    last = torch.stack(losses[-max(1, steps // 20) :]).mean()
    print(f"loss {losses[0]:.3f} -> {last:.3f} in {time.perf_counter() - began:.0f} s")


@torch.no_grad()
def sample(model: Velocity, digits: Tensor) -> Tensor:
    """By Euler's method. All images share each step's time, and so its weights."""
    images = torch.randn(len(digits), 1, SIDE, SIDE, device=digits.device)
    for progress in torch.arange(SOLVER_STEPS, device=digits.device) / SOLVER_STEPS:
        images += model(images, digits, progress) / SOLVER_STEPS
    return images.clamp(-1, 1)


def draw(samples: Tensor, images: Tensor, digits: Tensor) -> Figure:
    real = torch.stack([images[digits == digit][:SHOWN_PER_DIGIT] for digit in range(DIGITS)], 1)
    panels = {"samples": samples[: SHOWN_PER_DIGIT * DIGITS], "training images": real}
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    for axes, (title, shown) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        cells = functional.pad(shown.view(-1, DIGITS, SIDE, SIDE), (1, 1, 1, 1), value=-1)
        sheet = cells.transpose(1, 2).flatten(2).flatten(0, 1)
        axes.imshow(sheet.numpy(), "gray_r", vmin=-1, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    main()
