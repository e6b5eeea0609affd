"""Draws the table of `inspect --stats`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ptreecli.arrays.summary import Summary
from ptreecli.cli.render.charts import LEVELS, figure
from ptreecli.cli.render.columns import Column, print_columns
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.tree.paths import Key, Path, natural_key, quote
from ptreecli.units import format_count

_SPARKLINE_CELLS = 8
_NUMBER, _ALARM = Column(right=True), Column({"fg": "red", "bold": True}, right=True)
_COLUMNS = {
    "": Column(elastic=True),
    "type": Column({"fg": "cyan"}, optional=True),
    "min": _NUMBER,
    "max": _NUMBER,
    "mean": _NUMBER,
    "std": _NUMBER,
    "zeros": _NUMBER,
    "nan": _ALARM,
    "inf": _ALARM,
    "values": Column({"fg": "blue"}),
}


def print_statistics(checkpoint: Checkpoint, found: Mapping[Path, Summary], *, flat: bool) -> None:
    """A row for each array, below its parent's path unless `flat` or it is the only one there.
    Blank columns are left out."""
    rows: list[list[str]] = []
    heading: tuple[Key, ...] = ()
    arrays = sorted(arrays_of(checkpoint.tree), key=lambda array: natural_key(array[0]))
    siblings = Counter(path.keys[:-1] for path, _ in arrays)
    for path, leaf in arrays:
        parent = () if flat or siblings[path.keys[:-1]] == 1 else path.keys[:-1]
        if parent != heading and (heading := parent):
            rows.append([path.parent.quoted(), *[""] * (len(_COLUMNS) - 1)])
        name = f"  {quote(path.keys[-1])}" if heading else path.quoted()
        rows.append([name, *_cells(leaf, found[path])])
    titles = [name if any(row[n] for row in rows) else "" for n, name in enumerate(_COLUMNS)]
    print_columns(list(_COLUMNS.values()), [titles, *rows] if rows else [])


def _cells(leaf: ArrayLeaf, summary: Summary) -> list[str]:
    figures = summary.figures
    return [
        leaf.signature,
        *(map(_figure, figures) if figures else "----"),
        _share(summary.zeros, leaf.size),
        *[format_count(count) if count else "" for count in (summary.nans, summary.infinities)],
        _sparkline(summary.histogram.counts),
    ]


def _figure(value: float) -> str:
    if isinstance(value, int) and abs(value) < 10**7:
        return str(value)
    return figure(value)


def _share(count: int, size: int) -> str:
    if count in (0, size):
        return "100%" if count else ""
    percent = round(100 * count / size)
    return {0: "<1%", 100: ">99%"}.get(percent, f"{percent}%")


def _sparkline(counts: Sequence[int]) -> str:
    """A bin that holds anything shows, however little: outliers are what one looks for."""
    step = -(-len(counts) // _SPARKLINE_CELLS) or 1
    cells = [sum(counts[at : at + step]) for at in range(0, len(counts), step)]
    top, most = len(LEVELS) - 1, max(cells, default=1)
    return "".join([LEVELS[-(-cell * top // most)] for cell in cells])
