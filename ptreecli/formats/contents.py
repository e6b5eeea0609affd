"""All that a checkpoint holds, as one value. Readers make it, edits change it, writers take it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ptreecli.findings import LeftOut
from ptreecli.formats.companions import Companion
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.storage.store import Location, folders_above
from ptreecli.tree.branches import lookup
from ptreecli.tree.nodes import ABSENT
from ptreecli.tree.paths import Key, Path, quote
from ptreecli.tree.stored import leaves

_LISTS = ("leaves", "arrays", "named")


class Attachment(NamedTuple):
    """A JSON item of an Orbax step: its document, and how Orbax had stored it."""

    value: Any
    file: str
    handler: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Contents:
    tree: Any
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The user's own."""
    attachments: Mapping[str, Attachment] = field(default_factory=dict)
    items: tuple[str, ...] = ()
    """Orbax's names for the tree, or for its top-level parts."""
    files: Mapping[str, Companion] = field(default_factory=dict)
    """By their keys below the checkpoint's folder."""
    attributes: Mapping[tuple[Key, ...], Mapping[str, Any]] = field(default_factory=dict)
    """Of zarr groups, by path."""
    layout: Mapping[str, Any] = field(default_factory=dict)
    """JSON, in which a reader tells its own format's writer more."""
    left_out: Sequence[LeftOut] = ()
    sources: Sequence[Location] = ()
    """The checkpoints that it is made from."""
    original: Contents | None = None
    """The contents that its model files were written for, once the tree is another."""
    is_part: bool = False
    """It was cut out of a larger tree on purpose."""

    @functools.cached_property
    def leaves(self) -> Sequence[tuple[Path, Any]]:
        return leaves(self.tree)

    @functools.cached_property
    def arrays(self) -> Sequence[tuple[Path, ArrayLeaf]]:
        return [each for each in self.leaves if isinstance(each[1], ArrayLeaf)]

    @functools.cached_property
    def named(self) -> Mapping[str, ArrayLeaf]:
        """The arrays by their dotted names."""
        return {str(path): leaf for path, leaf in self.arrays}

    @property
    def unedited(self) -> Contents:
        return self.original or self

    def replace(self, **fields: Any) -> Contents:
        other = dataclasses.replace(self, **fields)
        if other.tree is self.tree:  # A large tree takes long to go through.
            vars(other).update({name: vars(self)[name] for name in _LISTS if name in vars(self)})
        return other

    def with_tree(self, tree: Any) -> Contents:
        """For a tree in which nothing has moved; else see `editing.contents`."""
        return self if tree is self.tree else self.replace(tree=tree, original=self.unedited)

    def with_files(self, files: Mapping[str, Companion], spare: Container[str] = ()) -> Contents:
        """With these too, and without the `spare` ones, whose loss is no loss."""
        kept = {key: file for key, file in self.files.items() if key not in spare}
        return self.replace(files={**kept, **files})

    def leaving_out(self, names: Iterable[str], reason: str) -> Contents:
        lost = [LeftOut(name, reason) for name in names]
        return self.replace(left_out=[*self.left_out, *lost]) if lost else self

    def without_files(self, keys: Iterable[str], reason: str) -> Contents:
        lost = dict.fromkeys(sorted(keys), reason)
        files = {key: file for key, file in self.files.items() if key not in lost}
        return self.replace(files=files, left_out=[*self.left_out, *by_folder(lost, files)])

    def with_layout(self, format: str, layout: Any) -> Contents:
        others = {name: each for name, each in self.layout.items() if name != format}
        return self.replace(layout=others | ({format: layout} if layout else {}))

    def within(self, text: str) -> str:
        """A path or a pattern in the tree. A step's only item is the root, but may be named too."""
        if len(self.items) != 1 or lookup(self.tree, Path(*self.items))[1] is not ABSENT:
            return text
        item = quote(self.items[0])
        return "" if text == item else text.removeprefix(item + ".")


class Follower:
    """Keeps one kind of companion true. Each method gets contents with the new tree already."""

    def below(self, contents: Contents, root: Path) -> Contents:
        """The tree is now what lay at `root`."""
        return contents

    def moved(self, contents: Contents, moves: Iterable[tuple[Path, Path]]) -> Contents:
        """Leaves have moved from the first path to the second."""
        return contents

    def joined(self, contents: Contents, inputs: Sequence[Contents]) -> Contents:
        """The tree is made of these. Until now it has the companions of the first."""
        return contents


def by_folder(reasons: Mapping[str, str], kept: Iterable[str] = ()) -> list[LeftOut]:
    """These files as left out. A folder in which nothing is `kept` stands for all that it holds."""
    shared = {parent for key in (kept if reasons else ()) for parent in folders_above(key)}
    found: dict[str, str] = {}
    for key, reason in reasons.items():
        found.setdefault(next((at for at in folders_above(key) if at not in shared), key), reason)
    return [LeftOut(*each) for each in found.items()]


def passed_over(given: Contents, keys: Iterable[str], reason: str) -> list[LeftOut]:
    """Files of one of several inputs, as left out of what is made of them all."""
    lost = dict.fromkeys(keys, reason)
    return [named_in(given, each) for each in by_folder(lost, given.files.keys() - lost)]


def named_in(given: Contents, lost: LeftOut) -> LeftOut:
    return lost._replace(name=f"{given.sources[0]}/{lost.name}") if given.sources else lost
