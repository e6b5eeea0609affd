"""Orbax's records of how `jax.Array`s were sharded."""

from __future__ import annotations

import functools
import json
from typing import Any

from ptreecli.lazy.leaf import ArrayLeaf

_REPLICATED = "replicated"
ON_FIRST_DEVICE = json.dumps(
    {
        "sharding_type": "NamedSharding",
        "shape": [],
        "axis_names": [],
        "partition_spec": [],
        "device_mesh": {"mesh": {"id": 0}},
    }
)
"""Unlike Orbax's record of a single device, it does not say of which kind that is."""


@functools.lru_cache(maxsize=256)  # A model has few distinct ones.
def sharding_text(record: str, rank: int) -> str | None:
    """As `mesh` and `shard` spell it, for example `-,model on data=2,model=4`."""
    document = json.loads(record)
    if document["sharding_type"] != "NamedSharding" or not document["shape"]:
        return None
    axes = zip(document["axis_names"], document["shape"], strict=True)
    mesh = ",".join(f"{name}={extent}" for name, extent in axes)
    cuts = ["+".join(cut) if isinstance(cut, list) else cut for cut in document["partition_spec"]]
    cuts += [None] * (rank - len(cuts))  # JAX leaves out the last axes if they are not cut.
    rule = ",".join(cut or "-" for cut in cuts) if any(cuts) else _REPLICATED
    return f"{rule} on {mesh}"


def record_of(leaf: ArrayLeaf) -> str | None:
    """The source's own record, which also has the order of the devices, unless the leaf has been
    given another sharding since."""
    record, sharding = leaf.facts.orbax_sharding, leaf.facts.sharding
    if sharding is None or (record and sharding_text(record, leaf.ndim) == sharding):
        return record
    rule, _, mesh = sharding.partition(" on ")
    axes = [axis.rpartition("=") for axis in mesh.split(",")]
    cuts: list[Any] = [] if rule == _REPLICATED else [cut.split("+") for cut in rule.split(",")]
    spec = [None if cut == ["-"] else cut if cut[1:] else cut[0] for cut in cuts]
    document = {
        "sharding_type": "NamedSharding",
        "shape": [int(extent) for _, _, extent in axes],
        "axis_names": [name for name, _, _ in axes],
        "partition_spec": spec[:-1] if leaf.facts.prng_impl else spec,
    }
    return json.dumps(document)
