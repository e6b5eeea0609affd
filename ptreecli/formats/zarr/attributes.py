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
from ptreecli.arrays.literals import fill_bytes
from ptreecli.errors import FormatError
from ptreecli.formats.common.documents import compact_json
from ptreecli.formats.labels import MARKERS, marked_numbers
from ptreecli.formats.zarr.array import ChunkedArray
from ptreecli.lazy.leaf import ArrayLeaf

_XARRAY_DIMENSIONS = "_ARRAY_DIMENSIONS"


def with_attributes(
    array: ChunkedArray, document: Mapping[str, Any], attributes: Mapping[str, Any]
) -> ChunkedArray:
    fill = array.layout.fill
    if document["zarr_format"] == 2 and _XARRAY_DIMENSIONS in attributes and fill is not None:
        # In zarr 2, xarray takes the fill value for the mark of missing data.
        attributes = {**attributes, "_FillValue": _xarray_fill(array.fill_value().item())}
    facts = labels_in(document, attributes, array.ndim)._replace(fill_value=_plain_fill(fill))
    return array.annotated(facts) if any(facts) else array


def labels_in(document: Mapping[str, Any], attributes: Mapping[str, Any], rank: int) -> Facts:
    """As zarr 3 spells them, which is what ptree writes."""
    attributes, names = dict(attributes), document.get("dimension_names")
    if document["zarr_format"] == 2:
        names = attributes.pop(_XARRAY_DIMENSIONS, None)
    if names is not None and not (isinstance(names, list) and len(names) == rank):
        raise ValueError(f"the dimension names {names!r} do not fit the shape")
    return facts_of({"attributes": attributes, "dimension_names": names})


def facts_of(fields: Mapping[str, Any]) -> Facts:
    attributes, names = fields.get("attributes"), fields.get("dimension_names")
    return Facts(
        attributes=compact_json(attributes) if attributes else None,
        dimension_names=tuple([name and str(name) for name in names]) if names else None,
        fill_value=_plain_fill(fields.get("fill_value")),
    )


def _plain_fill(fill: Any) -> Any:
    is_plain = isinstance(fill, int | float) or fill in ("NaN", "Infinity", "-Infinity")
    return fill if is_plain and fill and fill == fill else None


def fields_of(leaf: ArrayLeaf) -> dict[str, Any]:
    """The fields that its zarr 3 document has besides those of its layout."""
    fields: dict[str, Any] = {}
    if leaf.facts.attributes:
        fields["attributes"] = json.loads(leaf.facts.attributes)
        if leaf.inputs and leaf.element.kind == "float":
            _recast_markers(fields["attributes"], leaf)
    if leaf.facts.dimension_names:
        fields["dimension_names"] = list(leaf.facts.dimension_names)
    if leaf.facts.fill_value is not None and leaf.element.kind != "complex":
        with suppress(FormatError):  # After a cast, it may be no value of the dtype.
            fill_bytes(leaf.element, leaf.facts.fill_value)
            fields["fill_value"] = leaf.facts.fill_value
    return fields


def _recast_markers(attributes: dict[str, Any], leaf: ArrayLeaf) -> None:
    """A cast rounds the numbers that mark missing data, so their attributes must round alike."""
    for name in attributes.keys() & MARKERS:
        value = attributes[name]
        with (
            suppress(ValueError, TypeError, OverflowError, struct.error),
            np.errstate(all="ignore"),
        ):
            number = marked_numbers(value)[0] if type(value) is str else value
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
