"""What every command adds to click's: help in sections, and checks for options that clash."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

import click

from ptreecli.cli.render import terminal

# A command has a section if it has the section's first flag.
_SECTIONS = {
    "How to write": (
        "--to --force --allow --dry-run --link --compress --chunk-size --max-shard-size"
    ),
    "What to read": "--select --drop --subtree --step --carry",
    "Edits, in this order": (
        "--dequantize --recipe --reverse --rename --cast --slice --pad --set --like "
        "--quantize --quantize-like"
    ),
    "A model's config": "--config --config-from",
    "Sharding": "--keep-sharding --mesh --shard",
    "Memory, threads and clusters": "--max-memory --jobs --scheduler --resume",
    "Reporting": "--json --report --quiet -h --help",
}
# These change how a job runs and not what it makes, so a shell alias may preset them.
_HARMLESS = ("jobs", "max_memory", "client")


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        terminal.learn_flags(self)
        if not ctx.resilient_parsing:
            _refuse_repeats(self, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.params.get("report") and ctx.params.get("as_json"):
            raise click.UsageError("--json and --report both write to stdout; choose one.", ctx)
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {each.opts[0]: each.get_help_record(ctx) for each in self.get_params(ctx)}
        rows = {flag: row for flag, row in records.items() if row and flag.startswith("-")}
        sections = {
            title: [rows.pop(flag) for flag in flags.split() if flag in rows]
            for title, flags in _SECTIONS.items()
            if flags.split()[0] in rows
        }
        for title, members in {"Options": list(rows.values()), **sections}.items():
            if members:
                with formatter.section(title):
                    formatter.write_dl(members)


def _refuse_repeats(command: click.Command, arguments: list[str]) -> None:
    """click keeps the last value of an option, and says nothing of the others."""
    single = [
        option
        for option in command.params
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag)
    ]
    lenient = copy.copy(command)
    lenient.params = [_repeatable(each) if each in single else each for each in command.params]
    with suppress(click.NoSuchOption, click.BadOptionUsage, click.BadArgumentUsage):  # Said later.
        given, *_ = lenient.make_parser(click.Context(command)).parse_args(list(arguments))
        for option in single:
            values = given.get(option.name or "")
            if isinstance(values, list) and len(set(values)) > 1:
                message = f"{option.opts[0]} is given twice, as {values[0]!r} and {values[-1]!r}"
                if option.name not in _HARMLESS:
                    raise click.UsageError(f"{message}, and takes one value.")
                terminal.complain("warning", f"{message}; the last one counts")


def _repeatable(option: click.Parameter) -> click.Parameter:
    option = copy.copy(option)
    option.multiple = True
    return option
