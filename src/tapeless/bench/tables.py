"""A section's rows as a table."""

import itertools
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from tapeless.bench.schema import METRICS, OURS, Row, Section


def render(section: Section, rows: Sequence[Row]) -> Group:
    cases = [list(group) for _, group in itertools.groupby(rows, lambda row: row.parameters)]
    metrics = [name for name in METRICS if any(_has(row, name) for row in rows)]
    names = varying_parameters(rows)
    if section.baselines and len(cases) == 1:
        names = []  # The title says what the one case is.
    if not metrics:
        return Group(Text(f"\n{section.title}", "bold"), *map(Text, _notes(cases, names)))
    if section.contenders_as == "rows":
        table = _contenders_as_rows(cases, names, metrics, section)
    else:
        table = _contenders_as_columns(cases, names, metrics)
    return Group(Text(f"\n{section.title}", "bold"), table, *map(Text, _notes(cases, names)))


def varying_parameters(rows: Sequence[Row]) -> list[str]:
    names = list(rows[0].parameters)
    return [name for name in names if len({row.parameters[name] for row in rows}) > 1] or names


def _table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    columns = [Column(label, overflow="fold") for label in labels]
    columns += [Column(figure, justify="right", overflow="fold") for figure in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, padding=0, show_edge=False)


def _contenders_as_rows(
    cases: list[list[Row]], names: list[str], metrics: list[str], section: Section
) -> Table:
    headers = ["\n".join(f"{METRICS[name].label} {METRICS[name].unit}".split()) for name in metrics]
    timed = "seconds" in metrics
    if timed:
        headers[1:1] = ["quartiles\nms", *_ratio_headers(section)]
    table = _table([*names, "contender"], headers)
    for rows in _measured(cases):
        for row in rows:
            cells = [_cell(row, name) for name in metrics]
            if timed:
                cells[1:1] = [_quartiles(row), *_ratios(section, row, rows)]
            labels = [str(row.parameters[name]) if row is rows[0] else "" for name in names]
            table.add_row(*labels, row.contender, *cells, end_section=row is rows[-1])
    return table


def _quartiles(row: Row) -> str:
    if (time := row.seconds) is None:
        return ""
    return f"{_figure(time.lower_quartile * 1e3)}-{_figure(time.upper_quartile * 1e3)}"


def _ratio_headers(section: Section) -> list[str]:
    if section.baselines is None:
        return ["theirs\n/ ours" if section.speed_ups else "our time\n/ theirs"]
    ratio = "time over" if section.slowdowns else "speed over"
    return ["\n".join([ratio, *name.split(", ")]) for name in section.baselines]


def _ratios(section: Section, row: Row, rows: Sequence[Row]) -> Iterator[str]:
    times, time = {each.contender: each.value("seconds") for each in rows}, row.value("seconds")
    for name in [OURS] if section.baselines is None else section.baselines:
        if not (time and (base := times.get(name))):
            yield ""
        elif section.baselines is not None:
            yield _figure(time / base if section.slowdowns else base / time)
        else:
            yield _figure(time / base) if section.speed_ups else f"{base / time:.2f}"


def _contenders_as_columns(cases: list[list[Row]], names: list[str], metrics: list[str]) -> Table:
    table = _table([", ".join(names), ""], [row.contender for row in cases[0]])
    for rows in _measured(cases):
        for metric in metrics:
            label = _label(rows[0], names) if metric == metrics[0] else ""
            unit = METRICS[metric].unit or "err"
            table.add_row(label, unit, *(_cell(row, metric) for row in rows))
    return table


def _measured(cases: list[list[Row]]) -> Iterator[list[Row]]:
    return (rows for rows in cases if rows[0].status != "skipped")


def _has(row: Row, metric: str) -> bool:
    return metric in row.metrics or row.value(metric) is not None


def _cell(row: Row, metric: str) -> str:
    if row.failed:
        return row.status
    value = row.value(metric)
    if value is None:
        return "nan" if _has(row, metric) else "-"
    kind = METRICS[metric]
    text = _figure(value / kind.scale) if kind.unit else format(value, kind.format)
    return text + ("*" if row.status == "overflow" else "")


def _figure(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _label(row: Row, names: Sequence[str]) -> str:
    return ", ".join(str(row.parameters[name]) for name in names)


def _notes(cases: list[list[Row]], names: list[str]) -> Iterator[str]:
    rows = [row for group in cases for row in group]
    if any(row.status == "overflow" for row in rows):
        yield "* overflow: the result is not finite"
    skipped = [group[0] for group in cases if group[0].status == "skipped"]
    for reason in dict.fromkeys(row.note for row in skipped):
        labels = (
            f"({_label(row, names).replace(' ', '')})" for row in skipped if row.note == reason
        )
        yield f"skipped, {reason}: {' '.join(labels)}"
    for row in rows:
        if row.failed:
            place = f" at ({_label(row, names)})" if names else ""
            yield f"{row.status}, {row.contender}{place}: {row.note}"
