"""`ptree prune`."""

from __future__ import annotations

import sys
from collections.abc import Sized

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION, allow_option, gathered, output_options
from ptreecli.cli.options.running import running_options
from ptreecli.cli.render import terminal
from ptreecli.cli.render.columns import Column, print_columns
from ptreecli.errors import UsageError
from ptreecli.ops.prune.prune import Pruned, Pruner, Pruning
from ptreecli.ops.resources import Resources
from ptreecli.units import format_size, plural, some

_MOST_LISTED = 6


@click.command(cls=Command)
@click.argument("run", type=LOCATION)
@click.option("--keep-last", type=int, metavar="N", help="Keep the last N steps.")
@click.option("--keep-every", type=int, metavar="N", help="Keep the steps that are multiples of N.")
@click.option(
    "--keep-best", type=int, metavar="N", help="Keep the best N steps, as --by ranks them."
)
@click.option("--by", metavar="min:METRIC|max:METRIC", help="What makes a step the best.")
@click.option(
    "--slim",
    metavar="PATTERN",
    multiple=True,
    help="Take these leaves or files out of all kept steps but the newest.",
)
@click.option("--remove-set-aside", is_flag=True, help="Remove the steps that a rewind set aside.")
@gathered("request", Pruning)
@allow_option
@click.option("--dry-run", "-n", is_flag=True, help="Show the plan, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@running_options
@output_options
def prune(
    run: str, request: Pruning, dry_run: bool, yes: bool, resources: Resources, as_json: bool
) -> None:
    """Remove the steps of a run that no rule keeps.

    A step goes only if a later one stays that is complete, sound and no worse for NaNs. Saves in
    progress, files that ptree does not recognise and whatever a link points to are never touched.

    \b
    Examples:
      ptree prune run/ --keep-last 3 --keep-every 1000
      ptree prune run/ --keep-best 2 --by min:eval_loss --slim optimizer.pt --yes
    """
    can_ask = not as_json and sys.stdin.isatty() and sys.stdout.isatty()
    pruner = Pruner(run, request, resources)
    planned = pruner.plan(dry_run=dry_run or not (yes or can_ask))
    if not as_json and not (yes and terminal.is_quiet()):
        _print_plan(planned)
    if not dry_run and (planned.removed or planned.slimmed or planned.set_aside):
        if not (yes or can_ask):
            raise UsageError("there is no terminal to ask at", hint="Add `yes` to go ahead.")
        if not yes:
            click.confirm("This cannot be undone. Go ahead?", abort=True)
        planned = pruner.carry_out(planned)
        if not as_json and not terminal.is_quiet():
            click.echo(_outcome(planned, "removed", "slimmed", "freed"))
    if as_json:
        terminal.print_json(planned.to_json(dry_run=dry_run))


def _print_plan(planned: Pruned) -> None:
    """Steps with one fate share a row."""
    fates: dict[tuple[str, str], list[int]] = {}
    for step, reasons in planned.kept.items():
        action = "slim" if step in planned.slimmed else "keep"
        fates.setdefault((action, ", ".join(reasons)), []).append(step)
    for step, reason in planned.spared.items():
        fates.setdefault(("leave", reason), []).append(step)
    rows = [("remove", _listed([*planned.removed]), "")] if planned.removed else []
    rows += [("remove", some(planned.set_aside), "set aside")] if planned.set_aside else []
    rows += [(action, _listed(steps), why) for (action, why), steps in fates.items()]
    print_columns([Column({"fg": "yellow"}), Column(), Column({"dim": True}, wraps=True)], rows)
    click.echo(_outcome(planned, "to remove:", "to slim:", "to free: about"))


def _listed(steps: list[int]) -> str:
    if len(steps) <= _MOST_LISTED:
        return ", ".join(map(str, steps))
    return f"{steps[0]}, {steps[1]}, … {steps[-1]} ({len(steps):,} steps)"


def _outcome(planned: Pruned, remove: str, slim: str, free: str) -> str:
    steps: dict[str, Sized] = {
        remove: [*planned.removed, *planned.set_aside],
        slim: planned.slimmed,
    }
    done = [f"{verb} {plural(len(each), 'step')}" for verb, each in steps.items() if each]
    return ", ".join([*done, f"{free} {format_size(planned.freed)}"]) if done else "nothing to do"
