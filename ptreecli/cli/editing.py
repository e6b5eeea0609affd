"""The options that edit a tree on its way, and the report of what they did."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ptreecli.cli import terminal
from ptreecli.cli.options import bundle
from ptreecli.units import plural

if TYPE_CHECKING:
    from ptreecli.ops.editing import Edited, Edits

editing_options = bundle(
    click.option(
        "--cast",
        metavar="[PATTERN=]DTYPE",
        multiple=True,
        help="Cast the weights or, with a pattern, all that matches. Later rules win.",
    ),
)


def edits_of(options: dict[str, Any]) -> Edits:
    from ptreecli.ops.editing import Edits

    return Edits(*[options[name] for name in Edits._fields])


def report_edits(edited: Edited, *, dry_run: bool) -> None:
    from ptreecli.tree.paths import listing

    if edited.spared:
        count = plural(len(edited.spared), "fixed array")
        terminal.note(f"--cast spared {count}: {listing(edited.spared)}")
