"""`--report markdown` and `--report html`, both made from a command's own JSON."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import click

report_option = click.option(
    "--report",
    type=click.Choice(["markdown", "html"]),
    help="Print a summary for a pull request, or one page to open in a browser.",
)


def reporter(report: str | None, as_json: bool) -> Callable[[str, Mapping[str, Any]], None] | None:
    """What prints the running command's JSON under a title, or None for its usual output."""
    command = click.get_current_context().command.name or ""

    def show(title: str, document: Mapping[str, Any]) -> None:
        from ptreecli.cli.render import terminal
        from ptreecli.cli.report import html, markdown

        if report is None:
            terminal.print_json(dict(document))
        else:
            render = html.page if report == "html" else markdown.summary
            click.echo(render(command, title, document).encode())

    return show if report or as_json else None
