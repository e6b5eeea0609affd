"""The attributes and dimension names of zarr arrays."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ptreecli.arrays.deferred import np
from ptreecli.arrays.facts import Facts
from ptreecli.formats.common.documents import compact_json
from ptreecli.formats.zarr.array import ChunkedArray
from ptreecli.lazy.leaf import ArrayLeaf

_XARRAY_DIMENSIONS = "_ARRAY_DIMENSIONS"


def with_attributes(
    array: ChunkedArray, document: Mapping[str, Any], attributes: Mapping[str, Any]
) -> ChunkedArray:
    fields: dict[str, Any] = {
        "attributes": dict(attributes),
        "dimension_names": document.get("dimension_names"),
    }
    if document["zarr_format"] == 2 and _XARRAY_DIMENSIONS in attributes:
        # xarray spells both of these differently in zarr 3, which is what ptree writes.
        fields["dimension_names"] = fields["attributes"].pop(_XARRAY_DIMENSIONS)
        if array.layout.fill is not None:
            fields["attributes"]["_FillValue"] = _xarray_fill(array.fill_value().item())
    names = fields["dimension_names"]
    if names is not None and not (isinstance(names, list) and len(names) == array.ndim):
        raise ValueError(f"the dimension names {names!r} do not fit the shape")
    facts = facts_of(fields)
    return array.annotated(facts) if any(facts) else array


def facts_of(fields: Mapping[str, Any]) -> Facts:
    attributes, names = fields.get("attributes"), fields.get("dimension_names")
    return Facts(
        attributes=compact_json(attributes) if attributes else None,
        dimension_names=tuple(names) if names else None,
    )


def fields_of(leaf: ArrayLeaf) -> dict[str, Any]:
    """The fields that its zarr 3 document has besides those of its layout."""
    fields: dict[str, Any] = {}
    if leaf.facts.attributes:
        fields["attributes"] = json.loads(leaf.facts.attributes)
        if leaf.inputs and leaf.element.kind == "float":
            _recast_markers(fields["attributes"], leaf)
    if leaf.facts.dimension_names:
        fields["dimension_names"] = list(leaf.facts.dimension_names)
    return fields


def _recast_markers(attributes: dict[str, Any], leaf: ArrayLeaf) -> None:
    """A cast rounds the numbers that mark missing data, so their attributes must round alike."""
    for name in attributes.keys() & {"_FillValue", "missing_value"}:
        value = attributes[name]
        with (
            suppress(ValueError, TypeError, OverflowError, struct.error),
            np.errstate(all="ignore"),
        ):
            number = (
                struct.unpack("<d", base64.b64decode(value))[0] if type(value) is str else value
            )
            rounded = np.array(number, np.float64).astype(leaf.dtype).astype(np.float64)
            if name == "_FillValue":
                attributes[name] = _xarray_fill(rounded.item())
            elif np.isfinite(rounded).all():
                attributes[name] = rounded.tolist()


def _xarray_fill(value: complex) -> Any:
    if isinstance(value, complex):
        return [_xarray_fill(value.real), _xarray_fill(value.imag)]
    return (
        base64.b64encode(struct.pack("<d", value)).decode() if isinstance(value, float) else value
    )
