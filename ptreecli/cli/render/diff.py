"""Says how two checkpoints differ."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

import click

from ptreecli.cli.render import terminal
from ptreecli.cli.render.charts import figure, sparkline, thinned
from ptreecli.cli.render.columns import Column, print_columns, styled
from ptreecli.ops.diff.changes import Change, describe, fold_changes
from ptreecli.ops.diff.companions import FileChange
from ptreecli.ops.diff.diff import Comparing, Comparison, movements
from ptreecli.ops.diff.distance import Distance
from ptreecli.ops.diff.report import not_compared, size_of
from ptreecli.tree.layers import Fold, fold
from ptreecli.tree.values import shape_of
from ptreecli.units import plural, some

_MOST_MOVED, _MOST_OF_A_FILE = 5, 20
_SUMMARY_ROWS = 4, 10  # Of other changes, and of changed arrays.
_SPARKLINE_CELLS = 16
_KIND, _FIGURE = Column({"fg": "yellow"}), Column(right=True)


def print_comparison(comparison: Comparison, checks: Comparing, *, summary: bool) -> None:
    if names := not_compared(comparison):
        terminal.note(f"not compared: {some(names)}", as_it_is=True)
    _print_files(comparison.files, _SUMMARY_ROWS[0] if summary else _MOST_OF_A_FILE)
    if comparison.changes:
        _print_changes(comparison, summary)
    elif comparison.files:
        click.echo(f"{plural(len(comparison.files), 'change')}; the leaves are equal")
    elif not terminal.is_quiet():
        how = "within the tolerance" if checks.tolerance else "bit for bit"
        leaves = plural(comparison.compared - len(comparison.unreadable), "leaf", "leaves")
        click.echo(f"equal {'in structure' if checks.structure else how}: {leaves}")


def _print_files(changes: Sequence[FileChange], most: int) -> None:
    for file, group in itertools.groupby(changes, lambda each: each.file):
        rows = [
            (f"  {kind}", name, " -> ".join("(none)" if x is None else x[:200] for x in sides))
            for _, kind, name, *sides in group
        ]
        click.echo(styled(terminal.printable(file), bold=True))
        print_columns([_KIND, Column(), Column(wraps=True)], rows[:most])
        _print_rest(rows, most)
    click.echo(nl=bool(changes))


def _print_changes(comparison: Comparison, summary: bool) -> None:
    changes, trees = comparison.changes, (comparison.first.tree, comparison.second.tree)
    values = [change for change in changes if change.kind == "values"]
    folds = fold_changes([change for change in changes if change.kind != "values"], *trees)
    rows = [(each.members[0].kind, each.label, _describe_fold(each)) for each in folds]
    scalars = fold((c.path, None, c) for c in values if not shape_of(c.first))
    rows += [("values", each.label, _describe_scalars(each.members)) for each in scalars]
    arrays = [c for c in changes if c.distance and c.distance.differing and shape_of(c.first)]
    if len(arrays) == 1 and (only := arrays.pop()).kind == "values":  # There is nothing to rank.
        rows.append(("values", only.path.quoted(), _describe_array(only)))
    most = _SUMMARY_ROWS if summary else (None, None)
    print_columns([_KIND, Column(elastic=summary), Column(wraps=True)], rows[: most[0]])
    _print_rest(rows, most[0])
    if arrays:
        click.echo(nl=bool(rows))
        _print_arrays(arrays, most[1])
    moved = sorted(movements(comparison), key=lambda each: _rank(each.distance))
    if len(moved) > 1:
        click.echo(styled("\nmoved most, by relative L2 of their changed arrays:", bold=True))
        print_columns(
            [Column(elastic=True), _FIGURE, Column({"dim": True}, optional=True)],
            [
                (
                    f"  {each.path.quoted()}",
                    figure(each.distance.sums.relative),
                    f"{100 * each.distance.differing / each.elements:.3g}% of its elements",
                )
                for each in moved[:_MOST_MOVED]
            ],
        )
    counts = Counter(change.kind for change in changes)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    same = comparison.compared - counts["shape"] - counts["dtype"] - counts["values"]
    same -= len(comparison.unreadable)
    click.echo(f"\n{plural(len(changes), 'change')} ({kinds}); {same:,} unchanged")


def _print_arrays(changes: Sequence[Change], most: int | None) -> None:
    """A row for each name that the layers share, the most changed first."""
    folds = fold((change.path, None, change) for change in changes)
    totals = [
        (each, Distance.total(c.distance for c in each.members if c.distance)) for each in folds
    ]
    rows = []
    for each, total in sorted(totals, key=lambda pair: _rank(pair[1])):
        members = each.members
        size, remarks = sum(map(size_of, members)), []
        if total.non_finite:
            remarks.append(f"{total.non_finite:,} NaN or infinite")
        if 2 * total.differing < size and not most:  # Damage or an edit, rather than training.
            remarks.append(f"{total.differing:,} of {size:,} differ")
            remarks += [f"first at {list(total.first_index)}"] * (len(members) == 1)
        drifts = [change.distance.sums.relative for change in members if change.distance]
        rows.append(
            (
                each.label,
                figure(total.sums.relative),
                _cosine(total),
                sparkline(thinned(drifts, _SPARKLINE_CELLS), 0) if len(members) > 1 else "",
                figure(total.largest_absolute),
                ", ".join(remarks),
            )
        )
    titles = ("values", "rel L2", "cosine", "by layer" if any(row[3] for row in rows) else "")
    columns = [Column(elastic=bool(most)), _FIGURE, _FIGURE, Column({"fg": "blue"})]
    columns += [Column({"dim": True}, right=True, optional=True), _KIND._replace(wraps=True)]
    print_columns(columns, [(*titles, "max abs", ""), *rows[:most]])
    _print_rest(rows, most)


def _cosine(distance: Distance) -> str:
    return "-" if distance.sums.cosine is None else f"{distance.sums.cosine:.6f}"


def _rank(distance: Distance) -> tuple[bool, float]:
    return not distance.non_finite, -distance.sums.relative


def _print_rest(rows: Sequence[object], most: int | None) -> None:
    if most and len(rows) > most:
        click.echo(styled(f"and {plural(len(rows) - most, 'more row')}", dim=True))


def _describe_fold(folded: Fold[Change]) -> str:
    change, count = folded.members[0], len(folded.members)
    first, second = change.sides
    if change.kind in ("added", "removed"):
        only = second if change.kind == "added" else first
        return only if count == 1 else plural(count, "leaf", "leaves")
    text = f"{first} -> {second}"
    if change.distance:
        total = Distance.total(each.distance for each in folded.members if each.distance)
        text += ", in the common part" * (change.kind == "shape")
        text += f", {_describe_distance(total, size_of(change) * count)}"
    return text


def _describe_array(change: Change) -> str:
    distance = change.distance or Distance()
    return f"{_describe_distance(distance, size_of(change))}, first at {list(distance.first_index)}"


def _describe_scalars(changes: Sequence[Change]) -> str:
    if len(changes) > 1:
        return plural(len(changes), "scalar")
    sides = (changes[0].first, changes[0].second)
    return " -> ".join(str(x.read()[()]) if hasattr(x, "read") else describe(x) for x in sides)


def _describe_distance(distance: Distance, elements: int) -> str:
    if not distance.differing:
        return "values agree"
    words = [f"{distance.differing:,} of {elements:,} differ"]
    if distance.non_finite:
        words.append(f"{distance.non_finite:,} by NaN or infinity")
    if distance.non_finite < distance.differing:
        words.append(f"rel L2 {figure(distance.sums.relative)}, cosine {_cosine(distance)}")
        words.append(f"max abs {figure(distance.largest_absolute)}")
    return ", ".join(words)
