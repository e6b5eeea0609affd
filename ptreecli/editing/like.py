"""`like`: gives a tree the form of another checkpoint."""

from __future__ import annotations

from typing import Any

from ptreecli.editing.assign import Typed
from ptreecli.errors import MismatchError, blaming
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents
from ptreecli.formats.torch.nesting import Nesting
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.fitting import Fit, check_arrays, unlike
from ptreecli.tree.nodes import Noted
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import map_leaves
from ptreecli.tree.values import is_python_scalar


def conform(contents: Contents, template: Checkpoint) -> Contents:
    """The template decides the containers, and what else the source's format could not record.
    None of its values are taken."""
    try:
        adopted = adopt(contents.tree, template.tree)
    except MismatchError as error:
        error.file = f"`like` {template.location}"
        error.hint = "Make them agree with `rename`, `drop`, `cast`, `set` or a recipe."
        raise
    models = dict(template.leaves())

    def visit(path: Path, leaf: Any) -> Any:
        with blaming(path):
            return _conformed(leaf, models[path])

    # Several items are the top-level keys of a tree, so those go with the containers.
    own, theirs = contents.items, template.contents.items
    contents = contents.with_tree(map_leaves(adopted, visit)).replace(
        items=own if not theirs or len(own) == len(theirs) == 1 else theirs,
        sources=[*contents.sources, template.opened_as],
    )
    return Nesting.of(template.contents).added_to(contents)


def adopt(tree: Any, like: Any) -> Any:
    """The leaves of `tree` in the containers of `like`, with its None and empty nodes."""
    fit = Fit(like, tree, strict=False)
    unequal: list[MismatchError] = []
    for path, wanted, found in fit.pairs:
        try:
            if not isinstance(wanted, Noted):
                check_arrays(path, wanted, found)
            elif not is_python_scalar(found) or found != wanted.plain:
                raise unlike(path, wanted, found)
        except MismatchError as error:
            unequal.append(error)
    if not (fit.missing or fit.extra or unequal):
        leaves = {path: found for path, _, found in fit.pairs}
        return map_leaves(like, lambda path, _: leaves[path])
    lines = [f"only {words}" for words in fit.one_sided(10)]
    lines += [error.summary for error in unequal[:10]]
    lines += [f"and {len(unequal) - 10} more leaves differ"] if len(unequal) > 10 else []
    raise MismatchError(
        "\n  ".join(["the checkpoint does not fit the template:", *lines]),
        first=[path for path, _ in fit.missing],
        second=[path for path, _ in fit.extra],
    )


def _conformed(leaf: Any, model: Any) -> Any:
    if not isinstance(model, ArrayLeaf):
        is_number = isinstance(leaf, ArrayLeaf) and is_python_scalar(model)
        return leaf.read().item() if is_number else leaf
    if not isinstance(leaf, ArrayLeaf):
        return Typed(repr(leaf)).replacing(model)
    has_own_role = leaf.fixed == leaf.element.is_weight
    fixed = leaf.fixed if has_own_role else model.fixed
    key_type = leaf.facts.prng_impl or model.facts.prng_impl
    if (fixed, key_type) == (leaf.fixed, leaf.facts.prng_impl):
        return leaf
    return leaf.annotated(fixed=fixed, prng_impl=key_type)
