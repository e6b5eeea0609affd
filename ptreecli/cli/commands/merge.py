"""`ptree merge`."""

from __future__ import annotations

import time
from collections.abc import Sequence

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION, gathered
from ptreecli.cli.options.writing import writing_options
from ptreecli.cli.render import terminal
from ptreecli.cli.render.layered import print_layers
from ptreecli.cli.render.written import note_remarks, note_steps, print_converted
from ptreecli.editing.arithmetic.methods import DEFAULT_DENSITY, METHODS, Combined
from ptreecli.errors import MergeError
from ptreecli.ops.convert.convert import Conversion
from ptreecli.ops.merge import merge as operation
from ptreecli.ops.merge.merge import Merging
from ptreecli.ops.merge.union import Union
from ptreecli.tree.nodes import describe
from ptreecli.tree.paths import Path, listing


@click.command(cls=Command)
@click.argument("sources", metavar="CKPT...", nargs=-1, type=LOCATION)
@click.option(
    "--output", "-o", "target", metavar="OUT", type=LOCATION, help="By default, `merged`."
)
@click.option("--overwrite", is_flag=True, help="Where inputs share a leaf, take the later one.")
@click.option("--average", is_flag=True, help="Take the mean of inputs that have the same tree.")
@click.option("--method", type=click.Choice(METHODS), help="Merge by arithmetic on the weights.")
@click.option(
    "--base", metavar="CKPT", type=LOCATION, help="The model that the inputs were tuned from."
)
@click.option("--weights", metavar="W,...", help="One for each input; equal by default.")
@click.option(
    "--density",
    metavar="D,...",
    help="The share of a change that ties and dare keep: one number, or one for each input; "
    f"{DEFAULT_DENSITY} by default.",
)
@click.option("--seed", type=int, metavar="N", help="For dare and dare-ties; 0 by default.")
@click.option(
    "--lora",
    metavar="ADAPTER[=SCALE]",
    type=LOCATION,
    multiple=True,
    help="Fold a PEFT adapter in.",
)
@click.option("--last", type=int, metavar="N", help="For --average: the last N steps of one run.")
@click.option(
    "--mergekit",
    metavar="FILE.yml",
    type=LOCATION,
    help="Take inputs, method and values from mergekit's file.",
)
@gathered("how", Merging)
@writing_options
def merge(
    sources: tuple[str, ...], target: str | None, how: Merging, request: Conversion, as_json: bool
) -> None:
    """Combine checkpoints, of any formats, into one.

    A leaf that two inputs share is a conflict, unless --overwrite is given. With --average or
    --method, floating weights are merged, and all other leaves come from --base, else from the last
    input. The format is --to, else the one that the suffix of OUT names, else the first input's.

    \b
    Examples:
      ptree merge encoder/ decoder/ -o model.zarr
      ptree merge base/ tuned-head.safetensors --overwrite
      ptree merge run/100 run/200 --average --weights 1,3 -o soup.zarr
      ptree merge run/ --average --last 5 -o soup.zarr
      ptree merge base/ --lora adapter/ -o tuned/
      ptree merge math/ code/ --method ties --base base/ --density 0.3 -o both/
      ptree merge --mergekit slerp.yml -o blend/
    """

    started = time.monotonic()
    try:
        merged = operation.merge(sources, target, how, request)
    except MergeError as error:
        if as_json:
            found = [{"path": list(c.path.keys), "reason": c.reason} for c in error.conflicts]
            terminal.print_json({"conflicts": found})
        raise
    note_steps(merged.converted.inputs, request.selection.step)
    if how.last is not None:
        terminal.note(f"reading {', '.join(str(x.location) for x in merged.converted.inputs)}")
    note_remarks(merged.converted.written)
    if target is None:
        terminal.note(f"no -o was given, so the output is {merged.converted.written.output}")
    if as_json:
        terminal.print_json(merged.to_json())
        return
    if request.output.dry_run and not isinstance(merged.combined, Union | Combined):
        print_layers(merged.combined)
    print_converted(merged.converted, time.monotonic() - started)
    if terminal.is_quiet():
        return
    if isinstance(merged.combined, Union):
        _print_changes(merged.combined)
    elif isinstance(merged.combined, Combined):
        _print_arithmetic(merged.combined)
    if merged.folded:
        _print_paths("folded into", merged.folded.folded)
        _print_paths("from adapters", merged.folded.replaced)


def _print_paths(what: str, paths: Sequence[Path]) -> None:
    if paths:
        click.echo(f"  {what} {len(paths):,}: {listing(paths, 3)}")


def _print_arithmetic(combined: Combined) -> None:
    method, count = combined.method, f"{len(combined.computed):,}"
    what = f"averaged {count}" if method.name == "average" else f"merged {count} by {method.name}"
    weights = ", ".join(f"{weight:.3g}" for weight in method.shares)
    density = f" and density {method.density}" if method.density else ""
    click.echo(f"  {what}, with weights {weights}{density}")
    _print_paths("from the base" if method.has_base else "from the last input", combined.copied)


def _print_changes(merged: Union) -> None:
    for kind in ("added", "replaced", "dropped"):
        _print_paths(kind, [change.path for change in merged.of_kind(kind)])
    for path, _, before, after in merged.retyped:
        change = f"  changed {path.quoted()}: {describe(before)} -> {describe(after)}"
        click.echo(terminal.printable(change))
