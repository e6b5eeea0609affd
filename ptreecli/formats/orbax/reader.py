"""Reads an Orbax checkpoint: one tree, or a step of named items."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ptreecli.errors import FETCH_AGAIN, DamageError, missing
from ptreecli.findings import Finding, LeftOut
from ptreecli.formats import processes
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.formats.common.documents import parsing, read_json, read_object
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.unfinished import is_unfinished, unfinished
from ptreecli.formats.contents import Attachment
from ptreecli.formats.orbax import files
from ptreecli.formats.orbax.items import LOST_ITEM
from ptreecli.formats.orbax.tree import TreeReader, looks_like_tree_file
from ptreecli.storage.ocdbt import MANIFEST
from ptreecli.tree.nodes import Json
from ptreecli.tree.paths import ROOT, Path

_TREE_HANDLERS = ("PyTree", "Standard")
_TREE_FILES = (files.TREE_METADATA, files.MSGPACK, MANIFEST)


def read(probe: Probe) -> Checkpoint:
    checkpoint, step = Checkpoint("orbax", probe.location), dict[str, Any]()
    if probe.holds(files.STEP_METADATA):
        with checkpoint.noting_faults():
            step = read_object(probe.location / files.STEP_METADATA)
        _check_commit(checkpoint, probe, step)
    if probe.holds(files.DELETION_RECORD):
        message = "Orbax began to delete an item of this step, and has not finished"
        hint = "Run that deletion again to finish it."
        file = str(probe.location / files.DELETION_RECORD)
        checkpoint.findings.append(Finding("warning", "unfinished", message, file, hint=hint))
    custom = step.get("custom_metadata") or step.get("custom")
    handlers = step.get("item_handlers") or {}
    if _is_tree(probe) or not isinstance(handlers, dict):
        reader = TreeReader(checkpoint, probe, ROOT)
        checkpoint.tree, checkpoint.owns = reader.read(), reader.owns
        custom = custom or reader.custom_metadata
    elif not step and not probe.folders and (name := _json_file(probe)):
        checkpoint.tree = Json(read_json(probe.location / name))
    else:
        _read_items(checkpoint, probe, handlers)
    home_of = checkpoint.home_of
    checkpoint.home_of = lambda key: processes.HOME if processes.is_file(key) else home_of(key)
    with parsing(probe.location / files.STEP_METADATA):
        layout = {"orbax": handlers if isinstance(handlers, dict) else {"": handlers}}
        layout = {**checkpoint.contents.layout, **(layout if handlers else {})}
        checkpoint.update(metadata=dict(custom or {}), layout=layout)
    return checkpoint


def _check_commit(checkpoint: Checkpoint, probe: Probe, step: Mapping[str, Any]) -> None:
    if probe.holds(files.COMMIT_MARKER):
        return
    # On GCS, Orbax commits by writing the marker. Elsewhere it renames, and older ones wrote none.
    if str(probe.location).startswith("gs://"):
        raise unfinished(probe.location)
    if step.get("commit_timestamp_nsecs", 0) is None:
        finding = Finding.of(unfinished(probe.location), "warning")
        message = "this save has no commit time, so it may be unfinished"
        checkpoint.findings.append(finding._replace(message=message))


def _read_items(checkpoint: Checkpoint, probe: Probe, handlers: Mapping[str, Any]) -> None:
    items = {name: Probe.of(probe.location / name) for name in sorted(probe.folders)}
    trees: dict[str, Probe | None] = {}  # With None for those that are missing.
    attachments: dict[str, Attachment] = {}
    others: dict[str, str | None] = {}  # The items that are neither, with their handlers.
    for name in sorted(handlers.keys() - items.keys()):
        if _handles(str(handlers[name]), *_TREE_HANDLERS):
            trees[name] = None
        else:
            _skip_item(checkpoint, name, _missing_item(probe, name))
    for name, item in items.items():
        if item is None or name.startswith("."):
            continue
        handler = str(handlers[name]) if handlers.get(name) else None
        with checkpoint.noting_faults():
            if is_unfinished(name):
                raise unfinished(item.location)
            if _is_tree(item) or _handles(handler, *_TREE_HANDLERS):
                trees[name] = item
            elif file := _json_file(item, is_json=_handles(handler, ".Json", ".Metrics")):
                attachments[name] = Attachment(read_json(item.location / file), file, handler)
            elif _handles(handler, ".Json", ".Metrics"):
                raise missing(item.location / files.JSON_ITEM_FILES[0])
            elif name in handlers or not handlers:
                others[name] = handler
    if not trees and not attachments:
        checkpoint.faults.append(missing(probe.location / files.TREE_METADATA))
    owners: dict[str, Callable[[str], bool]] = {
        name: {each.file, files.COMMIT_MARKER}.__contains__ for name, each in attachments.items()
    }
    for name, item in sorted(trees.items()):
        owners[name] = looks_like_tree_file  # In case it is too damaged to say.
        try:
            if item is None:
                raise _missing_item(probe, name)
            reader = TreeReader(checkpoint, item, Path(name) if len(trees) > 1 else ROOT)
            checkpoint.tree[name], owners[name] = reader.read(), reader.owns
        except DamageError as error:
            if handlers and name not in handlers:
                _skip_item(checkpoint, name, error)
            else:
                checkpoint.tree[name] = DAMAGED
                checkpoint.item_faults.append(error)
    checkpoint.add_audit(lambda: map(Finding.of, checkpoint.item_faults))
    names = tuple(checkpoint.tree)
    if len(names) == 1 and not checkpoint.item_faults:
        (checkpoint.tree,) = checkpoint.tree.values()
    checkpoint.update(attachments=attachments, items=names)
    checkpoint.other_items = list(others)
    checkpoint.home_of = lambda key: "orbax" if "/" in key and key.split("/")[0] in others else None
    owners |= dict.fromkeys(others.keys() & handlers.keys(), lambda key: True)

    def owns(key: str) -> bool:
        name, _, inner = key.partition("/")
        if handlers and name not in handlers:  # The user's, even if it reads as an item.
            return key in files.OWN_FILES
        return key in files.OWN_FILES or (name in owners and owners[name](inner))

    checkpoint.owns = owns


def _missing_item(step: Probe, name: str) -> DamageError:
    hint = f"{FETCH_AGAIN} A job can do without this item: leave it out with `drop`."
    message = f"the item {name!r} is missing"
    return DamageError(message, code="missing-item", file=step.location, hint=hint)


def _skip_item(checkpoint: Checkpoint, name: str, error: DamageError) -> None:
    """Report an item that is lost but is no tree. Orbax also loads the others without it."""
    checkpoint.findings.append(Finding.of(error))
    checkpoint.leave_out(LeftOut(name, LOST_ITEM))


def _is_tree(probe: Probe) -> bool:
    """Whether the folder is a tree, even one that has lost the file with its structure."""
    return probe.holds(*_TREE_FILES) or files.has_tree_parts(probe.files, probe.folders)


def _handles(handler: str | None, *words: str) -> bool:
    return handler is not None and any(word in handler for word in words)


def _json_file(item: Probe, *, is_json: bool = False) -> str | None:
    """A JSON item's document. It must be the only file, unless the handler says `is_json`."""
    if is_json and item.holds(*files.JSON_ITEM_FILES):
        return next(filter(item.holds, files.JSON_ITEM_FILES))
    names = item.files - {files.COMMIT_MARKER, files.STEP_METADATA}
    name = next(iter(names)) if len(names) == 1 and not item.folders else ""
    return name if name in files.JSON_ITEM_FILES or name.endswith(".json") else None
