"""Draws a checkpoint for `inspect`: as a folded tree, as a flat list, or as its walk."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from ptreecli.cli.render.columns import Column, print_columns, styled
from ptreecli.cli.render.outline import Outline, outline
from ptreecli.cli.render.terminal import printable
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.ops.inspect.inspect import model_of
from ptreecli.storage.mounted import outermost
from ptreecli.tree.nodes import Json, Opaque, Record, unnoted, variant_of
from ptreecli.tree.paths import ROOT_NAME, Path
from ptreecli.units import format_count, format_size, plural

_MOST_VALUES = 12  # A larger part without arrays takes one row, unless a depth is asked for.
_BAR_CELLS, _EIGHTHS = 10, " ▏▎▍▌▋▊▉"
_NAME, _TYPE = Column(elastic=True), Column({"fg": "cyan"}, elastic=True)
_SIZE, _BAR = Column(right=True), Column({"fg": "blue"}, optional=True)
_NOTES = Column({"dim": True}, elastic=True)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 40
_short.maxlist = _short.maxtuple = 4


def print_heading(checkpoint: Checkpoint) -> None:
    arrays = [leaf for _, leaf in arrays_of(checkpoint.tree)]
    size = format_size(sum(leaf.nbytes for leaf in arrays))
    stored = checkpoint.stored_bytes and format_size(checkpoint.stored_bytes)
    details = f" ({', '.join(checkpoint.details)})" if checkpoint.details else ""
    facts = [
        checkpoint.format + details,
        plural(len(arrays), "array"),
        f"{format_count(sum(leaf.size for leaf in arrays))} elements",
        f"{size} ({stored} stored)" if stored and stored != size else size,
    ]
    click.echo(f"{styled(printable(checkpoint.location), bold=True)}  {'  '.join(facts)}")
    steps = checkpoint.steps
    listed = ", ".join(map(str, steps if len(steps) <= 8 else [*steps[:2], "…", *steps[-3:]]))
    asides = {
        "model:": model_of(checkpoint),
        "beside steps" if checkpoint.step is None else f"step {checkpoint.step} of": listed,
        "attachments:": ", ".join(checkpoint.attachments),
        "other parts:": ", ".join(checkpoint.other_items),
        "metadata:": ", ".join(f"{k}={_short.repr(v)}" for k, v in checkpoint.metadata.items()),
    }
    print_columns([_NOTES], [[f"{name} {text}"] for name, text in asides.items() if text])


def print_tree(tree: Any, depth: int | None) -> None:
    root = outline(tree)
    shown = root.children or [root._replace(label=ROOT_NAME)]
    rows = list(_rows(shown, "", depth, 1, max(root.nbytes, 1)))
    print_columns([_NAME, _TYPE, _SIZE, _BAR, _NOTES], rows)


def _rows(
    siblings: Sequence[Outline], indent: str, depth: int | None, copies: int, total: int
) -> Iterator[list[str]]:
    """A size is that of what the row shows; a bar counts the copies of folded layers too."""
    for node in siblings:
        last, label, repeats = node is siblings[-1], node.label, node.copies
        levels = None if depth is None else depth - 1
        while len(node.children) == 1 and levels != 0 and not variant_of(node.node):
            (node,) = node.children
            label, repeats = f"{label}.{node.label}", repeats * node.copies
            levels = None if levels is None else levels - 1
        is_list = isinstance(node.node, list | tuple) and node.values == len(node.node)
        is_long = node.values > _MOST_VALUES and depth is None and total > 1
        if node.children and (is_list or is_long):
            what, levels = _short.repr(node.node) if is_list else "…", 0
            notes = plural(node.values, "value") if node.values > _short.maxlist else ""
        elif node.children:
            what, notes = plural(node.arrays, "array") if levels == 0 else "", ""
        else:
            what, notes = leaf_text(unnoted(node.node)), _notes(unnoted(node.node))
        yield [
            f"{indent}{'└── ' if last else '├── '}{label}",
            f"{what} × {repeats}".lstrip() if repeats > 1 else what,
            format_size(node.nbytes * repeats) if node.arrays else "",
            _bar(node.nbytes * repeats * copies / total),
            " ".join(filter(None, [*map(repr, variant_of(node.node)), notes])),
        ]
        if levels != 0:
            below = indent + ("    " if last else "│   ")
            yield from _rows(node.children, below, levels, copies * repeats, total)


def _bar(share: float) -> str:
    cells, eighths = divmod(round(share * _BAR_CELLS * 8), 8)
    return ("█" * cells + _EIGHTHS[eighths]).rstrip()


def print_flat(checkpoint: Checkpoint, digests: Mapping[Path, str]) -> None:
    rows = [
        [
            path.quoted(),
            leaf_text(leaf),
            format_size(leaf.nbytes) if isinstance(leaf, ArrayLeaf) else "",
            digests.get(path, ""),
            _notes(leaf),
        ]
        for path, leaf in checkpoint.leaves()
    ]
    # Paths and digests are there to be copied, so nothing is cut.
    print_columns([Column(), Column(_TYPE.style), _SIZE, Column(), Column(_NOTES.style)], rows)


def print_walk(tree: Any) -> None:
    from ptreecli.tree.auto import auto
    from ptreecli.tree.cursor import Report
    from ptreecli.tree.stored import leaves
    from ptreecli.walks.operations import visits

    found, rows = dict(leaves(tree)), []
    for visit in visits(auto, tree):
        if isinstance(visit, Report):
            rows.append([visit.path.quoted(), repr(visit.fact), ""])
        else:
            leaf = found[visit.path]
            role = "position" if isinstance(leaf, ArrayLeaf) and not leaf.fixed else "fixed"
            rows.append([visit.path.quoted(), role, leaf_text(leaf)])
    print_columns([Column(), Column(), Column(_TYPE.style)], rows)


def leaf_text(leaf: Any) -> str:
    """`f32[4, 8]`, `42:i32`, or the value."""
    if isinstance(leaf, ArrayLeaf):
        return _constant(leaf) or leaf.signature
    if isinstance(leaf, Opaque):
        return f"unread: {leaf.description}"
    if isinstance(leaf, dict):
        return "()" if isinstance(leaf, Record) else "{}"
    return _short.repr(leaf.value if isinstance(leaf, Json) else leaf)


def _constant(leaf: ArrayLeaf) -> str | None:
    if leaf.shape or (leaf.origin and outermost(leaf.origin).store.remote):
        return None
    from ptreecli.arrays.const import Const

    constant = Const.from_bytes(leaf.element, leaf.scalar_bytes())
    return None if constant is None else str(constant)


def _notes(leaf: Any) -> str:
    if not isinstance(leaf, ArrayLeaf):
        return ""
    words = {"prng_impl": "key {}", "tie": "tied to {}"}
    notes = [words.get(name, "{}").format(note) for name, note in leaf.facts.notes.items()]
    return ", ".join(["fixed"] * (leaf.fixed and leaf.element.is_weight) + notes)
