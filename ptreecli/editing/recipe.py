"""Runs edits in order, and makes sure that those run backwards really undo their steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.editing.edit import Edit, no_inverse
from ptreecli.editing.tracing import named_leaves
from ptreecli.errors import PtreeError, naming
from ptreecli.tree.nodes import describe
from ptreecli.tree.paths import Path
from ptreecli.tree.patterns import NoMatchError, Pattern
from ptreecli.tree.stored import leaves
from ptreecli.tree.surgery import across_dots, split_keys


class RecipeStep(NamedTuple):
    """One edit, and its name in messages. Running `opposite` on its result should give its input
    back. Where that fails it is an error if the step `is_reversed`, and otherwise a warning.

    An optional step has the patterns that it `takes`, and those that it `gives`."""

    label: str
    edit: Edit
    opposite: Edit | None = None
    is_reversed: bool = False
    takes: Sequence[Pattern] = ()
    gives: Sequence[Pattern] = ()


class Applied(NamedTuple):
    tree: Any
    spared: list[Path]
    one_way: list[tuple[str, Path]]  # Steps that a reversal would not undo, and a leaf to show it.


def forwards(steps: Sequence[RecipeStep]) -> list[RecipeStep]:
    """The same steps, checked as they run if the recipe as a whole could be reversed."""
    try:
        return [step._replace(opposite=step.edit.inverse()) for step in steps]
    except PtreeError:
        return list(steps)


def backwards(steps: Sequence[RecipeStep]) -> list[RecipeStep]:
    inverses = []
    for label, edit, _, _, takes, gives in steps:
        with naming(label):
            inverse = edit.inverse()
        inverses.append(RecipeStep(f"{label}, reversed", inverse, edit, True, gives, takes))
    return inverses[::-1]


def run(tree: Any, steps: Sequence[RecipeStep]) -> Applied:
    spared: list[Path] = []
    one_way = []
    for step in steps:
        with naming(step.label):
            try:
                before, tree = tree, across_dots(step.edit.apply, tree)
            except NoMatchError:
                # A step that finds only some of what it takes is never passed over.
                if step.takes and not any(each.matches(split_keys(tree)) for each in step.takes):
                    continue
                raise
            spared += step.edit.spared(before)
            lost = None if step.opposite is None else _not_restored(before, tree, step.opposite)
            if lost is not None and step.is_reversed:
                hint = (
                    "Check that this recipe made the checkpoint, and that its patterns are narrow."
                )
                error = no_inverse("the step would not have left this leaf as it is", hint)
                error.path = lost
                raise error
        if lost is not None:
            one_way.append((step.label, lost))
    return Applied(tree, spared, one_way)


def _not_restored(before: Any, after: Any, opposite: Edit) -> Path | None:
    """A leaf whose name, shape or dtype `opposite` does not bring back."""
    wanted = named_leaves(leaves(split_keys(before)))
    try:
        found = named_leaves(leaves(split_keys(across_dots(opposite.apply, after))))
    except PtreeError as error:
        path: Path = Path() if error.path is None else error.path
        return path
    for name, (path, leaf) in (wanted | found).items():
        if name not in wanted or name not in found or describe(wanted[name][1]) != describe(leaf):
            return path
    return None
