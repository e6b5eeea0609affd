"""Reads the native format. The root document says everything; the others are there for zarr."""

from __future__ import annotations

import base64
import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ptreecli.arrays.facts import Facts
from ptreecli.errors import DamageError, PtreeError, damaged
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common import manifest as description
from ptreecli.formats.common.documents import malformed, parsing, read_object
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.formats.zarr.array import ChunkedArray
from ptreecli.formats.zarr.attributes import facts_of
from ptreecli.formats.zarr.files import owner_of, stray_chunks
from ptreecli.formats.zarr.layout import V3_METADATA, parse_layout
from ptreecli.formats.zarr.native import nodes
from ptreecli.lazy.codecs import CHECKSUM_BYTES
from ptreecli.limits import MAX_MANIFEST_BYTES
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location
from ptreecli.tree.paths import Path

Arrays = dict[str, tuple[Path, ChunkedArray]]


def read(checkpoint: Checkpoint, root: Location, document: Mapping[str, Any]) -> None:
    file = root / V3_METADATA
    with parsing(file):
        manifest = document["attributes"].get(description.KEY)
    if manifest is None:
        raise rootless(root)
    description.check_version(manifest, file)
    with parsing(file):
        if manifest.get("checksum") != nodes.checksum(manifest):
            raise damaged("checksum", "the description of the tree fails its checksum", file)
        layouts = [parse_layout(each, file) for each in manifest["metadata"]]
        records = [_facts(each) for each in manifest.get("records", ())]
    arrays: Arrays = {}

    def find(path: Path, entry: description.Entry) -> ChunkedArray:
        layout, checksums = layouts[entry["metadata"]], base64.b64decode(entry["digest"])
        if len(checksums) != math.prod(layout.grid) * CHECKSUM_BYTES:
            raise ValueError(f"the digest of {path.quoted()} has the wrong length")
        folder, stored = root / entry["key"], int(entry["stored"])
        leaf = ChunkedArray(folder, layout, complete=True, checksums=checksums, stored_bytes=stored)
        if "records" in entry:
            leaf.facts = records[entry["records"]]
        arrays[entry["key"]] = path, leaf
        return leaf

    def companion(entry: description.Entry) -> tuple[str, Companion]:
        name, data = entry["name"], find(Path(entry["name"]), entry)
        if (data.element.tag, data.ndim) != ("u8", 1) or {"", ".", ".."} & set(name.split("/")):
            raise ValueError(f"the companion {name!r} is no file of its folder")
        return name, Companion(data, str(entry["home"]))

    checkpoint.contents = description.recover(manifest, file, find)
    checkpoint.stored_bytes = sum(leaf.stored_bytes or 0 for _, leaf in arrays.values())
    with parsing(file):
        attributes = json.loads(manifest.get("groups", "[]"))
        checkpoint.update(
            files=dict(map(companion, manifest.get("companions", ()))),
            attributes={tuple(keys): dict(each) for keys, each in attributes},
        )
    checkpoint.details.append(f"ptree v{manifest['version']}")
    groups = functools.cache(functools.partial(_groups, checkpoint.contents))
    checkpoint.audit = lambda: _audit(root, arrays, groups())
    checkpoint.owns = lambda key: owner_of(key, arrays) is not None or key in groups()


def _facts(records: Mapping[str, str]) -> Facts:
    if not all(isinstance(json.loads(text), dict) for text in records.values()):
        raise ValueError("a record is not a JSON object")
    facts = facts_of(json.loads(records.get("zarr", "{}")))
    return facts._replace(orbax_sharding=records.get("orbax"))


def rootless(where: Location) -> DamageError:
    return DamageError(
        "this is part of a ptree checkpoint, but the description of its tree is not here",
        code="missing-root",
        file=where,
        hint="If this is a subfolder, open the checkpoint itself and take that subtree. "
        "If not, its root zarr.json is lost or was never written.",
    )


def _groups(contents: Contents) -> set[str]:
    """The keys of the groups' documents."""
    from ptreecli.formats.zarr.native.names import NodeNames

    names, groups = NodeNames(), {V3_METADATA}
    if contents.files:
        groups.add(f"{nodes.FILES}/{V3_METADATA}")
    for path, leaf in contents.leaves:
        groups.update(f"{names.key(path.keys[:n])}/{V3_METADATA}" for n in range(1, len(path)))
        if isinstance(leaf, ChunkedArray):
            names.key(path.keys)  # Taken in the writer's order, so that clashes resolve alike.
    return groups


def _audit(root: Location, arrays: Arrays, groups: set[str]) -> Iterator[Finding]:
    documents: dict[str, tuple[Path, ChunkedArray] | None] = dict.fromkeys(sorted(groups))
    documents.update({f"{key}/{V3_METADATA}": array for key, array in arrays.items()})
    present = root.files()
    for key in present:
        if key.endswith(f"/{V3_METADATA}") and key not in documents:
            message = "this node has no entry in the tree, so ptree does not read it"
            hint = "Another tool has added it. Use `ptree merge` to add arrays."
            yield Finding("warning", "orphan-array", message, str(root / key), hint=hint)
    yield from stray_chunks(present, arrays, arrays)
    found = ask_each(root, lambda key: _check_node(root / key, documents[key]), documents)
    yield from filter(None, found)


def _check_node(file: Location, array: tuple[Path, ChunkedArray] | None) -> Finding | None:
    try:
        document = read_object(file, MAX_MANIFEST_BYTES)
        if array is None:
            agrees = nodes.GROUP.items() <= document.items()
        else:
            is_array = document.get("node_type") == "array"
            agrees = is_array and parse_layout(document, file) == array[1].layout
        if not (agrees and "attributes" in document and nodes.is_ours(document)):
            raise malformed(file, "this node's metadata is not what the root recorded")
    except PtreeError as error:
        hint = "ptree reads the root's record instead; `ptree convert` makes a sound copy."
        return Finding.of(error)._replace(path=array and array[0], hint=hint)
    return None
