"""`ptreecli.save`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptreecli.arrays.const import Const
from ptreecli.arrays.deferred import np
from ptreecli.engine.executor import DEFAULT_BUDGET, Executor
from ptreecli.engine.sources import is_remote
from ptreecli.errors import blaming
from ptreecli.formats.checkpoint import Extras
from ptreecli.formats.held import HeldArray
from ptreecli.formats.leaf import ArrayLeaf, arrays_of
from ptreecli.ops.reading import Where
from ptreecli.ops.writing import Output, write
from ptreecli.storage.locate import locate
from ptreecli.tree.auto import auto
from ptreecli.tree.cursor import Walk
from ptreecli.tree.paths import Path
from ptreecli.tree.record import record
from ptreecli.tree.values import is_prng_key
from ptreecli.units import parse_size


def save(
    path: Where,
    tree: Any,
    *,
    walk: Walk = auto,
    format: str | None = None,
    force: bool = False,
    metadata: Mapping[str, Any] | None = None,
    max_memory: int | str = DEFAULT_BUDGET,
) -> None:
    """Write `tree`, as `walk` goes through it. The output appears whole or not at all.

    The format is `format`, else the one that the suffix names, else zarr. An existing checkpoint
    is replaced only with `force`. Arrays may be numpy's, JAX's, or the lazy ones from `open`.
    """
    stored = record(walk, tree, _as_leaf)
    remote = locate(path).store.remote or is_remote(arrays_of(stored))
    executor = Executor(parse_size(max_memory), remote=remote)
    write(stored, Extras(metadata or {}), Output(path, format, force), executor)


def _as_leaf(path: Path, value: Any, fixed: bool) -> ArrayLeaf:
    notes = {}
    with blaming(path):
        if isinstance(value, Const):
            value = value.to_array()
        elif not isinstance(value, ArrayLeaf) and is_prng_key(value):
            import jax

            notes["prng_impl"] = str(jax.random.key_impl(value))
            value = jax.random.key_data(value)
        leaf = value if isinstance(value, ArrayLeaf) else HeldArray(np.asarray(value))
    return leaf.annotated(fixed=fixed, notes=notes)
