"""Graphs in the form of phasic's `Graph.serialize()`, and of the files in its `graphs` folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ptreecli.cache.graphs.discrete import with_time_doubts
from ptreecli.cache.graphs.graph import Doubts, Graph, Time
from ptreecli.cache.graphs.live import LiveGraph, fields_of
from ptreecli.cache.graphs.topology import Topology
from ptreecli.cache.jit import Array
from ptreecli.cache.location import FilePath
from ptreecli.cache.user_files import decode, parse_json, read_bytes
from ptreecli.errors import FormatError, UsageError

GraphSource = Graph | LiveGraph | Mapping[str, Any] | FilePath | bytes

_LARGEST = {"n_vertices": 2**31 - 1, "state_length": 2**20, "param_length": 2**20}
_HINT = "A graph is what phasic's Graph.serialize() returns, with its arrays as lists."


def read_graph(source: GraphSource, *, discrete: bool | None = None) -> Graph:
    """A graph from a `phasic.Graph`, or from a dict, JSON or a file.

    Those hold what `export_graph` writes, what `Graph.serialize()` returns, or an entry of phasic's
    `graphs` folder. The last two do not say whether time is discrete, so `discrete` does.
    Raises `FormatError` for anything else.
    """
    if isinstance(source, Graph) and discrete is None:
        return source
    file, document = None, source
    try:
        if isinstance(source, LiveGraph):
            document = fields_of(source)
        elif isinstance(source, Graph):
            raise UsageError("`discrete` can be given only when a graph is first read")
        elif isinstance(source, str) and source.lstrip("\ufeff \t\r\n").startswith("{"):
            document = parse_json(source)
        elif isinstance(source, bytes):
            document = parse_json(decode(source))
        elif isinstance(source, str | os.PathLike):
            file = os.fspath(source)
            document = parse_json(decode(read_bytes(file)))
        if isinstance(document, Mapping):
            document = document.get("graph_data", document)
        if not isinstance(document, Mapping):
            raise FormatError("not a graph: it is no JSON object", hint=_HINT)
        return _parse(document, discrete, file)
    except (FormatError, UsageError) as error:
        error.file = file
        raise


def _parse(fields: Mapping[str, Any], discrete: bool | None, file: str | None) -> Graph:
    for name in (*_LARGEST, "states", "start_edges", "param_edges"):
        if name not in fields:
            raise FormatError(f"not a graph: it has no {name!r}", hint=_HINT)
    vertices, state_length, param_length = (_count(fields, name) for name in _LARGEST)
    if not vertices:
        raise FormatError("the graph has no vertices, not even the start")
    weight_mode = fields.get("weight_mode", "linear")
    if not isinstance(weight_mode, str):
        raise FormatError("'weight_mode' must be a string")

    states = _table(fields, "states", state_length)
    if len(states) != vertices:
        raise FormatError(f"'states' has {len(states):,} rows, but 'n_vertices' is {vertices:,}")
    _require(_are_integers(states, -(2**31), 2**31), "states", "is not of 32-bit integers")

    def edge_table(name: str, values: int, *, wider: bool = False) -> Array:
        """Rows of source, target and values."""
        from_start = name.startswith("start_")
        rows = _table(fields, name, 2 + values - from_start, wider=wider)
        if from_start:
            rows = np.column_stack((np.zeros(len(rows)), rows))
        fault = f"names a vertex other than 0 to {vertices - 1:,}"
        _require(_are_integers(rows[:, :2], 0, vertices), name, fault)
        _require(rows[:, 0] != rows[:, 1], name, "is a self-loop, which phasic does not allow")
        return rows

    # An edge may have more coefficients than there are parameters, for a callback to use.
    varying = edge_table("param_edges", param_length, wider=True)
    varying_start = edge_table("start_param_edges", varying.shape[1] - 2)
    varying = _by_source(varying_start, varying)
    start, constant, plain = (edge_table(n, 1) for n in ("start_edges", "constant_edges", "edges"))
    fixed = _by_source(start, constant, plain)

    ends = np.concatenate((varying[:, :2], fixed[:, :2])).astype(np.int64)
    is_plain = "fixed_positions" not in fields
    if is_plain:
        order = np.argsort(ends[:, 0], kind="stable")
    else:
        order = _stated_order(ends[:, 0], len(varying), _numbers(fields, "fixed_positions"))
    topology, is_parameterised = Topology(vertices, *ends[order].T.copy()), order < len(varying)
    time = _time(fields, discrete)

    doubts = Doubts()
    if not param_length or not len(varying):
        doubts = Doubts("it has no parameterised edges, and phasic caches no tape for such a graph")
    elif is_plain and len(mixed := np.intersect1d(varying[:, 0], fixed[:, 0])):
        doubts = Doubts(
            f"vertex {int(mixed[0])} has both parameterised and constant edges, "
            "and the JSON does not say in which order"
        )
    elif len(plain) or varying[0, 0] == 0 or (constant[:, 0] == 0).any():
        doubts = Doubts(
            "the JSON does not say which coefficients phasic gives its start and plain edges"
        )
    elif not _is_in_creation_order(fields, vertices):
        doubts = Doubts("'vertex_indices' shows that phasic numbers the vertices differently")
    if is_plain:
        doubts = with_time_doubts(doubts, time, topology, states, is_parameterised)
    return Graph(
        topology,
        states=states.astype(np.int32),
        param_length=param_length,
        is_parameterised=is_parameterised,
        coefficients=np.asfortranarray(varying[:, 2:]),
        fixed_weights=fixed[:, 2],
        fixed_coefficients=None if is_plain else _ragged(fields, "fixed_coefficients", len(fixed)),
        weight_mode=weight_mode,
        time=time,
        doubts=doubts,
        source=file,
    )


def _time(fields: Mapping[str, Any], discrete: bool | None) -> Time | None:
    is_discrete = fields.get("is_discrete", fields.get("was_dph", discrete))
    if is_discrete is None:
        return None
    time = Time(is_discrete, fields.get("was_dph", is_discrete))
    if not all(isinstance(value, bool) for value in time):
        raise FormatError("'is_discrete' and 'was_dph' must be true or false")
    if discrete not in (None, is_discrete):
        kind = "discrete" if is_discrete else "continuous"
        raise UsageError(
            f"the graph itself says that it is {kind}", hint=f"Leave out `discrete={discrete}`."
        )
    return time


def _stated_order(sources: Array, varying: int, positions: Array) -> Array:
    """Sorts edges, `varying` parameterised ones and then fixed ones, with those at `positions`."""
    name, fixed_sources = "fixed_positions", sources[varying:]
    if positions.shape != fixed_sources.shape:
        raise FormatError(f"{name!r} must have a number for each start edge and constant edge")
    first, stop = (
        np.searchsorted(np.sort(sources), fixed_sources, side) for side in ("left", "right")
    )
    _require(_are_integers(positions, 0, stop - first), name, "is no position at its vertex")
    places = first + positions.astype(np.int64)
    _require(np.diff(places, prepend=-1) > 0, name, "is not after the one before it")
    is_fixed = np.isin(np.arange(len(sources)), places)
    return np.argsort(np.argsort(is_fixed, kind="stable"))


def _ragged(fields: Mapping[str, Any], name: str, length: int) -> list[list[float]]:
    rows = fields.get(name)
    if isinstance(rows, list) and len(rows) == length and all(isinstance(r, list) for r in rows):
        values = _numbers({name: [value for row in rows for value in row]}, name)
        if values.ndim == 1 and np.isfinite(values).all():
            return [list(map(float, row)) for row in rows]
    raise FormatError(f"{name!r} must have a list of numbers for each start edge and constant edge")


def _count(fields: Mapping[str, Any], name: str) -> int:
    value, largest = fields[name], _LARGEST[name]
    is_number = isinstance(value, int | float | np.integer) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= largest and value == int(value)):
        raise FormatError(f"{name!r} must be a whole number from 0 to {largest:,}")
    return int(value)


def _numbers(fields: Mapping[str, Any], name: str) -> Array:
    value = fields.get(name, ())
    if isinstance(value, Mapping) and value.get("__type__") == "ndarray":
        value = value.get("__data__")
    try:
        # Straight to floats would take "1" for a number, and via text could exhaust the memory.
        items = np.asarray(value, dtype=None if isinstance(value, np.ndarray) else object)
        kinds = set(map(type, items.ravel())) if items.dtype == object else {items.dtype.type}
        if all(issubclass(k, int | float | np.integer | np.floating) for k in kinds):
            return items.astype(np.float64)
    except (ValueError, OverflowError):
        pass
    raise FormatError(f"{name!r} must hold numbers, in rows of equal length", hint=_HINT)


def _table(fields: Mapping[str, Any], name: str, width: int, *, wider: bool = False) -> Array:
    rows = _numbers(fields, name)
    if rows.shape[:1] == (0,):
        return np.empty((0, width))
    if rows.ndim != 2 or rows.shape[1] < width or (rows.shape[1] > width and not wider):
        raise FormatError(f"{name!r} must have rows of {width:,}, but its shape is {rows.shape}")
    _require(np.isfinite(rows), name, "holds a number that is not finite")
    return rows


def _by_source(*tables: Array) -> Array:
    rows = np.concatenate(tables)
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _are_integers(rows: Array, start: int, stop: int | Array) -> Array:
    return np.asarray((rows >= start) & (rows < stop) & (rows == np.floor(rows)))


def _require(is_good: Array, name: str, fault: str) -> None:
    if not is_good.all():
        raise FormatError(f"row {np.argwhere(~is_good)[0, 0]:,} of {name!r} {fault}")


def _is_in_creation_order(fields: Mapping[str, Any], vertices: int) -> bool:
    name = "vertex_indices"
    return name not in fields or np.array_equal(_numbers(fields, name), np.arange(vertices))
