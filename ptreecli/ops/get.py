"""One leaf of a checkpoint, or a slice of it."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import element_type
from ptreecli.arrays.indexing import parse_slices
from ptreecli.engine.executor import Executor
from ptreecli.errors import UsageError, blaming
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents
from ptreecli.formats.npz.writer import NpyWriter
from ptreecli.formats.writer import WriteOptions
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.views import ReshapedArray, SlicedArray
from ptreecli.ops.open import Where
from ptreecli.ops.write.job import Job, run_job
from ptreecli.storage.locate import locate
from ptreecli.tree.branches import open_node
from ptreecli.tree.nodes import describe
from ptreecli.tree.paths import Path, listing

_BYTES_AS_JSON = 64  # For each element: a Python number, and its text.
_EDGE = 3
_SHOWN_WHOLE = 1000
_MOST_CORNERS = 20_000


def get_leaf(checkpoint: Checkpoint, path: Path, slices: str | None) -> Any:
    """`slices` is an index as numpy spells it, such as `0:4,:` or `-1`."""
    leaf = checkpoint[path]
    if (branch := open_node(leaf)) and branch.children:
        hint = f"It holds {listing(path / key for key in branch.children)}."
        raise UsageError("this is a subtree, not a leaf", path=path, hint=hint)
    if slices is None:
        return leaf
    if not isinstance(leaf, ArrayLeaf):
        raise UsageError(f"`slices` needs an array, and this is {describe(leaf)}", path=path)
    with blaming(path):
        return SlicedArray(leaf, parse_slices(slices, leaf))


def preview(leaf: ArrayLeaf) -> str:
    """The array as numpy prints it. Of a large one, only the corners that show are read."""
    if leaf.size <= _SHOWN_WHOLE:
        return np.array2string(_printable(leaf.read()), separator=", ", floatmode="unique")
    # One more than both edges, so that numpy leaves the middle out.
    kept = [
        [*range(_EDGE + 1), *range(n - _EDGE, n)] if n > 2 * _EDGE else [*range(n)]
        for n in leaf.shape
    ]
    if math.prod(map(len, kept)) > _MOST_CORNERS:  # Many short axes leave nothing to skip.
        return f"{preview(ReshapedArray(leaf, (leaf.size,)))} (flattened)"
    corners = np.empty([len(indices) for indices in kept], leaf.dtype)
    with Scratch() as scratch:
        for place in itertools.product(*map(range, corners.shape)):
            window = tuple([(axis[i], axis[i] + 1) for axis, i in zip(kept, place, strict=True)])
            leaf.fill(window, corners[tuple([slice(i, i + 1) for i in place])], scratch)
    return np.array2string(_printable(corners), separator=", ", threshold=0, edgeitems=_EDGE)


def _printable(array: Array) -> Array:
    element = element_type(array.dtype)
    if element.in_numpy:
        return array
    return array.astype(np.float32 if element.kind == "float" else np.int8)


def values(leaf: ArrayLeaf, budget: int) -> Any:
    """All elements as nested lists; a complex number is a pair."""
    # An array without elements may still have very many empty lists.
    if max(itertools.accumulate(leaf.shape, operator.mul, initial=1)) * _BYTES_AS_JSON > budget:
        hint = "Take a part with `slices`, save it with `output`, or raise `max_memory`."
        raise UsageError(f"as JSON, {leaf.signature} does not fit the memory budget", hint=hint)
    array = _printable(leaf.read())
    if leaf.element.kind == "complex":
        array = np.stack([array.real, array.imag], axis=-1)
    return array.tolist()


def save_npy(
    checkpoint: Checkpoint, leaf: Any, path: Where, executor: Executor, *, force: bool
) -> None:
    target = locate(path)
    if not target.name.endswith(".npy"):
        raise UsageError("get writes .npy files", file=target, hint="For others, use convert.")
    if isinstance(leaf, int | float | complex):
        leaf = as_leaf(leaf)
    if not isinstance(leaf, ArrayLeaf):
        raise UsageError(f"npy cannot hold {describe(leaf)}", file=target)
    options, inputs = WriteOptions(executor.budget, target.name), [checkpoint.opened_as]
    run_job(Job(Contents(leaf, sources=inputs), target, NpyWriter, options, executor, force))
