"""Where output goes: results to stdout, messages to stderr, and names from files as plain text."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import click

if TYPE_CHECKING:
    from rich.console import Console

_QUIET = "ptree.quiet"
_PARAMETER = re.compile(r"(?<![^\s(])`([a-z_]+(?:=False)?)(?:=True)?`(?![\w/]|\.\w)")
_flags: dict[str, str] = {}  # Those of the running command, by the names of their parameters.


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a name cannot drive the terminal."""
    text = str(text)
    if text.lstrip().startswith("::"):  # CI runners obey such a line.
        text = text.replace("::", "\\::", 1)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def with_flags(text: str) -> str:
    """Messages name the library's parameters, as in `max_memory`. Here those are flags."""
    return _PARAMETER.sub(lambda found: _flags.get(found[1], found[0]), text)


def terminal_width(stream: TextIO) -> int | None:
    """None for a file or a pipe, where lines are never wrapped or cut."""
    if not stream.isatty():
        return None
    import shutil

    return shutil.get_terminal_size().columns


def wrapped(text: str, indent: int, stream: TextIO) -> str:
    """`text`, indented, and on a terminal broken between words. Paths stay whole."""
    width, margin = terminal_width(stream), " " * indent
    if width is None:
        return margin + text
    import textwrap

    lines = textwrap.wrap(
        text, max(width - indent, 20), break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(margin + line for line in lines)


def console(*, stderr: bool = False) -> Console:
    """A rich console that reads no markup. Into a pipe, lines are never wrapped or cut."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_json(document: dict[str, Any]) -> None:
    """Print one strict JSON object; non-finite numbers become "nan", "inf" and "-inf"."""
    try:
        text = json.dumps(document, allow_nan=False)
    except ValueError:
        text = json.dumps(_finite(document), allow_nan=False)
    click.echo(text)


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def learn_flags(command: click.Command) -> None:
    options = [each for each in command.params if isinstance(each, click.Option)]
    _flags.clear()
    _flags.update({option.name or "": option.opts[0] for option in options})
    _flags.update({f"{o.name}=False": o.secondary_opts[0] for o in options if o.secondary_opts})


def set_quiet(context: click.Context, _option: click.Parameter, quiet: bool) -> None:
    context.meta[_QUIET] = quiet


def is_quiet() -> bool:
    context = click.get_current_context(silent=True)
    return bool(context and context.meta.get(_QUIET))


def note(message: str, *, as_it_is: bool = False) -> None:
    """Tell the user something that is not the result. `--quiet` hides it."""
    if not is_quiet():
        click.echo(printable(message if as_it_is else with_flags(message)), err=True)


def complain(label: str, message: object, hint: str | None = None, where: str = "") -> None:
    """Print an error or a warning, which `--quiet` does not hide. `where` is a user's text."""
    from rich.text import Text

    lines = printable(where) + "\n  - ".join(map(printable, with_flags(str(message)).split("\n  ")))
    text = Text.assemble((f"{label}: ", "bold red" if label == "error" else "bold yellow"), lines)
    if hint:
        text.append("\n" + wrapped(printable(with_flags(hint)), 2, sys.stderr))
    console(stderr=True).print(text, soft_wrap=True)


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    if is_quiet() or not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich import progress

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)
