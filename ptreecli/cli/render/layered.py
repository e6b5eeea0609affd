"""Shows the values that each layer of a merge gets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ptreecli.cli.render import terminal

if TYPE_CHECKING:
    from ptreecli.ops.merge.mergekit.run import Layered


def print_layers(layered: Layered) -> None:
    heading = ""
    for part in layered.parts:
        models = ", ".join(str(each.model) for each in part.slice.sources)
        if models != heading:
            click.echo(terminal.printable(f"{layered.method} of {(heading := models)}"))
        groups: dict[str, list[str]] = {}
        for name, values in part.values.items():
            text = " ".join(f"{key}={_shown(value)}" for key, value in values.items())
            groups.setdefault(text, []).append(name)
        numbers = ", ".join(prefix.split(".")[-2] for prefix in part.prefixes if prefix)
        is_moved = {*part.prefixes} != {part.prefix}
        click.echo(terminal.printable(f"  {part.name}" + f", from {numbers}" * is_moved))
        for text, names in groups.items():
            which = f"  {_common(names, [*part.values])}" if len(groups) > 1 else ""
            click.echo(terminal.printable(f"    {text}{which}"))


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_shown, value))
    return str(value).lower() if isinstance(value, bool) else f"{value:.3g}"


def _common(names: list[str], every: list[str]) -> str:
    """`mlp.*`, if that says just these."""
    start = names[0]
    while names[1:] and (start := start.rpartition(".")[0]):
        if names == [name for name in every if name.startswith(f"{start}.")]:
            return f"{start}.*"
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)
