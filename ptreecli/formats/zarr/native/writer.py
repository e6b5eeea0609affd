"""Writes the native format, as a folder or as an OCDBT database."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from typing import Any

from ptreecli.arrays.facts import NO_FACTS
from ptreecli.engine.steps import Put, Session, Step
from ptreecli.formats.common import manifest as description
from ptreecli.formats.common.documents import compact_json
from ptreecli.formats.contents import Contents
from ptreecli.formats.writer import WriteOptions, Writer
from ptreecli.formats.zarr.attributes import fields_of
from ptreecli.formats.zarr.layout import V3_METADATA
from ptreecli.formats.zarr.native import nodes
from ptreecli.formats.zarr.native.dataset import DatasetWriter, is_dataset
from ptreecli.formats.zarr.native.names import ROOT_LEAF, NodeNames
from ptreecli.formats.zarr.steps import ArrayPlan, database_session
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import MAX_MANIFEST_BYTES, check_limit
from ptreecli.storage.destination import Destination
from ptreecli.tree.paths import Path


class ZarrWriter(Writer):
    holds_everything = True

    @classmethod
    def of(cls, contents: Contents, options: WriteOptions) -> Writer:
        is_plain = cls is ZarrWriter and is_dataset(contents)
        return (DatasetWriter if is_plain else cls)(contents, options)

    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        self._contents, self._session = contents, self._session_for(options)
        names, groups = NodeNames(), set[str]()
        self._arrays: list[tuple[str, ArrayPlan]] = []  # Those of the tree, then the companions.
        for path, leaf in contents.leaves:
            groups.update(names.key(path.keys[:depth]) for depth in range(1, len(path)))
            if isinstance(leaf, ArrayLeaf):
                key = names.key(path.keys) or ROOT_LEAF
                self._arrays.append((key, ArrayPlan(path, leaf, key, options, self._session)))
        file_names, as_they_come = NodeNames(), options._replace(chunk_size=None, tiles={})
        for name, (data, _) in contents.files.items():
            key = f"{nodes.FILES}/{file_names.key((name,))}"
            self._arrays.append(
                (key, ArrayPlan(Path(name), data, key, as_they_come, self._session))
            )
            groups.add(nodes.FILES)
        layouts = {array.layout: array.layout.to_json() for _, array in self._arrays}
        self._layouts = {layout: (place, layouts[layout]) for place, layout in enumerate(layouts)}
        documents = {layout: nodes.node_bytes(document) for layout, document in layouts.items()}
        steps: list[Step] = [step for _, array in self._arrays for step in array.steps()]
        for _, array in self._arrays:
            fields = fields_of(array.leaf)
            own = nodes.node_bytes(layouts[array.layout] | fields) if fields else None
            steps.append(Put(array.key(V3_METADATA), own or documents[array.layout]))
        attributes = {names.keys.get(keys): each for keys, each in contents.attributes.items()}
        for key in sorted(groups):
            group = nodes.GROUP | {"attributes": attributes.get(key, {})}
            steps.append(Put(f"{key}/{V3_METADATA}", nodes.node_bytes(group)))
        self.steps = [(self._session, step) for step in steps]

    def _session_for(self, options: WriteOptions) -> Session:
        return Session()

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        manifest = self._manifest(iter(results))
        manifest["checksum"] = nodes.checksum(manifest)
        group = nodes.GROUP | {"attributes": self._contents.attributes.get((), {})}
        root = nodes.node_bytes(group, **{description.KEY: manifest})
        check_limit("the size of the metadata", len(root), MAX_MANIFEST_BYTES, None)
        with self._session.open(output) as destination:
            (destination / V3_METADATA).write(root)

    def _manifest(self, results: Iterator[Any]) -> dict[str, Any]:
        contents, entries = self._contents, list[description.Entry]()
        records: dict[tuple[tuple[str, str], ...], int] = {}  # Many arrays have the same.
        for key, array in self._arrays:
            stored, checksums = array.summarise(results)
            digest, place = base64.b64encode(checksums).decode(), self._layouts[array.layout][0]
            entries.append({"key": key, "metadata": place, "stored": stored, "digest": digest})
            if own := _records(array.leaf):
                entries[-1]["records"] = records.setdefault(own, len(records))
        count = len(entries) - len(contents.files)
        by_path = {
            array.path: entry
            for (_, array), entry in zip(self._arrays, entries[:count], strict=False)
        }
        manifest = description.describe(contents, by_path.__getitem__)
        manifest["metadata"] = [document for _, document in self._layouts.values()]
        files = zip(contents.files.items(), entries[count:], strict=True)
        further = {
            "records": [*map(dict, records)],
            "companions": [
                {"name": name, "home": file.home} | entry for (name, file), entry in files
            ],
            "groups": contents.attributes and compact_json(list(contents.attributes.items())),
        }
        # A reader of version 1 would lose these without a word.
        if (
            contents.files
            or any(contents.attributes)
            or any("zarr" in dict(each) for each in records)
        ):
            manifest["version"] = 2
        return manifest | {name: field for name, field in further.items() if field}


def _records(leaf: ArrayLeaf) -> tuple[tuple[str, str], ...]:
    """The facts that only one format knows, each as JSON text."""
    if leaf.facts is NO_FACTS:
        return ()
    fields = fields_of(leaf)
    records = {"orbax": leaf.facts.orbax_sharding, "zarr": compact_json(fields) if fields else None}
    return tuple([(name, text) for name, text in records.items() if text])


class OcdbtWriter(ZarrWriter):
    def _session_for(self, options: WriteOptions) -> Session:
        return database_session("", options.budget)
