"""How the items of an Orbax step follow a subtree and a merge."""

from __future__ import annotations

from collections.abc import Sequence

from ptreecli.findings import LeftOut
from ptreecli.formats.contents import Contents, Follower, named_in
from ptreecli.tree.paths import Path

HOME = "orbax"
LOST_ITEM = "this item is missing or damaged"


class Items(Follower):
    def below(self, contents: Contents, root: Path) -> Contents:
        """A part of a step is no longer that step."""
        files = [key for key, file in contents.files.items() if file.home == HOME]
        reason = "outside the subtree"
        contents = contents.leaving_out(contents.attachments, reason).without_files(files, reason)
        return contents.replace(attachments={}, items=()).with_layout(HOME, None)

    def joined(self, contents: Contents, inputs: Sequence[Contents]) -> Contents:
        """Each item comes from the last input that has it."""
        givers = {name: each for each in inputs for name in _other_items(each)}
        lost = [
            named_in(each, LeftOut(name, f"the merge takes such items from {giver.sources[0]}"))
            for each in inputs
            for name in _other_items(each)
            if (giver := givers[name]) is not each and not _same_item(name, each, giver)
        ]
        files = {key: file for key, file in contents.files.items() if file.home != HOME}
        for name, giver in givers.items():
            files |= {key: giver.files[key] for key in _files_of(name, giver)}
        several = [name for each in inputs if len(each.items) > 1 for name in each.items]
        handlers = {n: h for each in inputs for n, h in each.layout.get(HOME, {}).items()}
        return contents.with_layout(HOME, handlers).replace(
            attachments={n: x.attachments[n] for n, x in givers.items() if n in x.attachments},
            items=tuple(dict.fromkeys(several)) if len(contents.items) > 1 else contents.items,
            files=files,
            left_out=[*contents.left_out, *lost],
        )


def _other_items(contents: Contents) -> list[str]:
    folders = [key.partition("/")[0] for key, file in contents.files.items() if file.home == HOME]
    return [*dict.fromkeys([*contents.attachments, *folders])]


def _files_of(item: str, contents: Contents) -> list[str]:
    return [k for k, f in contents.files.items() if f.home == HOME and k.startswith(f"{item}/")]


def _same_item(name: str, one: Contents, other: Contents) -> bool:
    values = [x.attachments[name].value for x in (one, other) if name in x.attachments]
    same_files = (one.files[key].is_same(other.files.get(key)) for key in _files_of(name, one))
    return len(values) != 1 and values[:1] == values[1:] and all(same_files)
