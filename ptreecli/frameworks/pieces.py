"""An array in memory, as every adapter describes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import Array
from ptreecli.arrays.dtypes import ElementType
from ptreecli.arrays.facts import NO_FACTS, Facts
from ptreecli.arrays.windows import Shape, Window


class Process(NamedTuple):
    """One of the `of` processes of a job."""

    rank: int
    of: int


class Pieces(NamedTuple):
    element: ElementType
    shape: Shape
    shards: Mapping[Window, Any]  # Those that this process holds.
    to_host: Callable[[Any, tuple[Any, ...]], Array]  # A shard and an index give a numpy array.
    facts: Facts = NO_FACTS
    process: Process | None = None  # This one, if the array spans several.
    # For shards that never change: host arrays that outlive them, more cheaply than by copying.
    keep: Callable[[list[Any]], list[Array]] | None = None
