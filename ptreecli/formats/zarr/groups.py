"""How the attributes of zarr groups follow edits."""

from __future__ import annotations

from collections.abc import Sequence

from ptreecli.formats.contents import Contents, Follower
from ptreecli.tree.paths import Path


class GroupAttributes(Follower):
    def below(self, contents: Contents, root: Path) -> Contents:
        start, depth = tuple(map(str, root.keys)), len(root)
        below = {k[depth:]: each for k, each in contents.attributes.items() if k[:depth] == start}
        return contents.replace(attributes=below)

    def joined(self, contents: Contents, inputs: Sequence[Contents]) -> Contents:
        return contents.replace(attributes={k: x for c in inputs for k, x in c.attributes.items()})
