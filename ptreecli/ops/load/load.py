"""`ptreecli.load`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ptreecli.arrays.bits import bits_of
from ptreecli.arrays.deferred import np
from ptreecli.errors import PtreeError, UsageError, blaming, warn
from ptreecli.frameworks.table import tie_key
from ptreecli.lazy.leaf import arrays_of
from ptreecli.lazy.memory import as_leaf
from ptreecli.ops.load.destinations import FRAMEWORKS, Placer, destination
from ptreecli.ops.load.partial import STRICT, Leeway
from ptreecli.ops.load.read import Buffers, read_windows
from ptreecli.ops.load.restore import Request, restore
from ptreecli.ops.open import Selection, Where, open_all
from ptreecli.sharding.devices import Device
from ptreecli.tree.auto import auto
from ptreecli.tree.branches import is_empty
from ptreecli.tree.cursor import Walk
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves, map_leaves, plain


def load(
    path: Where,
    *,
    like: Any = None,
    walk: Walk = auto,
    step: int | str | None = None,
    placement: Placer | None = None,
    devices: Iterable[Device] | None = None,
    subtree: str | None = None,
    missing: str = "error",
    extra: str = "error",
    cast: bool = False,
    framework: str = "numpy",
    flat: bool = False,
) -> Any:
    """Read a checkpoint of any format, or its `subtree`, into dicts, lists and tuples of arrays.

    The arrays are those of `framework`: "numpy", "jax" or "torch". With `flat`, the result is one
    dict with dotted names, like a state dict.

    With `like`, the result has that value's types instead, as `walk` goes through it, and each
    array lies where the template's does. Another variant, length, shape or dtype raises
    `MismatchError` before any array is read. But `missing="keep"` keeps the template's leaves where
    the checkpoint has none, `extra="ignore"` passes over the checkpoint's where the template has
    none, and `cast` converts to the template's dtypes. A `PtreeWarning` names the leaves of each.

    `placement` puts every array somewhere else: it is one `Placement`, or a function of the path
    and the lazy array that gives one, or None for numpy. Arrays become `jax.Array`s on JAX devices
    and `Sharded` values on others. Only the shards of `devices` are read; by default, those of
    this process.
    """
    chosen, leeway = None if devices is None else list(devices), Leeway.parse(missing, extra, cast)
    if framework not in FRAMEWORKS:
        raise UsageError(f"load: `framework` is one of {', '.join(FRAMEWORKS)}, not {framework!r}")
    if like is None and placement is None:
        if chosen is not None:
            raise UsageError("load: `devices` needs a placement, or a template that has one")
    elif framework != "numpy":
        raise UsageError("load: `like` and `placement` decide the arrays, so leave `framework` out")
    if like is None and leeway != STRICT:
        raise UsageError("load: `missing`, `extra` and `cast` need a template in `like`")
    if like is not None and flat:
        raise UsageError("load: `like` decides the containers, so leave `flat` out")
    (checkpoint,) = open_all([path], Selection(step, subtree))

    def read(requests: Sequence[Request]) -> list[Any]:
        plan, ties = {}, {}
        for at, template, stored in requests:
            with blaming(at):
                leaf = as_leaf(stored)
                plan[at] = destination(at, leaf, template, placement, chosen, FRAMEWORKS[framework])
            noted = (leaf.facts.tie or at.quoted()) if framework == "torch" else None
            ties[at] = noted or (placement is None and tie_key(template)) or at
        buffers = read_windows([(at, each.leaf, each.windows()) for at, each in plan.items()])
        originals, values = _originals(ties, buffers), dict[Path, Any]()
        for at, each in plan.items():
            own = buffers.pop(at)
            values[at] = each.value(own) if originals[at] == at else values[originals[at]]
        return list(values.values())

    try:
        if like is not None:
            return restore(walk, like, checkpoint.tree, read, leeway)
        requests = [(at, None, leaf) for at, leaf in arrays_of(checkpoint.tree)]
        loaded = dict(zip((at for at, _, _ in requests), read(requests), strict=True))
        tree = map_leaves(checkpoint.tree, loaded.get)
        return _flattened(tree) if flat else plain(tree)
    except PtreeError as error:
        error.file = error.file or str(checkpoint.location)
        raise


def _originals(ties: Mapping[Path, Hashable], buffers: Mapping[Path, Buffers]) -> dict[Path, Path]:
    """For each array, the first one that it is tied to and really equals, or else itself."""
    first: dict[Hashable, Path] = {}
    originals = {path: first.setdefault(tie, path) for path, tie in ties.items()}
    for path, original in originals.items():
        if original != path and not _are_equal(buffers[path], buffers[original]):
            message = f"{path.quoted()} and {original.quoted()} differ, so they are loaded untied"
            warn(message)
            originals[path] = path
    return originals


def _are_equal(ours: Buffers, theirs: Buffers) -> bool:
    return ours.keys() == theirs.keys() and all(
        array.dtype == theirs[at].dtype and np.array_equal(bits_of(array), bits_of(theirs[at]))
        for at, array in ours.items()
    )


def _flattened(tree: Any) -> dict[str, Any]:
    named = {}
    for path, leaf in leaves(tree):
        if str(path) in named:
            raise UsageError("load: with `flat`, two leaves would have this name", path=path)
        if not is_empty(leaf):
            named[str(path)] = plain(leaf)
    return named
