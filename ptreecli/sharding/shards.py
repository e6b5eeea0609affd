"""Shards, the arrays that a sharded value is made of: checking, allocating and re-tiling them."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType, element_type
from ptreecli.arrays.windows import Shape, Window, extents, intersect, selector, volume
from ptreecli.errors import UsageError
from ptreecli.sharding.devices import HOST, Device
from ptreecli.sharding.placement import Placement

_ALIGNMENT, _HUGE_PAGE = 64, 2 << 20


class Shard(NamedTuple):
    """An array on a device: a `jax.Array` on a JAX device, and a numpy array on any other."""

    device: Device
    array: Any


def aligned_empty(shape: Shape, element: ElementType) -> Array:
    """A fresh C-contiguous array, aligned so that JAX on a CPU takes it without a copy."""
    size = math.prod(shape) * element.size
    # Huge pages fill faster, and are worth it where the last one wastes little.
    is_paged = size >= 16 * _HUGE_PAGE or (size > _HUGE_PAGE and not size % _HUGE_PAGE)
    alignment = _HUGE_PAGE if is_paged else _ALIGNMENT
    memory = _huge_pages(size + alignment) if is_paged else np.empty(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size].view(element.numpy).reshape(shape)


def _huge_pages(size: int) -> Array:
    """Not from `malloc`, whose header would make a whole page of the padding resident."""
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every build of it.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def is_jax_array(value: object) -> bool:
    """True of tracers too. Never imports JAX: without it there are no such arrays."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def read_only(array: Any) -> Any:
    """A view that refuses writes, which leaves the flags of `array` alone."""
    if not isinstance(array, np.ndarray):
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def as_shard(value: Any, function: str) -> Shard:
    """A bare numpy array is on the host, and a `jax.Array` on its one device."""
    device, array = value if isinstance(value, Shard) else (None, value)
    if isinstance(array, np.ndarray | np.generic):
        if device is not None and device.handle is not None:
            raise UsageError(f"{function}: a numpy array is not on {device}")
        return Shard(device or HOST, np.asarray(array))
    if not is_jax_array(array):
        raise UsageError(f"{function}: a {type(array).__name__} is not an array")
    from ptreecli.sharding import jax_bridge

    jax_bridge.check_concrete(array, function)
    if len(array.sharding.device_set) != 1:
        raise UsageError(f"{function}: the array is on several devices", hint="Use Sharded.of_jax.")
    found = Device.of_jax(*array.sharding.device_set)
    if device not in (None, found):
        raise UsageError(f"{function}: an array on {found} is not on {device}")
    return Shard(found, array)


def infer_type(
    placement: Placement, shards: Sequence[Shard], function: str
) -> tuple[Shape, ElementType]:
    """The shape and element type of the value that `shards` make. Replicas are not compared."""

    def refuse(reason: str) -> UsageError:
        return UsageError(f"{function}: {reason}")

    if len(shards) != len(placement.devices):
        raise refuse(f"{len(placement.devices)} devices need one array each, not {len(shards)}")
    for shard, device in zip(shards, placement.devices, strict=True):
        if shard.device != device:
            raise refuse(f"the array for {device} is on {shard.device}")
    shapes = [shard.array.shape for shard in shards]
    if len(ranks := sorted({len(shape) for shape in shapes})) > 1:
        raise refuse(f"the arrays have different ranks: {ranks}")
    if reason := placement.missing_axis(ranks[0]):
        raise refuse(reason)
    total = list(shapes[0])
    for axis, cut in placement.cuts.items():
        total[axis] = sum(shapes[cut.held.index(tile)][axis] for tile in range(cut.tiles))
    for (device, array), window in zip(shards, placement.windows(tuple(total)), strict=True):
        if array.shape != extents(window):
            raise refuse(f"the array on {device} has shape {array.shape}, not {extents(window)}")
    elements = {element_type(shard.array.dtype) for shard in shards}
    if len(elements) > 1:
        raise refuse(f"the arrays have different dtypes: {', '.join(sorted(map(str, elements)))}")
    return tuple(total), elements.pop()


def view_of(tiles: Mapping[Window, Any], window: Window) -> Array | None:
    """A host view of `window`, if one of `tiles` holds all of it."""
    for tile, array in tiles.items():
        if intersect(tile, window) == window:
            view: Array = np.asarray(array)[selector(window, tile)]
            return view
    return None


def gather(
    tiles: Mapping[Window, Any], window: Window, element: ElementType, function: str
) -> Array:
    """A host copy of `window`, from `tiles` that do not overlap."""
    parts = {tile: part for tile in tiles if (part := intersect(tile, window)) is not None}
    if sum(map(volume, parts.values())) != volume(window):
        raise UsageError(f"{function}: this process holds only some of the shards")
    out = aligned_empty(extents(window), element)
    for tile, part in parts.items():
        out[selector(part, window)] = np.asarray(tiles[tile])[selector(part, tile)]
    return out
