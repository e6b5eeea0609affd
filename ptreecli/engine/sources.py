"""The checks on a job's inputs that come before any array data is read."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Sequence

from ptreecli.errors import DamageError, warn
from ptreecli.findings import Finding
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.storage.mounted import outermost
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location, Store
from ptreecli.tree.paths import Path
from ptreecli.units import format_size, plural

Arrays = Sequence[tuple[Path, ArrayLeaf]]

_MOST_WARNINGS = 5


def sources_of(arrays: Arrays) -> Arrays:
    """The stored or held leaves at the bottom of these. Many arrays may be cut from one that has
    many inputs, so each input is passed through once, and comes with the first such path."""
    seen, found = set[ArrayLeaf](), []

    def visit(path: Path, leaf: ArrayLeaf) -> None:
        for each in leaf.inputs:
            if each not in seen:
                seen.add(each)
                if each.inputs:
                    visit(path, each)
                else:
                    found.append((path, each))

    for array in arrays:
        if array[1].inputs:
            visit(*array)
        else:
            found.append(array)
    return found


def origins(arrays: Arrays) -> set[Location]:
    """The files and folders that these arrays are read from."""
    stored = {source.origin for _, source in sources_of(arrays)}
    return {outermost(origin) for origin in stored if origin is not None}


def is_remote(arrays: Arrays) -> bool:
    return any(origin.store.remote for origin in origins(arrays))


def find_faults(arrays: Arrays, *, thorough: bool) -> list[Finding]:
    def faults(array: tuple[Path, ArrayLeaf]) -> list[Finding]:
        found = [*array[1].faults(thorough=thorough)]
        return found and [each._replace(path=array[0]) for each in found]

    arrays = sources_of(arrays)
    remote = [origin for origin in origins(arrays) if origin.store.remote]
    _list_folders(remote)
    found = ask_each(remote[0], faults, arrays) if remote and thorough else map(faults, arrays)
    return [finding for each in found for finding in each]


def _list_folders(remote: Iterable[Location]) -> None:
    """One listing for each checkpoint, in place of a request for each file's size."""
    folders: dict[Store, list[str]] = {}
    for store, key in remote:
        if key not in store.seen:
            folders.setdefault(store, []).append(key)
    for store, keys in folders.items():
        store.files(posixpath.commonpath(keys))


def check_sources(arrays: Arrays, budget: int) -> None:
    """Refuse arrays whose data is known to be missing, and warn of what is doubtful or costly."""
    findings = find_faults(arrays, thorough=False)
    for found in findings:
        if found.severity == "error":
            where = {"file": found.file, "path": found.path, "hint": found.hint}
            raise DamageError(found.message, code=found.code, chunk=found.chunk, **where)
    # A dataset's writer leaves out the chunks that hold no data.
    labelled = (
        {path for path, x in arrays if x.facts.dimension_names or not x.shape}
        if findings
        else set()
    )
    warn_of(x for x in findings if not (x.code == "absent-chunks" and x.path in labelled))
    path, leaf = max(arrays, key=lambda array: array[1].overhead, default=(None, None))
    if path is not None and leaf is not None and leaf.overhead > budget:
        message = (
            f"{path.quoted()}: its chunks cannot be streamed within {format_size(budget)}, the "
            f"budget, so reading one takes about {format_size(leaf.overhead)}"
        )
        warn(message)


def warn_of(findings: Iterable[Finding]) -> None:
    messages = [finding.summary for finding in findings]
    if len(messages) > _MOST_WARNINGS:
        rest = plural(len(messages) - _MOST_WARNINGS, "more finding")
        messages[_MOST_WARNINGS:] = [f"and {rest}, which `ptree validate` lists"]
    for message in messages:
        warn(message)
