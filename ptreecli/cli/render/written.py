"""Says what `convert` and `merge` read, edited and wrote."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import click

from ptreecli.cli.render import terminal
from ptreecli.cli.render.moves import print_moves
from ptreecli.findings import left_out_lines
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.ops.convert.convert import Converted
from ptreecli.ops.convert.editing import Edited
from ptreecli.ops.write.write import Written
from ptreecli.quantization.cost import Cost
from ptreecli.tree.paths import listing
from ptreecli.units import format_size, plural


def note_steps(checkpoints: Iterable[Checkpoint], chosen: object) -> None:
    """Say which step was taken from each run, unless the user has `chosen` it by its number."""
    for checkpoint in checkpoints:
        if checkpoint.step is not None and isinstance(chosen, str):
            terminal.note(f"reading {checkpoint.location}, the best step by {chosen}")
        elif checkpoint.step is not None and chosen is None:
            terminal.note(f"reading {checkpoint.location}, the latest step")
        elif checkpoint.step is None and checkpoint.steps:
            terminal.note(f"reading {checkpoint.location}, the final model")


def note_remarks(written: Written) -> None:
    for line in left_out_lines(written.left_out, terminal.with_flags):
        terminal.note(line, as_it_is=True)
    for remark in written.remarks:
        terminal.note(remark)


def print_converted(converted: Converted, seconds: float) -> None:
    written = converted.written
    _print_edits(converted.edited, dry_run=written.dry_run)
    amount = f"{plural(written.arrays, 'array')}, {format_size(written.bytes)}"
    what = f"{written.output} ({written.format}): {amount}"
    if written.dry_run:
        _print_plan(what, written, converted.inputs)
    elif not terminal.is_quiet():
        click.echo(terminal.printable(f"wrote {what} in {seconds:.1f} s"))
    if written.cost and (written.dry_run or not terminal.is_quiet()):
        _print_cost(written.cost)


def _print_cost(cost: Cost) -> None:
    counts = ", ".join(
        f"{plural(count, 'weight')} in {name}" for name, count in cost.schemes.items()
    )
    counts += f", {cost.plain:,} left alone"
    click.echo(f"{counts}: {format_size(cost.bytes_before)} -> {format_size(cost.bytes_after)}")
    if cost.error is not None:
        click.echo(f"their relative error is {cost.error:.2%}, and at worst")
    for name, error in cost.worst[:3]:
        click.echo(terminal.printable(f"{error:8.2%}  {name}"))


def _print_edits(edited: Edited, *, dry_run: bool) -> None:
    if dry_run and edited.moves:
        print_moves(edited.moves)
    elif added := [result.path for sources, result in edited.moves if result and not sources]:
        terminal.note(f"added {listing(added)}")
    arrays = edited.contents.arrays if edited.spared else ()
    counters = {path for path, x in arrays if x.ndim < 2 and x.element.kind != "float"}
    if spared := [path for path in edited.spared if path not in counters]:
        terminal.note(f"--cast spared {plural(len(spared), 'fixed array')}: {listing(spared)}")
    for label, path in edited.one_way:
        terminal.note(f"{label}: --reverse would not bring back {path.quoted()} as it was")


def _print_plan(what: str, written: Written, inputs: Sequence[Checkpoint]) -> None:
    estimate = written.estimate
    rows = {
        "copied as stored": estimate.copied,
        "read and laid out anew": estimate.encoded,
        "hard-linked": estimate.linked,
    }
    rows = {name: amount for name, amount in rows.items() if amount}
    rows |= {"disk needed": estimate.disk, "memory needed, at most": estimate.memory}
    for checkpoint in inputs:
        click.echo(terminal.printable(f"would read  {checkpoint.location} ({checkpoint.format})"))
    click.echo(terminal.printable(f"would write {what}, in {plural(estimate.tasks, 'task')}"))
    for name, amount in rows.items():
        click.echo(f"  {name:<24}{format_size(amount):>10}")
