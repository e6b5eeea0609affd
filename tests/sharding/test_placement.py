import pickle

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.arrays.windows import selector
from ptreecli.errors import UsageError
from ptreecli.sharding.devices import HOST, Device, Devices, Mesh
from ptreecli.sharding.placement import Placement
from ptreecli.tree.paths import Path
from tests.arrays.strategies import placements, shapes

THREE, FOUR = Devices.memory(3), Devices.memory(4)
MESH = Mesh(FOUR, {"a": 2, "b": 2})


def cutting(axes):
    return Placement.mesh(MESH, axes)


@pytest.mark.parametrize(
    ("shape", "placement", "windows"),
    [
        ((5,), Placement.split(THREE, 0), "0:2 2:4 4:5"),
        ((5,), Placement.split(FOUR, 0), "0:2 2:3 3:4 4:5"),
        ((2,), Placement.split(THREE, 0), "0:1 1:2 2:2"),
        ((6,), cutting({0: ("a", "b")}), "0:2 2:4 4:5 5:6"),
        ((8,), cutting({0: ("b", "a")}), "0:2 4:6 2:4 6:8"),
        ((3,), cutting({0: ("b",)}), "0:2 2:3 0:2 2:3"),
        ((4, 3), cutting({0: "a", 1: "b"}), "0:2,0:2 0:2,2:3 2:4,0:2 2:4,2:3"),
        ((3,), Placement.on(THREE), "0:3 0:3 0:3"),
        ((3,), Placement.device(THREE, THREE[1]), "0:3"),
    ],
)
def test_windows(shape, placement, windows):
    found = [",".join(f"{a}:{b}" for a, b in window) for window in placement.windows(shape)]
    assert found == windows.split()


@given(st.integers(0, 40), st.integers(1, 9))
def test_splits_are_numpys(extent, count):
    array, placement = np.arange(extent), Placement.split(Devices.memory(count), 0)
    tiles = [array[selector(window)].tolist() for window in placement.windows((extent,))]
    assert tiles == [tile.tolist() for tile in np.array_split(array, count)]


@given(st.data(), shapes)
def test_distinct_windows_cover_each_element_once(data, shape):
    placement, covered = data.draw(placements(len(shape))), np.zeros(shape, int)
    holders = placement.distinct_windows(shape)
    for window in holders:
        covered[selector(window)] += 1
    assert (covered == 1).all()
    windows = {device: window for window, devices in holders.items() for device in devices}
    assert windows == dict(zip(placement.devices, placement.windows(shape), strict=True))


def test_windows_of_chosen_or_local_devices():
    assert cutting({0: "b"}).distinct_windows((4,), [FOUR[3], FOUR[1]]) == {
        ((2, 4),): [FOUR[1], FOUR[3]]
    }
    near, far = Device("near"), Device("far", local=False)
    placement = Placement.split(Devices([far, near]), 0)
    assert placement.distinct_windows((4,)) == {((2, 4),): [near]}
    for device in (far, HOST):
        with pytest.raises(UsageError, match=f"{device} is not a local device"):
            placement.distinct_windows((4,), [device])


def test_equality_goes_by_set_and_windows():
    one = Devices.memory(1)
    for equal in [
        {Placement.split(FOUR, 0), cutting({0: ("a", "b")}), cutting({0: ["a", "b"], 1: ()})},
        {Placement.on(FOUR), cutting({}), cutting({1: "a"}).uncut()},
        {Placement.on(one), Placement.split(one, 3), Placement.device(one, one[0])},
        {Placement.on(Devices.host()), Placement.device(Devices.host(), HOST)},
    ]:
        assert len(equal) == 1
    assert Placement.split(FOUR, 0) != cutting({0: ("b", "a")})
    assert Placement.split(FOUR, 0) != Placement.split(FOUR, 1)
    assert Placement.on(FOUR) != Placement.on(Devices(FOUR))
    assert Placement.on(FOUR) != Placement.device(FOUR, FOUR[0])


def test_cutting_a_missing_axis_is_an_error_on_use():
    with pytest.raises(UsageError, match="rank 0 has no axis 0"):
        Placement.split(FOUR, 0).windows(())
    with pytest.raises(UsageError, match="bias: load: an array of rank 1 has no axis 1"):
        cutting({1: "a"}).check((4,), BY_TAG["f32"], function="load", path=Path.of(("bias",)))
    assert Placement.split(Devices.memory(1), 2).windows(()) == ((),)


def test_placements_travel_between_processes():
    placement = pickle.loads(pickle.dumps(cutting({1: ("b", "a")})))
    assert repr(placement) == "Placement(a=2,b=2: axis 1 over b+a)"
    assert list(placement.cuts) == [1]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Devices([]), "Devices: .* at least one"),
        (lambda: Devices.memory(0), "Devices: .* at least one"),
        (lambda: Devices([HOST, HOST]), "Devices: .* twice"),
        (lambda: Devices(["cpu"]), "Devices: not every member"),
        (lambda: Mesh(FOUR, [("a", 2), ("a", 2)]), "Mesh: .* same name"),
        (lambda: Mesh(FOUR, {"a": -2, "b": -2}), "Mesh: .* not positive"),
        (lambda: Mesh(FOUR, {"a": 3}), "Mesh: a=3 has 3 places for 4 devices"),
        (lambda: Placement.device(THREE, FOUR[3]), "Placement.device: mem:3 is not in"),
        (lambda: Placement.split(FOUR, -1), "Placement.split: axis -1 is negative"),
        (lambda: cutting({-1: "a"}), "Placement.mesh: axis -1 is negative"),
        (lambda: cutting({0: "c"}), "Placement.mesh: .* no axis 'c'"),
        (lambda: cutting({0: "a", 1: "a"}), "Placement.mesh: .* used twice"),
        (lambda: cutting({0: ("a", "a")}), "Placement.mesh: .* used twice"),
    ],
)
def test_refusals(make, reason):
    with pytest.raises(ValueError, match=reason):
        make()
