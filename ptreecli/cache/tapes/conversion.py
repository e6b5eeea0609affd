"""Rewrites a tape file in another revision."""

from __future__ import annotations

from collections.abc import Sequence

from ptreecli.cache.graphs.graph import Graph
from ptreecli.cache.location import tape_name
from ptreecli.cache.tapes.checks import other_graph
from ptreecli.cache.tapes.header import key_prefix
from ptreecli.cache.tapes.reader import read_tape
from ptreecli.cache.tapes.residual import check_answers, without_anchors
from ptreecli.cache.tapes.tape import check_key
from ptreecli.cache.tapes.writer import with_anchors, write_tape
from ptreecli.errors import UsageError, naming


def convert(
    source: str,
    destination: str,
    revision: int,
    graph: Graph | None = None,
    anchors: Sequence[tuple[int, int]] = (),
) -> tuple[int, int]:
    """Returns the revision written and the number of commands. With `graph`, checks the answers."""
    file = read_tape(source, frugal=True)
    program, prefix = file.program, file.key_prefix
    with naming(source):
        is_table_known = False
        if graph:
            check_key(file, graph)
            is_table_known = check_answers(program, graph._topology)
        if program.table_length and revision != 2:
            if not (graph and is_table_known):
                raise UsageError(
                    f"revision {revision} has no external values, and their edges are not known",
                    hint="Pass `graph`. The values must be in the order of the edges.",
                )
            program = without_anchors(program, graph._topology)
        name = tape_name(destination)
        named = key_prefix(name.key if name else None)
        prefix = prefix or key_prefix(graph.key if graph else None) or named
        if named and named != prefix:
            raise other_graph(f"it is for the key {prefix:016x}..., not {named:016x}...")
        program = with_anchors(program, anchors)
    return write_tape(destination, program, revision, prefix), len(program.commands)
