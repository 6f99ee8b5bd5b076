"""A section's rows as a plot."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tapeless.bench.schema import METRICS, OURS, Plot, Row, Section
from tapeless.bench.tables import varying_parameters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw(section: Section, plot: Plot, rows: Sequence[Row]) -> "Figure":
    from matplotlib.figure import Figure

    others = [name for name in varying_parameters(rows) if name != plot.x]
    panels: dict[str, list[Row]] = {}
    for row in rows:
        title = ", ".join(f"{name} {row.parameters[name]}" for name in others)
        panels.setdefault(title, []).append(row)
    figure = Figure(figsize=(4.5 + 3 * len(panels), 4.4), layout="constrained")
    figure.suptitle(section.title, fontsize="medium", wrap=True)
    styles = _styles(rows)
    for axes, (title, panel) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        axes.set_title(title, fontsize="medium")
        _draw_panel(axes, plot, panel, styles)
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.legend(entries.values(), entries, loc="outside right center")
    return figure


def _styles(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """Hollow markers of different shapes keep contenders with equal figures apart."""
    markers = itertools.cycle("s^Dvo<>p")
    return {
        name: {"color": "black", "marker": "o", "linewidth": 2.5, "markersize": 5, "zorder": 3}
        if name == OURS
        else {"color": f"C{index}", "marker": next(markers), "linewidth": 1.1, "fillstyle": "none"}
        for index, name in enumerate(dict.fromkeys(row.contender for row in rows))
    }


def _draw_panel(
    axes: "Axes", plot: Plot, rows: Sequence[Row], styles: dict[str, dict[str, Any]]
) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    metric = METRICS[plot.metric]
    for contender, style in styles.items():
        points = [
            (int(row.parameters[plot.x]), value / metric.scale, row.status)
            for row in rows
            if row.contender == contender and not row.failed and (value := row.value(plot.metric))
        ]
        if points:
            xs, ys, _ = zip(*points, strict=True)
            axes.plot(xs, ys, label=contender, **style)
        for x, y, status in points:
            if status == "overflow":
                axes.plot(x, y, "rx", markersize=9, zorder=4, label="overflow")
    ticks = sorted({int(row.parameters[plot.x]) for row in rows})
    axes.set(xscale="log", xlabel=plot.x, xlim=(ticks[0] / 1.3, ticks[-1] * 1.3))
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set_xticks([], minor=True)
    if not axes.lines:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "skipped", ha="center", color="gray", transform=axes.transAxes)
        return
    axes.set(
        yscale="log", ylabel=f"{metric.label} ({metric.unit})" if metric.unit else metric.label
    )
    low, high = axes.get_ylim()
    narrow = math.log10(high / low) < 1
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 7) if narrow else (1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
