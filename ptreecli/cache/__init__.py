"""Build, check, evaluate and collect phasic's cached reward-compute graphs ("tapes").

A `Graph` is a Markov chain whose edge weights depend on parameters. Its `Tape` is a program over
those weights. Binding a tape to parameters gives `Steps`, which turn rewards into moments.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptreecli.cache.errors import TapeError as TapeError
    from ptreecli.cache.folder.collector import collect as collect
    from ptreecli.cache.folder.store import precompute as precompute
    from ptreecli.cache.folder.validation import validate as validate
    from ptreecli.cache.graphs.export import export_graph as export_graph
    from ptreecli.cache.graphs.graph import Graph as Graph
    from ptreecli.cache.graphs.graph_json import read_graph as read_graph
    from ptreecli.cache.location import cache_root as cache_root
    from ptreecli.cache.tapes.steps import Steps as Steps
    from ptreecli.cache.tapes.tape import Tape as Tape, build as build, load as load, solve as solve

# Imported on first use: listing and collecting need no numpy.
_MODULES = {
    "Graph": "graphs.graph",
    "Steps": "tapes.steps",
    "Tape": "tapes.tape",
    "TapeError": "errors",
    "build": "tapes.tape",
    "cache_root": "location",
    "collect": "folder.collector",
    "export_graph": "graphs.export",
    "load": "tapes.tape",
    "precompute": "folder.store",
    "read_graph": "graphs.graph_json",
    "solve": "tapes.tape",
    "validate": "folder.validation",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
