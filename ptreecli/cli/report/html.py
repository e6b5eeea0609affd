"""One self-contained page. Its data is packed, so no name from a file is ever part of its HTML."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import math
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

_MOST_IN_FULL = 20_000  # With more leaves, figures keep three digits, and counts two.
_NOTES = ("quantized", "encoding", "sharding", "tie", "prng_impl")


def page(command: str, title: str, document: Mapping[str, Any]) -> str:
    def read(name: str) -> str:
        return (resources.files(__package__) / "pages" / name).read_text("utf-8")

    data = {"title": title, **document}
    data |= {"inspect": _leaves, "diff": _changes}.get(command, _shortened)(document)
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
    script = read("common.js") + read(f"{command}.js")
    return Template(read("page.html")).substitute(
        command=command,
        style=read("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=base64.b64encode(packed).decode(),
    )


def _shortened(value: Any, digits: int = 5) -> Any:
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _shortened(each, digits) for key, each in value.items()}
    return (
        [_shortened(each, digits) for each in value] if isinstance(value, list | tuple) else value
    )


def _leaves(document: Mapping[str, Any]) -> dict[str, Any]:
    """Rows in place of objects, which would take several times as long to parse."""
    is_large, rows = len(document["leaves"]) > _MOST_IN_FULL, []
    for leaf in document["leaves"]:
        kind = f"{leaf['dtype']}{leaf['shape']}" if leaf["dtype"] else leaf["kind"]
        notes = [f"tied to {leaf[n]}" if n == "tie" else leaf[n] for n in _NOTES if n in leaf]
        notes += [] if leaf["value"] is None else [f"{leaf['value']!r:.200}"]
        rows.append([leaf["path"], kind, leaf.get("bytes", 0), ", ".join(notes)])
        if stats := leaf.get("stats"):
            counts, edges = stats["histogram"]["counts"], stats["histogram"]["edges"]
            figures = [stats[name] for name in ("min", "max", "mean", "std")]
            rows[-1] += [
                _shortened(figures, 3 if is_large else 5),
                [stats["zeros"], stats["nan"], stats["inf"]],
                [round(n, 2 - len(str(n))) for n in counts] if is_large else counts,
                _shortened(edges[:1] + edges[-1:]),
            ]
    metadata = {name: f"{value!s:.300}" for name, value in document["metadata"].items()}
    return {
        "leaves": rows,
        "metadata": metadata,
        "nodes": None,
        "attachments": None,
        "attributes": None,
    }


def _changes(document: Mapping[str, Any]) -> dict[str, Any]:
    names = ("path", "change", "first", "second", "rel_l2", "cosine", "max_abs", "non_finite")
    digits = 3 if len(document["changes"]) > _MOST_IN_FULL else 7
    rows = [_shortened([each.get(name) for name in names], digits) for each in document["changes"]]
    return {"changes": rows, "moved": None}
