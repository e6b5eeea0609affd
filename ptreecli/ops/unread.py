"""The parts of a tree that ptree cannot read."""

from __future__ import annotations

from ptreecli.errors import FormatError
from ptreecli.formats.contents import Contents
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import Path, listing


def unread_objects(contents: Contents, file: object = None) -> dict[Path, Opaque]:
    """Those without array data, which a job may pass over if it says so. Any other raises."""
    unread = {path: leaf for path, leaf in contents.leaves if isinstance(leaf, Opaque)}
    if paths := [path for path, leaf in unread.items() if leaf.holds_arrays]:
        message = f"is {unread[paths[0]].description}, whose data ptree cannot read"
        message += f" (nor that of {listing(paths[1:], 5)})" if paths[1:] else ""
        hint = "Save it as plain arrays with the tool that wrote it"
        hint += ", or leave it out with `drop`." if paths[0] else "."
        raise FormatError(message, file=file, path=paths[0], hint=hint)
    return unread
