"""A graph's tape: built or loaded, then bound or saved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ptreecli.cache.graphs.components import key_as_component
from ptreecli.cache.graphs.graph import Graph, vector
from ptreecli.cache.graphs.graph_json import GraphSource, read_graph
from ptreecli.cache.jit import Array
from ptreecli.cache.location import FilePath, mark_used, tape_name
from ptreecli.cache.tapes.assembly import assemble
from ptreecli.cache.tapes.checks import edges_read, other_graph
from ptreecli.cache.tapes.header import key_prefix
from ptreecli.cache.tapes.program import Program
from ptreecli.cache.tapes.reader import TapeFile, read_tape
from ptreecli.cache.tapes.residual import check_answers
from ptreecli.cache.tapes.steps import Code, Steps, condensed, run
from ptreecli.cache.tapes.writer import with_anchors, write_tape
from ptreecli.errors import UsageError, naming, warn
from ptreecli.units import plural

UNORDERED_TABLE = (
    "its external values are not in the order of the edges, "
    "so which value stands for which edge was not checked"
)


class Tape:
    """A program that solves `graph` for any weights: phasic's parameterised reward-compute graph.

    `build`, `load` and `precompute` make one. `file` is where it was loaded from, if anywhere.
    Closing it, or leaving its `with` block, unmaps that file; steps that were bound stay usable.
    """

    def __init__(
        self,
        graph: Graph,
        program: Program,
        file: str | None = None,
        external: ArrayLike | None = None,
    ) -> None:
        self.graph, self.file = graph, file
        self._open_program: Program | None = program
        self._code: list[Code] = []  # from the first binding on
        self._external = external
        needed = len(self._external_values())
        # Where each input is in the graph's weights, followed by the external values.
        self._sources = np.empty(len(program.inputs), dtype=np.intp)
        self._sources[~program.is_external] = edges_read(program, graph._topology)
        self._sources[program.is_external] = graph._topology.edges + np.arange(needed)

    def __len__(self) -> int:
        """The number of commands."""
        return len(self._program.commands)

    @property
    def n_external(self) -> int:
        """How long an `external` table it needs; zero unless it came from revision 2."""
        return self._program.table_length

    def bind(self, theta: ArrayLike | None = None, *, weights: ArrayLike | None = None) -> Steps:
        """The steps at the parameters `theta` (ones by default), or at one weight per edge."""
        program, topology = self._program, self.graph._topology
        if weights is None:
            weights = self.graph._rates(theta)
        elif theta is not None:
            raise UsageError("give theta or weights, not both")
        weights = vector(weights, topology.edges, "weights", "edge")
        if len(negative := np.flatnonzero(weights < 0)):
            edge = f"{topology.sources[negative[0]]} -> {topology.targets[negative[0]]}"
            raise UsageError(f"the edge {edge} gets the negative weight {weights[negative[0]]}")
        weights = self.graph._checked(weights)
        inputs = np.concatenate((weights, self._external_values()))[self._sources]
        self._code = self._code or list(condensed(program))
        return run(program, self._code, inputs, self.graph.is_discrete)

    def save(
        self,
        path: FilePath,
        *,
        revision: int | None = None,
        anchors: Iterable[tuple[int, int]] = (),
    ) -> int:
        """Write the tape, replacing `path` in one step, and return the revision written.

        That is 3 if asked for; otherwise 2 with anchors and 1 without. An anchor is an edge, as
        (vertex, position), whose weight is to come from the `external` table of `load`.
        """
        program = with_anchors(self._program, anchors)
        name = tape_name(path)
        key = key_as_component(self.graph) if name and name.is_component else self.graph.key
        return write_tape(path, program, revision, key_prefix(key))

    def close(self) -> None:
        self._open_program, self._code = None, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        content = "closed" if self._open_program is None else plural(len(self), "command")
        return f"<Tape, {content}, for {self.graph!r}>"

    @property
    def _program(self) -> Program:
        if self._open_program is None:
            raise UsageError("the tape is closed", file=self.file)
        return self._open_program

    def _external_values(self) -> Array:
        """The external inputs, from the caller's table as it is now."""
        program = self._program
        if not (needed := program.table_length):
            return np.empty(0)
        given = 0 if self._external is None else np.size(self._external)
        if given < needed:
            message = f"the tape needs {plural(needed, 'external value')}, but got {given:,}"
            raise UsageError(message, file=self.file)
        table = vector(self._external, given, "external", "anchor")
        values: Array = table[program.inputs["vertex"][program.is_external]]
        if (values < 0).any():
            raise UsageError("external values are weights, and cannot be negative")
        return values


def build(graph: GraphSource) -> Tape:
    """A new tape for `graph`, in memory."""
    graph = read_graph(graph)
    with naming(graph._source):
        return Tape(graph, assemble(graph._topology))


def solve(
    graph: GraphSource, theta: ArrayLike | None = None, *, weights: ArrayLike | None = None
) -> Steps:
    """The steps of `graph` at fixed weights, with no tape to keep and no use of the cache."""
    return build(graph).bind(theta, weights=weights)


def load(path: FilePath, graph: GraphSource, *, external: ArrayLike | None = None) -> Tape:
    """The tape in a file of any revision, checked against `graph` with the residual test.

    Revision 2 needs the table `external`, which is kept and read again at each binding.
    Raises `TapeError`, whose `reason` is "absent", "damaged", "other-version" or "other-graph".
    """
    graph, file = read_graph(graph), read_tape(path)
    with naming(file.path):
        check_key(file, graph)
        if not check_answers(file.program, graph._topology):
            warn(f"{file.path}: {UNORDERED_TABLE}")
    if tape_name(file.path):
        mark_used(file.path)
    return Tape(graph, file.program, file.path, external)


def check_key(file: TapeFile, graph: Graph) -> None:
    """Raise `TapeError` if the file's name or header gives the key of another graph."""
    name = tape_name(file.path)
    claimed = name.key if name else f"{file.key_prefix:016x}" if file.key_prefix else ""
    if not any(key.startswith(claimed) for key in (*graph._possible_keys, key_as_component(graph))):
        raise other_graph(f"it is for the key {claimed[:16]}..., not {graph.key[:16]}...")
