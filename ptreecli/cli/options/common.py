"""Parameter types and options that every command shares."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ptreecli.cli.render import terminal
from ptreecli.errors import UsageError
from ptreecli.refusals import allowing
from ptreecli.units import parse_size

Callback = TypeVar("Callback", bound=Callable[..., Any])


def bundle(*options: Callable[[Any], Any]) -> Callable[[Callback], Callback]:
    """One decorator that adds several options, in the order given."""

    def decorate(command: Callback) -> Callback:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def gathered(name: str, request: Any, **fixed: Any) -> Callable[[Any], Any]:
    """Hands the options that are fields of the named tuple `request` to the command as one
    argument, `name`. In a bundle it comes after those options."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def call(**options: Any) -> Any:
            fields = {field: options.pop(field) for field in request._fields if field in options}
            return command(**options, **{name: request(**fields, **fixed)})

        return call

    return decorate


def size(text: str) -> int:
    """A click type for sizes such as 512MiB."""
    try:
        return parse_size(text)
    except UsageError as error:
        raise click.BadParameter(str(error)) from None


# For shell completion only: ptree explains a wrong path itself, and a URL is no path.
LOCATION = click.Path(readable=False)

force_option = click.option("--force", "-f", is_flag=True, help="Replace an existing output.")

allow_option = click.option(
    "--allow",
    metavar="CODE",
    multiple=True,
    expose_value=False,
    callback=lambda context, _, codes: context.with_resource(allowing(codes)),
    help="Go on past the refusal that has this code.",
)

output_options = bundle(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
    click.option(
        "--quiet",
        "-q",
        is_flag=True,
        expose_value=False,
        callback=terminal.set_quiet,
        help="No progress bar or notes.",
    ),
)

verdict_options = bundle(
    click.option("--strict", is_flag=True, help="Fail on warnings too."),
    click.option(
        "--report",
        type=click.Choice(["github", "junit"]),
        help="Print GitHub Actions annotations, or JUnit XML.",
    ),
)
