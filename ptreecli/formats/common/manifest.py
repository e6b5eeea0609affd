"""The versioned record of a tree that ptree keeps in every format with room for it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from ptreecli.arrays.facts import Facts
from ptreecli.errors import FormatError
from ptreecli.formats.common.documents import compact_json, parsing
from ptreecli.formats.contents import Attachment, Contents
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import MAX_LEAVES, check_limit
from ptreecli.tree import encoding
from ptreecli.tree.paths import Path

KEY = "ptree"
VERSION = 2  # The newest. A checkpoint is written in the oldest one that holds all of it.

Entry = dict[str, Any]


def describe(contents: Contents, locate: Callable[[Path], Entry]) -> dict[str, Any]:
    """`locate(path)` gives the fields by which the format finds an array."""

    def array_entry(path: Path, leaf: ArrayLeaf) -> Entry:
        role = "fixed" if leaf.fixed else "position"
        entry: Entry = {"role": role, "dtype": leaf.element.name, "shape": list(leaf.shape)}
        if notes := leaf.facts.notes:
            entry["notes"] = notes
        return entry | locate(path)

    attachments = {name: each._asdict() for name, each in contents.attachments.items()}
    beside = {
        "metadata": {**contents.metadata},
        "attachments": attachments,
        "items": contents.items,
    }
    return {
        "version": 1,
        "walk": encoding.encode(contents.tree, array_entry),
        # As text: users' documents hold numbers that JSON libraries do not all keep.
        "extras": compact_json(beside),
    } | ({"layout": compact_json(contents.layout)} if contents.layout else {})


def check_version(description: Any, file: object) -> None:
    with parsing(file):
        version = description["version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"the version {version!r}")
    if version > VERSION:
        message = f"has format version {version}, and this ptree reads up to {VERSION}"
        raise FormatError(message, file=file, hint="Upgrade ptree.")


def recover(description: Any, file: object, find: Callable[[Path, Entry], ArrayLeaf]) -> Contents:
    """The inverse of `describe`. `find(path, entry)` gives the array that an entry stands for."""

    def array(path: Path, entry: Entry) -> ArrayLeaf:
        leaf = find(path, entry)
        if (leaf.element.name, list(leaf.shape)) != (entry["dtype"], entry["shape"]):
            raise ValueError(f"{path.quoted()} is not of the recorded dtype and shape")
        fixed = {"fixed": True, "position": False}[entry["role"]]
        if "notes" not in entry and fixed == leaf.fixed:
            return leaf
        return leaf.annotated(Facts.of_notes(entry.get("notes", {})).over(leaf.facts), fixed=fixed)

    check_version(description, file)
    with parsing(file):
        check_limit("the number of nodes", len(description["walk"]), 4 * MAX_LEAVES, file)
        beside = json.loads(description["extras"])
        attachments = {
            name: Attachment(each["value"], str(each["file"]), each["handler"])
            for name, each in beside["attachments"].items()
        }
        tree, items = encoding.decode(description["walk"], array), tuple(map(str, beside["items"]))
        by_format = dict(json.loads(description.get("layout", "{}")))
        layout = {name: dict(each) for name, each in by_format.items()}
        return Contents(tree, dict(beside["metadata"]), attachments, items, layout=layout)
