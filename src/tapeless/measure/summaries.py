"""What a printed profile, prediction or comparison says."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tapeless.measure.advice import advice
from tapeless.measure.figures import Holding
from tapeless.measure.layout import Part, Table
from tapeless.measure.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from tapeless.measure.footprint import Footprint

_ROWS = ("activations", "temporaries", "gradients", "optimizer_state", "weights", "total")
_HOLDINGS = 5
# A smaller share of the memory at the peak is not worth a line.
_LEAST_SHARE = 0.005


def of_step(result: "Footprint") -> list[Part]:
    parts: list[Part] = [_headline(result)]
    if result.at_peak.total:
        splits = (result.before, result.at_peak, result.rise)
        rows = [
            [name.replace("_", " "), *(_cell(getattr(split, name)) for split in splits)]
            for name in _ROWS
        ]
        parts.append(Table("<>>>", ("", "before", "at the peak", "rise"), rows))
    least = _LEAST_SHARE * (result.at_peak.activations + result.at_peak.temporaries)
    if holdings := [each for each in result.largest[:_HOLDINGS] if each.bytes >= least]:
        parts.append(_largest(holdings, has_modules=bool(result.modules)))
    if (text := advice(result)) is not None:
        parts.append(text)
    return parts


def of_comparison(results: Mapping[str, "Footprint"]) -> list[Part]:
    def row(label: str, value: Callable[[Any], Any], formatted: Callable[[Any], str]) -> list[str]:
        values = map(value, results.values())
        return [label, *("-" if each is None else formatted(each) for each in values)]

    def figure(label: str, name: str, formatted: Callable[[Any], str]) -> list[str]:
        return row(label, lambda each: getattr(each, name, None), formatted)

    def ratios(name: str) -> list[str]:
        first = getattr(next(iter(results.values())), name, None)
        return figure("  over the first", name, lambda v: f"{v / first:.3g}x" if first else "-")

    def part(name: str) -> list[str]:
        label = "all at the peak" if name == "total" else f"  {name.replace('_', ' ')}"
        return row(label, lambda each: getattr(each.at_peak, name), _cell)

    rows = [figure("peak above the start", "peak_bytes", format_bytes), ratios("peak_bytes")]
    rows += [part(name) for name in (_ROWS[-1], *_ROWS[:-1])]
    rows.append(figure("saved for backward", "saved_bytes", format_bytes))
    if len({each.device for each in results.values()}) > 1:
        rows.append(figure("device", "device", str))
    if any(map(is_measured, results.values())):
        rows += [
            figure("process growth", "process_growth_bytes", format_bytes),
            figure("time", "seconds", format_seconds),
            ratios("seconds"),
            figure("  forward", "forward_seconds", format_seconds),
            figure("  backward", "backward_seconds", format_seconds),
        ]
    if not all(map(is_measured, results.values())):
        rows.append(row("figures", is_measured, lambda real: "measured" if real else "predicted"))
    return [Table("<" + ">" * len(results), ["", *results], rows)]


def is_measured(result: "Footprint") -> bool:
    return hasattr(result, "seconds")


def _headline(result: Any) -> Table:
    where = "after backward" if result.peak_phase == "update" else f"in {result.peak_phase}"
    peak = f"{format_bytes(result.peak_bytes)} above the start, {where}, on {result.device}"
    saved = f"{format_bytes(result.saved_bytes)} ({result.saved_tensors} saves)"
    rows = [
        ["peak tensor memory" if is_measured(result) else "predicted peak", peak],
        ["saved for backward", saved],
    ]
    if is_measured(result):
        time = format_seconds(result.seconds)
        if result.backward_seconds:
            phases = ("forward", "backward", "update")
            times = {phase: getattr(result, f"{phase}_seconds") for phase in phases}
            shown = {key: value for key, value in times.items() if value > result.seconds / 100}
            time += f" ({', '.join(f'{key} {format_seconds(shown[key])}' for key in shown)})"
        rows += [["process growth", format_bytes(result.process_growth_bytes)], ["time", time]]
    return Table("<<", (), rows)


def _largest(holdings: list[Holding], has_modules: bool) -> Table:
    header = ["largest", "blocks", "kind", "made by", "in module"]
    rows = [
        [
            format_bytes(each.bytes),
            str(each.blocks),
            each.kind,
            each.operator or "-",
            "(outside)" if each.module is None else each.module or "(model)",
        ]
        for each in holdings
    ]
    columns = len(header) - (not has_modules)
    return Table(">><<<"[:columns], header[:columns], [row[:columns] for row in rows])


def _cell(size: int) -> str:
    return format_bytes(size) if size else "0"
