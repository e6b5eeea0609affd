"""Reads one step beside the one before it, for its norm, its drift and what is not finite."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import np
from ptreecli.engine.executor import Executor
from ptreecli.engine.scan import parts_of, scan
from ptreecli.engine.steps import Advance, Part
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.ops.diff.distance import SINGLE_FROM, Buffers, Sums, measure_fused, with_difference
from ptreecli.ops.diff.pairs import ArrayPair, side_by_side
from ptreecli.ops.runs.history import is_of_optimiser
from ptreecli.tree.align import compare
from ptreecli.tree.layers import by_layer
from ptreecli.tree.paths import Path, natural_key
from ptreecli.tree.stored import leaves
from ptreecli.tree.values import shape_of


class WeightFigures(NamedTuple):
    """A drift is the norm of the change over the norm before it. None is where there is nothing to
    measure, and NaN where an element is not finite."""

    norm: float | None
    drift: float | None
    layers: dict[Path, float]  # The drift of each.
    non_finite: dict[Path, int]


def weigh(tree: Any, before: Any, executor: Executor) -> WeightFigures:
    """Each array of `tree` is read once, and so is each weight that it shares with `before`."""
    found = leaves(tree)
    floats = {
        path: leaf
        for path, leaf in found
        if isinstance(leaf, ArrayLeaf) and leaf.element.kind in ("float", "complex")
    }
    weights = [path for path, leaf in floats.items() if leaf.shape and not leaf.fixed]
    weights = [path for path in weights if not is_of_optimiser(path)] or weights
    earlier = {path: old for path, _, old in compare(tree, before)[0] if isinstance(old, ArrayLeaf)}
    paired = [p for p in weights if p in earlier and earlier[p].shape == floats[p].shape]
    arrays = floats | {path: ArrayPair(floats[path], earlier[path]) for path in paired}
    parts = parts_of(list(arrays.items()))
    sums, bad = dict.fromkeys(floats, Sums()), Counter[Path]()
    for part, (more, count) in zip(parts, scan(parts, _weigh_part, executor), strict=True):
        sums[part.path] = Sums.total([sums[part.path], more])
        bad[part.path] += count
    bad.update(path for path, leaf in found if isinstance(leaf, float) and math.isnan(leaf))

    layers = by_layer([(Path.dotted(str(path)), sums[path]) for path in paired])
    return WeightFigures(
        math.sqrt(sum(sums[path].first for path in weights)) if weights else None,
        Sums.total(sums[path] for path in paired).relative if paired else None,
        {layer: Sums.total(x for _, x in each).relative for layer, each in layers.items()},
        {path: bad[path] for path in sorted(+bad, key=natural_key)},
    )


def _weigh_part(part: Part, scratch: Scratch, advance: Advance) -> tuple[Sums, int]:
    sums, non_finite, buffers = [], 0, Buffers()
    with np.errstate(all="ignore"):
        for window, blocks in side_by_side(part, scratch, advance):
            now, before = blocks[0], blocks[-1]
            if found := now.size >= SINGLE_FROM and measure_fused(now, before, window):
                sums.append(found.sums)  # The kernel declines what is not finite.
                continue
            values, _, _, (more,) = with_difference(now[None], before[None], buffers)
            sums.append(more)
            if not math.isfinite(more.first):
                # An infinite scalar is how a loop says that it has no best loss yet.
                bad = ~np.isfinite(values) if shape_of(part.leaf) else np.isnan(values)
                non_finite += int(np.count_nonzero(bad))
    return Sums.total(sums), non_finite
