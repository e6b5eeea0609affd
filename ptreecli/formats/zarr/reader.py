"""Reads a zarr hierarchy: ours through its manifest, anyone else's node by node."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterator
from typing import Any

from ptreecli.errors import FETCH_AGAIN, DamageError
from ptreecli.findings import Finding
from ptreecli.formats import labels
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import malformed, parsing, read_object
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.zarr.array import ChunkedArray
from ptreecli.formats.zarr.attributes import with_attributes
from ptreecli.formats.zarr.audit import Audit
from ptreecli.formats.zarr.files import (
    NODE_FILES,
    V2_ATTRIBUTES,
    V2_CONSOLIDATED,
    V2_GROUP,
    folders_of,
    is_node,
    owner_of,
    path_of,
    stray_chunks,
)
from ptreecli.formats.zarr.layout import (
    V2_METADATA,
    V3_METADATA,
    Layout,
    UnsupportedArrayError,
    parse_layout,
)
from ptreecli.formats.zarr.native import nodes, reader as native
from ptreecli.formats.zarr.text import read_text, text_kind
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import MAX_LEAVES, MAX_MANIFEST_BYTES, check_limit
from ptreecli.storage.mounted import outermost
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location
from ptreecli.tree.nodes import Names, Opaque
from ptreecli.tree.paths import MAX_DEPTH, Key, Path, natural_key
from ptreecli.tree.surgery import graft_all


def read(probe: Probe) -> Checkpoint:
    return read_hierarchy(Checkpoint("zarr", outermost(probe.location)), probe.location)


def read_database(probe: Probe) -> Checkpoint:
    from ptreecli.storage import ocdbt

    root = ocdbt.mount(probe.location)
    if not is_node(root):
        raise DamageError(
            "the database holds no description of its tree: it is unfinished, or an Orbax "
            "checkpoint whose _METADATA is lost",
            code="missing-root",
            file=probe.location,
            hint=FETCH_AGAIN,
        )
    checkpoint = read_hierarchy(Checkpoint("ocdbt", probe.location), root)
    checkpoint.owns = ocdbt.is_database_file
    return checkpoint


def read_hierarchy(checkpoint: Checkpoint, root: Location) -> Checkpoint:
    file = root / V3_METADATA
    document = read_object(file, MAX_MANIFEST_BYTES) if file.span() else {}
    if nodes.is_ours(document):
        native.read(checkpoint, root, document)
    else:
        _Hierarchy(checkpoint, root).read()
    return checkpoint


class _Hierarchy:
    def __init__(self, checkpoint: Checkpoint, root: Location) -> None:
        self._checkpoint, self._root, self._files = checkpoint, root, root.files()
        self._documents: dict[str, dict[str, Any]] = {}
        self._arrays: set[str] = set()
        self._groups: dict[tuple[Key, ...], dict[str, Any]] = {}  # Those that have attributes.
        self._opened: dict[str, tuple[Path, ChunkedArray]] = {}

    def read(self) -> None:
        checkpoint = self._checkpoint
        keys = [key for key in self._files if posixpath.basename(key) in NODE_FILES]
        check_limit("the number of nodes", len(keys), MAX_LEAVES, self._root)
        ask_each(self._root, self._fetch, keys)
        if any(map(nodes.is_ours, self._documents.values())):
            raise native.rootless(self._root)
        keys = [key for key in self._files if posixpath.basename(key) == V2_ATTRIBUTES]
        self._v2_attributes = dict(
            zip(keys, ask_each(self._root, self._attributes, keys), strict=True)
        )
        checkpoint.tree = Names()
        for key in sorted(self._documents, key=lambda key: (natural_key(path_of(key)), key)):
            with checkpoint.noting_faults(path_of(key)):
                self._add(key)
        checkpoint.update(metadata=self._groups.get((), {}), attributes=self._groups)
        self._fix_coordinates()
        if isinstance(checkpoint.tree, ArrayLeaf):
            checkpoint.contents = checkpoint.contents.with_layout("zarr", {"array": True})
        checkpoint.details.append("v3" if V3_METADATA in self._files else "v2")
        checkpoint.stored_bytes = sum(stamp.size for stamp in self._files.values())
        checkpoint.owns = self._owns
        checkpoint.findings += [*self._orphans(), *self._links()]
        audit = Audit(self._root, self._files, self._documents)
        checkpoint.add_audit(lambda: stray_chunks(self._files, self._opened, self._arrays))
        checkpoint.add_audit(audit.findings)

    def _fix_coordinates(self) -> None:
        """They are no weights, and nor are times: a cast or a mean must leave them alone."""
        arrays = labels.labelled(self._checkpoint.contents.arrays)
        times = [
            p for p, x in arrays.items() if " since " in str(labels.attributes_of(x).get("units"))
        ]
        paths = labels.coordinates(arrays, self._groups).union(times)
        if fixed := [(path, arrays[path].annotated(fixed=True)) for path in paths]:
            self._checkpoint.tree = graft_all(self._checkpoint.tree, fixed, replace=True)

    def _fetch(self, key: str) -> None:
        with self._checkpoint.noting_faults(path_of(key)):
            self._documents[key] = read_object(self._root / key, MAX_MANIFEST_BYTES)

    def _attributes(self, key: str) -> dict[str, Any]:
        with self._checkpoint.noting_faults(path_of(key) or None):
            return read_object(self._root / key)
        return {}

    def _layout(self, document: dict[str, Any], key: str) -> Layout:
        """Older writers of zarr 2 put chunks in folders without saying so."""
        layout, folder = parse_layout(document, self._root / key), posixpath.dirname(key)
        if document["zarr_format"] != 2 or len(layout.shape) < 2:
            return layout
        other = layout._replace(separator="/" if layout.separator == "." else ".")
        names = self._chunk_names.get(folder, ())
        if all(other.file_index(name) is None for name in names):
            return layout
        if document.get("dimension_separator") or any(map(layout.file_index, names)):
            message = f"some chunks are named with {other.separator!r}, against the metadata"
            raise malformed(self._root / key, message)
        return other

    @functools.cached_property
    def _chunk_names(self) -> dict[str, list[str]]:
        """The files of each zarr 2 array."""
        folders = {posixpath.dirname(key) for key in self._documents if key.endswith(V2_METADATA)}
        names: dict[str, list[str]] = {}
        for key in self._files:
            if (folder := owner_of(key, folders)) is not None:
                names.setdefault(folder, []).append(key[len(folder) :].lstrip("/"))
        return names

    def _add(self, key: str) -> None:
        document, file, path = self._documents[key], self._root / key, path_of(key)
        check_limit("the depth of the tree", len(path), MAX_DEPTH, file)
        folder, name = posixpath.split(key)
        if name != V3_METADATA and posixpath.join(folder, V3_METADATA) in self._files:
            return  # A migration to version 3 leaves the old metadata behind.
        kind = {V2_METADATA: "array", V2_GROUP: "group"}.get(name) or document.get("node_type")
        node: Any = Names()
        beside = self._v2_attributes.get(posixpath.join(folder, V2_ATTRIBUTES))
        attributes = document.get("attributes") if name == V3_METADATA else beside
        attributes = attributes if isinstance(attributes, dict) else {}
        if attributes and (kind == "group" or not path):
            self._groups[path.keys] = attributes
        if kind == "array":
            self._arrays.add(folder)
            try:
                node = ChunkedArray(
                    self._root / folder, self._layout(document, key), complete=False
                )
                with parsing(file):
                    node = with_attributes(node, document, attributes)
                self._opened[folder] = path, node
            except UnsupportedArrayError as error:
                node = Opaque(error.message)
                if (
                    document.get("dimension_names") or "_ARRAY_DIMENSIONS" in attributes
                ) and text_kind(document):
                    node = read_text(self._root / folder, document, attributes)
        elif kind != "group" or document.get("zarr_format") not in (2, 3):
            raise malformed(file, "this is neither a zarr array nor a group")
        if not path:
            self._checkpoint.tree = node
            return
        parent = self._checkpoint.tree
        for step in path.keys[:-1]:
            parent = parent.setdefault(step, Names()) if isinstance(parent, Names) else parent
        if not isinstance(parent, Names):
            raise malformed(file, "this node lies inside an array")
        if path.keys[-1] in parent:
            raise malformed(file, "this node is both an array and a group")
        parent[path.keys[-1]] = node

    def _owns(self, key: str) -> bool:
        metadata = posixpath.basename(key) in (*NODE_FILES, V2_ATTRIBUTES, V2_CONSOLIDATED)
        return metadata or owner_of(key, self._arrays) is not None

    def _orphans(self) -> Iterator[Finding]:
        """Chunks with no metadata beside them: an array that would vanish without a word."""
        nodes_and_parents = {
            folder for key in self._files if key.endswith(NODE_FILES) for folder in folders_of(key)
        }
        reported: set[str] = set()
        for key in self._files:
            if owner_of(key, self._arrays) is not None or owner_of(key, reported) is not None:
                continue
            unknown = (each for each in folders_of(key) if each not in nodes_and_parents)
            if folder := next((each for each in unknown if owner_of(key, {each})), None):
                reported.add(folder)
                message = "this folder holds chunks but no zarr metadata, so it is not read"
                file = str(self._root / folder)
                yield Finding("error", "orphan-array", message, file, hint=FETCH_AGAIN)

    def _links(self) -> Iterator[Finding]:
        """A listing does not follow links to folders, so what they lead to would vanish."""
        if self._root.store.remote or outermost(self._root) != self._root:
            return
        listed = {key.rpartition("/")[0] for key in self._files}
        for group in sorted({"", *map(posixpath.dirname, self._documents)} - self._arrays):
            for name, is_folder in sorted(((self._root / group).entries() or {}).items()):
                key = posixpath.join(group, name)
                if is_folder and key not in listed and is_node(self._root / key):
                    message = "this is a link to a folder, which ptree does not follow"
                    hint = "Copy the checkpoint with `cp -rL`, which resolves links."
                    yield Finding(
                        "error", "orphan-array", message, str(self._root / key), hint=hint
                    )
