"""The edits that `convert` and `merge` make on the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.formats.checkpoint import Extras
from ptreecli.ops.casting import cast, parse_cast
from ptreecli.tree.paths import Path


class Edits(NamedTuple):
    cast: Sequence[str] = ()


class Edited(NamedTuple):
    tree: Any
    extras: Extras
    spared: Sequence[Path] = ()  # Fixed arrays that a bare cast left alone.

    def to_json(self) -> dict[str, Any]:
        return {"spared": [list(path.keys) for path in self.spared]}


def apply_edits(tree: Any, extras: Extras, edits: Edits) -> Edited:
    if not edits.cast:
        return Edited(tree, extras)
    tree, spared = cast(tree, [parse_cast(text) for text in edits.cast])
    return Edited(tree, extras, spared)
