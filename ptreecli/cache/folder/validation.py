"""Checks tape files: their structure always, and their answers wherever a graph is known."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ptreecli.cache.errors import TapeError
from ptreecli.cache.folder.inventory import TAPE_KINDS, scan
from ptreecli.cache.graphs.components import component_graphs, key_as_component
from ptreecli.cache.graphs.graph import Graph
from ptreecli.cache.graphs.graph_json import GraphSource, read_graph
from ptreecli.cache.graphs.topology import Topology
from ptreecli.cache.location import (
    KEPT_GRAPHS,
    TAPES,
    FilePath,
    cache_root,
    roots_beside,
    tape_name,
)
from ptreecli.cache.tapes.conventions import oddities
from ptreecli.cache.tapes.header import key_prefix
from ptreecli.cache.tapes.reader import TapeFile, read_tape
from ptreecli.cache.tapes.residual import WRONG_ANSWERS, check_answers
from ptreecli.cache.tapes.tape import UNORDERED_TABLE, check_key
from ptreecli.errors import FormatError, NotFoundError, StorageError, naming, warn
from ptreecli.findings import Finding, Verdict

STRUCTURE_ONLY = "structural check only"


class _Known(NamedTuple):
    """A graph, or a component of one, that a tape may be for."""

    name: str
    topology: Topology
    is_certain: bool  # whether phasic has the edges in this order


def validate(
    files: FilePath | Iterable[FilePath] | None = None,
    *,
    graph: GraphSource | None = None,
    root: FilePath | None = None,
) -> list[Verdict]:
    """A verdict on each of `files`, or else on each tape in the cache. Nothing is changed.

    Files must be right for `graph`; of the cache, only that graph's entries must. Any other tape
    must be right for one of the graphs with its key that ptree or phasic has kept, if there is one.
    """
    root, given = cache_root(root), None if graph is None else read_graph(graph)
    if files is None:
        entries = scan(root, (TAPES,), headers=False).entries
        paths = sorted(entry.path(root) for entry in entries if entry.kind in TAPE_KINDS)
        if given and not any(key in path for path in paths for key in given._possible_keys):
            warn(f"{root} has no tape for this graph")
        return validate_entries(paths, root, given)
    paths = [os.fspath(f) for f in ([files] if isinstance(files, str | os.PathLike) else files)]
    graphs = _Graphs(paths, root, given, insist=True)
    return [_judge(path, graphs) for path in paths]


def validate_entries(paths: Sequence[str], root: str, given: Graph | None = None) -> list[Verdict]:
    """Verdicts on entries of a live cache, which may vanish, be private or be too new for us."""
    graphs, verdicts = _Graphs(paths, root, given, insist=False), []
    for path in paths:
        try:
            verdict = _judge(path, graphs)
        except (FormatError, StorageError) as error:
            verdict = Verdict(path, [Finding.of(error, "warning")], ["not checked"])
        except TapeError:
            continue
        if verdict.findings and verdict.findings[0].code == "other-version":
            warning = verdict.findings[0]._replace(severity="warning")
            verdict = Verdict(path, [warning], ["not checked"])
        verdicts.append(verdict)
    return verdicts


def _judge(path: str, graphs: _Graphs) -> Verdict:
    try:
        file = read_tape(path, frugal=True)
        with naming(path):
            known = graphs.for_tape(file)
    except TapeError as error:
        if error.reason == "absent":
            raise
        return Verdict(path, [error.finding()])

    findings, notes = oddities(file), []
    failures: list[tuple[_Known, Finding]] = []
    for graph in known:
        try:
            if not check_answers(file.program, graph.topology):
                findings.append(Finding("warning", "table-order", UNORDERED_TABLE, path))
            notes.append(f"residual test passed for {graph.name}")
        except TapeError as error:
            message = f"{error.message} (for {graph.name})"
            failures.append((graph, error.finding()._replace(file=path, message=message)))
    # A tape that is right for one twin is bound to be wrong for the other.
    may_be_reordered = any(not g.is_certain and f.code == WRONG_ANSWERS for g, f in failures)
    is_excused = bool(notes) or may_be_reordered
    faults = [f._replace(severity="warning") if is_excused else f for _, f in failures]
    if not notes and (is_excused or not known):
        why = "the order of its graph's edges is not known" if known else "its graph is not known"
        notes.append(f"{STRUCTURE_ONLY}: {why}")
    return Verdict(path, faults + findings, notes)


class _Graphs:
    """Finds the graphs that tapes may be for. With `insist`, that is the given one or none."""

    def __init__(self, paths: Sequence[str], root: str, given: Graph | None, insist: bool) -> None:
        names = [name for path in paths if (name := tape_name(path))]
        self._root, self._given, self._insist = root, given, insist
        self._wants_components = any(name.is_component for name in names)
        # A file under another name may still have a key in its header.
        self._wanted = {key_prefix(n.key) for n in names} if len(names) == len(paths) else None
        self._of_given = self._index([given] if given else [])
        self._kept: dict[int, list[_Known]] | None = None

    def for_tape(self, file: TapeFile) -> list[_Known]:
        if self._given and self._insist:
            name = tape_name(file.path)
            if name and name.is_component and file.key_prefix in self._of_given:
                return self._of_given[file.key_prefix]
            check_key(file, self._given)
            return [_whole(self._given)]
        if not file.key_prefix or file.key_prefix in self._of_given:
            return self._of_given.get(file.key_prefix, [])
        if self._kept is None:
            self._kept = self._index(self._read_kept())
        return self._kept.get(file.key_prefix, [])

    def _index(self, graphs: Iterable[Graph]) -> dict[int, list[_Known]]:
        """The wanted graphs by the start of their keys, each order of edges once."""
        index: dict[int, dict[bytes, _Known]] = defaultdict(dict)
        for graph in graphs:
            for key, known in self._variants(graph):
                if self._wanted is None or key_prefix(key) in self._wanted:
                    index[key_prefix(key)].setdefault(known.topology.targets.tobytes(), known)
        return {prefix: list(orders.values()) for prefix, orders in index.items()}

    def _variants(self, graph: Graph) -> Iterator[tuple[str, _Known]]:
        whole = _whole(graph)
        for key in graph._possible_keys:
            yield key, whole
        if self._wants_components:
            yield key_as_component(graph), whole
            for key, topology in component_graphs(graph):
                yield key, _Known(f"a component of {whole.name}", topology, whole.is_certain)

    def _read_kept(self) -> Iterator[Graph]:
        for root in (self._root, *roots_beside(self._root)):
            try:
                entries = scan(root, (KEPT_GRAPHS, "graphs")).entries
            except StorageError as error:
                warn(error.summary)
                continue
            for entry in sorted(e for e in entries if e.kind != "temp"):
                try:
                    yield read_graph(entry.path(root))
                except NotFoundError:
                    continue
                except (FormatError, StorageError) as error:
                    message = f"{error.summary}; no tape was checked against it"
                    warn(message)


def _whole(graph: Graph) -> _Known:
    return _Known(graph._source or "the given graph", graph._topology, not graph._doubts.order)
