"""Where each array of a load goes, and as what. All of it is settled before any data is read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Window
from ptreecli.errors import UsageError
from ptreecli.frameworks.table import is_tensor
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.ops.load.read import Put, Targets, new_buffers
from ptreecli.sharding.devices import Device
from ptreecli.sharding.placement import Placement
from ptreecli.sharding.sharded import Sharded
from ptreecli.tree.fitting import KEY_TYPES, mismatch
from ptreecli.tree.paths import Path
from ptreecli.tree.values import dtype_name, is_array, is_prng_key

Placer: TypeAlias = Placement | Callable[[Path, ArrayLeaf], Placement | None]
# JAX may move an `uncommitted` array to wherever it is needed, which it never does to others.
Form: TypeAlias = Literal["numpy", "sharded", "jax", "uncommitted", "torch"]
FRAMEWORKS: dict[str, Form] = {"numpy": "numpy", "jax": "uncommitted", "torch": "torch"}


class OneWindow(NamedTuple):
    """A tensor, or an array that exists already. This process holds one `window` of it at most."""

    leaf: ArrayLeaf
    window: Window | None
    make: Callable[[Any], Any]
    memory: Array | Put | None = None  # Where the window goes, if not into a new buffer.

    def windows(self) -> Collection[Window]:
        return [] if self.window is None else [self.window]

    def targets(self) -> Targets:
        if self.memory is None:
            return new_buffers(self.leaf, self.windows())
        return dict.fromkeys(self.windows(), self.memory)

    def value(self, buffers: Mapping[Window, Array]) -> Any:
        return self.make(next(iter(buffers.values()), None))


class Receiver(NamedTuple):
    leaf: ArrayLeaf
    form: Form = "numpy"
    placement: Placement | None = None
    devices: Collection[Device] | None = None
    key_impl: str | None = None  # For the words of typed JAX keys.
    is_weak: bool = False  # It takes the dtype of whatever it meets, as a Python number does.

    def windows(self) -> Collection[Window]:
        if self.placement is None:
            return [windows.whole(self.leaf.shape)]
        return [*self.placement.distinct_windows(self.leaf.shape, self.devices)]

    def targets(self) -> Targets:
        return new_buffers(self.leaf, self.windows())

    def value(self, buffers: Mapping[Window, Array]) -> Any:
        """Takes over a buffer for each of `windows`."""
        shape, element = self.leaf.shape, self.leaf.element
        if self.placement is None:
            value: Any = buffers[windows.whole(shape)]
        else:
            value = Sharded.unsafe_of_windows(self.placement, shape, element, buffers, self.devices)
        if self.form in ("numpy", "sharded"):
            return value
        from ptreecli.frameworks import jax

        value = value.to_jax() if self.form == "jax" else jax.put(value)
        value = jax.weakened(value) if self.is_weak else value
        return value if self.key_impl is None else jax.as_keys(value, self.key_impl)


def destination(
    path: Path,
    leaf: ArrayLeaf,
    template: Any,
    placer: Placer | None,
    devices: Collection[Device] | None,
    default: Form,
) -> Receiver | OneWindow:
    """`template` is None in a load that has none. `placer` wins over it, and it over `default`."""
    if template is not None and not is_array(template):
        return Receiver(leaf)
    if placer is None:
        form, placement = (default, None) if template is None else _like(template)
    else:
        placement = placer(path, leaf) if callable(placer) else placer
        if not isinstance(placement, Placement | None):
            hint = "For a JAX sharding, call Placement.of_jax(sharding)."
            raise UsageError(f"load: a {type(placement).__name__} is not a Placement", hint=hint)
        form = "numpy" if placement is None else "jax" if placement.on_jax else "sharded"
    if form == "torch":
        return _as_tensor(path, leaf, template)
    if form == "uncommitted" and template is None:
        from ptreecli.frameworks import jax

        jax.check_type(leaf.element)
    if form == "numpy" and is_prng_key(template):
        form = "uncommitted"  # numpy has no typed keys.
    key_impl = None if form in ("numpy", "sharded") else _key_impl(path, leaf, template)
    if placement is not None:
        placement.check(leaf.shape[:-1] if key_impl else leaf.shape, leaf.element, function="load")
    is_weak = getattr(template, "weak_type", False)
    if placement is None or form == "uncommitted":
        return Receiver(leaf, form, key_impl=key_impl, is_weak=is_weak)
    return Receiver(leaf, form, placement, _chosen(placement, devices, form), key_impl, is_weak)


def in_place(path: Path, leaf: ArrayLeaf, array: Any) -> OneWindow | None:
    """None unless `array` is PyTorch's or numpy's: the others never change."""
    if is_tensor(array):
        from ptreecli.frameworks import torch

        memory, finish = torch.memory_of(array)
        return _as_tensor(path, leaf, array)._replace(make=finish, memory=memory)
    if not isinstance(array, np.ndarray):
        return None
    if not array.flags.writeable:
        raise UsageError("load: this array of `into` is read-only", hint="Use `like`.")

    def put(window: Window, block: Array) -> None:
        array[windows.selector(window)] = block

    target: Any = np.asarray(array) if array.dtype.isnative else put
    return OneWindow(leaf, windows.whole(leaf.shape), lambda _: array, target)


def _as_tensor(path: Path, leaf: ArrayLeaf, template: Any) -> OneWindow:
    from ptreecli.frameworks import torch

    raw = leaf.facts.torch_dtype
    if template is None:
        dtype = torch.dtype_for(leaf.element, leaf.shape, raw)
        make: Any = functools.partial(torch.from_host, dtype=dtype)
        return OneWindow(leaf, windows.whole(leaf.shape), make)
    if raw and (wanted := torch.raw_dtype(template)) not in (None, raw):
        raise mismatch(path, wanted, raw)
    make = functools.partial(torch.like, template)
    return OneWindow(leaf, torch.window_of(template), make)


def _like(template: Any) -> tuple[Form, Placement | None]:
    if is_tensor(template):
        return "torch", None
    if isinstance(template, Sharded):
        return "sharded", template.placement
    if not hasattr(template, "sharding"):
        return "numpy", None
    from ptreecli.frameworks import jax

    if (placement := jax.placement_like(template)) is None:
        return "numpy", None
    is_free = len(placement.devices) == 1 and not getattr(template, "committed", True)
    return "uncommitted" if is_free else "jax", placement


def _key_impl(path: Path, leaf: ArrayLeaf, template: Any) -> str | None:
    """The generator of the keys that `leaf` should become, if it should."""
    impl = leaf.facts.prng_impl
    if not (impl if template is None else is_prng_key(template)):
        return None
    from ptreecli.frameworks import jax

    wanted = dtype_name(template)
    impl = impl or (KEY_TYPES[wanted][0] if wanted in KEY_TYPES else wanted)
    found = jax.key_type(leaf.shape, leaf.element, impl)
    if template is not None and found != wanted:
        raise mismatch(path, wanted, found)
    return impl


def _chosen(
    placement: Placement, devices: Collection[Device] | None, form: Form
) -> Collection[Device] | None:
    if devices is None:
        return None
    known = set(placement.device_set)
    for device in devices:
        if not (isinstance(device, Device) and device in known and device.local):
            raise UsageError(f"load: {device} is not a local device of {placement.device_set}")
    chosen = set(devices).intersection(placement.devices)
    if form == "jax" and any(each.local and each not in chosen for each in placement.devices):
        raise UsageError(
            "load: a jax.Array needs the shards of all of this process's devices",
            hint="Leave `devices` out: each process then reads its own shards only.",
        )
    return chosen
