"""A graph's entry in the cache: use it if it is right, and otherwise build and publish one.

There are no locks. Processes that miss at once each build the tape and rename it into place.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Literal, NamedTuple

from ptreecli.cache.errors import TapeError
from ptreecli.cache.folder.listing import kept_facts
from ptreecli.cache.graphs.components import component_graphs, key_as_component
from ptreecli.cache.graphs.export import graph_to_json
from ptreecli.cache.graphs.graph import EXPORT_HINT, Graph
from ptreecli.cache.graphs.graph_json import GraphSource, read_graph
from ptreecli.cache.graphs.topology import Topology
from ptreecli.cache.location import (
    KEPT_GRAPHS,
    FilePath,
    cache_root,
    is_hierarchical,
    mark_used,
    smallest_component,
    tape_name,
    tape_path,
)
from ptreecli.cache.tapes.assembly import assemble
from ptreecli.cache.tapes.program import COMPLEMENT, Program
from ptreecli.cache.tapes.reader import read_tape
from ptreecli.cache.tapes.residual import WRONG_ANSWERS, check_answers
from ptreecli.cache.tapes.tape import Tape, build
from ptreecli.cache.tapes.writer import write_tape
from ptreecli.errors import StorageError, UsageError, naming, reporting, warn
from ptreecli.refusals import refuse
from ptreecli.storage.local.atomic_file import atomic_file

Status = Literal["saved", "reused", "blocked"]


class Publication(NamedTuple):
    """`blocked` means that the entry in place is not this graph's, and was left alone."""

    tape: Tape
    file: str
    status: Status
    revision: int = 3


def precompute(
    graph: GraphSource,
    *,
    root: FilePath | None = None,
    force: bool = False,
    components: bool | None = None,
) -> Tape:
    """The tape of `graph` from the cache; on a miss it is built and published. Never a wrong one.

    An entry of a newer revision stays, and so does a well-formed one with wrong answers, which may
    be right for the same edges in another order. Then, or if publishing is impossible, the tape is
    built in memory with a warning. `force` builds anew and replaces any entry.

    `components` also publishes the tapes of phasic's hierarchical mode. By default it does so if
    this environment has that mode on.
    """
    graph, root = read_graph(graph), cache_root(root)
    try:
        tape = publish(graph, root, force=force).tape
        publish_components(graph, root, wanted=components, force=force)
        return tape
    except (StorageError, UsageError) as error:
        warn(f"{error.summary}; the tape was built in memory")
        return build(graph)


def publish(graph: Graph, root: str, *, force: bool = False) -> Publication:
    """Like `precompute`, but a graph or a folder that rules out publishing is an error."""
    _check_publishable(graph)
    path = tape_path(root, graph.key)
    found = None if force else _look_up(graph._topology, path)
    if isinstance(found, TapeError):
        _warn_of_conflict(found)
        return Publication(build(graph), path, "blocked")
    if found is not None:
        with suppress(StorageError):  # a cache that we may only read still serves
            _keep(graph, root, rewrite=False)
        return Publication(Tape(graph, found, path), path, "reused")
    _make_folder(os.path.dirname(path))
    _keep(graph, root, rewrite=True)
    tape = build(graph)
    tape.save(path, revision=3)
    return Publication(tape, path, "saved")


def publish_components(
    graph: Graph, root: str, *, wanted: bool | None, force: bool
) -> Counter[Status]:
    """Publish the `scc_` entries of a graph that `publish` took, and count the outcomes."""
    outcomes = Counter[Status]()
    if not (is_hierarchical() if wanted is None else wanted):
        return outcomes
    for key, topology in _components(graph).items():
        path = tape_path(root, key, is_component=True)
        found = None if force else _look_up(topology, path)
        if found is None:
            write_tape(path, assemble(topology), 3, 0)
        elif isinstance(found, TapeError):
            _warn_of_conflict(found)
        outcomes[
            "saved" if found is None else "blocked" if isinstance(found, TapeError) else "reused"
        ] += 1
    return outcomes


def check_components(graph: Graph, *, wanted: bool | None) -> None:
    """Refuse before anything is published, if `publish_components` would."""
    if is_hierarchical() if wanted is None else wanted:
        _components(graph)


def _components(graph: Graph) -> dict[str, Topology]:
    """Those that get a tape, by key. Twins share a key, so one tape must be right for both."""
    first, checked, smallest = dict[str, Topology](), set[bytes](), smallest_component()
    for key, topology in component_graphs(graph):
        shape = key.encode() + topology.degrees.tobytes() + topology.targets.tobytes()
        if topology.vertices < smallest or shape in checked:
            continue
        checked.add(shape)
        try:
            if first.setdefault(key, topology) is not topology:
                check_answers(assemble(first[key]), topology)
        except TapeError:
            message = "two components differ in the order of their edges, but would share a tape"
            hint = "Save it with `components=False`, and keep phasic's hierarchical mode off."
            refuse("wrong-tape", message, file=graph._source, hint=hint)
    return first


def export(
    graph: Graph, path: str, revision: int, anchors: Iterable[tuple[int, int]]
) -> Publication:
    """Build a tape into a file of the user's choice, which may be named like an entry."""
    if name := tape_name(path):
        _check_publishable(graph)
        if name.key != (key_as_component(graph) if name.is_component else graph.key):
            raise UsageError("this is the name of another graph's tape", file=path)
    elif graph._doubts.order:
        message = f"this tape may not suit phasic's graph: {graph._doubts.order}"
        refuse("wrong-tape", message, file=graph._source, hint=EXPORT_HINT)
    tape = build(graph)
    return Publication(tape, path, "saved", tape.save(path, revision=revision, anchors=anchors))


def _check_publishable(graph: Graph) -> None:
    graph._check_time()
    if doubt := graph._doubts.order or graph._doubts.key:
        raise UsageError(
            f"cannot publish a tape for this graph: {doubt}",
            file=graph._source,
            hint=f"{EXPORT_HINT} " * graph._is_plain + "`ptree cache eval` works all the same.",
        )


def most_accurate_tape(graph: Graph, root: str) -> Tape:
    """The cache's tape if it is right and never subtracts, else a new one. Writes nothing."""
    path = tape_path(root, graph.key)
    try:
        found = None if any(graph._doubts) else _look_up(graph._topology, path)
    except StorageError:
        found = None
    if isinstance(found, TapeError):
        _warn_of_conflict(found)
    elif found is not None and not found.usage.opcode_counts[COMPLEMENT]:
        return Tape(graph, found, path)
    return build(graph)


def _look_up(topology: Topology, path: str) -> Program | TapeError | None:
    """The entry's program. None for a miss, and the error for an entry that must be left alone."""
    try:
        file = read_tape(path)
        if file.header.revision != 3:  # phasic reads no other
            return None
        with naming(path):
            check_answers(file.program, topology)
    except TapeError as error:
        return error if error.code == WRONG_ANSWERS or error.reason == "other-version" else None
    mark_used(path)
    return file.program


def _keep(graph: Graph, root: str, *, rewrite: bool) -> None:
    """Keep the graph for later checks. Twins share a key, so the name also hashes the order."""
    order = sha256(graph.edges.astype("<i8").tobytes()).hexdigest()[:16]
    path = os.path.join(root, KEPT_GRAPHS, f"{graph.key}.{order}.json")
    name = graph._source and os.path.abspath(graph._source)
    if rewrite or not os.path.exists(path) or (name and name != kept_facts(path).name):
        _make_folder(os.path.dirname(path))
        with atomic_file(path) as file:
            file.write(graph_to_json(graph, name))


def _make_folder(path: str) -> None:
    with reporting("create the folder", path):
        os.makedirs(path, exist_ok=True)


def _warn_of_conflict(error: TapeError) -> None:
    twin = ", perhaps as it is for the same edges in another order" * (error.code == WRONG_ANSWERS)
    warn(
        f"{error.summary}{twin}. It was left in place, and a tape was built in memory; "
        "`ptree cache save --force` replaces it"
    )
