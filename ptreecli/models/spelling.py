"""Releases of transformers store one model under different names, and older ones add buffers that
the loader makes anew. So a fresh fine-tune may be spelled otherwise than its base."""

from __future__ import annotations

from collections.abc import Sequence

from ptreecli.editing.contents import edited
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import read_config
from ptreecli.models.architectures import Architecture, architecture
from ptreecli.models.changes import NEVER_READ
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

_OLD_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
_MASK = "masked_spec_embed"  # Speech models were released without it, since only training reads it.


def is_ignored(model: Architecture, name: str) -> bool:
    """Not every unknown name is: a value head, say, has another reader."""
    return bool(NEVER_READ.search(name)) and not model.read(name)


def spelled_alike(inputs: Sequence[Contents]) -> list[Contents]:
    """With the first input's names, and without the ignored buffers that only some have."""
    names = [set(each.named) for each in inputs]
    if not (odd := set.union(*names) - set.intersection(*names)):
        return [*inputs]
    models = [architecture(read_config(each)) for each in inputs]
    if not (model := next(filter(None, models), None)):
        return [*inputs]
    result, first = [], _by_meaning(model, inputs[0])
    masks = {path: x for each in inputs[::-1] for path, x in each.arrays if path.keys[-1] == _MASK}
    for each in inputs:
        if masks and _MASK not in _by_meaning(model, each):
            each = each.with_tree(surgery.graft_all(each.tree, masks.items()))
        own = _by_meaning(model, each)
        moves = {own[x]: first[x] for x in own if x in first and str(own[x]) not in names[0]}
        spare = {x for x, _ in each.arrays if str(x) in odd and is_ignored(model, str(x))}
        if moves or spare:
            moved = [(moves[x], leaf) for x, leaf in each.arrays if x in moves and x not in spare]
            tree = surgery.graft_all(surgery.remove(each.tree, [*spare.union(moves)]), moved)
            each = edited(each, tree)[0]
        result.append(each)
    return result


def _by_meaning(model: Architecture, contents: Contents) -> dict[str, Path]:
    """The paths by a name that is the same in all spellings. A doubtful one is left out."""
    found: dict[str, list[Path]] = {}
    for path, _ in contents.arrays:
        name = str(path).removeprefix(f"{model.prefix}.")
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
        found.setdefault(name, []).append(path)
    return {name: paths[0] for name, paths in found.items() if len(paths) == 1}
