"""Sharded values: a dtype, a shape, a placement and an array per device, after Raven's `Nx`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

from ptreecli.arrays.casting import cast_into, check_cast
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType, element_type
from ptreecli.arrays.shaped import Shaped
from ptreecli.arrays.windows import Shape, Window, extents, whole
from ptreecli.errors import UsageError
from ptreecli.refusals import refuse
from ptreecli.sharding.devices import Device, Devices
from ptreecli.sharding.ownership import Arrays, Memory, consume
from ptreecli.sharding.placement import Placement
from ptreecli.sharding.shards import (
    Shard,
    aligned_empty,
    as_shard,
    gather,
    infer_type,
    is_jax_array,
    read_only,
    view_of,
)

T = TypeVar("T")


class Sharded(Shaped):
    """An array that lies at a placement, and never changes. Make one with an `of_*` method.

    Its memory is *owned* until anything else may see it, and then *shared* for good. Given the
    handle from `donate()`, a consumer (`astype` or `apply`) kills the value, and writes its result
    over the memory if that is owned and unclaimed. A dead value keeps only its shape, dtype and
    placement. Whatever is refused raises `UsageError`, a `ValueError`.
    """

    def __init__(
        self,
        placement: Placement,
        shape: Shape,
        element: ElementType,
        memory: Memory,
        *,
        donated: bool = False,
    ) -> None:
        self.placement = placement
        self.shape = tuple(shape)
        self.element = element
        self._memory = memory
        self._donated = donated

    @staticmethod
    def of_array(devices: Devices, array: Any) -> Sharded:
        """Borrow an array or a `Shard`, on its own device alone. Do not write to it afterwards."""
        return _of_array("Sharded.of_array", devices, array, owned=False)

    @staticmethod
    def unsafe_of_array(devices: Devices, array: Any) -> Sharded:
        """Like `of_array`, but the caller gives the array up and keeps no view of it."""
        return _of_array("Sharded.unsafe_of_array", devices, array, owned=True)

    @staticmethod
    def of_shards(placement: Placement, shards: Iterable[Any]) -> Sharded:
        """Borrow one `Shard` for each device of `placement`, in order. The shape is inferred."""
        return _of_shards("Sharded.of_shards", placement, shards, owned=False)

    @staticmethod
    def unsafe_of_shards(placement: Placement, shards: Iterable[Any]) -> Sharded:
        """Like `of_shards`, but the caller gives the arrays up and keeps no view of them."""
        return _of_shards("Sharded.unsafe_of_shards", placement, shards, owned=True)

    @staticmethod
    def unsafe_of_windows(
        placement: Placement,
        shape: Shape,
        element: ElementType,
        buffers: Mapping[Window, Array],
        devices: Iterable[Device] | None = None,
    ) -> Sharded:
        """Take over one host buffer for each of `placement.distinct_windows(shape, devices)`.

        The value holds the shards of those devices only. Replicas lie over one buffer.
        """
        function = "Sharded.unsafe_of_windows"
        placement.check(shape, element, function=function)
        arrays: Arrays = {}
        for window, holders in placement.distinct_windows(shape, devices).items():
            buffer = buffers.get(window)
            if buffer is None or (buffer.shape, buffer.dtype) != (extents(window), element.numpy):
                raise UsageError(f"{function}: no {element} buffer fits the window {window}")
            arrays |= dict.fromkeys(holders, buffer)
        return _delivered(placement, shape, element, arrays, owned=True)

    @staticmethod
    def of_jax(array: Any) -> Sharded:
        """Borrow the shards of a `jax.Array` that this process can address."""
        from ptreecli.sharding import jax_bridge

        if not is_jax_array(array):
            raise UsageError(f"Sharded.of_jax: a {type(array).__name__} is not a jax.Array")
        jax_bridge.check_concrete(array, "Sharded.of_jax")
        placement, element = Placement.of_jax(array.sharding), element_type(array.dtype)
        arrays = {Device.of_jax(on): shard for on, _, shard in jax_bridge.local_shards(array)}
        return Sharded(placement, array.shape, element, Memory(arrays, owned=False))

    def to_jax(self) -> Any:
        """The `jax.Array` over the same shards, for a value on JAX devices."""
        from ptreecli.sharding import jax_bridge

        arrays, sharding = self._memory.share("Sharded.to_jax"), self.placement.to_jax()
        local = [device for device in self.placement.devices if device.local]
        if missing := [device for device in local if device not in arrays]:
            raise UsageError(f"to_jax: the shard of {missing[0]} was not loaded")
        return jax_bridge.assemble(sharding, self.shape, self.element, [arrays[d] for d in local])

    def array(self) -> Any:
        """The array, for reading, or None if the value is on several devices. Shares the memory."""
        arrays = self._memory.share("Sharded.array")
        devices = self.placement.devices
        return read_only(arrays.get(devices[0])) if len(devices) == 1 else None

    def shards(self) -> list[Shard]:
        """The shards held here, for reading, in the placement's order. Shares the memory."""
        arrays = self._memory.share("Sharded.shards")
        return [Shard(d, read_only(arrays[d])) for d in self.placement.devices if d in arrays]

    @overload
    def read(self) -> contextlib.AbstractContextManager[Array]: ...
    @overload
    def read(self, function: Callable[[Array], T]) -> T: ...
    def read(self, function: Callable[[Array], Any] | None = None) -> Any:
        """Lend all the elements as one host array: `with x.read() as a`, or `x.read(function)`.

        The array must not be kept. It is the value's own memory if that is on one device.
        """
        if function is None:
            return self._lend()
        with self._lend() as array:
            return function(array)

    @contextlib.contextmanager
    def _lend(self) -> Iterator[Array]:
        with self._memory.claim("Sharded.read") as arrays:
            if arrays and len(self.placement.devices) == 1:
                yield read_only(np.asarray(arrays[self.placement.devices[0]]))
            else:
                yield read_only(self._gathered(arrays, "Sharded.read"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise UsageError("a sharded value becomes an array only by copying", hint="Use read().")
        with self._memory.claim("numpy.asarray") as arrays:
            return np.asarray(self._gathered(arrays, "numpy.asarray"), dtype)

    def _gathered(self, arrays: Arrays, function: str) -> Array:
        return gather(self._tiles(arrays), whole(self.shape), self.element, function)

    def _tiles(self, arrays: Arrays) -> dict[Window, Any]:
        holders = self.placement.distinct_windows(self.shape, arrays)
        return {window: arrays[devices[0]] for window, devices in holders.items()}

    def place(self, placement: Placement) -> Sharded:
        """The same elements at `placement`, as views where one shard has a whole window."""
        function = "Sharded.place"
        with self._memory.claim(function) as arrays:
            placement.check(self.shape, self.element, function=function)
            tiles = self._tiles(arrays)
            had = dict(zip(self.placement.devices, self.placement.windows(self.shape), strict=True))
            moved: Arrays = {}
            borrowed = False
            for window, holders in placement.distinct_windows(self.shape).items():
                moved |= {d: arrays[d] for d in holders if d in arrays and had[d] == window}
                borrowed |= any(device in moved for device in holders)
                if needy := [device for device in holders if device not in moved]:
                    part = view_of(tiles, window)
                    borrowed |= part is not None
                    part = gather(tiles, window, self.element, function) if part is None else part
                    moved |= dict.fromkeys(needy, part)
            if borrowed:
                self._memory.keep_unchanged()
            return _delivered(placement, self.shape, self.element, moved, owned=not borrowed)

    def check_alive(self, function: str, path: Any = None) -> None:
        """Refuse a dead value on behalf of `function`, naming its consumer."""
        self._memory.check_alive(function, path)

    def donate(self) -> Sharded:
        """A handle. The first consumer to take one kills the value and all of its handles."""
        self.check_alive("Sharded.donate")
        return Sharded(self.placement, self.shape, self.element, self._memory, donated=True)

    def astype(self, dtype: Any) -> Sharded:
        """Cast, unless values do not fit. A consumer."""
        target, lost = element_type(dtype), []
        check_cast(self.element, target)
        result = _elementwise(
            "Sharded.astype", lambda a, out: lost.append(cast_into(a, out)), [self], target
        )
        if any(lost):
            message = f"Sharded.astype: {sum(lost)} of the values did not fit {target}"
            refuse("overflow", message, hint="Choose a type with more range.")
        return result

    @staticmethod
    def apply(ufunc: np.ufunc, *operands: Sharded | complex) -> Sharded:
        """A numpy ufunc of numbers and of values with one shape and placement. A consumer."""
        function = f"Sharded.apply({ufunc.__name__})"
        if ufunc.signature or (ufunc.nin, ufunc.nout) != (len(operands), 1):
            raise UsageError(f"{function}: it does not map {len(operands)} elements to one")
        dtypes = [_operand_type(operand, function) for operand in operands]
        try:
            result = ufunc.resolve_dtypes((*dtypes, None))[-1]
        except TypeError:
            raise UsageError(f"{function}: it does not take these dtypes") from None
        return _elementwise(function, ufunc, operands, element_type(result))

    def __repr__(self) -> str:
        return f"Sharded({self.signature}, {self.placement})"


def distinct_shards(value: Any) -> dict[Window, Any]:
    """Each distinct window that this process holds of a `Sharded` or a `jax.Array`, and its shard.

    Nothing is gathered or moved: `numpy.asarray` brings a shard to the host when its turn comes.
    """
    if isinstance(value, Sharded):
        return {at: read_only(a) for at, a in value._tiles(value._memory.share("save")).items()}
    from ptreecli.sharding import jax_bridge

    jax_bridge.check_concrete(value, "save")
    return {window: shard for _, window, shard in jax_bridge.local_shards(value)}


def _of_array(function: str, devices: Devices, array: Any, *, owned: bool) -> Sharded:
    device, array = as_shard(array, function)
    if device not in devices:
        raise UsageError(f"{function}: the array is on {device}, which is not in {devices}")
    memory = Memory({device: array}, owned=owned)
    return Sharded(Placement(devices, (device,)), array.shape, element_type(array.dtype), memory)


def _of_shards(function: str, at: Placement, arrays: Iterable[Any], *, owned: bool) -> Sharded:
    shards = [as_shard(array, function) for array in arrays]
    shape, element = infer_type(at, shards, function)
    at.check(shape, element, function=function)
    return Sharded(at, shape, element, Memory(dict(shards), owned=owned))


def _delivered(
    placement: Placement, shape: Shape, element: ElementType, arrays: Arrays, *, owned: bool
) -> Sharded:
    """The value over `arrays`, once each has reached its device."""
    if placement.on_jax:
        from ptreecli.sharding import jax_bridge

        moved = jax_bridge.upload([*arrays.values()], [d.handle for d in arrays], placement.origin)
        arrays = dict(zip(arrays, moved, strict=True))
    return Sharded(placement, shape, element, Memory(arrays, owned=owned))


def _operand_type(operand: Any, function: str) -> Any:
    if isinstance(operand, Sharded | np.generic):
        return operand.dtype
    if type(operand) in (int, float, complex):
        return type(operand)  # Python's numbers adapt to the other operands.
    if isinstance(operand, bool):
        return np.dtype(bool)
    raise UsageError(f"{function}: a {type(operand).__name__} is not a sharded value or a number")


def _elementwise(
    function: str, kernel: Callable[..., object], operands: Sequence[Any], element: ElementType
) -> Sharded:
    """Call `kernel(*shards, out)` for each device, over a donor's memory where that is allowed."""
    values = [operand for operand in operands if isinstance(operand, Sharded)]
    if not values:
        raise UsageError(f"{function}: no operand is a sharded value")
    first = values[0]
    for value in values:
        if (value.shape, value.placement) != (first.shape, first.placement):
            raise UsageError(f"{function}: the shapes or placements differ: {first} and {value}")
        if value._memory.devices != first._memory.devices:
            raise UsageError(f"{function}: the operands hold the shards of different devices")
    first.placement.check(first.shape, element, function=function)
    donors = [value._memory for value in values if value._donated]
    with consume(function, [value._memory for value in values], donors) as (inputs, spare):
        fit = (s for s in spare if all(array.dtype == element.numpy for array in s.values()))
        reused = next(fit, None)
        results: Arrays = {}
        computed: dict[tuple[int, ...], Array] = {}  # Replicas over one buffer stay that way.
        for device in inputs[0]:
            key = tuple(id(arrays[device]) for arrays in inputs)
            if key not in computed:
                shards = (np.asarray(arrays[device]) for arrays in inputs)
                shape = inputs[0][device].shape
                out = computed[key] = reused[device] if reused else aligned_empty(shape, element)
                kernel(*[next(shards) if isinstance(o, Sharded) else o for o in operands], out)
            results[device] = computed[key]
    return _delivered(first.placement, first.shape, element, results, owned=True)
