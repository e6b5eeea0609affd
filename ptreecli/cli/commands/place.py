"""`ptree place`."""

from __future__ import annotations

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION, output_options
from ptreecli.cli.options.reading import reading_options
from ptreecli.cli.options.sharding import shard_option
from ptreecli.cli.render import place as place_view, terminal, tree as tree_view
from ptreecli.ops.open import Selection, open_all
from ptreecli.ops.place import place as placing
from ptreecli.ops.place.rules import parse_mesh


@click.command(cls=Command)
@click.argument("source", metavar="CKPT", type=LOCATION)
@click.option("--mesh", metavar="NAME=N,...", required=True, help="The axes of the device mesh.")
@shard_option
@reading_options
@output_options
def place(
    source: str, mesh: str, shard: tuple[str, ...], selection: Selection, as_json: bool
) -> None:
    """Show what each device of a mesh would hold and read.

    No array is read. One that no rule matches is replicated. Give the same --mesh and --shard to
    convert, and it cuts chunks that fit.

    \b
    Examples:
      ptree place ckpt/ --mesh data=2,model=4 --shard '**.kernel=-,model'
      ptree place run/ --select params --mesh x=2,y=4 --shard '**.embedding=x+y,-' --json
    """

    grid = parse_mesh(mesh)
    (checkpoint,) = open_all([source], selection)
    placed = placing.place(checkpoint.tree, grid, shard)
    if as_json:
        terminal.print_json(placed.to_json())
    else:
        tree_view.print_heading(checkpoint)
        place_view.print_placed(placed)
