"""Keeps what the formats note beside a tree true when its leaves move: in a subtree, an edit or a
merge."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ptreecli.errors import UsageError
from ptreecli.formats.accounting import by_folder
from ptreecli.formats.checkpoint import Checkpoint, Extras
from ptreecli.formats.models.layout import component, recorded_names
from ptreecli.formats.torch.nesting import Nesting
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path


def take_subtree(checkpoint: Checkpoint, text: str) -> None:
    root = Path.parse(checkpoint.extras.within(checkpoint.tree, text))
    try:
        checkpoint.tree = surgery.subtree(checkpoint.tree, root)
    except UsageError as error:
        error.file = str(checkpoint.location)
        raise
    extras, outside = _without_orbax_step(checkpoint.extras)
    # A component of a pipeline is a model folder by itself.
    if (folder := str(root.keys[0]) if root else None) and folder in recorded_names(extras):
        outside += [key for key in extras.files if not key.startswith(f"{folder}/")]
        extras = component(extras, folder)
        checkpoint.whole_tree = surgery.subtree(checkpoint.whole_tree, Path(folder))
    checkpoint.left_out += by_folder(dict.fromkeys(sorted(outside), "outside the subtree"))
    checkpoint.extras = Nesting.of(extras).below(root).added_to(_attributes_below(extras, root))


def after_moves(extras: Extras, moves: Iterable[tuple[Path, Path]], tree: Any) -> Extras:
    """Edits have moved leaves from the first path to the second, which gave `tree`."""
    return Nesting.of(extras).moved(moves, tree).added_to(extras)


def with_containers_of(extras: Extras, template: Extras) -> Extras:
    # Several items are the top-level keys of a tree, so those go with the containers.
    own, theirs = extras.items, template.items
    items = own if not theirs or len(own) == len(theirs) == 1 else theirs
    return Nesting.of(template).added_to(extras._replace(items=items))


def merged_layout(checkpoints: Sequence[Checkpoint]) -> Mapping[str, Any]:
    """The first input's, and the others' for the parts that they add."""
    first, nesting = checkpoints[0].extras, Nesting.of(checkpoints[0].extras)
    for each in checkpoints[1:]:
        nesting.add(Nesting.of(each.extras), checkpoints[0].tree)
    handlers = {n: h for c in checkpoints for n, h in c.extras.layout.get("orbax", {}).items()}
    return {**nesting.added_to(first).layout, **({"orbax": handlers} if handlers else {})}


def _without_orbax_step(extras: Extras) -> tuple[Extras, list[str]]:
    """A part of a step is no longer that step. Returns the names of what goes with it, too."""
    files = {key: file for key, file in extras.files.items() if file.home != "orbax"}
    layout = {name: each for name, each in extras.layout.items() if name != "orbax"}
    gone = [*extras.attachments, *(extras.files.keys() - files.keys())]
    return extras._replace(attachments={}, items=(), files=files, layout=layout), gone


def _attributes_below(extras: Extras, root: Path) -> Extras:
    start, depth = tuple(map(str, root.keys)), len(root)
    below = {k[depth:]: each for k, each in extras.attributes.items() if k[:depth] == start}
    return extras._replace(attributes=below)
