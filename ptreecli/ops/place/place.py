"""`ptree place`: what each device would hold, and what it would have to read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.windows import Window
from ptreecli.errors import blaming
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.scratch import Scratch
from ptreecli.ops.place.rules import placements
from ptreecli.sharding.devices import Mesh
from ptreecli.sharding.placement import Placement
from ptreecli.tree.paths import Path


class PlacedArray(NamedTuple):
    """`held` and `read` have the bytes of each device, when it loads on its own."""

    path: Path
    leaf: ArrayLeaf
    placement: Placement
    windows: Sequence[Window]
    held: Sequence[int]
    read: Sequence[int]
    read_together: int  # By one process that loads for every device.

    @property
    def rule(self) -> str:
        return self.placement.rule(self.leaf.ndim)

    @property
    def is_even(self) -> bool:
        return not any(self.leaf.shape[n] % cut.tiles for n, cut in self.placement.cuts.items())


class PlacedTree(NamedTuple):
    mesh: Mesh
    arrays: Sequence[PlacedArray]
    held: Sequence[int]
    read: Sequence[int]

    @property
    def imbalance(self) -> float | None:
        """The fullest device against the mean."""
        return ratio(max(self.held) * len(self.held), sum(self.held))

    @property
    def read_together(self) -> int:
        return sum(array.read_together for array in self.arrays)

    def to_json(self) -> dict[str, Any]:
        devices = [
            {
                "device": n,
                "coordinates": self.mesh.coordinates(n),
                "bytes": held,
                "read_bytes": read,
            }
            for n, (held, read) in enumerate(zip(self.held, self.read, strict=True))
        ]
        leaves = [
            {
                "path": list(array.path.keys),
                "dtype": array.leaf.element.name,
                "shape": list(array.leaf.shape),
                "rule": array.rule,
                "windows": array.windows,
                "read_amplification": ratio(sum(array.read), sum(array.held)),
            }
            for array in self.arrays
        ]
        return {
            "mesh": dict(self.mesh.axes),
            "imbalance": self.imbalance,
            "read_amplification": ratio(sum(self.read), sum(self.held)),
            "read_bytes": self.read_together,
            "devices": devices,
            "leaves": leaves,
        }


def ratio(amount: int, base: int) -> float | None:
    return amount / base if base else None


def place(tree: Any, mesh: Mesh, rules: Sequence[str]) -> PlacedTree:
    """From metadata alone: the shapes, and where the stored chunks lie."""
    placed, arrays = placements(tree, mesh, rules), []
    with Scratch() as scratch:
        for path, leaf in arrays_of(tree):
            with blaming(path):
                arrays.append(_placed(path, leaf, placed[path], scratch))
    devices = range(len(mesh.devices))
    held = [sum(array.held[n] for array in arrays) for n in devices]
    return PlacedTree(mesh, arrays, held, [sum(array.read[n] for array in arrays) for n in devices])


def _placed(path: Path, leaf: ArrayLeaf, placement: Placement, scratch: Scratch) -> PlacedArray:
    each, whole = placement.windows(leaf.shape), windows.whole(leaf.shape)
    read = {w: leaf.read_cost(w, scratch) if windows.volume(w) else 0 for w in {*each, whole}}
    held = [windows.volume(window) * leaf.element.size for window in each]
    return PlacedArray(path, leaf, placement, each, held, [read[w] for w in each], read[whole])
