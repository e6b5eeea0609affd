"""Build, check, evaluate and collect phasic's cached reward-compute graphs ("tapes").

A `Graph` is a Markov chain whose edge weights depend on parameters. Its `Tape` is a program over
those weights. Binding a tape to parameters gives `Steps`, which turn rewards into moments.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptreecli.cache.collector import collect
    from ptreecli.cache.errors import TapeError
    from ptreecli.cache.folder import cache_root
    from ptreecli.cache.graph import Graph
    from ptreecli.cache.graph_json import read_graph
    from ptreecli.cache.steps import Steps
    from ptreecli.cache.store import precompute
    from ptreecli.cache.tape import Tape, build, load, solve
    from ptreecli.cache.validation import validate

__all__ = [
    "Graph",
    "Steps",
    "Tape",
    "TapeError",
    "build",
    "cache_root",
    "collect",
    "load",
    "precompute",
    "read_graph",
    "solve",
    "validate",
]

# Imported on first use: listing and collecting need no numpy.
_MODULES = {
    "Graph": "graph",
    "Steps": "steps",
    "Tape": "tape",
    "TapeError": "errors",
    "build": "tape",
    "cache_root": "folder",
    "collect": "collector",
    "load": "tape",
    "precompute": "store",
    "read_graph": "graph_json",
    "solve": "tape",
    "validate": "validation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
