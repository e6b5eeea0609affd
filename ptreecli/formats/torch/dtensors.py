"""DTensors that each rank saved with `torch.save`: where a local shard lies, and the whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.errors import FormatError
from ptreecli.formats.common.pieced import PiecedArray
from ptreecli.formats.pickles.objects import Call
from ptreecli.formats.torch.containers import Meter, attributes_of
from ptreecli.formats.torch.tensors import integers
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.storage.store import Location
from ptreecli.tree.paths import Key


class MeshCut(NamedTuple):
    """A mesh dimension that cuts a tensor's axis. FSDP over tensor parallelism is `strided`: it
    cuts within each of so many parts, which the later dimensions have made."""

    dimension: int
    place: int  # This rank's coordinate.
    strided: int = 1


class LocalShard(NamedTuple):
    leaf: ArrayLeaf
    shape: Shape  # Of the whole tensor.
    cuts: Sequence[Sequence[MeshCut]]  # For each axis, the coarsest first.
    is_later: bool  # It is not that of the mesh's first rank.


def local_shard(leaf: Any, shape: Shape, spec: Any, meter: Meter) -> LocalShard | None:
    """None for a layout that is not plain sharding and replication, such as a partial sum."""

    def fields(value: Any) -> Mapping[Key, Any]:
        return (isinstance(value, Call) and attributes_of(value.state, meter)) or {}

    about = fields(spec)
    coordinate = fields(about.get("mesh")).get("_coordinate_on_dim")
    if not isinstance(leaf, ArrayLeaf) or coordinate is None:
        return None
    cuts: list[list[MeshCut]] = [[] for _ in shape]
    placed = zip(about["placements"], integers(coordinate), strict=True)
    for dimension, (placement, place) in enumerate(placed):
        kind, given = placement.name.rpartition(".")[2], fields(placement)
        if kind in ("Shard", "_StridedShard"):
            (factor,) = integers([given.get("split_factor", 1)])
            cuts[given["dim"]].append(MeshCut(dimension, place, factor))
        elif kind != "Replicate":
            return None
    orders = [list(integers(entry.arguments[1])) for entry in about.get("shard_order") or ()]
    for axis in cuts:
        axis.sort(key=lambda cut: cut.strided)
    cut_orders = [[cut.dimension for cut in axis] for axis in cuts if axis]
    return LocalShard(leaf, shape, cuts, any(coordinate)) if orders in ([], cut_orders) else None


def whole_tensor(origin: Location, shards: Sequence[LocalShard]) -> ArrayLeaf | None:
    """None if the shards are not boxes of one tensor. Raises if they leave a gap."""
    first = shards[0]
    if any(_layout(shard) != _layout(first) for shard in shards):
        return None
    held = [shard for shard in shards if shard.leaf.size] or [first]
    if any(shard.leaf.ndim != len(first.shape) for shard in held):
        return None
    starts, is_regular = [], True
    for axis, cuts in enumerate(first.cuts):
        counts = [len({shard.cuts[axis][n].place for shard in shards}) for n in range(len(cuts))]
        for n, cut in enumerate(cuts):
            later = [counts[m] for m in range(n) if cuts[m].dimension > cut.dimension]
            if cut.strided != math.prod(later):
                return None
        # Shards may be uneven, so each starts where those before it end.
        extents = dict(sorted((tuple(s.cuts[axis]), s.leaf.shape[axis]) for s in held))
        if any(cut.strided > 1 for cut in cuts):
            is_regular &= all(
                _share(first.shape[axis], at, counts) == n for at, n in extents.items()
            )
        starts.append(
            dict(zip(extents, itertools.accumulate([0, *extents.values()]), strict=False))
        )
    pieces = [
        (tuple([at[tuple(cuts)] for at, cuts in zip(starts, shard.cuts, strict=True)]), shard.leaf)
        for shard in held
    ]
    whole = PiecedArray.of(origin, first.shape, pieces)
    if not is_regular:
        message = "the DTensor's strided shards are uneven, and not one block each"
        hint = "Call redistribute() with Shard and Replicate before saving it."
        raise FormatError(message, file=origin, hint=hint)
    return whole


def _share(extent: int, cuts: Sequence[MeshCut], counts: Sequence[int]) -> int:
    """What `torch.chunk` leaves of an axis, cut after cut. Shards of other sizes were cut in the
    other order, and hold rows of several blocks."""
    for cut, count in zip(cuts, counts, strict=True):
        step = -(-extent // count)
        extent = max(min(step, extent - step * cut.place), 0)
    return extent


def _layout(shard: LocalShard) -> object:
    return shard.shape, [[cut._replace(place=0) for cut in axis] for axis in shard.cuts]
