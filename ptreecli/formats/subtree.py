"""Makes a part of a checkpoint its root. What the formats keep beside the tree must follow."""

from __future__ import annotations

from ptreecli.errors import UsageError
from ptreecli.formats.accounting import by_folder
from ptreecli.formats.checkpoint import Checkpoint, Extras
from ptreecli.formats.models.layout import component, recorded_names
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
    checkpoint.extras = _nesting_below(_attributes_below(extras, root), root)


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


def _nesting_below(extras: Extras, root: Path) -> Extras:
    if "torch" not in extras.layout:
        return extras
    from ptreecli.formats.torch.nesting import Nesting

    return Nesting.of(extras).below(root).added_to(extras)
