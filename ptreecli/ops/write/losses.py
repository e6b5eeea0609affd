"""What an output will not hold. Array data that was not read is an error; the rest is named."""

from __future__ import annotations

from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.loaded import kind_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.ops.unread import unread_objects
from ptreecli.refusals import refuse
from ptreecli.tree import surgery
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import listing
from ptreecli.units import plural


def without_unread(contents: Contents) -> Contents:
    unread = unread_objects(contents)
    if isinstance(contents.tree, Opaque):
        raise UsageError(f"there is nothing to write: the input is {contents.tree.description}")
    for path, leaf in unread.items():
        reason = f"{leaf.description}, which ptree cannot read"
        contents = contents.leaving_out([path.quoted()], reason)
    return contents.with_tree(surgery.remove(contents.tree, unread)) if unread else contents


def without_unfetched(contents: Contents) -> Contents:
    """Offline, the Hub's cache may hold only some of a model's files. No loader needs its card."""
    origins = {key: file.data.origin for key, file in contents.files.items()}
    lost = [key for key, at in origins.items() if at and at.store.is_out_of_reach(at.key)]
    reason = "not in the Hub's cache, and the Hub is out of reach"
    for key in [key for key in lost if kind_of(key) != "card"]:
        hint = "Fetch it with `hf download`, or leave it out with `drop`."
        refuse("damaged-input", f"is {reason}", file=origins[key], hint=hint)
    return contents.without_files(lost, reason) if lost else contents


def lost_shardings(contents: Contents, *, keeping: bool) -> list[str]:
    """For Orbax output, as remarks."""
    was_sharded = {str(p) for p, x in contents.unedited.arrays if _is_sharded(x)}
    if keeping:
        lost = [p for p, x in contents.arrays if str(p) in was_sharded and not _is_sharded(x)]
    else:
        lost = [p for p, x in contents.arrays if str(p) in was_sharded or _is_sharded(x)]
    if lost and keeping:
        return [f"an edit has changed the shape of {listing(lost, 3)}, which so has no sharding"]
    remark = (
        f"without a target, Orbax will restore {plural(len(lost), 'JAX array')} as numpy's: "
        "`keep_sharding` keeps shardings and key types"
    )
    return [remark] if lost else []


def _is_sharded(leaf: ArrayLeaf) -> bool:
    return bool(leaf.facts.orbax_sharding or leaf.facts.sharding)


def check_encodings(contents: Contents) -> None:
    """Other programs take quantised data for the weights that it stands for."""
    for path, leaf in contents.arrays:
        if leaf.facts.encoding:
            message = (
                f"is {leaf.facts.encoding}, which loaders of this format would take for weights"
            )
            hint = "Add `dequantize=True`, or write zarr, which keeps it marked."
            refuse("quantized", message, hint=hint, path=path)
