import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import UsageError
from tests.arrays.strategies import placements, shapes
from tests.support import assert_same, normal, random_array, saved

walks = pt.walks


@given(st.data(), shapes, st.sampled_from(["zarr", "orbax", "safetensors"]))
def test_a_sharded_value_is_saved_whole(data, shape, format):
    tree = {"w": random_array(shape, "bfloat16")}
    placed = walks.place(walks.auto, data.draw(placements(len(shape))), tree)
    with tempfile.TemporaryDirectory() as folder:
        assert_same(pt.load(saved(Path(folder, "a"), placed, format=format)), tree)


def test_chunks_fit_the_shards_and_nothing_is_gathered(ptree, tmp_path):
    # Not a whole number of huge pages, which tracemalloc would not see.
    whole, mesh = normal((2040, 2048)), pt.Mesh(pt.Devices.memory(8), {"data": 2, "model": 4})
    placed = walks.place(walks.auto, pt.Placement.mesh(mesh, {1: ("data", "model")}), {"w": whole})
    saved(tmp_path / "warm.zarr", {"w": whole[:1]})
    tracemalloc.start()
    path = saved(tmp_path / "a.zarr", placed, max_memory="16MiB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole.nbytes / 2
    stored = zarr.open_array(path / "w")
    assert stored.chunks == (510, 256) and np.array_equal(stored[...], whole)
    assert "-,data+model on data=2,model=4" in ptree("inspect", path).out


def test_what_cannot_be_stored_is_refused(tmp_path):
    devices, source = pt.Devices.memory(2), saved(tmp_path / "source", normal((4,)))
    half = pt.load(source, placement=pt.Placement.split(devices, 0), devices=[devices[0]])
    dead = pt.load(source, placement=pt.Placement.on(devices))
    dead.donate().astype("bf16")
    for value, reason in [
        (half, "holds only some of the shards"),
        (dead, "donated to Sharded.astype"),
        (np.array([{}, 1]), "cannot store an array of dtype object"),
        (np.array(["text"]), "cannot store an array of dtype <U4"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask .* would be lost"),
    ]:
        with pytest.raises(UsageError, match=f"^a.x: save: .*{reason}"):
            pt.save(tmp_path / "out", {"a": {"x": value}})
    for metadata in ({"when": object()}, {"by": [{1: 2}]}, {"n": np.float32(1)}, [1]):
        with pytest.raises(UsageError, match="the metadata is"):
            pt.save(tmp_path / "out", {"w": normal((2,))}, metadata=metadata)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
