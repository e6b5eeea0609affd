"""Which dots of a path lie within a dictionary's key, and which lie between two dictionaries.

A tree splits a state dict's keys, so `{"model": {"head.weight": w}}` and `{"model.head.weight": w}`
are one tree. PyTorch tells them apart. A reader therefore notes where the dictionaries were, and
the writer puts them back, or else flattens whatever holds only arrays.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents, Follower
from ptreecli.formats.pickles.objects import Call
from ptreecli.formats.torch.containers import Meter, attributes_of, members_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.paths import ROOT, Key, Path
from ptreecli.tree.stored import leaves, plain

_LAYOUT = "torch"
_CONTAINERS = (dict, list, tuple)


class StateDict(dict[Key, Any]):
    """`versions` is PyTorch's `_metadata`, by which each module tells old saves from new ones."""

    versions: Mapping[str, Any] = {}


class Nesting:
    def __init__(self) -> None:
        self._dicts: dict[str, bool] = {}  # By dotted name: whether it has dotted keys.
        self._versions: dict[str, dict[str, Any]] = {}

    @classmethod
    def of(cls, contents: Contents) -> Nesting:
        nesting, stored = cls(), contents.layout.get(_LAYOUT)
        match stored:
            case {"dicts": dict(dicts), "versions": dict(versions)}:
                nesting._dicts = dict(dicts)
                nesting._versions = {k: v for k, v in versions.items() if isinstance(v, dict)}
        return nesting

    def added_to(self, contents: Contents) -> Contents:
        if not self._dicts:
            return contents
        stored = {"dicts": self._dicts, "versions": self._versions}
        return contents.with_layout(_LAYOUT, stored)

    def below(self, root: Path) -> Nesting:
        """The nesting of a subtree. A part of a state dict stays flat."""
        nesting = Nesting()
        nesting._dicts = {"": True} | _below(self._dicts, root) if self._dicts else {}
        nesting._versions = _below(self._versions, root)
        return nesting

    def moved(self, moves: Iterable[tuple[Path, Path]], tree: Any) -> Nesting:
        """A dictionary is renamed if it is gone from `tree`, and its leaves now share another
        prefix: `model.head.weight` to `net.head.weight` renames `model`."""
        moves = list(moves) if self._dicts else []
        is_prefixed = all(old != new and _name(new).endswith(_name(old)) for old, new in moves)
        if moves and is_prefixed and _only_prefix(tree):
            self._dicts[""] = False  # Alone it is flat. Beside other values, the prefix is a key.
        gone = self._dicts.keys() - _node_names(tree) if moves else set()
        renames: dict[str, set[str]] = {}
        for source, result in moves if gone else ():
            old, new = _name(source), _name(result)
            for name in gone.intersection(_prefixes(old)):
                if new.endswith(key := old[len(name) :]):
                    renames.setdefault(name, set()).add(new.removesuffix(key))
        for name, (new, *others) in renames.items():
            if not others:
                self._dicts[new] = self._dicts[name] or self._dicts.get(new, False)
                self._versions |= {new: self._versions[name]} if name in self._versions else {}
        return self

    def within(self, tree: Any) -> Nesting:
        """Without the names of what is gone, which an output must not give away."""
        present = {"", *_node_names(tree)} if self._dicts else set()
        self._dicts = {name: x for name, x in self._dicts.items() if name in present}
        self._versions = {name: x for name, x in self._versions.items() if name in present}
        return self

    def is_state(self, tree: Any) -> bool:
        """Whether it holds state dicts or other values, as opposed to being a state dict."""
        return not self._dicts.get("") and (len(self._dicts) > 1 or not _is_weights(plain(tree)))

    def key_prefix(self, tree: Any) -> None:
        """A prefix that all names share becomes the key of their state dict."""
        if self._dicts and (key := _only_prefix(tree)) and f".{key}" not in self._dicts:
            self._dicts |= {"": False, f".{key}": True}
            versions = self._versions.pop("", {}).items()
            self._versions[f".{key}"] = {name.removeprefix(f"{key}."): x for name, x in versions}

    def add(self, other: Nesting, tree: Any) -> None:
        """Take over the dictionaries of `other` that lie where `tree`, this one's, has nothing."""
        if self._dicts and (new := other._dicts.keys() - self._dicts.keys()):
            new -= _node_names(tree)
            self._dicts |= {name: dots for name, dots in other._dicts.items() if name in new}
            self._versions |= {name: x for name, x in other._versions.items() if name in new}

    def note_dict(self, path: Path, keys: Iterable[Key]) -> None:
        has_dots = any(isinstance(key, str) and "." in key for key in keys)
        self._dicts[_name(path)] = has_dots or self._dicts.get(_name(path), False)

    def note_held(self, node: Any, name: str = "", is_member: bool = False) -> bool:
        """Note the state dicts in a container in memory, and the dictionaries around and in them.
        Others may be names that `load` has split. Returns whether there was any."""
        is_dict = isinstance(node, dict)
        modules = vars(node).get("_metadata") if isinstance(node, OrderedDict) else None
        found = is_inside = is_member or modules is not None
        for key, child in node.items() if is_dict else enumerate(node):
            has_dots = type(key) is str and "." in key
            found = found or has_dots
            if isinstance(child, _CONTAINERS):
                found |= self.note_held(child, f"{name}.{key}", is_inside or has_dots)
        if found and is_dict:
            # Dots alone prove no state dict.
            self._dicts[name] = modules is not None and any("." in str(key) for key in node)
            if modules:
                self._note_modules(name, modules, lambda x: x if isinstance(x, dict) else None)
        return found

    def note_versions(self, path: Path, state_dict: Call, meter: Meter) -> None:
        attributes = attributes_of(state_dict.state, meter) or {}
        self._note_modules(_name(path), attributes.get("_metadata"), lambda x: members_of(x, meter))

    def _note_modules(self, name: str, modules: Any, members: Callable[[Any], Any]) -> None:
        versions = {}
        for module, entry in (members(modules) or {}).items():
            version = (members(entry) or {}).get("version")
            if type(version) is int and 1 < version < 1 << 31:  # No module tells 1 from none.
                versions[str(module)] = {"version": version}
        if versions:
            self._versions[name] = versions

    def restored(self, tree: Any) -> Any:
        """`tree` in plain containers, with dotted keys in its state dicts."""
        return self._restored(plain(tree), ROOT)

    def _restored(self, node: Any, path: Path) -> Any:
        if isinstance(node, list | tuple):
            return type(node)([self._restored(x, path / at) for at, x in enumerate(node)])
        if not isinstance(node, dict):
            return node
        is_named = all(isinstance(key, str) for key in node)
        is_flat = is_named and (
            self._dicts.get(_name(path)) or all(map(_is_weights, node.values()))
        )
        members = StateDict()
        members.versions = self._versions.get(_name(path), {})
        for keys, child in self._members(node, path) if is_flat else _children(node):
            key = ".".join(map(str, keys)) if is_flat else keys[0]
            if key in members:
                message = f"this and another leaf would both be named {key!r}"
                hint = "Rename one with `rename`, or write zarr."
                raise UsageError(message, path=Path(*path.keys, *keys), hint=hint)
            members[key] = self._restored(child, Path.of((*path.keys, *keys)))
        return members

    def _members(self, node: Any, path: Path) -> Iterator[tuple[tuple[Key, ...], Any]]:
        for (key,), child in _children(node):
            if self._is_part_of_key(child, path / key):
                yield from (((key, *keys), x) for keys, x in self._members(child, path / key))
            else:
                yield (key,), child

    def _is_part_of_key(self, node: Any, path: Path) -> bool:
        if not isinstance(node, dict | list | tuple) or not node or _name(path) in self._dicts:
            return False
        # From PyTorch, a list was a list. From JAX, it is layers.
        is_named = isinstance(node, dict) and all(isinstance(key, str) for key in node)
        return is_named or not self._dicts


class Dictionaries(Follower):
    def below(self, contents: Contents, root: Path) -> Contents:
        return Nesting.of(contents).below(root).added_to(contents)

    def moved(self, contents: Contents, moves: Iterable[tuple[Path, Path]]) -> Contents:
        return Nesting.of(contents).moved(moves, contents.tree).added_to(contents)

    def joined(self, contents: Contents, inputs: Sequence[Contents]) -> Contents:
        nesting, *others = nestings = [*map(Nesting.of, inputs)]
        trees = [each.tree for each in inputs]
        if _LAYOUT in contents.layout and any(map(Nesting.is_state, nestings, trees)):
            for each, tree in zip(nestings, trees, strict=True):
                each.key_prefix(tree)
        for each in others:
            nesting.add(each, trees[0])
        return nesting.added_to(contents)


def _name(path: Path) -> str:
    """A dotted name, which is the same for the keys `a`, `b` and for the key `a.b`."""
    return "".join([f".{key}" for key in path.keys])


def _prefixes(name: str) -> list[str]:
    """The names of the nodes on the way to this one, from the root's."""
    return [*itertools.accumulate(name.split(".")[:-1], "{}.{}".format)]


def _node_names(tree: Any) -> set[str]:
    names = [_name(path) for path, _ in leaves(tree)]
    return {*names, *[prefix for name in names for prefix in _prefixes(name)]}


def _below(by_name: Mapping[str, Any], root: Path) -> dict[str, Any]:
    top = _name(root)
    return {name[len(top) :]: x for name, x in by_name.items() if f"{name}.".startswith(f"{top}.")}


def _children(node: Any) -> list[tuple[tuple[Key, ...], Any]]:
    pairs = node.items() if isinstance(node, dict) else enumerate(node)
    return [((key,), child) for key, child in pairs]


def _only_prefix(tree: Any) -> Key | None:
    """The first key of all paths, if the tree holds only arrays."""
    root = plain(tree)
    is_one = isinstance(root, dict) and len(root) == 1 and _is_weights(root)
    return next(iter(root)) if is_one else None


def _is_weights(node: Any) -> bool:
    """Whether it holds only arrays, and no state dict that is flat already."""
    if not isinstance(node, dict | list | tuple) or not node:
        return isinstance(node, ArrayLeaf)
    return all("." not in str(key) and _is_weights(child) for (key,), child in _children(node))
