"""Draws a run for `ptree log`: a table of steps, sparklines, and a heat map of the layers."""

from __future__ import annotations

import itertools
import math
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence

import click

from ptreecli.cli.render import charts, terminal
from ptreecli.cli.render.charts import Series, figure, finite
from ptreecli.cli.render.columns import Column, clipped, print_columns, styled
from ptreecli.ops.log.log import Log, LoggedStep
from ptreecli.tree.layers import fold
from ptreecli.tree.paths import Path, natural_key
from ptreecli.units import format_count, format_size, plural, some

_FEWEST_ROWS, _MOST_LAYERS, _MOST_METRICS, _MOST_REASONS = 10, 16, 6, 5
_WIDEST_LABEL, _WIDEST_CELL, _PIPE_WIDTH, _RANGE_WIDTH = 30, 4, 120, 22
_SHADED_RANGE = 1e4  # Of the largest drift over the least that still gets a shade of its own.
_HEAT = "drift by layer"
_FIGURE, _ALARM = Column(right=True), Column({"fg": "red", "bold": True})


def print_log(log: Log) -> None:
    entries = log.entries
    size = format_size(sum(entry.bytes for entry in entries))
    name = styled(terminal.printable(log.location), bold=True)
    click.echo(f"{name}  {plural(len(entries), 'step')}  {size}")
    names = dict.fromkeys(name for entry in entries for name in entry.metrics)
    metrics = sorted(names, key=lambda name: "loss" not in name)
    lines = {name: [entry.metrics.get(name) for entry in entries] for name in metrics}
    weights = [entry.weights for entry in entries]
    own = {"norm": [w and w.norm for w in weights], "drift": [w and w.drift for w in weights]}
    own = {name: series for name, series in own.items() if set(series) != {None}}
    lines.pop("epoch", None)  # It only counts.
    sparked = [*itertools.islice(lines.items(), _MOST_METRICS), *own.items()]
    layers = _layers(entries)
    if entries:
        _print_steps(log, metrics, below=len(sparked) + len(layers) + 10)
    if len(entries) > 1:
        _print_charts(entries, sparked, layers)
    if closing := [*_closing(log)]:
        click.echo()
        for line in closing:
            click.echo(terminal.wrapped(terminal.printable(line), 0, sys.stdout))


def _print_steps(log: Log, metrics: Sequence[str], below: int) -> None:
    """`below` lines follow the table, and should fit the screen with it."""
    entries, first = log.entries, log.first_non_finite
    chosen = list(range(len(entries)))
    if terminal.terminal_width(sys.stdout):
        room = max(shutil.get_terminal_size().lines - below, _FEWEST_ROWS)
        spread = {round(n * (len(entries) - 1) / (room - 1)) for n in range(room)}
        chosen = sorted(spread | _marked(entries))
    titles = ["step", "size", *metrics, "norm", "drift", "non-finite", ""]
    rows = [_row(entries[n], metrics, entries[n] is first) for n in chosen]
    titles = [title if any(row[n] for row in rows) else "" for n, title in enumerate(titles)]
    columns = [_FIGURE, _FIGURE, *[Column(right=True, optional=True)] * len(metrics)]
    print_columns([*columns, _FIGURE, _FIGURE, _FIGURE, _ALARM], [titles, *rows])
    if len(rows) < len(entries):
        words = f"{len(rows):,} of {len(entries):,} steps are shown; a pipe or --json gets all"
        click.echo(styled(words, dim=True))


def _marked(entries: Sequence[LoggedStep]) -> set[int]:
    """The damaged steps, and those on either side of where values stop being finite."""
    bad = [
        bool(e.non_finite) or len(finite([*e.metrics.values()])) < len(e.metrics) for e in entries
    ]
    onsets = [n for n, is_bad in enumerate(bad) if is_bad and not (n and bad[n - 1])]
    onsets += [n for n, entry in enumerate(entries) if entry.non_finite][:1]
    damaged = [n for n, entry in enumerate(entries) if entry.damage]
    return {*damaged, *onsets, *[n - 1 for n in onsets if n]}


def _row(entry: LoggedStep, metrics: Sequence[str], is_first: bool) -> list[str]:
    weights, count = entry.weights, entry.non_finite
    figures = [(entry.metrics.get(name), 4) for name in metrics]
    figures += [(weights and weights.norm, 5), (weights and weights.drift, 3)]
    return [
        str(entry.step),
        format_size(entry.bytes),
        *["" if value is None else figure(value, digits) for value, digits in figures],
        "" if count is None else format_count(count),
        "damaged" if entry.damage else "← first" if is_first else "",
    ]


def _layers(entries: Sequence[LoggedStep]) -> dict[str, Series]:
    """The drifts of each layer. Where there are many, neighbours share a row with the largest."""
    drifts = [entry.weights.layers if entry.weights else {} for entry in entries]
    paths = sorted({path for each in drifts for path in each}, key=natural_key)
    families = [each.members for each in fold((path, None, path) for path in paths)]
    spare = max(_MOST_LAYERS - sum(len(family) == 1 for family in families), _MOST_LAYERS // 2)
    width = math.ceil(sum(len(family) for family in families if len(family) > 1) / spare) or 1
    groups = [each[at : at + width] for each in families for at in range(0, len(each), width)]
    together = math.ceil(len(groups) / (2 * _MOST_LAYERS)) or 1
    groups = [
        [*itertools.chain(*groups[at : at + together])] for at in range(0, len(groups), together)
    ]
    return {
        _label(group): [charts.largest([each.get(path) for path in group]) for each in drifts]
        for group in groups
    }


def _label(paths: Sequence[Path]) -> str:
    first, *others = fold((path, None, path) for path in paths)
    return f"{first.label} …" if others else first.label


def _print_charts(
    entries: Sequence[LoggedStep], lines: Sequence[tuple[str, Series]], layers: Mapping[str, Series]
) -> None:
    """In one table, so that a step lies in the same column in all of them."""
    width = terminal.terminal_width(sys.stdout) or _PIPE_WIDTH
    label = min(
        max(map(len, [*dict(lines), *layers, *[_HEAT] * bool(layers)]), default=4),
        max(_WIDEST_LABEL, width // 3),
    )
    room = max(width - label - _RANGE_WIDTH - 4, 8)
    cell = max(min(room // len(entries), _WIDEST_CELL), 1)

    def stretched(glyphs: str) -> str:
        return "".join(glyph * cell for glyph in glyphs)

    rows = []
    for name, series in lines:
        ends = [figure(value, 4) for value in series if value is not None]
        drawn = stretched(charts.sparkline(charts.thinned(series, room)))
        rows.append([name, drawn, f"{ends[0]} → {ends[-1]}"])
    if layers:
        moving = [value for series in layers.values() for value in finite(series) if value]
        high = max(moving, default=1.0)
        low = max(min(moving, default=high), high / _SHADED_RANGE)
        legend = [f"{charts.SHADES[0]} {figure(low, 2)}"] if moving else []
        legend += [f"{charts.SHADES[-1]} {figure(high, 2)}"] if low < high else []
        if not moving and any(0 in series for series in layers.values()):
            legend = [f"{charts.STILL} did not move"]
        rows += [["", "", ""], [_HEAT, "", "  ".join(legend)]]
        for name, series in layers.items():
            rows.append(
                [name, stretched(charts.shades(charts.thinned(series, room), low, high)), ""]
            )
    if rows:
        first, last = str(entries[0].step), str(entries[-1].step)
        axis = f"{first} {last:>{max(min(len(entries), room) * cell - len(first) - 1, 0)}}"
        click.echo()
        columns = [Column(), Column({"fg": "blue"}), Column({"dim": True})]
        rows = [[clipped(name, label).ljust(label), *rest] for name, *rest in rows]
        print_columns(columns, [*rows, ["step", axis, ""]])


def _closing(log: Log) -> Iterator[str]:
    if log.passed_over:
        yield f"passed over, as unfinished or without a number: {some(log.passed_over)}"
    if log.set_aside:
        yield f"set aside by going back: {some(log.set_aside)}"
    if log.unread:
        yield f"in no figure, since ptree cannot read them: {some(map(str, log.unread))}"
    damaged = [entry for entry in log.entries if entry.damage]
    for entry in damaged[:_MOST_REASONS]:
        yield f"step {entry.step} is damaged: {entry.damage}"
    if len(damaged) > _MOST_REASONS:
        yield f"and {plural(len(damaged) - _MOST_REASONS, 'more step')}, which --json explains"
    if (first := log.first_non_finite) and first.weights:
        labels = [each.label for each in fold((p, None, p) for p in first.weights.non_finite)]
        yield f"first non-finite step: {first.step}, in {some(labels)}"
    elif read := sum(entry.weights is not None for entry in log.entries):
        yield f"no NaN or infinity in the {plural(read, 'step')} read"
