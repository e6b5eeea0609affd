import math
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax.sharding import NamedSharding, PartitionSpec as P, SingleDeviceSharding

from ptreecli.arrays.dtypes import BY_TAG, ELEMENT_TYPES
from ptreecli.arrays.windows import extents, selector
from ptreecli.errors import UsageError
from ptreecli.sharding.devices import HOST, Devices, Mesh
from ptreecli.sharding.placement import Placement
from ptreecli.sharding.sharded import Sharded, distinct_shards
from ptreecli.sharding.shards import Shard, aligned_empty
from tests.arrays.strategies import placements

F32 = BY_TAG["f32"]


@pytest.fixture
def rows():
    return Placement.split(Devices.jax(), 0)


@pytest.fixture
def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 4), ("a", "b"))


def on_host(array):
    return Sharded.of_array(Devices.host(), array)


@given(st.data(), st.lists(st.sampled_from([0, 24, 24]), max_size=2).map(tuple))
def test_windows_and_elements_are_jaxs(data, shape):
    placement = data.draw(placements(len(shape), lambda n: Devices.jax(jax.devices()[:n])))
    array = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    ours = on_host(array).place(placement).to_jax()
    theirs = jax.device_put(array, placement.to_jax())
    assert np.array_equal(ours, array)
    for mine, shard in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
        assert mine.device == shard.device
        assert np.array_equal(mine.data, shard.data)
    back = Sharded.of_jax(theirs)
    assert back.placement.windows(shape) == placement.windows(shape)
    assert back.placement.devices == placement.devices
    assert np.array_equal(back.place(data.draw(placements(len(shape)))), array)
    saved = distinct_shards(theirs)
    assert saved.keys() == set(placement.windows(shape))
    assert all(np.array_equal(shard, array[selector(window)]) for window, shard in saved.items())


def test_shardings_and_placements_translate(mesh, rows):
    sharding = NamedSharding(mesh, P(("a", "b"), None))
    grid = Mesh(Devices.jax(mesh.devices.flat), {"a": 2, "b": 4})
    assert Placement.of_jax(sharding) == Placement.mesh(grid, {0: ("a", "b"), 1: ()})
    assert Placement.of_jax(sharding).to_jax() is sharding
    assert Placement.of_jax(sharding).uncut().to_jax() == NamedSharding(mesh, P())
    assert Placement.of_jax(rows.to_jax()) == rows
    single = SingleDeviceSharding(jax.devices()[3])
    assert Placement.of_jax(single) == Placement.device(Devices.jax(), Devices.jax()[3])


def test_explicit_meshes_are_kept():
    sharding = NamedSharding(jax.make_mesh((2, 4), ("a", "b")), P(None, "b"))
    placed = on_host(np.ones((2, 4), np.float32)).place(Placement.of_jax(sharding)).to_jax()
    assert (placed.sharding, float(placed.sum())) == (sharding, 8)


def test_loaded_buffers_reach_jax_without_a_copy(mesh):
    placement, shape = Placement.of_jax(NamedSharding(mesh, P("b"))), (8, 5)
    buffers = {w: aligned_empty(extents(w), F32) for w in placement.distinct_windows(shape)}
    array = Sharded.unsafe_of_windows(placement, shape, F32, buffers).to_jax()
    addresses = {shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}
    assert addresses == {buffer.ctypes.data for buffer in buffers.values()}


@pytest.mark.parametrize("element", ELEMENT_TYPES, ids=str)
def test_every_element_type_arrives_intact_or_is_refused(element, rows):
    array = np.arange(1, 17).astype(element.numpy)
    if element.tag in ("i64", "u64", "f64", "c128", "fp6e2m3", "fp6e3m2"):
        with pytest.raises(UsageError, match=f"JAX (would narrow|has no) {element}"):
            on_host(array).place(rows)
    else:
        placed = np.asarray(on_host(array).place(rows).to_jax())
        assert (placed.dtype, placed.tolist()) == (array.dtype, array.tolist())


def test_wide_and_byte_swapped_data_arrive_once_x64_is_on(rows):
    with jax.enable_x64():
        placed = on_host(np.full(8, 2**40 + 1, ">i8")).place(rows).to_jax()
        assert placed.tolist() == [2**40 + 1] * 8


def test_jax_memory_is_never_overwritten(rows):
    source = aligned_empty((8, 16), F32)
    source[...] = 1
    host = Sharded.unsafe_of_array(Devices.host(), source)
    x = host.place(rows)
    kept = x.to_jax()
    Sharded.apply(np.negative, host.donate())
    result = Sharded.apply(np.negative, x.donate()).astype("bf16").to_jax()
    assert (result.dtype.name, result.sharding) == ("bfloat16", kept.sharding)
    assert (np.asarray(result).max(), np.asarray(kept).min()) == (-1, 1)
    with pytest.raises(UsageError, match="donated"):
        x.to_jax()


def test_single_device_arrays_are_shards(rows):
    arrays = [jax.device_put(np.float32([i]), device) for i, device in enumerate(jax.devices())]
    assert Sharded.of_shards(rows, arrays).to_jax().tolist() == list(range(8))
    assert Sharded.of_array(Devices.jax(), arrays[2]).array() is arrays[2]


def test_refusals(mesh, rows):
    devices, ones = Devices.jax(), np.ones(8, np.float32)
    split, deleted = jax.device_put(ones, rows.to_jax()), jax.numpy.ones(2)
    deleted.delete()
    some = Sharded.unsafe_of_windows(rows, (8,), F32, {((0, 1),): ones[:1]}, [devices[0]])
    for action, reason in [
        (lambda: rows.check((12,), F32), "cannot split axis 0, of extent 12, into 8"),
        (lambda: Placement.of_jax(NamedSharding(mesh, P(None))).check((), F32), "too long"),
        (lambda: Placement.of_jax(NamedSharding(mesh, P(P.UNCONSTRAINED))), "does not say"),
        (lambda: Placement.of_jax(NamedSharding(mesh.abstract_mesh, P())), "not supported"),
        (lambda: jax.jit(Sharded.of_jax)(ones), "tracer"),
        (lambda: jax.jit(distinct_shards)(ones), "tracer"),
        (lambda: jax.jit(lambda a: Sharded.of_array(devices, a))(ones), "tracer"),
        (lambda: Sharded.of_jax(deleted), "deleted"),
        (lambda: Sharded.of_jax(ones), r"not a jax\.Array"),
        (lambda: Sharded.of_array(devices, split), "several devices"),
        (lambda: Sharded.of_array(devices, Shard(devices[0], ones)), "not on cpu:0"),
        (lambda: Sharded.of_array(devices, Shard(HOST, jax.numpy.ones(1))), "not on host"),
        (lambda: Sharded.of_jax(split).astype("f64"), "would narrow"),
        (lambda: Devices([HOST, devices[0]]), "cannot mix"),
        (on_host(ones).to_jax, "not on JAX devices"),
        (some.to_jax, "cpu:1 was not loaded"),
    ]:
        with pytest.raises(UsageError, match=reason):
            action()


def test_without_jax_the_error_names_the_extra():
    script = """
import sys
sys.modules["jax"] = None
from ptreecli.sharding.sharded import Devices
Devices.jax()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "MissingExtraError: placing arrays on JAX devices needs the 'jax' extra" in result.stderr


WORKER = """
import sys
import jax, numpy as np
from ptreecli.lazy.memory import as_leaf
from ptreecli.sharding.sharded import *

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would listen beyond loopback.
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
devices = Devices.jax()
x = Sharded.of_array(Devices.host(), np.arange(4, dtype="i4"))
array = x.place(Placement.split(devices, 0)).to_jax()
print(array.shape, [shard.data.tolist() for shard in array.addressable_shards])
print(len(x.place(Placement.device(devices, devices[0])).to_jax().addressable_shards))
for value in (array, Sharded.of_jax(array)):
    try:
        as_leaf(value).read()
    except UsageError as error:
        print(error.message)
"""


def test_two_processes_each_hold_their_half():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    command = [sys.executable, "-c", WORKER, address]
    workers = [
        subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        printed = [worker.communicate(timeout=120)[0].splitlines() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    refused = ["save: this process holds only some of the shards"] * 2
    assert printed == [["(4,) [[0], [1]]", "1", *refused], ["(4,) [[2], [3]]", "0", *refused]]
