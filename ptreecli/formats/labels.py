"""What the attributes of a labelled dataset say, by the conventions of xarray and CF."""

from __future__ import annotations

import base64
import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.paths import Path

NAMING = ("coordinates", "bounds", "climatology", "grid_mapping")
"""The attributes that list the names of coordinates."""
MARKERS = ("_FillValue", "missing_value")
"""The attributes that give the numbers which stand for missing data."""


def attributes_of(leaf: ArrayLeaf) -> dict[str, Any]:
    return dict(json.loads(leaf.facts.attributes or "{}"))


def named_by(attributes: Mapping[str, Any]) -> list[str]:
    return [name for key in NAMING for name in str(attributes.get(key, "")).split()]


def labelled(arrays: Iterable[tuple[Path, ArrayLeaf]]) -> dict[Path, ArrayLeaf]:
    return {p: x for p, x in arrays if p and (x.facts.dimension_names or x.facts.attributes)}


def coordinates(
    arrays: Mapping[Path, ArrayLeaf], groups: Mapping[Any, Mapping[str, Any]]
) -> set[Path]:
    """The arrays that say where the values of the others lie."""
    named = {Path(*keys, name) for keys, each in groups.items() for name in named_by(each)}
    for path, leaf in arrays.items():
        names = [*filter(None, leaf.facts.dimension_names or ()), *named_by(attributes_of(leaf))]
        named.update(path.parent / name for name in names)
    return named & arrays.keys()


def marked_numbers(marker: Any) -> Sequence[float]:
    """xarray spells a float's fill value as its bytes."""
    if isinstance(marker, str):
        return struct.unpack("<d", base64.b64decode(marker))
    if isinstance(marker, list):
        return [number for each in marker for number in marked_numbers(each)]
    return [] if marker is None else [float(marker)]


def markers(leaf: ArrayLeaf) -> list[float]:
    """The numbers other than NaN that stand for missing data."""
    told = [*map(attributes_of(leaf).get, MARKERS)]
    return [number for number in marked_numbers(told) if not math.isnan(number)]


def is_coded(leaf: ArrayLeaf) -> bool:
    """Whether its numbers mean something else without its attributes."""
    told = attributes_of(leaf)
    packing = told.get("scale_factor", 1), told.get("add_offset", 0)
    try:
        return packing != (1, 0) or "_Unsigned" in told or bool(markers(leaf))
    except (ValueError, TypeError, OverflowError, struct.error):  # It marks who knows what.
        return True
