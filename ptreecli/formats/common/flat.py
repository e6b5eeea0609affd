"""Trees in formats that hold only named arrays. Our own files keep the walk beside them."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ptreecli.errors import FormatError, PtreeError, UsageError
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common import manifest as description
from ptreecli.formats.common.documents import compact_json, parsing
from ptreecli.formats.contents import Contents
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import MAX_LEAVES, check_limit
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import from_names


def flat_names(contents: Contents, format: str) -> dict[str, tuple[Path, ArrayLeaf]]:
    """The arrays of a tree by their dotted names."""
    named: dict[str, tuple[Path, ArrayLeaf]] = {}
    for path, leaf in contents.arrays:
        name = str(path)
        if not name:
            hint = "Give it a name with `rename` '=NAME'."
            raise UsageError(f"{format} cannot hold an array with no name", path=path, hint=hint)
        if name in named:
            raise UsageError(
                f"this and {named[name][0].quoted()} would both be named {name!r} in {format}",
                path=path,
                hint="Rename one with `rename`, or write zarr.",
            )
        if not name.isascii() and name != name.encode(errors="replace").decode():
            raise UsageError(f"{format} cannot hold a name that is not valid Unicode", path=path)
        named[name] = path, leaf
    return named


def walk_text(contents: Contents) -> str:
    """Of the layouts only PyTorch's, without which the tree does not say where its names end."""
    nesting = {name: each for name, each in contents.layout.items() if name == "torch"}
    return compact_json(description.describe(contents.replace(layout=nesting), lambda path: {}))


def set_tree(checkpoint: Checkpoint, arrays: Mapping[str, ArrayLeaf], walk: str | None) -> None:
    """Give `checkpoint` the tree that `walk` describes, or else the one that the names spell."""
    file = checkpoint.location
    check_limit("the number of arrays", len(arrays), MAX_LEAVES, file)
    checkpoint.stored_bytes = sum(leaf.stored_bytes or 0 for leaf in arrays.values())
    if walk is not None and not checkpoint.faults:
        unclaimed, record = dict(arrays), None
        try:
            with parsing(file):
                record = json.loads(walk)
                recorded = description.recover(
                    record, file, lambda path, _: unclaimed.pop(str(path))
                )
            if unclaimed:
                raise FormatError(f"it does not list {next(iter(unclaimed))!r}")
        except PtreeError as error:
            if isinstance(record, dict) and type(record.get("version")) is int:
                description.check_version({"version": max(record["version"], 1)}, file)
            checkpoint.findings.append(_stale_walk(error, file))
        else:
            added = {k: v for k, v in checkpoint.metadata.items() if k != "format"}
            checkpoint.contents = recorded.replace(metadata={**added, **recorded.metadata})
            return
    checkpoint.tree = from_names(arrays)


def _stale_walk(error: PtreeError, file: object) -> Finding:
    # Other tools copy metadata along while they change the arrays, so this need not be damage.
    return Finding(
        "warning",
        "stale-walk",
        f"the tree that ptree recorded does not fit the arrays ({error.message}); "
        "only the arrays are read, by their names",
        str(file),
        hint="If no other tool has rewritten the file, it is damaged.",
    )
