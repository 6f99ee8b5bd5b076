"""Draw one fold of a polygon, a sweep of them, and how polygons collapse.

python examples/draw_folds.py folds.png
"""

import argparse
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from tapeless.ops import fold_chain

HEXAGON = torch.tensor([1.1 - 0.1j, 0.75 + 1.05j, -0.6 + 0.8j, -1 + 0j, -0.4 - 0.9j, 0.6 - 0.8j])


def outline(axes: Axes, polygon: Tensor, **style: object) -> None:
    closed = torch.cat((polygon, polygon[:1]))
    axes.plot(closed.real, closed.imag, marker="o", markersize=4, **style)
    axes.set_aspect("equal")
    axes.set_axis_off()


def draw_one_fold(axes: Axes) -> None:
    folded = fold_chain(HEXAGON, [1])
    a, b, c, v = (complex(each) for each in (*HEXAGON[:3], folded[1]))
    shape = (c - a) / (b - a)
    centre = a + (b - a) * (shape - abs(shape) ** 2) / (2j * shape.imag)
    circle = centre + abs(a - centre) * torch.exp(2j * torch.pi * torch.linspace(0, 1, 200))
    axes.plot(circle.real, circle.imag, ":", color="gray", linewidth=1)
    outline(axes, HEXAGON, color="silver")
    outline(axes, folded, color="C0")
    for name, point in zip("abcv", (a, b, c, v), strict=True):
        place = point + 0.16 * (point - centre) / abs(point - centre)
        axes.text(place.real, place.imag, name, style="italic", ha="center", va="center")
    axes.set_title("One fold moves b to v, round the\ncircle through its neighbours")


def draw_sweep(axes: Axes) -> None:
    outline(axes, HEXAGON, color="silver")
    outline(axes, fold_chain(HEXAGON, [1, 3, 5]), color="C0")
    axes.set_title("Every other vertex folded;\nthe same folds again undo it")


def draw_collapse(axes: Axes) -> None:
    torch.manual_seed(0)
    for label, sweep in (("triangles", [0, 1, 2]), ("octagons", [0, 2, 4, 6, 1, 3, 5, 7])):
        z, sizes = torch.randn(1000, len(sweep), dtype=torch.complex128), []
        for step in range(256):
            sizes.append(z.std(-1))
            z = fold_chain(z, [sweep[step % len(sweep)]], eps=0)
        shares = (torch.stack(sizes) / sizes[0]).nan_to_num().median(-1).values
        axes.semilogy(shares[shares.cummin(0).values > 1e-14], label=label)
    axes.set(xlabel="steps", ylabel="median size, over the first")
    axes.set_title("Gaussian polygons collapse\n(here with the guard off)")
    axes.grid(alpha=0.3)
    axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", type=Path, help="the file to write")
    path = parser.parse_args().picture
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    panels = (draw_one_fold, draw_sweep, draw_collapse)
    for draw, axes in zip(panels, figure.subplots(1, 3), strict=True):
        draw(axes)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
