"""`ptree get`."""

from __future__ import annotations

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION, force_option, output_options
from ptreecli.cli.options.reading import reading_options
from ptreecli.cli.options.running import running_options
from ptreecli.cli.render import terminal
from ptreecli.cli.render.written import note_steps
from ptreecli.engine.sources import warn_of
from ptreecli.errors import blaming
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.ops import get as getting
from ptreecli.ops.inspect.listing import leaf_fields
from ptreecli.ops.open import Selection, open_all
from ptreecli.ops.resources import Resources
from ptreecli.tree.paths import Path


@click.command(cls=Command)
@click.argument("source", metavar="CKPT", type=LOCATION)
@click.argument("leaf_path", metavar="PATH")
@click.option("--slice", "slices", metavar="SLICE", help="Part of an array, such as 0:4,:")
@click.option("--output", "-o", metavar="FILE.npy", type=LOCATION, help="Save it, for numpy.")
@force_option
@reading_options
@running_options
@output_options
def get(
    source: str,
    leaf_path: str,
    slices: str | None,
    output: str | None,
    force: bool,
    selection: Selection,
    resources: Resources,
    as_json: bool,
) -> None:
    """Print one leaf, or save it. Only the chunks that hold it are read.

    \b
    Examples:
      ptree get run/ step
      ptree get ckpt/ params.embed --slice 0:4,:8
      ptree get ckpt/ params.embed -o embed.npy
    """

    (checkpoint,), path = open_all([source], selection, needs_all=False), Path.parse(leaf_path)
    note_steps([checkpoint], selection.step)
    leaf = getting.get_leaf(checkpoint, path, slices)
    fields = {"path": list(path.keys), **leaf_fields(leaf)}
    with blaming(path):
        if output is not None:
            executor = resources.executor([source, output])
            getting.save_npy(checkpoint, leaf, output, executor, force=force)
            terminal.note(f"wrote {output}")
        elif isinstance(leaf, ArrayLeaf):
            warn_of(found for found in leaf.faults(thorough=False) if found.severity == "warning")
            if as_json:
                fields["value"] = getting.values(leaf, resources.max_memory)
            else:
                click.echo(getting.preview(leaf))
        elif not as_json:
            click.echo(terminal.printable(leaf if fields["value"] is None else fields["value"]))
    if as_json:
        terminal.print_json(fields)
