"""How a dataset's labels follow edits: its attributes and coordinates are part of its data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Window
from ptreecli.editing.arrays import sliced
from ptreecli.findings import Finding
from ptreecli.formats import labels
from ptreecli.formats.common.documents import compact_json, parsing
from ptreecli.formats.contents import Contents, Follower
from ptreecli.formats.labels import attributes_of, labelled
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray
from ptreecli.lazy.ties import are_equal
from ptreecli.lazy.views import SlicedArray
from ptreecli.refusals import refuse
from ptreecli.tree import surgery
from ptreecli.tree.branches import is_empty
from ptreecli.tree.paths import Path

_CODE = "unlike-labels"
_MEANING = ("units", "calendar", "scale_factor", "add_offset", *labels.MARKERS)
_ALIKE = "Edit all the variables along it alike, or leave the others out with `select`."


class Labels(Follower):
    def below(self, contents: Contents, root: Path) -> Contents:
        start, depth = tuple(map(str, root.keys)), len(root)
        below = {k[depth:]: each for k, each in contents.attributes.items() if k[:depth] == start}
        contents = contents.replace(attributes=below)
        # A group of a dataset is a dataset by itself.
        return contents.replace(original=None) if labelled(contents.arrays) else contents

    def moved(self, contents: Contents, moves: Iterable[tuple[Path, Path]]) -> Contents:
        if not (contents.attributes or labelled(contents.arrays)):
            return contents
        renames = {old: new for old, new in moves if old != new and old and new}
        return _sliced_alike(_renamed(contents, renames))

    def joined(self, contents: Contents, inputs: Sequence[Contents]) -> Contents:
        groups = {keys: each for given in inputs for keys, each in given.attributes.items()}
        result, masked = labelled(contents.arrays), {}
        for given in inputs if result else ():
            _check_coordinates(given, result)
        sides = [labelled(given.arrays) for given in inputs] if result else []
        for path, leaf in result.items():
            parts = [side[path] for side in sides if path in side]
            if leaf not in parts:
                masked[path] = _computed(path, leaf, parts)
        return _with_arrays(contents.replace(attributes=groups), masked)


def with_coordinates(part: Contents, whole: Contents) -> Contents:
    """A variable that is selected brings its coordinates, and they their bounds."""
    arrays, chosen = labelled(whole.arrays), labelled(part.arrays)
    pending = sorted(labels.coordinates(arrays, whole.attributes) - {*chosen}, key=str)
    brought: dict[Path, ArrayLeaf] = {}
    for _ in ("coordinates", "bounds") if pending else ():
        for path, leaf in list((chosen | brought).items()):
            own, named = {*(leaf.facts.dimension_names or ())}, labels.named_by(attributes_of(leaf))
            for other in [each for each in pending if _lies_with(each, path)]:
                spanned = {*(arrays[other].facts.dimension_names or ())} - {None}
                if other.keys[-1] in named or spanned <= own:
                    brought[other] = arrays[other]
    return part.with_tree(surgery.graft_all(part.tree, brought.items())) if brought else part


def without_repeated_coordinates(inputs: Sequence[Contents]) -> list[Any]:
    """Their trees, for a union: a coordinate that several have is no conflict. `Labels` then
    refuses if they differ in it."""
    seen, trees = set[Path](), []
    for given in inputs[::-1]:
        own = labels.coordinates(labelled(given.arrays), given.attributes)
        trees.append(surgery.remove(given.tree, own & seen) if own & seen else given.tree)
        seen |= own
    return trees[::-1]


def findings(contents: Contents) -> Iterator[Finding]:
    """What would keep xarray from opening it."""
    sizes: dict[tuple[Path, str | None], set[int]] = {}
    for path, leaf in labelled(contents.arrays).items():
        names = (leaf.facts.dimension_names or ())[: leaf.ndim - bool(leaf.facts.text)]
        for name, extent in zip(names, leaf.shape, strict=False):
            sizes.setdefault((path.parent, name), set()).add(extent)
        if not leaf.element.in_numpy:
            message = f"xarray cannot open a dataset that holds {leaf.element.name}"
            yield Finding("error", "unloadable", message, hint="Use `cast` f32 or f16.")
    groups = {group for group, _ in sizes}
    for path, leaf in contents.leaves if groups else ():
        if not isinstance(leaf, ArrayLeaf):
            if path.parent in groups and not is_empty(leaf):
                hint = "Leave it out with `drop`, or make it an array, as `set` x=1:i32 does."
                yield Finding("error", _CODE, "a dataset holds only arrays", path=path, hint=hint)
        elif path.parent in groups and leaf.ndim and not leaf.facts.dimension_names:
            sizes[path.parent, None] = set()
    for (group, name), extents in sizes.items():
        if name is None:
            hint = "Leave that array out with `drop`, or write a format that has no labels."
            yield Finding(
                "error", _CODE, "an axis would have no name", path=group or None, hint=hint
            )
        elif len(extents) > 1:
            message = f"the dimension {name!r} would have several lengths"
            yield Finding("error", _CODE, message, path=group or None, hint=_ALIKE)


def check_retyped(path: Path, source: ArrayLeaf, leaf: ArrayLeaf) -> None:
    """A program has given a variable another dtype, and nothing tells what its numbers mean now."""
    is_retyped = source.element != leaf.element and not leaf.facts.dimension_names
    if not (is_retyped and labelled([(path, source)])):
        return
    if source.fixed or leaf.fixed or labels.is_coded(source):
        message = f"is no longer {source.element}, so its labels may not fit its values"
        refuse(_CODE, message, path=path, hint="Keep its dtype, and `cast` with `convert`.")


def _lies_with(coordinate: Path, variable: Path) -> bool:
    """A group also has the coordinates of those above it."""
    return variable.keys[: len(coordinate) - 1] == coordinate.keys[:-1]


def _with_arrays(contents: Contents, arrays: Mapping[Path, ArrayLeaf]) -> Contents:
    if not arrays:
        return contents
    return contents.with_tree(surgery.graft_all(contents.tree, arrays.items(), replace=True))


def _renamed(contents: Contents, renames: Mapping[Path, Path]) -> Contents:
    """A group's attributes move with it, and a coordinate's new name goes wherever it was named."""
    present = {path.keys[:n] for path, _ in contents.leaves for n in range(len(path))}
    groups = dict(contents.attributes)
    for old, new in renames.items():
        for cut in range(1, min(len(old), len(new) + 1)):
            if old.keys[:-cut] in groups.keys() - present:
                groups.setdefault(new.keys[:-cut], groups.pop(old.keys[:-cut]))
    names = {(new.parent, old.keys[-1]): str(new.keys[-1]) for old, new in renames.items()}

    def respelt(group: Path, attributes: Mapping[str, Any]) -> dict[str, Any]:
        lists = {key: str(attributes[key]).split() for key in labels.NAMING if key in attributes}
        texts = {key: [names.get((group, n), n) for n in each] for key, each in lists.items()}
        return {**attributes, **{k: " ".join(x) for k, x in texts.items() if x != lists[k]}}

    changed = {}
    for path, leaf in labelled(contents.arrays).items() if names else ():
        axes, old_attributes = leaf.facts.dimension_names, attributes_of(leaf)
        axes = axes and tuple([name and names.get((path.parent, name), name) for name in axes])
        attributes = respelt(path.parent, old_attributes)
        if (axes, attributes) != (leaf.facts.dimension_names, old_attributes):
            text = compact_json(attributes) if attributes else None
            changed[path] = leaf.annotated(dimension_names=axes, attributes=text)
    groups = {keys: respelt(Path.of(keys), each) for keys, each in groups.items()}
    return _with_arrays(contents.replace(attributes=groups), changed)


def _picks(leaf: ArrayLeaf) -> dict[str | None, range]:
    """For each dimension that has been sliced, the part of it that the array holds."""
    if not leaf.inputs or (leaf.inputs[1:] and not isinstance(leaf, SlicedArray)):
        return {}
    source, picks = leaf.inputs[0], _picks(leaf.inputs[0])
    if isinstance(leaf, SlicedArray):
        axes = zip(source.facts.dimension_names or (), leaf.picks, source.shape, strict=False)
        for name, pick, extent in axes:
            if isinstance(pick, range) and pick != range(extent):
                picks[name] = picks.get(name, range(extent))[pick.start : pick.stop : pick.step]
    return picks


def _sliced_alike(contents: Contents) -> Contents:
    """Coordinates are cut as the variables were."""
    arrays = labelled(contents.arrays)
    picks = {path: _picks(leaf) for path, leaf in arrays.items()}
    wanted = {(path.parent, n): pick for path in arrays for n, pick in picks[path].items() if n}
    coordinates, changed = labels.coordinates(arrays, contents.attributes), {}
    for path, leaf in arrays.items() if wanted else ():
        cuts = [*map(range, leaf.shape)]
        for axis, name in enumerate(leaf.facts.dimension_names or ()):
            pick = wanted.get((path.parent, name or ""))
            if pick is None or picks[path].get(name) == pick:
                continue
            if path in coordinates and name not in picks[path] and pick[-1] < leaf.shape[axis]:
                cuts[axis] = pick
                changed[path] = sliced(leaf, cuts[:])
            else:
                message = f"is not cut along {name!r} as the other variables are"
                refuse(_CODE, message, path=path, hint=_ALIKE)
    return _with_arrays(contents, changed)


def _meaning(leaf: ArrayLeaf) -> dict[str, Any]:
    attributes = attributes_of(leaf)
    told = {name: compact_json(attributes[name]) for name in _MEANING if name in attributes}
    return told | {"dimensions": leaf.facts.dimension_names}


def _check_coordinates(given: Contents, result: Mapping[Path, ArrayLeaf]) -> None:
    """Data of `given` must not end up under another input's coordinates."""
    arrays = labelled(given.arrays)
    own = labels.coordinates(arrays, given.attributes)
    sources = {source for leaf in result.values() for source in leaf.sources()}
    used = [p for p in arrays.keys() - own if not sources.isdisjoint(arrays[p].sources())]
    for path in sorted(own & result.keys(), key=str):
        mine, theirs = arrays[path], result[path]
        unit = [
            {k: x for k, x in _meaning(each).items() if k not in labels.MARKERS}
            for each in (mine, theirs)
        ]
        is_used = any(_lies_with(path, each) for each in used)
        if is_used and not (unit[0] == unit[1] and are_equal(mine, theirs)):
            message = "this coordinate differs between the inputs, so values would be mislabelled"
            hint = "Merge datasets on one grid, or leave the coordinate out with `drop`."
            refuse(_CODE, message, file=given.sources[0], path=path, hint=hint)


class _Masked(NamedTuple):
    """The first block, but for where any other marks a missing value."""

    markers: Sequence[float]

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        values = next(blocks)
        for block in blocks:
            values = np.where(np.isin(block, np.array(self.markers, block.dtype)), block, values)
        return values


def _computed(path: Path, leaf: ArrayLeaf, parts: Sequence[ArrayLeaf]) -> ArrayLeaf:
    """`leaf` is arithmetic on `parts`, whose numbers must mean the same."""
    first, *others = map(_meaning, parts or [leaf])
    for name in sorted({n for x in others for n in first | x if first.get(n) != x.get(n)}):
        hint = "Store the inputs in the same way, or leave this variable out with `drop`."
        refuse(_CODE, f"the inputs differ in its {name}", path=path, hint=hint)
    with parsing(path.quoted(), "fill value"):
        markers = labels.markers(leaf)
    if not markers:
        return leaf
    return ElementwiseArray(_Masked(markers), [leaf, *parts], leaf, leaf.element, path.quoted())
