"""Holds a checkpoint against another one, or against a lock file."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import np
from ptreecli.errors import FETCH_AGAIN, FormatError, PtreeError, reporting
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.shards import is_index
from ptreecli.formats.detect.examine import examine, run_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import MAX_MANIFEST_BYTES, check_limit
from ptreecli.ops.diff import companions
from ptreecli.ops.diff.changes import Change, describe, fold_changes, key_type, pair_up, same_value
from ptreecli.ops.open import Selection, Where, open_all
from ptreecli.ops.validate import lock_file
from ptreecli.ops.validate.lock_file import Listed, LockFile
from ptreecli.storage.locate import locate
from ptreecli.storage.store import Location
from ptreecli.tree.layers import Fold
from ptreecli.tree.paths import Path
from ptreecli.units import plural

_CODES = {
    "removed": "missing-leaf",
    "added": "extra-leaf",
    "structure": "wrong-structure",
    "shape": "wrong-shape",
    "dtype": "wrong-dtype",
    "values": "wrong-content",
}


class Reference(NamedTuple):
    """What checkpoints must agree with. Only a lock file with digests speaks of content."""

    location: Location
    lock: LockFile

    @classmethod
    def open(cls, where: Where, step: int | str | None = None) -> Reference:
        """`step` applies if `where` is a run."""
        location = locate(where)
        data = _lock_file_bytes(where, location)
        if data is not None:
            return cls(location, lock_file.parse(data, location))
        if step is not None and not run_of(examine(location)):
            step = None
        (checkpoint,) = open_all([where], Selection(step))
        labels = companions.attributes(checkpoint.contents)
        return cls(location, LockFile(checkpoint.tree, False, checkpoint.format, None, {}, labels))

    def as_checkpoint(self) -> Checkpoint:
        """A new one each time, for the reading options to narrow."""
        checkpoint = Checkpoint(self.lock.format or "", self.location)
        checkpoint.tree = self.lock.tree
        return checkpoint


def _lock_file_bytes(where: Where, location: Location) -> bytes | None:
    probe = Probe.of(location)
    if probe is None and os.path.exists(where):  # A pipe, as from `<(ptree inspect ...)`.
        with reporting("read", location), open(where, "rb") as pipe:
            return pipe.read(MAX_MANIFEST_BYTES)
    if probe is None or probe.head is None or is_index(location.name):
        return None
    if not probe.is_named(".json", ".lock"):
        try:
            examine(location)
            return None
        except FormatError:
            text = probe.head.decode("utf-8-sig", "replace")
            if not text.lstrip().startswith("{"):
                raise
    span = location.require()
    check_limit("the size of the lock file", span.length, MAX_MANIFEST_BYTES, location)
    return span.read()


class Matching:
    """One checkpoint beside the tree that `reference` wants. Leaves at `damaged` are passed over,
    since they have been reported."""

    def __init__(
        self, checkpoint: Checkpoint, wanted: Any, reference: Reference, damaged: Collection[Path]
    ) -> None:
        self._checkpoint, self._wanted, self._reference = checkpoint, wanted, reference
        alike, changes = pair_up(wanted, checkpoint.tree)
        if reference.lock.format == checkpoint.format:  # Then both could record a key's type.
            changes += [Change(p, "dtype", a, b) for p, a, b in alike if key_type(a) != key_type(b)]
        skipped = set(map(str, damaged))  # The two trees may type a number in a path differently.
        self._alike = [pair for pair in alike if str(pair[0]) not in skipped]
        self._changes = [
            c for c in changes if str(c.path) not in skipped and c.second is not DAMAGED
        ]
        self._paths = {id(leaf): path for path, leaf in checkpoint.leaves()}

    @property
    def digested(self) -> set[Path]:
        """The arrays of the checkpoint whose digests are needed."""
        return {
            self._paths[id(actual)]
            for _, wanted, actual in self._alike
            if isinstance(wanted, Listed) and wanted.sha256 and isinstance(actual, ArrayLeaf)
        }

    def findings(self, digests: Mapping[Path, str] | None) -> list[Finding]:
        """With no `digests`, content is left out."""
        changes, extras = list(self._changes), []
        if digests is not None:
            changes += [
                Change(path, "values", wanted, actual)
                for path, wanted, actual in self._alike
                if not self._has_content(wanted, actual, digests)
            ]
            extras = [*self._changed_extras(), *self._changed_files()]
        folds = fold_changes(changes, self._wanted, self._checkpoint.tree)
        return [*map(self._finding, folds), *self._changed_attributes(), *extras]

    def _has_content(self, wanted: Any, actual: Any, digests: Mapping[Path, str]) -> bool:
        if not isinstance(wanted, Listed):
            actual = actual.read().item() if isinstance(actual, ArrayLeaf) else actual
            return _as_listed(wanted) == _as_listed(actual) or same_value(wanted, actual)
        if isinstance(actual, ArrayLeaf):
            return wanted.sha256 == digests.get(self._paths[id(actual)], wanted.sha256)
        try:
            data = np.asarray(actual, wanted.dtype).tobytes()
        except OverflowError:
            return False
        return wanted.sha256 in (None, hashlib.sha256(data).hexdigest())

    def _changed_attributes(self) -> Iterator[Finding]:
        contents, listed = self._checkpoint.contents, self._reference.lock.attributes
        now = json.loads(_as_listed(companions.attributes(contents))) if listed else {}
        wanted = json.loads(_as_listed(listed))
        for path, _, name, should, actual in companions.attribute_changes(wanted, now, contents):
            message = (
                f"{name} of {path} is {actual or 'missing'}, and should be {should or 'absent'}"
            )
            yield self._error("wrong-attribute", message, self._checkpoint.location)

    def _changed_files(self) -> Iterator[Finding]:
        contents, listed = self._checkpoint.contents, self._reference.lock.files
        with suppress(PtreeError):  # A file that cannot be read has its own finding.
            now = companions.digests(contents) if listed and not contents.is_part else {}
            for key in companions.comparable(listed, now):
                if listed.get(key) != now.get(key):
                    message = "differs from the lock file's" if key in now else "is missing"
                    message = message if key in listed else "is not expected"
                    yield self._error("wrong-file", message, f"{self._checkpoint.location}/{key}")

    def _error(self, code: str, message: str, file: object) -> Finding:
        hint = f"If this is meant, update {self._reference.location}."
        return Finding("error", code, message, str(file), hint=hint)

    def _changed_extras(self) -> Iterator[Finding]:
        """Another format keeps other metadata, so only a checkpoint of the same one is asked."""
        checkpoint, lock = self._checkpoint, self._reference.lock
        now = {"metadata": dict(checkpoint.metadata), "attachments": checkpoint.attachments}
        for name, listed in lock.extras.items() if lock.format == checkpoint.format else ():
            if _as_listed(now[name]) != _as_listed(listed):
                message = f"the {name} and that in {self._reference.location} differ"
                hint = "`ptree inspect --json` shows it. The tree itself is not affected."
                file = str(checkpoint.location)
                yield Finding("warning", "changed-metadata", message, file, hint=hint)

    def _finding(self, fold: Fold[Change]) -> Finding:
        change, count = fold.members[0], len(fold.members)
        wanted, actual = describe(change.first), describe(change.second)
        hint = f"If this is meant, update {self._reference.location}."
        if change.kind in ("removed", "added"):
            word = "missing" if change.kind == "removed" else "not expected"
            leaf = wanted if change.kind == "removed" else actual
            message = f"{word} ({leaf if count == 1 else plural(count, 'leaf', 'leaves')})"
        elif change.kind == "values" and isinstance(change.first, Listed):
            message = "has another SHA-256 than the lock file"
            hint = f"{FETCH_AGAIN} {hint}"
        else:
            message = f"is {actual}, and should be {wanted}"
        path = change.path
        if count > 1:
            # The finding lies at the parent of all members, and the message spells the rest.
            keys = zip(*[member.path.keys for member in fold.members], strict=False)
            shared = len(list(itertools.takewhile(lambda each: len(set(each)) == 1, keys)))
            depth = max(min(shared, len(fold.segments)) - 1, 0)
            path = Path.of(path.keys[:depth])
            message = f"{fold._replace(segments=fold.segments[depth:]).label} {message}"
        file = str(self._checkpoint.location)
        where = path if path or count == 1 else None
        return Finding("error", _CODES[change.kind], message, file, where, hint=hint)


def _as_listed(value: Any) -> str:
    """A value as JSON keeps it: a NaN loses its payload, and is spelled as a string."""
    parts = [value.real, value.imag] if isinstance(value, complex) else value
    text = json.dumps(parts, default=lambda leaf: getattr(leaf, "value", repr(leaf)))
    names = {"NaN": "nan", "Infinity": "inf", "-Infinity": "-inf"}
    return json.dumps(json.loads(text, parse_constant=names.get), sort_keys=True)
