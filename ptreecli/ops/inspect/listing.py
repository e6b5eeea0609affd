"""What `inspect --json` says about a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from ptreecli.formats.accounting import account
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.ops.diff import companions
from ptreecli.tree import encoding
from ptreecli.tree.nodes import Json, Opaque, Record
from ptreecli.tree.paths import Path

_BLANK = {"dtype": None, "shape": None, "sha256": None, "value": None}
_HOLLOW_KINDS = (
    (Record, "none"),  # As Orbax restores an empty named tuple.
    (dict, "empty_dict"),
    (list, "empty_list"),
    (tuple, "empty_tuple"),
    (type(None), "none"),
)


def leaf_fields(leaf: Any) -> dict[str, Any]:
    """`kind`, `dtype`, `shape` and `value`, and whatever else the source recorded."""
    if isinstance(leaf, ArrayLeaf):
        role = "fixed" if leaf.fixed else "position"
        described: dict[str, Any] = {
            "dtype": leaf.element.name,
            "shape": list(leaf.shape),
            "role": role,
        }
        described["bytes"] = leaf.nbytes
        return {"kind": "array", **_BLANK, **leaf.facts.notes, **described}
    for hollow, kind in _HOLLOW_KINDS:
        if isinstance(leaf, hollow):
            return {"kind": kind, **_BLANK}
    value = leaf
    if isinstance(leaf, Json | Opaque):
        value = leaf.value if isinstance(leaf, Json) else leaf.description
    elif isinstance(leaf, complex | bytes):
        value = leaf.hex() if isinstance(leaf, bytes) else [leaf.real, leaf.imag]
    return {"kind": type(leaf).__name__.lower(), **_BLANK, "value": value}


def listing(checkpoint: Checkpoint, more: Mapping[Path, Mapping[str, Any]]) -> dict[str, Any]:
    """`more` has further fields for some leaves, such as their digests."""
    return {
        "format": checkpoint.format,
        "step": checkpoint.step,
        "metadata": dict(checkpoint.metadata),
        "attachments": checkpoint.attachments,
        "other_parts": checkpoint.other_items,
        "leaves": [
            {"path": list(path.keys), **leaf_fields(leaf), **more.get(path, {})}
            for path, leaf in checkpoint.leaves()
        ],
        "nodes": _nodes(checkpoint.tree),
        "attributes": companions.attributes(checkpoint.contents),
        "files": _files(checkpoint) if any("sha256" in each for each in more.values()) else {},
    }


def _files(checkpoint: Checkpoint) -> dict[str, str]:
    if checkpoint.contents.is_part:
        return {}
    account(with_files := copy.copy(checkpoint))
    return companions.digests(with_files.contents)


def _nodes(tree: Any) -> list[dict[str, Any]]:
    """What the leaves do not tell: the kinds of the containers, and what walks reported."""
    entries = encoding.encode(tree, lambda path, leaf: {})
    return [
        {name: entry[name] for name in ("path", "node", "length", "reports") if name in entry}
        for entry in entries
        if "length" in entry or "reports" in entry
    ]
