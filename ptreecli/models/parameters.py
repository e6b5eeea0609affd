"""A model's arrays as its loader sees them: renamed, tied, stacked by expert, fused or split."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ptreecli.arrays.windows import Shape
from ptreecli.editing import arrays as views
from ptreecli.editing.quantized import meaningless
from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, read_config
from ptreecli.formats.folder.layout import models_in
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.ties import are_equal
from ptreecli.models.architectures import Tensor, architecture, is_in_layer
from ptreecli.models.consistency import HEAD, embeddings
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

# For a model that the table of architectures does not have.
_HEAD = re.compile(
    r"(.*\.)?(lm_head|embed_out|output|(lm_head|predictions)\.decoder)\.(weight|bias)"
)
_PLAIN = Tensor("", "", None, None, None, None, (), False, None, None, None, False, False)

Change = Callable[[ArrayLeaf, int | None, bool], ArrayLeaf]
"""Takes a parameter or one expert of it, that expert's number, and whether it is transposed."""


@dataclass(eq=False)
class _Slot:
    """Tied names share one."""

    leaf: ArrayLeaf


class Parameters:
    """Those of the model in `folder`. Methods take any name that its loader would."""

    def __init__(self, contents: Contents, folder: str = "") -> None:
        self.folder, self._tree, start = folder, contents.tree, f"{folder}." if folder else ""
        others = tuple([f"{each.folder}." for each in models_in(contents) if each.folder != folder])
        self.stored = {
            name.removeprefix(start): (path, leaf)
            for path, leaf in contents.arrays
            if (name := str(path)).startswith(start) and not name.startswith(others)
        }
        self.config = read_config(contents, f"{folder}/{CONFIG}".lstrip("/")) or {}
        self.architecture = architecture(self.config)
        self._slots = {name: _Slot(leaf) for name, (_, leaf) in self.stored.items()}
        self.loaded: dict[str, list[Tensor]] = {}
        for name in [*self.stored]:
            self._list(name)
        self.ties = {name: source for name, source in self._stated_ties() if name != source}
        """The loaded names that take their value from another."""
        for pair in self.ties.items():
            for name, other in (pair, pair[::-1]):
                if name not in self.loaded and other in self.loaded:
                    self._slots[self._list(self._stored_as(name))] = self._slot(other)
        self._implied = [name for name in self._slots if name not in self.stored]
        slots = {path.quoted(): self._slots[name] for name, (path, _) in self.stored.items()}
        for name, (_, leaf) in self.stored.items():
            self._slots[name] = slots.get(leaf.facts.tie or "", self._slots[name])
        self._is_untied = False

    def _read(self, name: str) -> list[Tensor]:
        return self.architecture.read(name) if self.architecture else []

    def _list(self, stored: str) -> str:
        for tensor in self._read(stored) or [_PLAIN._replace(stored=stored, loaded=stored)]:
            self.loaded.setdefault(tensor.loaded, []).append(tensor)
        return stored

    def _stored_as(self, name: str) -> str:
        known = self.architecture.tensors() if self.architecture else ()
        return next((each.stored for each in known if each.loaded == name), name)

    def _stated_ties(self) -> list[tuple[str, str]]:
        if known := self.architecture:
            tensors = known.tensors() if known.is_tied(self.config) else ()
            return [(x.loaded, x.tied_to) for x in tensors if x.tied_to and "#" not in x.loaded]
        heads = [name for name in self.stored if _HEAD.fullmatch(name) and name.endswith("weight")]
        heads = [name for name in heads if not is_in_layer(name)]
        is_tied = self.config.get("tie_word_embeddings", not heads)
        return [(next(iter(heads), HEAD), table) for table in self._tables[:1] if is_tied]

    @cached_property
    def _tables(self) -> list[str]:
        return [*embeddings({name: leaf for name, (_, leaf) in self.stored.items()})]

    def tensors(self, name: str) -> list[Tensor]:
        """The stored arrays that make up a parameter; none if the model has no such thing."""
        if name in self.loaded:
            return self.loaded[name]
        for each in self._read(name):
            found = self.loaded.get(each.loaded, [])
            layout = each.expert, each.part, each.holds, each.transposed, each.is_opaque
            if layout == (None, None, None, False, False):
                return found
            # Before transformers 5, a model's parameters were the arrays that it stores.
            for same in () if name in self._slots else found:
                if same._replace(stored=name) == each:
                    return [_PLAIN._replace(stored=same.stored, loaded=name)]
        return [_PLAIN._replace(stored=name, loaded=name)] if name in self._slots else []

    def shape(self, name: str) -> Shape | None:
        if not (tensors := self.tensors(name)):
            return None
        first, shape = tensors[0], [*self._slots[tensors[0].stored].leaf.shape]
        count = len({each.expert for each in tensors})
        if first.is_opaque or len(tensors) != count * (first.part.of if first.part else 1):
            message = "its loader rearranges it in a way that ptree does not follow"
            hint = "Fold the adapter with PEFT's merge_and_unload."
            raise UsageError(message, path=self.path(first.stored), hint=hint)
        if first.transposed:
            shape[-2:] = shape[:-3:-1]
        if (share := first.part or first.holds) and len(shape) >= -share.axis:
            extent = shape[share.axis]
            shape[share.axis] = extent * share.of if first.part else extent // share.of
        return tuple(shape if first.expert is None else [count, *shape])

    def vocabulary_axis(self, name: str) -> int | None:
        """The axis that has a row for each token."""
        if read := self._read(name):
            return read[0].vocabulary_axis
        shape, size = self.shape(name) or (), self.config.get("vocab_size")
        if is_in_layer(name):
            return None
        is_named = name in self._tables or (_HEAD.fullmatch(name) and self._tables)
        return 0 if is_named else shape.index(size) if shape.count(size) == 1 else None

    def vocabulary_axes(self) -> dict[str, int]:
        """Of the stored arrays that have a row for each token."""
        axes = {name: self.vocabulary_axis(name) for name in self.stored}
        return {n: x for n, x in axes.items() if x is not None and x < self.stored[n][1].ndim}

    def path(self, stored: str) -> Path:
        if stored in self.stored:
            return self.stored[stored][0]
        is_flat = any("." in str(key) for path, _ in self.stored.values() for key in path)
        keys = [stored] if is_flat else stored.split(".")
        return Path(*filter(None, [self.folder]), *keys)

    def _slot(self, name: str) -> _Slot:
        return self._slots[self.tensors(name)[0].stored]

    def owner(self, name: str) -> str:
        """The same for names that are tied. A file may hold both of them."""
        tensor = self.tensors(name)[0]
        source = self.ties.get(tensor.loaded, tensor.loaded)
        for each in [x for x, y in self.ties.items() if y == source and x in self.loaded]:
            one, other = self._slot(source), self._slot(each)
            if one is not other and not self._is_untied and are_equal(one.leaf, other.leaf):
                self._slots[self.loaded[each][0].stored] = one
        is_shared = source in self.loaded and self._slot(source) is self._slot(name)
        return source if is_shared else tensor.loaded

    def untie(self, name: str) -> None:
        for tensor in self.tensors(name):
            slot = self._slots[tensor.stored]
            group = [x for x in {*self.ties, *self.ties.values()} if x in self.loaded]
            if tensor.loaded in group and sum(self._slot(x) is slot for x in group) > 1:
                self._is_untied = True
            self._slots[tensor.stored] = _Slot(slot.leaf)

    def add(self, name: str, leaf: ArrayLeaf) -> None:
        stored = self._list(self._stored_as(name))
        self._slots[stored] = _Slot(leaf)

    def update(self, name: str, change: Change, *, as_float: bool = True) -> list[str]:
        """Returns the stored names that have changed."""
        experts: dict[int | None, list[Tensor]] = {}
        for tensor in self.tensors(name):
            if as_float and not self._slots[tensor.stored].leaf.element.is_weight:
                raise meaningless(self.path(tensor.stored))
            experts.setdefault(tensor.expert, []).append(tensor)
        for expert, tensors in experts.items():
            first, slots = tensors[0], [self._slots[each.stored] for each in tensors]
            share = first.part or first.holds
            if share is None:
                slots[0].leaf = change(slots[0].leaf, expert, first.transposed)
                continue
            axis = {-1: -2, -2: -1}.get(share.axis, share.axis) if first.transposed else share.axis
            if first.holds:
                parts = views.split(slots[0].leaf, share.of, axis, None)
                parts[share.number] = change(parts[share.number], expert, first.transposed)
                slots[0].leaf = views.concatenated(parts, axis, None)
                continue
            slots = [self._slots[x.stored] for x in sorted(tensors, key=lambda x: x.part or share)]
            if len({each.leaf.signature for each in slots}) > 1:
                raise UsageError("is unlike what it is fused with", path=self.path(first.stored))
            whole = views.concatenated([each.leaf for each in slots], axis, None)
            parts = views.split(change(whole, expert, first.transposed), share.of, axis, None)
            for slot, part in zip(slots, parts, strict=True):
                slot.leaf = part
        return [each.stored for each in self.tensors(name)]

    def unstored(self) -> list[tuple[str, ArrayLeaf]]:
        """The arrays that the loader makes by tying them to another."""
        return [(name, self._slots[name].leaf) for name in self._implied]

    def tree(self) -> Any:
        """All of the tree, with the changes."""
        grafts, first = [], dict[_Slot, str]()
        noted = {name for name, (_, leaf) in self.stored.items() if leaf.facts.tie}
        # One setting ties all or nothing, so once a tie is broken, every name is stored.
        written = [name for name in self._slots if self._is_untied or name not in self._implied]
        for name in sorted(written, key=noted.__contains__):
            slot, old = self._slots[name], self.stored.get(name, (None, None))[1]
            owner = first.setdefault(slot, name)
            tie = self.path(owner).quoted() if name in noted and owner != name else None
            leaf = slot.leaf if tie == slot.leaf.facts.tie else slot.leaf.annotated(tie=tie)
            if leaf is not old:
                grafts.append((self.path(name), leaf))
        return surgery.graft_all(self._tree, grafts, replace=True)


def vocabulary_axes(contents: Contents) -> dict[str, int]:
    return Parameters(contents).vocabulary_axes()
