"""Checks what lies with a tree: in a model folder, other weights, optimisers and JSON."""

from __future__ import annotations

import functools
import json
import posixpath
from collections.abc import Callable, Container, Iterable, Iterator

from ptreecli.errors import DamageError, FormatError, UsageError
from ptreecli.findings import Finding, LeftOut
from ptreecli.formats.accounting import account
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import parse_json, parsing, refuse_stand_in
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.contents import by_folder
from ptreecli.formats.detect.examine import examine
from ptreecli.formats.detect.models import read_weights
from ptreecli.formats.folder.beside import is_from_model_folder, is_optimiser
from ptreecli.formats.folder.loaded import kind_of
from ptreecli.formats.folder.names import weights_among
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import MAX_HEADER_BYTES
from ptreecli.storage.litter import is_litter
from ptreecli.storage.store import Location
from ptreecli.tree.paths import Path

Check = Callable[[Checkpoint], Iterable[Finding]]

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".npz", ".gguf")
_MAYBE_ZIPPED = (".bin", ".pkl", ".ckpt")  # Other programs give these names to other things.
_LOADED_JSON = ("config", "token", "vocab", "index", "modules", "trainer_state")


class Beside:
    """All that lies with a checkpoint's tree. Make it before a selection drops any of that."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._stored = checkpoint, set(checkpoint.contents.files)
        self._steps = {step.name for step in checkpoint.inner_steps.values()}  # Have own verdicts.
        self._other_weights = {each.name for each in checkpoint.contents.left_out} - self._steps
        self._keys: list[str] = []
        self.checked: set[str] = set()
        if is_from_model_folder(checkpoint) or not checkpoint.faults:
            account(checkpoint)
        if any(kind_of(key) == "config" for key in checkpoint.contents.files):  # No chance folder.
            others = {each.name for each in checkpoint.contents.left_out} - self._steps
            self._other_weights |= {name for name in others if not name.startswith(".")}

    def stored(self) -> list[tuple[Path, ArrayLeaf]]:
        """The companions that the checkpoint itself holds, with checksums."""
        files = self._checkpoint.contents.files
        return [(Path(name), files[name].data) for name in files if name in self._stored]

    def files(self) -> list[Location]:
        """List the companions of a model folder and its other weights, for `check`."""
        checkpoint = self._checkpoint
        others = self._other_weights & {each.name for each in checkpoint.contents.left_out}
        found = checkpoint.location.files() if is_from_model_folder(checkpoint) else {}
        self._keys = [
            key
            for key in sorted(found)
            if key in checkpoint.contents.files
            or not others.isdisjoint((key, key.partition("/")[0]))
            if not is_litter(key)
        ]
        return [checkpoint.location / key for key in self._keys]

    def check(self, check_part: Check, vouched: Container[Location]) -> Iterator[Finding]:
        folder, by_parent = self._checkpoint.location, dict[str, list[str]]()
        for key in self._keys:
            by_parent.setdefault(posixpath.dirname(key), []).append(posixpath.basename(key))
        for parent, names in by_parent.items():
            for covered, findings in _check_files(folder / parent, names, check_part):
                self.checked.update(posixpath.join(parent, name) for name in covered)
                yield from findings
        self.checked.update(key for key in self._keys if folder / key in vouched)

    def unchecked(self) -> list[LeftOut]:
        checkpoint = self._checkpoint
        listed = {*self._keys, *(key.partition("/")[0] for key in self._keys)} & self._other_weights
        rest = sorted({*checkpoint.contents.files, *self._keys} - self._stored - self.checked)
        return [
            *[
                each
                for each in checkpoint.contents.left_out
                if each.name not in listed | self._steps
            ],
            *by_folder(dict.fromkeys(rest, "ptree has no check for this file"), self.checked),
        ]


def _check_files(
    folder: Location, names: list[str], check_part: Check
) -> Iterator[tuple[list[str], list[Finding]]]:
    """The findings on each part that ptree has a check for, with the names of its files."""
    for covered, opened in _parts(folder, names):
        try:
            part = opened()
        except (DamageError, FormatError, UsageError) as error:
            # TorchScript, say, is not damaged. But an optimiser's file is never anything else.
            if isinstance(error, DamageError) or is_optimiser(covered[0]):
                yield covered, [Finding.of(error)]
            continue
        if isinstance(part, Checkpoint):
            yield covered, list(check_part(part))
    for name in names:
        if name.endswith(".json") and ((folder / name).size() or 0) <= MAX_HEADER_BYTES:
            yield [name], _check_json(folder / name)


def _parts(folder: Location, names: list[str]) -> Iterator[tuple[list[str], Callable[[], object]]]:
    """The names of the files of each checkpoint among these, and how to open it."""
    if ranks := [name for name in names if name.endswith(".distcp")]:
        yield [*ranks, ".metadata"], functools.partial(examine, folder)
    models = [w for w in weights_among(names) if w.is_model and (w.single or w.shards)]
    for weights in models:
        yield weights.files, functools.partial(read_weights, folder, weights)
    for name in sorted(set(names).difference(*[weights.files for weights in models])):
        if name.endswith(_CHECKPOINT_SUFFIXES) or is_optimiser(name) or _is_zipped(folder / name):
            yield [name], functools.partial(examine, folder / name)


def _is_zipped(file: Location) -> bool:
    probe = Probe.of(file) if file.name.endswith(_MAYBE_ZIPPED) else None
    return probe is not None and probe.starts_with(b"PK\3\4")


def _check_json(file: Location) -> list[Finding]:
    data = file.require().read()
    try:
        refuse_stand_in(data, file)
        with parsing(file):  # As loaders read it: UTF-8, with no byte order mark.
            parse_json(data.decode(), file)
    except (DamageError, FormatError) as error:
        if any(word in file.name for word in _LOADED_JSON):
            return [Finding.of(error)]
        return [] if _is_a_log(data) else [Finding.of(error, "warning")]
    return []


def _is_a_log(data: bytes) -> bool:
    """Some trainers append one document to a `.json` file at each step."""
    try:
        return all(json.loads(line) is not None for line in data.splitlines())
    except (ValueError, RecursionError):
        return False
