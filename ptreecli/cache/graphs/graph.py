"""A parameterised Markov chain: its weights at given parameters, and its key in the cache."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ptreecli.cache.graphs.keys import (
    NORMALISED,
    PARAMETERISED,
    KeyEdge,
    graph_key,
    padded,
    vertex_digests,
)
from ptreecli.cache.graphs.topology import Topology
from ptreecli.cache.jit import Array
from ptreecli.errors import UsageError
from ptreecli.units import plural

EXPORT_HINT = "ptreecli.cache.export_graph(graph, file) writes all that serialize() leaves out."
_ROUNDING = 1e-9


class Time(NamedTuple):
    """phasic's two switches for discrete time. `discretize()` sets both."""

    is_discrete: bool  # results count steps; what a vertex's weights lack of 1 is for staying
    was_dph: bool  # each vertex's weights are divided by their sum; this one is part of the key


class Doubts(NamedTuple):
    """What the output of `serialize()` leaves open, each as a reason that a message can give."""

    order: str | None = None  # of the edges, or whether phasic has a tape at all
    key: str | None = None
    time: str | None = None


class Graph:
    """A phasic graph, as `read_graph` returns it. Vertex 0 is the start.

    Edges are numbered by source, then by their position at that source.
    """

    def __init__(
        self,
        topology: Topology,
        *,
        states: Array,
        param_length: int,
        is_parameterised: Array,
        coefficients: Array,
        fixed_weights: Array,
        fixed_coefficients: list[list[float]] | None,
        weight_mode: str,
        time: Time | None,
        doubts: Doubts,
        source: str | None,
    ) -> None:
        self.param_length = param_length
        self._topology = topology
        self._states = states
        self._is_parameterised = is_parameterised
        self._coefficients = coefficients  # a row for each parameterised edge
        self._fixed_weights = fixed_weights  # a value for each other edge
        self._fixed_coefficients = fixed_coefficients  # only the key uses them; None if unknown
        self._weight_mode = weight_mode
        self._time = time  # None if nobody said
        self._doubts = doubts
        self._source = source

    @property
    def n_vertices(self) -> int:
        return self._topology.vertices

    @property
    def edges(self) -> Array:
        """A row (source, target) for each edge."""
        return np.column_stack((self._topology.sources, self._topology.targets))

    @property
    def is_discrete(self) -> bool:
        return self._time is not None and self._time.is_discrete

    @cached_property
    def key(self) -> str:
        """The name that phasic gives this graph's tape. It ignores the order of edges."""
        flags = PARAMETERISED * bool(len(self._coefficients)) | NORMALISED * self._was_dph
        return self._key_with(flags, (row for _, row in self._key_edges[0]))

    def weights(self, theta: ArrayLike | None = None) -> Array:
        """The weight of each edge at the parameters `theta`, which default to ones."""
        return self._checked(self._rates(theta))

    def __repr__(self) -> str:
        vertices = plural(self.n_vertices, "vertex", "vertices")
        edges = plural(self._topology.edges, "edge")
        parameters = plural(self.param_length, "parameter")
        return f"<Graph of {vertices}, {edges}, {parameters}{', discrete' * self.is_discrete}>"

    @property
    def _was_dph(self) -> bool:
        return self._time is not None and self._time.was_dph

    @property
    def _is_plain(self) -> bool:
        """Whether it came from the output of `serialize()`."""
        return self._fixed_coefficients is None

    def _rates(self, theta: ArrayLike | None) -> Array:
        if theta is not None and not (self._is_plain or len(self._coefficients)):
            raise UsageError(
                "the graph's weights are plain numbers: it takes no `theta`", file=self._source
            )
        theta = vector(theta, self.param_length, "theta", "parameter")
        mode = "callback" if self._coefficients.shape[1] > len(theta) else self._weight_mode
        if mode not in ("linear", "log"):
            raise self._needs_weights(f"of the mode {mode!r}, only 'linear' and 'log' ones")
        if self._was_dph and len(self._mixed_vertices):
            raise self._needs_weights(
                f"for vertex {self._mixed_vertices[0]}: in discrete time, phasic rescales its "
                "constant edge at every update, so they depend on all earlier parameters"
            )
        is_log = mode == "log"
        total = np.zeros(len(self._coefficients))
        with np.errstate(all="ignore"):
            # Term by term, since a matrix product would round differently from phasic.
            for column, value in zip(self._coefficients.T, theta, strict=True):
                if is_log and not (column * value > 0).all():
                    raise UsageError("log weights need every coefficient × parameter positive")
                total += np.log(column * value) if is_log else column * value
            weights = np.empty(self._topology.edges)
            weights[self._is_parameterised] = np.exp(total) if is_log else total
        weights[~self._is_parameterised] = self._fixed_weights
        return weights

    def _needs_weights(self, why: str) -> UsageError:
        hint = "Compute them in Python, and pass them to Tape.bind(weights=...)."
        return UsageError(f"cannot compute weights {why}", file=self._source, hint=hint)

    def _checked(self, weights: Array) -> Array:
        """`weights` as the chain uses them: in discrete time they are probabilities."""
        self._check_time()
        if not (self._time and any(self._time)):
            return weights
        sources = self._topology.sources
        totals = np.bincount(sources, weights, self.n_vertices)
        if self._was_dph and len(self._coefficients):
            with np.errstate(invalid="ignore"):
                return np.asarray(weights / np.where(totals > 0, totals, 1)[sources])
        if self.is_discrete and len(over := 1 + np.flatnonzero(totals[1:] > 1 + _ROUNDING)):
            total = f"the weights of vertex {over[0]} sum to {totals[over[0]]:.6g}"
            raise UsageError(
                f"{total}, but a discrete graph's are probabilities", file=self._source
            )
        return weights

    def _check_time(self) -> None:
        if self._doubts.time:
            raise UsageError(
                f"the JSON does not say whether time is discrete, and {self._doubts.time}",
                file=self._source,
                hint=f"Read it with `discrete=True` or `discrete=False`. {EXPORT_HINT}",
            )

    @cached_property
    def _mixed_vertices(self) -> Array:
        sources = self._topology.sources
        return np.intersect1d(sources[self._is_parameterised], sources[~self._is_parameterised])

    @cached_property
    def _possible_keys(self) -> set[str]:
        """Its key, and those that it may have in phasic if `serialize()` has lost facts."""
        if not self._is_plain:
            return {self.key}
        weights = [row[0] if row else 0.0 for _, row in self._key_edges[0]]
        return {self.key} | {
            self._key_with(flags, (padded(weight, length) for weight in weights))
            for flags in (PARAMETERISED, PARAMETERISED | NORMALISED)
            for length in (1, self.param_length)
        }

    def _key_with(self, flags: int, start_coefficients: Iterable[Sequence[float]]) -> str:
        targets = (target for target, _ in self._key_edges[0])
        start = vertex_digests(
            self._states[:1], [list(zip(targets, start_coefficients, strict=True))]
        )
        return graph_key(start + self._digests, self._states.shape[1], self.param_length, flags)

    @cached_property
    def _digests(self) -> list[bytes]:
        """Of all vertices but the start."""
        return vertex_digests(self._states[1:], self._key_edges[1:])

    @cached_property
    def _key_edges(self) -> list[list[KeyEdge]]:
        topology, fixed = self._topology, self._fixed_coefficients
        if fixed is None:  # As a rule, a start edge's coefficient is its weight; others have none.
            is_start = topology.sources[~self._is_parameterised] == 0
            fixed = [
                [w] * s
                for w, s in zip(self._fixed_weights.tolist(), is_start.tolist(), strict=True)
            ]
        rows = iter(fixed), iter(self._coefficients.tolist())
        lists = [next(rows[has]) for has in self._is_parameterised.tolist()]
        edges: list[KeyEdge] = list(zip(topology.targets.tolist(), lists, strict=True))
        return [edges[start:stop] for start, stop in pairwise(topology.first_edges.tolist())]


def vector(values: ArrayLike | None, length: int, name: str, each: str) -> Array:
    """A new array of `length` finite numbers that the user gave as `name`; ones by default."""
    if values is None:
        return np.ones(length)
    try:
        numbers = np.array(values, dtype=np.float64, ndmin=1)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name} must be a list of numbers") from None
    if numbers.shape != (length,):
        given = f"{len(numbers):,}" if numbers.ndim == 1 else f"shape {numbers.shape}"
        raise UsageError(f"{name} needs {plural(length, 'number')}, one per {each}, not {given}")
    if not np.isfinite(numbers).all():
        raise UsageError(f"{name} must be finite, but holds {numbers[~np.isfinite(numbers)][0]}")
    return numbers
