"""The edits that `convert` and `merge` make on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ptreecli.editing.assign import Set, Typed
from ptreecli.editing.casting import Cast, parse_cast
from ptreecli.editing.contents import edited
from ptreecli.editing.like import conform
from ptreecli.editing.naming import Rename
from ptreecli.editing.quantized import together
from ptreecli.editing.recipe import RecipeStep, run
from ptreecli.editing.recipe_file import read_recipe
from ptreecli.editing.resizing import Pad, Slice
from ptreecli.editing.tracing import Move, Placed
from ptreecli.errors import UsageError, naming
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.models.quantization import dequantized, with_scales
from ptreecli.models.refit import wide_paths, with_stated_dtype
from ptreecli.ops.open import Where, open_checkpoint
from ptreecli.tree.branches import lookup
from ptreecli.tree.nodes import ABSENT
from ptreecli.tree.paths import Path
from ptreecli.tree.patterns import Pattern, split_assignment
from ptreecli.tree.stored import leaves, map_leaves, plain
from ptreecli.tree.values import dtype_name, has_dtype, shape_of


class Edits(NamedTuple):
    """Each speaks of the names which the ones before it leave. The order is `dequantize`, on each
    input, and then `recipe`, `rename`, `cast`, `slice`, `pad`, `set` and `like`."""

    recipe: Sequence[Where] = ()
    reverse: bool = False
    rename: Sequence[str] = ()
    cast: Sequence[str] = ()
    set: Sequence[str] = ()
    like: Where | None = None
    slice: Sequence[str] = ()
    pad: Sequence[str] = ()
    dequantize: bool = False


class Edited(NamedTuple):
    contents: Contents
    moves: Sequence[Move] = ()
    spared: Sequence[Path] = ()  # Fixed arrays that a bare cast left alone.
    one_way: Sequence[tuple[str, Path]] = ()  # Steps that `reverse` would not undo.
    assigned: Sequence[Pattern] = ()  # What was set, though perhaps to the value that it had.

    def to_json(self) -> dict[str, Any]:
        return {
            "edits": [
                {"from": [*map(_leaf_json, sources)], "to": result and _leaf_json(result)}
                for sources, result in self.moves
            ],
            "spared": [list(path.keys) for path in self.spared],
        }


def prepared(inputs: Sequence[Checkpoint], edits: Edits) -> list[Contents]:
    """The contents of each, after the edits that come before a merge."""
    given = [with_scales(each.contents) for each in inputs]
    if not edits.dequantize:
        return given
    with naming("`cast`"):
        bare = [element for pattern, element in map(parse_cast, edits.cast) if pattern is None]
    plain = []
    for each, contents in zip(inputs, given, strict=True):
        with naming(str(each.location)):
            plain.append(dequantized(contents, bare[-1] if bare else None))
    return plain


def apply_edits(contents: Contents, edits: Edits) -> Edited:
    if edits == Edits():
        return Edited(contents)
    tree, spared, one_way = contents.tree, list[Path](), list[tuple[str, Path]]()
    assigned: list[Pattern] = []
    for step in _steps_of(edits):
        if isinstance(step.edit, Set) and (item := _item_of(step.edit.pattern, contents)):
            contents = _set_in_item(contents, item, step)
            continue
        now = contents.with_tree(tree)
        step = _within_item(_sparing(step, now), now)
        assigned += [step.edit.pattern] if isinstance(step.edit, Set) else []
        done = run(tree, [step])
        tree, spared, one_way = done.tree, spared + done.spared, one_way + done.one_way
    result, moves = edited(contents, together(contents.arrays, tree))
    if any(not isinstance(x, ArrayLeaf) and has_dtype(x) for _, x in result.leaves):
        tree = map_leaves(result.tree, lambda _, x: as_leaf(x) if has_dtype(x) else x)
        result = result.with_tree(tree)
    if edits.like is not None:
        result = conform(result, open_checkpoint(edits.like))
    result = with_stated_dtype(result) if edits.cast else result
    return Edited(result, moves, spared, one_way, assigned)


def _sparing(step: RecipeStep, contents: Contents) -> RecipeStep:
    rules = step.edit.rules if isinstance(step.edit, Cast) else ()
    bare = [element.name for pattern, element in rules if pattern is None]
    if not (isinstance(step.edit, Cast) and bare):
        return step
    return step._replace(edit=replace(step.edit, kept=wide_paths(contents, bare[-1])))


def _item_of(pattern: Pattern, contents: Contents) -> str | None:
    """The item of an Orbax step that a path leads into, unless that is a tree."""
    name = None if pattern.holes else next(map(str, pattern.fill({}).keys), None)
    others = {key.partition("/")[0] for key, file in contents.files.items() if file.home == "orbax"}
    is_item = name in {*contents.attachments, *others}
    return name if name and is_item and lookup(contents.tree, Path(name))[1] is ABSENT else None


def _set_in_item(contents: Contents, name: str, step: RecipeStep) -> Contents:
    if name not in contents.attachments:
        message = f"the item {name!r} is neither a tree nor JSON, so ptree cannot edit it"
        raise UsageError(message, file=step.label)
    item = contents.attachments[name]
    document = plain(run({name: item.value}, [step]).tree)[name]
    if any(has_dtype(leaf) for _, leaf in leaves(document)):
        raise UsageError(f"the item {name!r} is JSON, which has no dtypes", file=step.label)
    return contents.replace(
        attachments={**contents.attachments, name: item._replace(value=document)}
    )


def _leaf_json(placed: Placed) -> dict[str, Any]:
    path, leaf = placed
    array = {"dtype": dtype_name(leaf), "shape": list(shape_of(leaf))} if has_dtype(leaf) else {}
    return {"path": list(path.keys)} | array


def _steps_of(edits: Edits) -> list[RecipeStep]:
    steps = []
    for recipe in reversed(edits.recipe) if edits.reverse else edits.recipe:
        steps += read_recipe(recipe, reverse=edits.reverse)
    if edits.reverse and not edits.recipe:
        raise UsageError("`reverse` has nothing to reverse", hint="Name a recipe with `recipe`.")
    for text in edits.rename:
        with naming(label := f"`rename` {text}"):
            steps.append(RecipeStep(label, Rename(*map(Pattern.parse, _sides(text, "FROM=TO")))))
    if edits.cast:
        with naming("`cast`"):
            steps.append(RecipeStep("`cast`", Cast([parse_cast(text) for text in edits.cast])))
    for text in edits.slice:
        with naming(label := f"`slice` {text}"):
            pattern, slices = _sides(text, "PATTERN=SLICES")
            steps.append(RecipeStep(label, Slice([Pattern.parse(pattern)], slices)))
    for text in edits.pad:
        with naming(label := f"`pad` {text}"):
            pattern, shape = _sides(text, "PATTERN=SHAPE[:zeros|mean]")
            steps.append(RecipeStep(label, Pad.parse([Pattern.parse(pattern)], shape)))
    for text in edits.set:
        with naming(label := f"`set` {text}"):
            path, value = _sides(text, "PATH=VALUE[:TAG]")
            steps.append(RecipeStep(label, Set(Pattern.parse(path), Typed(value))))
    return steps


def _sides(text: str, form: str) -> tuple[str, str]:
    sides = split_assignment(text)
    if sides is None:
        raise UsageError("has no '=' outside quotes", hint=f"Write {form}.")
    return sides


def _within_item(step: RecipeStep, contents: Contents) -> RecipeStep:
    """The step without the name of the only item, if its patterns start with that on all sides."""

    def shortened(value: Any) -> Any:
        if isinstance(value, Pattern):
            text = contents.within(str(value))
            return value if text == str(value) else Pattern.parse(text)
        return type(value)(map(shortened, value)) if type(value) in (list, tuple) else value

    def within(edit: Any) -> Any:
        sides = {name: value for name, value in vars(edit).items() if _has_patterns(value)}
        changed = {name: shortened(value) for name, value in sides.items()}
        return edit if any(changed[n] == sides[n] for n in sides) else replace(edit, **changed)

    return step._replace(edit=within(step.edit), opposite=step.opposite and within(step.opposite))


def _has_patterns(value: Any) -> bool:
    return (
        any(map(_has_patterns, value))
        if type(value) in (list, tuple)
        else isinstance(value, Pattern)
    )
