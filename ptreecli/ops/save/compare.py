"""The processes of a save compare their trees: who holds which shard, and what differs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bytes_of
from ptreecli.arrays.deferred import np
from ptreecli.arrays.windows import Window
from ptreecli.engine.group import Group
from ptreecli.errors import MismatchError, UsageError, blaming
from ptreecli.formats import processes
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.lazy.codecs import crc32c
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import HeldArray
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.spread import SpreadArray
from ptreecli.ops.write.job import Job
from ptreecli.refusals import refuse
from ptreecli.tree.branches import lookup
from ptreecli.tree.encoding import encode
from ptreecli.tree.nodes import describe
from ptreecli.tree.paths import Key, Path, listing
from ptreecli.tree.stored import map_leaves
from ptreecli.tree.surgery import graft_all
from ptreecli.units import MiB

_FILES_PER_PROCESS = 32  # So that whole files can be shared out to within a few percent.
_LARGEST_OWN = MiB  # A larger array that differs is a replica that has drifted.
_SAME_TREE = (
    "Only scalars and arrays of up to 1 MiB may be a process's own. Keep replicas equal, "
    "or save from one process with `process=(0, 1)`."
)

_Keys = tuple[Key, ...]
_Nodes = Mapping[_Keys, Any]


def spread(job: Job, group: Group) -> Contents:
    """The same contents in every process, in which each array in memory knows its holders."""
    contents = job.contents
    words = {path: describe(leaf) for path, leaf in contents.leaves}
    nodes = encode(contents.tree, _account_of)
    for node in nodes:
        node["words"] = words.get(Path.of(tuple(node["path"])), f"a {node['node']}")
    account = {"options": repr([job.writer.__name__, job.options]), "nodes": nodes}
    own, found = group.agree(account, _compare)
    holders = {Path(*keys): {_window(at): ranks for at, ranks in each} for keys, each in found}
    total = sum(leaf.nbytes for path, leaf in contents.arrays if path in holders)
    file_bytes = max(total // (group.count * _FILES_PER_PROCESS), MiB)

    def placed(path: Path, leaf: Any) -> Any:
        with blaming(path):
            return SpreadArray(leaf, holders[path], file_bytes) if path in holders else leaf

    contents = contents.with_tree(map_leaves(contents.tree, placed))
    return _with_own(job, contents, [Path(*keys) for keys in own], group) if own else contents


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _with_own(job: Job, contents: Contents, paths: Sequence[Path], group: Group) -> Contents:
    """With the values of process 0 at these paths, and each process's own in a companion."""
    data = processes.pack({at: lookup(contents.tree, at)[1] for at in paths}, group.count)
    sizes, first = group.agree(len(data), lambda sizes: [sizes, data.decode()])
    values, _ = processes.unpack(first.encode(), job.target)
    contents = contents.with_tree(graft_all(contents.tree, values.items(), replace=True))
    if not (job.writer.holds_everything or processes.HOME in job.writer.guests):
        message = f"the processes differ in {listing(paths, 5)}, and this format holds one value"
        hint = "Save zarr or Orbax. To export process 0's values, allow this."
        refuse("process-values", message, file=job.target, hint=hint)
        return contents
    files = dict(contents.files)
    for rank, size in enumerate(sizes):
        is_ours = rank == group.rank
        held = HeldArray(np.frombuffer(data, "u1") if is_ours else np.empty(size, "u1"))
        held.pieces = held.pieces if is_ours else held.pieces._replace(shards={})
        file = SpreadArray(held, {((0, size),): [rank]}, max(size, MiB))
        files[processes.file_name(rank)] = Companion(file, processes.HOME)
    return contents.replace(files=files)


def _window(spans: Any) -> Window:
    return tuple([(start, stop) for start, stop in spans])


def _account_of(_: Path, leaf: ArrayLeaf) -> dict[str, Any]:
    account: dict[str, Any] = {"type": leaf.signature, "may_differ": leaf.nbytes <= _LARGEST_OWN}
    if isinstance(leaf, HeldArray) and leaf.size:
        account["shards"] = shards = [*filter(windows.volume, leaf.pieces.shards)]
        if leaf.pieces.process or sum(map(windows.volume, shards)) < leaf.size:
            account["may_differ"] = False
        else:  # Nothing else says that the others' are equal.
            account["checksum"] = 0
            for _window, block in leaf.blocks(windows.whole(leaf.shape), Scratch()):
                account["checksum"] = crc32c(bytes_of(block), account["checksum"])
    return account


def _compare(accounts: list[Any]) -> tuple[list[_Keys], list[Any]]:
    """The outermost paths at which the trees differ, and the holders of all other shards."""
    trees = [{tuple(node["path"]): node for node in each["nodes"]} for each in accounts]
    differing: set[_Keys] = set()
    for rank, tree in enumerate(trees):
        if accounts[rank]["options"] != accounts[0]["options"]:
            raise UsageError(f"processes 0 and {rank} save with different options")
        differing.update(keys[:-1] for keys in tree.keys() ^ trees[0].keys())
    for keys in trees[0]:
        nodes = [tree[keys] for tree in trees if keys in tree]
        for field in ("node", "value", "type", "reports", "checksum"):
            said = [node.get(field) for node in nodes if field in node or field != "checksum"]
            if any(each != said[0] for each in said):
                differing.add(keys)

    def own_part(keys: _Keys) -> _Keys | None:
        return next((keys[:n] for n in range(len(keys) + 1) if keys[:n] in differing), None)

    holders: dict[_Keys, dict[Window, list[int]]] = {}
    for rank, tree in enumerate(trees):
        for keys, node in tree.items():
            if (part := own_part(keys)) is None:
                for spans in node.get("shards", ()):
                    holders.setdefault(keys, {}).setdefault(_window(spans), []).append(rank)
            elif not node.get("may_differ", True):
                raise _mismatch(trees, part)
    own = [keys for keys in trees[0] if own_part(keys) == keys]
    return own, [(keys, list(shards.items())) for keys, shards in holders.items()]


def _mismatch(trees: Sequence[_Nodes], part: _Keys) -> MismatchError:
    """Names the first difference at or below `part`."""
    for rank, tree in enumerate(trees):
        for keys in [each for each in {**trees[0], **tree} if each[: len(part)] == part]:
            ours, theirs = (each.get(keys, {"words": "nothing"}) for each in (trees[0], tree))
            if ours["words"] != theirs["words"]:
                message = f"process 0 has {ours['words']}, but process {rank} has {theirs['words']}"
            elif ours.get("checksum") != theirs.get("checksum"):
                message = f"processes 0 and {rank} have different values"
            else:
                continue
            return MismatchError(message, path=Path(*keys), hint=_SAME_TREE)
    return MismatchError("the processes' trees differ", path=Path(*part), hint=_SAME_TREE)
