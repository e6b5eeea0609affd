"""`ptree cache save`."""

from __future__ import annotations

from collections import Counter

import click

from ptreecli.cache.folder.store import (
    Status,
    check_components,
    export,
    publish,
    publish_components,
)
from ptreecli.cache.graphs.graph import EXPORT_HINT
from ptreecli.cache.graphs.graph_json import read_graph
from ptreecli.cli.options.cache import (
    REVISION,
    Anchors,
    anchor_option,
    check_output,
    discrete_option,
    root_option,
)
from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import allow_option, output_options
from ptreecli.cli.render import terminal
from ptreecli.cli.render.cache import note_if_switched_off, warn_if_lowered
from ptreecli.cli.render.terminal import printable
from ptreecli.units import plural

_ASSUMED = (
    "The key holds if the graph has parameterised edges and its start edges were given as numbers, "
    f"and is continuous unless you said otherwise. {EXPORT_HINT}"
)


@click.command(cls=Command)
@click.argument("files", nargs=-1, required=True, metavar="GRAPH.json...")
@click.option("--output", "-o", metavar="FILE", help="Write this file, and leave the cache alone.")
@click.option("--revision", type=REVISION, default=3, show_default=True, help="1 and 2 need -o.")
@anchor_option
@discrete_option
@click.option(
    "--components/--no-components",
    default=None,
    help="Also the tapes of phasic's hierarchical mode.  "
    "[default: if $PHASIC_HIERAR_ELIMINATION is 1]",
)
@click.option("--force", is_flag=True, help="Replace the entry or file that is there.")
@allow_option
@root_option
@output_options
def save(
    files: tuple[str, ...],
    output: str | None,
    revision: int,
    anchors: Anchors,
    discrete: bool | None,
    components: bool | None,
    force: bool,
    root: str,
    as_json: bool,
) -> None:
    """Build tapes, and publish them where phasic will find them.

    A right entry is kept, and a damaged one replaced. One that is well-formed but gives wrong
    answers may belong to the same edges in another order: without --force it stays, and the exit
    status is 1.

    \b
    Examples:
      ptree cache save graph.json
      ptree cache save graph.json --components
      ptree cache save models/*.json --root /shared/phasic
      ptree cache save graph.json -o tape.bin --revision 2 --anchor 0:0
    """
    if output is None and (revision != 3 or anchors):
        raise click.UsageError("Revisions 1 and 2 need -o: phasic overwrites them in its cache.")
    if output is not None and len(files) > 1:
        raise click.UsageError("-o takes the tape of one graph.")
    if output is not None and components:
        raise click.UsageError("--components go into the cache, so leave out -o.")
    if output is not None:
        check_output(output, files[0], revision, anchors, force)
    results, is_blocked, is_guessed = [], False, False
    for file in files:
        graph = read_graph(file, discrete=discrete)
        parts = Counter[Status]()
        if output is None:
            check_components(graph, wanted=components)
            tape, path, status, written = publish(graph, root, force=force)
            parts = publish_components(graph, root, wanted=components, force=force)
        else:
            tape, path, status, written = export(graph, output, revision, anchors)
            warn_if_lowered(revision, written)
        with tape:
            result = {"file": path, "key": graph.key, "commands": len(tape), "revision": written}
            results.append(result | {"graph": file, "status": status, "components": parts})
            is_blocked |= "blocked" in (status, *parts)
            is_guessed |= graph._is_plain
            if not as_json:
                click.echo(printable(f"{status}  {path}  ({plural(len(tape), 'command')})"))
                for outcome, count in parts.items():
                    click.echo(f"{outcome}  {plural(count, 'component tape')}")
    if as_json:
        terminal.print_json(results[0] | {"tapes": results})
    if output is None:
        note_if_switched_off()
        if is_guessed:
            terminal.note(_ASSUMED)
    if is_blocked:
        raise SystemExit(1)
