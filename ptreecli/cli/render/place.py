"""Draws a placement for `ptree place`: the mesh, the arrays, and the totals."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence

import click

from ptreecli.arrays.windows import Shape, Window
from ptreecli.cli.render import terminal
from ptreecli.cli.render.columns import Column, print_columns
from ptreecli.ops.place.place import PlacedArray, PlacedTree, ratio
from ptreecli.tree.layers import fold, number_ranges
from ptreecli.tree.paths import listing, natural_key
from ptreecli.units import format_size, plural

_MOST_ROWS = 8  # Of the mesh.
_MOST_WINDOWS = 8  # Of one array.
_WASTEFUL = 1.5
_COLUMNS = {
    "": Column(),
    "type": Column({"fg": "cyan"}),
    "rule": Column(optional=True),
    "devices": Column(right=True, wraps=True),
    "window": Column(),
    "each": Column(right=True),
    "reads": Column(right=True),
}


def print_placed(placed: PlacedTree) -> None:
    click.echo(f"\nmesh {placed.mesh}: {plural(len(placed.held), 'device')}")
    click.echo("\n".join(_mesh_lines(placed)) + "\n")
    arrays = sorted(placed.arrays, key=lambda array: natural_key(array.path))
    folds = fold((array.path, (array.leaf.signature, array.rule), array) for array in arrays)
    rows = [row for each in folds for row in _rows(each.label, each.members)]
    print_columns(list(_COLUMNS.values()), [list(_COLUMNS), *rows] if rows else [])
    held, read = sum(placed.held), sum(placed.read)
    totals = [
        ["imbalance", _times(placed.imbalance), "the fullest device against the mean"],
        [
            "reads",
            _times(ratio(read, held)),
            "stored bytes per byte needed, each device on its own",
        ],
        ["", format_size(placed.read_together), "when one process loads for all of them"],
    ]
    click.echo()
    print_columns([Column(), Column({"bold": True}, right=True), Column({"dim": True})], totals)
    if uneven := [array.path for array in placed.arrays if not array.is_even]:
        terminal.note(f"JAX refuses uneven splits, such as those of {listing(uneven, 3)}")
    if read > _WASTEFUL * held:
        terminal.note("`ptree convert` with this --mesh and --shard writes chunks that fit")


def _mesh_lines(placed: PlacedTree) -> Iterator[str]:
    """The last mesh axis runs across, and the others down."""
    *down, across = placed.mesh.axes
    extent = placed.mesh.axes[across]
    starts = range(0, len(placed.held), extent)
    labels = [
        " ".join(f"{name}={placed.mesh.coordinates(start)[name]}" for name in down)
        for start in starts[:_MOST_ROWS]
    ]
    margin = max(map(len, labels)) + bool(down)
    width = max(len(f"{across}={extent - 1}"), *[len(format_size(n)) for n in placed.held], 6) + 2
    shown = min(extent, max((shutil.get_terminal_size().columns - margin - 1) // (width + 1), 1))

    def line(label: str, cells: Sequence[str], joints: str = "│││") -> str:
        inner = joints[1].join(cell.center(width) for cell in cells)
        return f"{label:<{margin}}{joints[0]}{inner}{joints[2]}".rstrip()

    border = ["─" * width] * shown
    yield line("", [f"{across}={n}" for n in range(shown)], "   ")
    for label, start in zip(labels, starts, strict=False):
        devices = range(start, start + shown)
        yield line("", border, "├┼┤" if start else "┌┬┐")
        yield line(label, [f"#{n}" for n in devices])
        yield line("", [format_size(placed.held[n]) for n in devices])
        yield line("", [_times(ratio(placed.read[n], placed.held[n])) for n in devices])
    yield line("", border, "└┴┘")
    if hidden := len(placed.held) - shown * len(labels):
        yield f"and {plural(hidden, 'more device')}, which --json lists"


def _rows(name: str, family: Sequence[PlacedArray]) -> Iterator[list[str]]:
    first = family[0]
    holders: dict[Window, list[int]] = {}
    for device, window in enumerate(first.windows):
        holders.setdefault(window, []).append(device)
    lead = [name, first.leaf.signature, first.rule if first.placement.cuts else ""]
    for window, devices in list(holders.items())[:_MOST_WINDOWS]:
        held, read = first.held[devices[0]], sum(array.read[devices[0]] for array in family)
        who = "all" if len(holders) == 1 else _devices(devices)
        cost = _times(ratio(read, held * len(family)))
        yield [*lead, who, _index(window, first.leaf.shape), format_size(held), cost]
        lead = ["", "", ""]
    if len(holders) > _MOST_WINDOWS:
        yield [*lead, "", f"and {len(holders) - _MOST_WINDOWS:,} more", "", ""]


def _devices(devices: Sequence[int]) -> str:
    ranges = number_ranges(devices, "-").split(",")
    return ",".join(ranges if len(ranges) <= 4 else [*ranges[:2], "…", ranges[-1]])


def _index(window: Window, shape: Shape) -> str:
    """As `get --slice` takes it."""
    spans = zip(window, shape, strict=True)
    return ",".join(":" if b - a == extent else f"{a}:{b}" for (a, b), extent in spans)


def _times(factor: float | None) -> str:
    return "-" if factor is None else f"{factor:.{2 if factor < 10 else 0}f}×"
