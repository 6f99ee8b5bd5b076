"""Do folds help a recurrent cell? Classify scikit-learn's digits, one row of pixels at a time.

pip install scikit-learn
python examples/folds_on_digits.py
"""

import argparse
import functools
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import tapeless

SWEEP = [0, 2, 4, 6, 1, 3, 5, 7]
STATE, ROW, CLASSES, BATCH, HELD_OUT = 16, 8, 10, 64, 360


class FoldingCell(nn.Module):
    """A plain recurrent cell whose state, read as an octagon, then goes through ``fold``."""

    def __init__(self, fold: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.cell = nn.RNNCell(ROW, STATE)
        self.fold = fold

    def forward(self, row: Tensor, state: Tensor | None) -> Tensor:
        return self.fold(self.cell(row, state))


CELLS: dict[str, Callable[[], nn.Module]] = {
    "no fold": lambda: FoldingCell(nn.Identity()),
    "plain folds": lambda: FoldingCell(functools.partial(tapeless.ops.fold_chain, schedule=SWEEP)),
    "learned, from plain folds": lambda: FoldingCell(tapeless.nn.FoldChain(8, SWEEP)),
    "learned, from the identity": lambda: FoldingCell(
        tapeless.nn.FoldChain(8, SWEEP, init="identity")
    ),
    "GRU": lambda: nn.GRUCell(ROW, STATE),
}


def accuracy(make_cell: Callable[[], nn.Module], steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float() / 16, torch.tensor(digits.target)
    held_out, training = torch.randperm(len(labels)).tensor_split([HELD_OUT])
    cell, head = make_cell(), nn.Linear(STATE, CLASSES)
    weights = [*cell.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(weights, 0.01)

    def classify(chosen: Tensor) -> Tensor:
        state = None
        for row in images[chosen].unbind(1):
            state = cell(row, state)
        return head(state)

    for _ in range(steps):
        chosen = training[torch.randint(len(training), (BATCH,))]
        optimizer.zero_grad()
        functional.cross_entropy(classify(chosen), labels[chosen]).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    return (classify(held_out).argmax(-1) == labels[held_out]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(f"Accuracy on {HELD_OUT} held-out images, for each seed")
    for name, make_cell in CELLS.items():
        found = (accuracy(make_cell, options.steps, seed) for seed in range(options.seeds))
        print(f"{name:28}", *(f"{each:4.0%}" for each in found), flush=True)


if __name__ == "__main__":
    main()
