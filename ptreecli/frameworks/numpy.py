"""numpy arrays, all that converts to one, and the `Sharded` values that are made of them."""

from __future__ import annotations

from typing import Any

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import element_type
from ptreecli.arrays.facts import Facts
from ptreecli.arrays.windows import whole
from ptreecli.errors import UsageError
from ptreecli.frameworks.pieces import Pieces
from ptreecli.sharding.sharded import Sharded, distinct_shards


def take_apart(value: Any) -> Pieces:
    if isinstance(value, Sharded):
        facts, process = Facts(sharding=value.placement.note(value.ndim)), None
        if not all(device.local for device in value.placement.devices):
            from ptreecli.frameworks import jax

            process = jax.this_process()
        return Pieces(value.element, value.shape, distinct_shards(value), _to_host, facts, process)
    if hasattr(value, "mask") and np.ma.is_masked(value):
        hint = "Save its data and its mask as two arrays."
        raise UsageError("save: the mask of a masked array would be lost", hint=hint)
    try:
        array = np.asarray(value)
        element = element_type(array.dtype)
    except (TypeError, ValueError):
        dtype = getattr(value, "dtype", None)
        what = f"this {type(value).__name__}" if dtype is None else f"an array of dtype {dtype}"
        hint = "Arrays hold numbers or booleans. Put strings and other objects in lists."
        raise UsageError(f"save: cannot store {what}", hint=hint) from None
    return Pieces(element, array.shape, {whole(array.shape): array}, _to_host)


def _to_host(shard: Any, index: tuple[Any, ...]) -> Array:
    return np.asarray(shard[index])
