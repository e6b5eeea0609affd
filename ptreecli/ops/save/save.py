"""`ptreecli.save`."""

from __future__ import annotations

import copy
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ptreecli.arrays.facts import Kept
from ptreecli.editing.contents import edited
from ptreecli.editing.datasets import check_retyped
from ptreecli.engine.executor import DEFAULT_BUDGET
from ptreecli.engine.group import TIMEOUT, Membership
from ptreecli.errors import UsageError, blaming
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents
from ptreecli.formats.processes import is_file
from ptreecli.formats.torch.nesting import Nesting
from ptreecli.frameworks.table import is_tensor, tie_key
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.memory import as_leaf
from ptreecli.models.refit import refuse_rounded
from ptreecli.ops.open import Selection, Where, open_all
from ptreecli.ops.resources import Resources
from ptreecli.ops.save.background import Saving
from ptreecli.ops.save.request import Save
from ptreecli.ops.write.write import Output
from ptreecli.refusals import allowing
from ptreecli.tree.auto import auto
from ptreecli.tree.cursor import Walk
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import map_leaves, record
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
    resume: bool = False,
    client: Any = None,
    compress: str | None = None,
    chunk_size: int | str | None = None,
    max_shard_size: int | str | None = None,
    keep_sharding: bool = False,
    companions: Where | Checkpoint | None = None,
    background: bool = False,
    process: tuple[int, int] | None = None,
    timeout: float = TIMEOUT,
    allow: str | Sequence[str] = (),
) -> Saving | None:
    """Write `tree`, as `walk` goes through it. The output appears whole or not at all.

    The format is `format`, else the one that the suffix names, else zarr. An existing checkpoint
    is replaced only with `force`. Arrays may be numpy's, JAX's, PyTorch's, `Sharded` values, or the
    lazy ones from `open`. Shards are written where they lie, in chunks that fit them. `metadata`
    must be JSON.

    With `background`, this returns once `tree` may be changed or donated. The `result()` of what it
    returns waits, and raises what went wrong.

    If an array spans processes, or with `process=(rank, count)`, every process must make this call
    with the same tree, and each writes its own shards. One that does not come, or gives no sign of
    life, for `timeout` seconds makes the save fail in all.

    With `resume`, a save of lazy arrays goes on from where it was interrupted. With `client`, a
    Dask client or a scheduler's address, that cluster does the work. `compress`, `chunk_size`,
    `max_shard_size`, `keep_sharding` and `allow` are those of `convert`.

    `companions` is the checkpoint that the tree came from. Its items, config and other companions
    are kept, and arrays that still have their path keep the key types, shardings and labels that
    fit them.
    """
    output = Output(format, force, resume=resume, compress=compress, keep_sharding=keep_sharding)
    output = output.sized(chunk_size, max_shard_size)
    output = output._replace(resources=Resources(parse_size(max_memory), client=client))
    with allowing(allow):
        contents = contents_of(walk, tree)
        if companions is not None:
            source = str(companions.location) if isinstance(companions, Checkpoint) else companions
            (original,) = open_all([source], Selection(), with_companions=True)
            own = filter(is_file, original.contents.files)
            shared = original.contents.without_files(own, "the tree is one process's")
            contents, _ = edited(shared, _with_facts(contents.tree, original))
            contents = contents.replace(sources=())  # A tree in memory may replace its source.
            if format in ("safetensors", "torch"):
                refuse_rounded(contents, original.contents)
        if metadata is not None:
            groups = {keys: each for keys, each in contents.attributes.items() if keys}
            contents = contents.replace(metadata=checked_metadata(metadata), attributes=groups)
        request = Save(contents, path, output, Membership.of(process, timeout))
        return request.start() if background else request.run()


def _with_facts(tree: Any, original: Checkpoint) -> Any:
    """numpy arrays have lost what their checkpoint said about them."""
    sources = {str(path): leaf for path, leaf in arrays_of(original.tree)}

    def noted(path: Path, leaf: Any) -> Any:
        source = sources.get(str(path))
        if not (source and isinstance(leaf, ArrayLeaf) and source.ndim == leaf.ndim):
            return leaf
        check_retyped(path, source, leaf)
        same: dict[Kept, bool] = {
            "values": source.signature == leaf.signature,
            "bits": source.element == leaf.element,
            "shape": source.shape == leaf.shape,
            "last axis": source.shape[-1:] == leaf.shape[-1:],
        }
        facts = source.facts.after([each for each in same if same[each]], None)
        return leaf.annotated(
            leaf.facts.over(facts), fixed=leaf.fixed or (source.fixed and same["bits"])
        )

    return map_leaves(tree, noted)


def checked_metadata(metadata: Any) -> dict[str, Any]:
    """A copy, which the caller cannot change under a save in the background."""
    hint = "Use dicts with string keys, lists, strings, numbers, booleans and None."
    if not isinstance(metadata, Mapping):
        raise UsageError(f"save: the metadata is a {type(metadata).__name__}, not a dict")
    try:
        json.dumps(dict(metadata))
        _check_keys(dict(metadata))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"save: the metadata is not JSON ({error})", hint=hint) from None
    return copy.deepcopy(dict(metadata))


def _check_keys(value: Any) -> None:
    """JSON would turn other keys into strings, and say nothing."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not a string")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _check_keys(item)


def contents_of(walk: Walk, tree: Any) -> Contents:
    first: dict[Hashable, tuple[Path, ArrayLeaf]] = {}
    nesting, is_torch = Nesting(), False

    def leaf_of(path: Path, value: Any, fixed: bool) -> ArrayLeaf:
        nonlocal is_torch
        is_torch = is_torch or is_tensor(value)
        with blaming(path):
            key = tie_key(value) or path
            if key not in first:
                first[key] = path, as_leaf(value)
        original, leaf = first[key]
        tie = {} if original == path else {"tie": original.quoted()}
        return leaf.annotated(None, fixed=fixed, **tie)

    contents = Contents(record(walk, tree, leaf_of))
    if is_torch and walk is auto and isinstance(tree, dict | list | tuple):
        nesting.note_held(tree)
    return nesting.added_to(contents)
