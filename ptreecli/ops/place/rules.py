"""`mesh` and `shard`: a placement for each array of a tree."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.errors import UsageError
from ptreecli.formats.zarr.chunking import tile_for
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.sharding.devices import Devices, Mesh
from ptreecli.sharding.placement import REPLICATED, Placement
from ptreecli.tree.paths import Path
from ptreecli.tree.patterns import Pattern, find, split_assignment
from ptreecli.tree.stored import map_leaves
from ptreecli.units import plural

_MOST_DEVICES = 1 << 16
_MESH_AXIS = re.compile(r"\s*(\w[\w-]*)\s*=\s*([0-9]{1,9})\s*")
_RULE_HINT = (
    "Give each axis a mesh axis, a+b for several, or - for none, as in '**.kernel=-,model'."
)


class Rule(NamedTuple):
    """`axes` has the mesh axes for each axis of an array; None replicates one of any rank."""

    text: str
    pattern: Pattern
    axes: tuple[tuple[str, ...], ...] | None


def parse_mesh(text: str) -> Mesh:
    """`data=2,model=4`, over devices that stand for the real ones."""
    found = [_MESH_AXIS.fullmatch(axis) for axis in text.split(",")]
    axes = [(match[1], int(match[2])) for match in found if match]
    names, count = {name for name, _ in axes} - {REPLICATED}, math.prod(n for _, n in axes)
    if len(names) != len(found) or not count:
        hint = "Give each axis a name of its own and a positive size, as in data=2,model=4."
        raise UsageError(f"`mesh` {text!r} is not a mesh", hint=hint)
    if count > _MOST_DEVICES:
        raise UsageError(f"`mesh` has {count:,} devices, past ptree's limit of {_MOST_DEVICES:,}")
    return Mesh(Devices.memory(count), axes)


def parse_rule(text: str) -> Rule:
    """`PATTERN=-,model`, `PATTERN=data+model` or `PATTERN=replicated`."""
    pattern, cuts = split_assignment(text) or ("", "")
    words = [[name.strip() for name in axis.split("+")] for axis in cuts.split(",")]
    if not all(map(all, words)):
        raise UsageError(f"`shard` {text!r} is not PATTERN=AXES", hint=_RULE_HINT)
    axes = tuple([() if names == ["-"] else tuple(names) for names in words])
    return Rule(text, Pattern.parse(pattern), None if words == [[REPLICATED]] else axes)


def placements(tree: Any, mesh: Mesh, texts: Sequence[str]) -> dict[Path, Placement]:
    """The last rule that covers an array decides. One that none covers is replicated."""
    arrays, replicated = arrays_of(tree), Placement.mesh(mesh, {})
    deciders: dict[Path, tuple[Rule, Placement]] = {}
    for rule in map(parse_rule, texts):
        find(tree, rule.pattern)
        covered = [path for path, _ in arrays if rule.pattern.covers(path)]
        if not covered:
            raise UsageError(f"`shard` {rule.text!r} matches no array")
        deciders |= dict.fromkeys(covered, (rule, _placement(rule, mesh, covered[0])))
    for path, leaf in arrays:
        if path in deciders:
            _check_rank(deciders[path][0], path, leaf)
    return {path: deciders[path][1] if path in deciders else replicated for path, _ in arrays}


def resharded(tree: Any, mesh: Mesh, rules: Sequence[str]) -> tuple[Any, dict[Path, Shape]]:
    """The tree with its new shardings noted, and the grids that cut arrays' chunks should fit."""
    placed = placements(tree, mesh, rules)

    def note(path: Path, leaf: Any) -> Any:
        if path not in placed:
            return leaf
        return leaf.annotated(sharding=f"{placed[path].rule(leaf.ndim)} on {mesh}")

    return map_leaves(tree, note), {
        path: tile_for(leaf, set(placed[path].windows(leaf.shape)))
        for path, leaf in arrays_of(tree)
        if placed[path].cuts
    }


def _placement(rule: Rule, mesh: Mesh, path: Path) -> Placement:
    try:
        return Placement.mesh(mesh, dict(enumerate(rule.axes or ())))
    except UsageError as error:
        reason = error.message.removeprefix("Placement.mesh: ")
        raise UsageError(f"`shard` {rule.text!r}: {reason}", path=path, hint=_RULE_HINT) from None


def _check_rank(rule: Rule, path: Path, leaf: ArrayLeaf) -> None:
    if rule.axes is not None and len(rule.axes) != leaf.ndim:
        raise UsageError(
            f"`shard` {rule.text!r} is for {plural(len(rule.axes), 'axis', 'axes')}, "
            f"but this is {leaf.signature}",
            path=path,
            hint=f"Narrow the pattern, or add a later rule such as '{path.quoted()}={REPLICATED}'.",
        )
