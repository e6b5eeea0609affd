"""`ptree inspect`."""

from __future__ import annotations

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION, output_options
from ptreecli.cli.options.reading import reading_options
from ptreecli.cli.options.running import running_options
from ptreecli.cli.render import tree as tree_view
from ptreecli.cli.render.stats import print_statistics
from ptreecli.cli.report import report_option, reporter
from ptreecli.ops.inspect import inspect as operation
from ptreecli.ops.open import Selection
from ptreecli.ops.resources import Resources
from ptreecli.tree.stored import map_leaves


@click.command(cls=Command)
@click.argument("source", metavar="CKPT", type=LOCATION)
@click.option("--depth", type=click.IntRange(1), metavar="N", help="Show only so many levels.")
@click.option("--flat", is_flag=True, help="List every leaf with its full path.")
@click.option("--walk", is_flag=True, help="List the visits: roles, cases, lengths and presence.")
@click.option("--stats", is_flag=True, help="Read each array, and give statistics of its values.")
@click.option("--digest", is_flag=True, help="Read each array, and give its SHA-256.")
@report_option
@reading_options
@running_options
@output_options
def inspect(
    source: str,
    depth: int | None,
    flat: bool,
    walk: bool,
    stats: bool,
    digest: bool,
    report: str | None,
    selection: Selection,
    resources: Resources,
    as_json: bool,
) -> None:
    """Show what a checkpoint holds, from its metadata alone.

    Only --stats and --digest read the arrays. Statistics are those of the finite values; NaNs and
    infinities are counted. The histograms of large arrays of 32 or 64 bits come from a sample.

    \b
    Examples:
      ptree inspect model.safetensors
      ptree inspect run/ --step 2000 --subtree params --depth 2
      ptree inspect run/ --stats --select params
      ptree inspect ckpt/ --json --digest > ckpt.lock.json
    """

    show = reporter(report, as_json)
    if stats and (walk or depth) and not show:
        raise click.UsageError("--stats lists every array, so --walk and --depth do not apply.")
    inspection = operation.inspect(source, selection, resources, digest=digest, stats=stats)
    checkpoint = inspection.checkpoint
    if (noted := inspection.encodings) and not show:
        checkpoint.tree = map_leaves(
            checkpoint.tree, lambda at, x: x.annotated(encoding=noted[at]) if at in noted else x
        )
    if show:
        show(source, inspection.to_json())
    elif stats:
        tree_view.print_heading(checkpoint)
        print_statistics(checkpoint, inspection.summaries, flat=flat)
        if digest:
            tree_view.print_flat(checkpoint, inspection.digests)
    elif walk:
        tree_view.print_walk(checkpoint.tree)
    elif flat or digest:
        tree_view.print_flat(checkpoint, inspection.digests)
    else:
        tree_view.print_heading(checkpoint)
        tree_view.print_tree(checkpoint.tree, depth)
