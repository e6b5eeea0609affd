"""`ptree inspect`."""

from __future__ import annotations

from typing import Any

import click

from ptreecli.cli import terminal
from ptreecli.cli.options import output_options
from ptreecli.cli.reading import LOCATION, reading_options, selection_of
from ptreecli.cli.running import executor_of, running_options


@click.command()
@click.argument("source", metavar="CKPT", type=LOCATION)
@click.option("--depth", type=click.IntRange(1), metavar="N", help="Show only so many levels.")
@click.option("--flat", is_flag=True, help="List every leaf with its full path.")
@click.option("--walk", is_flag=True, help="List the visits: roles, cases, lengths and presence.")
@click.option("--digest", is_flag=True, help="Read each array, and give its SHA-256.")
@reading_options
@running_options
@output_options
def inspect(source: str, **options: Any) -> None:
    """Show what a checkpoint holds, from its metadata alone.

    \b
    Examples:
      ptree inspect model.safetensors
      ptree inspect run/ --step 2000 --subtree params --depth 2
      ptree inspect ckpt/ --json --digest > ckpt.lock.json
    """
    from ptreecli.cli import tree_view
    from ptreecli.ops.reading import open_all

    (checkpoint,) = open_all([source], selection_of(options))
    found = {}
    if options["digest"]:
        from ptreecli.ops.digest import digests

        found = digests(checkpoint.tree, executor_of(options, [source]))
    if options["as_json"]:
        from ptreecli.ops.listing import listing

        more = {path: {"sha256": digest} for path, digest in found.items()}
        terminal.print_json(listing(checkpoint, more))
    elif options["walk"]:
        tree_view.print_walk(checkpoint.tree)
    elif options["flat"] or options["digest"]:
        tree_view.print_flat(checkpoint, found)
    else:
        tree_view.print_heading(checkpoint)
        tree_view.print_tree(checkpoint.tree, options["depth"])
