import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.arrays.windows import extents, selector
from ptreecli.errors import RefusalError, UsageError
from ptreecli.lazy.memory import as_leaf
from ptreecli.sharding.devices import HOST, Devices, Mesh
from ptreecli.sharding.placement import Placement
from ptreecli.sharding.sharded import Sharded, distinct_shards
from ptreecli.sharding.shards import Shard, aligned_empty
from tests.arrays.strategies import placements, shapes

TWO, FOUR = Devices.memory(2), Devices.memory(4)
ROWS, COLUMNS, BOTH = Placement.split(TWO, 0), Placement.split(TWO, 1), Placement.on(TWO)
OVER_B = Placement.mesh(Mesh(FOUR, {"a": 2, "b": 2}), {0: "b"})
F32 = BY_TAG["f32"]


def counting(shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def on_host(array):
    return Sharded.of_array(Devices.host(), array)


def zeros(placement, shapes):
    return [Shard(d, np.zeros(shape)) for d, shape in zip(placement.devices, shapes, strict=False)]


def loaded(placement, array, devices=None):
    buffers = {}
    for window in placement.distinct_windows(array.shape, devices):
        buffers[window] = aligned_empty(extents(window), F32)
        buffers[window][...] = array[selector(window)]
    return Sharded.unsafe_of_windows(placement, array.shape, F32, buffers, devices), buffers


@pytest.mark.parametrize("shape", [(3,), (1024, 1024), (8193, 1025)])
def test_a_new_buffer_is_aligned_and_writable(shape):
    buffer = aligned_empty(shape, F32)
    buffer[...] = 1
    assert buffer.ctypes.data % 64 == 0 and buffer.shape == shape and buffer.all()


def test_a_buffer_that_cannot_fit_is_a_memory_error():
    with pytest.raises(MemoryError):
        aligned_empty((1 << 60,), F32)


@pytest.mark.parametrize("make", [Sharded.of_array, Sharded.unsafe_of_array])
def test_an_array_lies_on_its_own_device_alone(make):
    array = counting((3,))
    x = make(TWO, Shard(TWO[1], array))
    assert x.placement == Placement.device(TWO, TWO[1])
    assert np.shares_memory(x.array(), array)
    assert [shard.device for shard in x.shards()] == [TWO[1]]
    with pytest.raises(UsageError, match=f"{make.__name__}: the array is on host"):
        make(TWO, array)
    with pytest.raises(UsageError, match="a list is not an array"):
        make(TWO, [1.0])


@pytest.mark.parametrize(
    ("placement", "shapes", "shape"),
    [
        (ROWS, [(2,), (1,)], (3,)),
        (ROWS, [(1,), (0,)], (1,)),
        (COLUMNS, [(3, 2), (3, 2)], (3, 4)),
        (OVER_B, [(2,), (1,), (2,), (1,)], (3,)),
    ],
)
def test_of_shards_infers_the_shape(placement, shapes, shape):
    assert Sharded.of_shards(placement, zeros(placement, shapes)).shape == shape


@pytest.mark.parametrize("make", [Sharded.of_shards, Sharded.unsafe_of_shards])
@pytest.mark.parametrize(
    ("placement", "shards", "reason"),
    [
        (BOTH, zeros(BOTH, [(2,)]), "2 devices need one array each, not 1"),
        (BOTH, [Shard(TWO[1], np.zeros(2))] * 2, "the array for mem:0 is on mem:1"),
        (ROWS, zeros(ROWS, [(2,), (2, 1)]), "different ranks"),
        (COLUMNS, zeros(COLUMNS, [(2,), (2,)]), "no axis 1"),
        (ROWS, zeros(ROWS, [(1,), (2,)]), r"mem:0 has shape \(1,\), not \(2,\)"),
        (ROWS, zeros(ROWS, [(2, 3), (2, 4)]), "mem:1 has shape"),
        (BOTH, zeros(BOTH, [(2,), (3,)]), "mem:1 has shape"),
        (OVER_B, zeros(OVER_B, [(2,), (1,), (1,), (1,)]), "mem:2 has shape"),
        (ROWS, [Shard(TWO[0], np.zeros(1)), Shard(TWO[1], np.zeros(1, "f4"))], "different dtypes"),
    ],
)
def test_of_shards_refusals(make, placement, shards, reason):
    with pytest.raises(ValueError, match=f"{make.__name__}: .*{reason}"):
        make(placement, shards)


@given(st.data(), shapes)
def test_placing_keeps_the_elements(data, shape):
    array = counting(shape)
    x = on_host(array)
    for _ in range(2):
        placement = data.draw(placements(len(shape)))
        x = x.place(placement)
        for shard, window in zip(x.shards(), placement.windows(shape), strict=True):
            assert np.array_equal(shard.array, array[selector(window)])
        again = Sharded.of_shards(placement, x.shards())
        assert (again.shape, again.dtype, again.placement) == (shape, array.dtype, placement)
        assert again.read(lambda a: np.array_equal(a, array))
        assert np.array_equal(Sharded.apply(np.add, x, again), 2 * array)
        for (_, mine), (_, theirs) in zip(again.shards(), x.shards(), strict=True):
            assert mine.__array_interface__ == theirs.__array_interface__


def test_place_takes_views_where_it_can_and_copies_only_a_window():
    array = counting((4, 4))
    rows = on_host(array).place(ROWS)
    assert all(np.shares_memory(shard.array, array) for shard in rows.shards())
    for _, column in rows.place(COLUMNS).shards():
        assert column.flags.c_contiguous
        assert not np.shares_memory(column, array)
    with pytest.raises(UsageError, match=r"Sharded\.place: an array of rank 0"):
        on_host(np.float32(1)).place(ROWS)


def test_replicas_are_not_compared_and_stay_on_their_devices():
    x = Sharded.of_shards(BOTH, [Shard(TWO[0], np.zeros(1)), Shard(TWO[1], np.ones(1))])
    assert x.place(Placement.device(TWO, TWO[1])).array().tolist() == [1]


def test_only_a_value_on_one_device_has_an_array_or_lends_its_memory():
    array = counting((4,))
    assert on_host(array).read(lambda a: np.shares_memory(a, array))
    for placement in (ROWS, BOTH):
        x = on_host(array).place(placement)
        assert x.array() is None
        assert not x.read(lambda a: np.shares_memory(a, array))


def test_arrays_handed_out_are_read_only_and_the_callers_is_not():
    array = counting((2,))
    x = on_host(array)
    with x.read() as lent:
        assert not any(a.flags.writeable for a in (lent, x.array(), x.shards()[0].array))
    assert array.flags.writeable
    assert x.shards()[0].device == HOST


@given(st.data(), shapes)
def test_a_load_fills_one_buffer_per_window_and_a_save_lists_them(data, shape):
    x, buffers = loaded(data.draw(placements(len(shape))), counting(shape))
    assert np.array_equal(x, counting(shape))
    saved = distinct_shards(x)
    assert saved.keys() == buffers.keys()
    for window, buffer in buffers.items():
        assert not buffer.size or saved[window].ctypes.data == buffer.ctypes.data
        assert not buffer.size or buffer.ctypes.data % 64 == 0


def test_a_value_can_hold_some_shards_only():
    x, buffers = loaded(ROWS, counting((4,)), [TWO[1]])
    assert list(buffers) == [((2, 4),)]
    doubled = Sharded.apply(np.add, x, x)
    assert [(d, a.tolist()) for d, a in doubled.shards()] == [(TWO[1], [4, 6])]
    reads = [np.asarray, lambda x: as_leaf(x).read(), lambda x: x.read(len)]
    for action in (*reads, lambda x: x.place(BOTH)):
        with pytest.raises(UsageError, match="only some of the shards"):
            action(x)
    with pytest.raises(UsageError, match="different devices"):
        Sharded.apply(np.add, x, on_host(counting((4,))).place(ROWS))
    with pytest.raises(UsageError, match="no float32 buffer fits"):
        Sharded.unsafe_of_windows(ROWS, (4,), F32, buffers)


def test_replicas_over_one_buffer_are_computed_once():
    first, second = on_host(counting((3,))).place(BOTH).astype("bf16").shards()
    assert (first.array.dtype.name, first.array.tolist()) == ("bfloat16", [0, 1, 2])
    assert np.shares_memory(first.array, second.array)


def test_a_cast_refuses_an_overflow():
    with pytest.raises(RefusalError, match="1 of the values did not fit float16"):
        on_host(np.float32([1, 1e6])).astype("f16")


def test_numbers_take_the_dtype_of_the_values():
    x = on_host(counting((2,)))
    assert Sharded.apply(np.multiply, 0.5, x).signature == "f32[2]"
    assert Sharded.apply(np.multiply, x, np.float64(2)).signature == "f64[2]"
    assert Sharded.apply(np.equal, x, True).array().tolist() == [False, True]
