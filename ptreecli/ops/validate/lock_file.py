"""Reads back what `inspect --json` wrote, as a tree to hold a checkpoint against."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.arrays.facts import Facts
from ptreecli.arrays.shaped import Shaped
from ptreecli.errors import DamageError, FormatError
from ptreecli.formats.common.documents import parsing
from ptreecli.limits import MAX_LEAVES, check_limit, checked_shape
from ptreecli.tree import encoding
from ptreecli.tree.nodes import ABSENT, Json, Names, Opaque, Record, noted
from ptreecli.tree.paths import MAX_DEPTH, Key, Path

_HINT = "Write one with `ptree inspect CKPT --json --digest`."
_SHA256 = re.compile(r"[0-9a-f]{64}")
_CONTAINERS = {"dict": dict, "record": Record, "names": Names, "list": list, "tuple": tuple}
_HOLLOW: dict[str, Any] = {"none": None, "empty_dict": {}, "empty_list": [], "empty_tuple": ()}
_SCALARS: dict[str, Any] = {
    "bool": {True: True, False: False}.__getitem__,
    "int": int.__index__,
    "float": float,
    "complex": lambda parts: complex(*map(float, parts)),
    "str": str.__str__,
    "bytes": bytes.fromhex,
    "json": Json,
    "opaque": lambda description: Opaque(str(description)),
}

Keys = tuple[Key, ...]


class Listed(Shaped):
    """An array of which only the description is known."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        if entry["dtype"] not in BY_NAME:
            raise ValueError(f"the dtype {entry['dtype']!r} is unknown")
        self.element, self.shape = BY_NAME[entry["dtype"]], checked_shape(entry["shape"], None)
        self.facts = Facts.of_notes({"prng_impl": entry.get("prng_impl")})
        self.sha256: str | None = entry.get("sha256")
        if self.sha256 is not None:
            self.sha256 = self.sha256.lower()
            if not _SHA256.fullmatch(self.sha256):
                raise ValueError(f"{self.sha256!r} is not a SHA-256")

    def astype(self, dtype: Any) -> NoReturn:
        raise TypeError("a listed array has no data to cast")


class LockFile(NamedTuple):
    tree: Any
    has_content: bool  # It was written with digests, so its values count too.
    format: str | None
    step: int | None
    extras: Mapping[str, Any]  # `metadata` and `attachments`, if it has them.
    attributes: Mapping[str, Mapping[str, Any]] = {}
    files: Mapping[str, str] = {}  # The digests of a model's configs, tokenizer and templates.


def parse(data: bytes, file: object) -> LockFile:
    """`data` may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        with parsing(file, "lock file"):
            return _lock_file(json.loads(data))
    except DamageError as error:
        raise FormatError(error.message, file=file, hint=_HINT) from None


def _lock_file(document: Any) -> LockFile:
    if not isinstance(document, dict) or not isinstance(document.get("leaves"), list):
        raise FormatError("this JSON has no list of leaves", hint=_HINT)
    check_limit("the number of leaves", len(document["leaves"]), MAX_LEAVES, None)
    leaves = [(_keys(entry), _leaf(entry)) for entry in document["leaves"]]
    nodes = {_keys(entry): entry for entry in document.get("nodes", ())}
    digests = [entry.get("sha256") for entry in document["leaves"] if entry["kind"] == "array"]
    step = document.get("step")
    return LockFile(
        _nest((), leaves, nodes),
        any(digests) or not digests,
        document.get("format"),
        step if type(step) is int else None,
        {name: document[name] for name in ("metadata", "attachments") if name in document},
        {path: dict(each) for path, each in document.get("attributes", {}).items()},
        dict(document.get("files", {})),
    )


def _keys(entry: Mapping[str, Any]) -> Keys:
    keys = entry["path"]
    if not isinstance(keys, list) or not set(map(type, keys)) <= {str, int}:
        raise ValueError(f"the path {keys!r} is not a list of strings and integers")
    check_limit("the depth of the tree", len(keys), MAX_DEPTH, None)
    return tuple(keys)


def _leaf(entry: Mapping[str, Any]) -> Any:
    kind = entry["kind"]
    if kind == "array":
        return Listed(entry)
    if kind not in _HOLLOW and kind not in _SCALARS:
        raise ValueError(f"the kind {kind!r} is unknown")
    return _HOLLOW[kind] if kind in _HOLLOW else _SCALARS[kind](entry["value"])


def _nest(keys: Keys, leaves: list[tuple[Keys, Any]], nodes: Mapping[Keys, Any]) -> Any:
    """The leaves rule, so that some can be cut out of a lock file. A container of unknown kind
    becomes a record, which agrees with any other."""
    described = nodes.get(keys, {})
    kind, reports = described.get("node"), ()
    if described.get("reports"):
        alone = {"path": [], "node": "reports", "reports": described["reports"]}
        reports = encoding.decode([alone], lambda *_: None).reports
    groups: dict[Key, list[tuple[Keys, Any]]] = {}
    for entry in leaves:
        if entry[0] != keys:
            groups.setdefault(entry[0][len(keys)], []).append(entry)
        elif len(leaves) > 1:
            raise ValueError(f"{Path.of(keys).quoted()} is given twice")
        elif kind not in _CONTAINERS or described.get("length"):
            return noted(reports, ABSENT if kind == "reports" and reports else entry[1])
    children = {key: _nest((*keys, key), group, nodes) for key, group in groups.items()}
    container = _CONTAINERS.get(kind, Record)
    if container not in (list, tuple):
        return noted(reports, container(children))
    if children.keys() != set(range(len(children))):
        return noted(reports, Record(children))
    return noted(reports, container(children[place] for place in range(len(children))))
