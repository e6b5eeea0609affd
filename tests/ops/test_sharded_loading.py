import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr
from hypothesis import given, settings, strategies as st
from safetensors.numpy import save_file

import ptreecli as pt
from ptreecli.engine import executor
from ptreecli.errors import DamageError, UsageError
from ptreecli.ops.load import read as filling
from tests.arrays.strategies import placements
from tests.ops.sharding_support import assert_shards, watching
from tests.support import ORBAX, flip_bit, normal, random_array, saved

FOREIGN = {
    "zarr3 zstd": {"compressors": zarr.codecs.ZstdCodec()},
    "zarr3 checksum": {"compressors": zarr.codecs.Crc32cCodec()},
    "zarr3 plain": {"compressors": None},
    "zarr2 fortran": {"zarr_format": 2, "order": "F"},
}


def foreign(path, array, chunks, **options):
    group = zarr.open_group(path, mode="w", zarr_format=options.pop("zarr_format", 3))
    config = {"write_empty_chunks": True}
    made = group.create_array(
        "w", shape=array.shape, dtype=array.dtype, chunks=chunks, config=config, **options
    )
    made[...] = array
    return path


@settings(max_examples=150)
@given(st.data(), st.lists(st.integers(0, 9), max_size=3).map(tuple))
def test_every_shard_is_numpys_slice(ptree, data, shape):
    whole = random_array(shape, data.draw(st.sampled_from(["uint8", "float16", "int64"])))
    chunks = tuple(data.draw(st.integers(max(n // 3, 1), n + 1)) for n in shape)
    placement = data.draw(placements(len(shape)))
    devices = data.draw(st.none() | st.sets(st.sampled_from(list(placement.device_set))))
    format = data.draw(st.sampled_from([*FOREIGN, "zarr", "ocdbt", "orbax", "safetensors", "npz"]))
    # Tiny blocks and tasks make these arrays take the paths of huge ones.
    block, task = data.draw(st.sampled_from([16, 64, 1 << 20])), data.draw(st.integers(8, 2000))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ckpt")
        if format in FOREIGN:
            foreign(path, whole, chunks, **FOREIGN[format])
        elif format == "safetensors":
            save_file({"w": whole}, path := path.with_suffix(".safetensors"))
        elif format == "npz":
            np.savez_compressed(path := path.with_suffix(".npz"), w=whole)
        else:
            size = max(int(np.prod(chunks)) * whole.itemsize, 8)
            source = saved(Path(folder, "source"), {"w": whole})
            ptree("convert", source, path, "--to", format, "--chunk-size", size)
        with (
            mock.patch("ptreecli.lazy.scratch.block_size", lambda *_: block),
            mock.patch.object(executor, "block_size", lambda *_: block),
            mock.patch.object(filling, "tasks", mock.Mock(TASK_BYTES=task)),
            watching() as seen,
        ):
            loaded = pt.load(path, placement=placement, devices=devices)["w"]
    assert_shards(loaded, whole, devices)
    if format not in ("zarr2 fortran", "npz"):
        assert set(seen.decodes.values()) <= {1} and not seen.spills


@pytest.mark.parametrize("name", ["sharded_8dev", "subchunked", "flax_chunked.msgpack"])
def test_fixtures_load_on_any_mesh(name):
    mesh = pt.Mesh(pt.Devices.memory(6), {"a": 2, "b": 3})

    def place(path, leaf):
        return pt.Placement.mesh(mesh, dict(zip(range(leaf.ndim), "ba", strict=False)))

    loaded = pt.walks.flatten(pt.walks.auto, pt.load(ORBAX / name, placement=place))[0]
    wholes = pt.walks.flatten(pt.walks.auto, pt.load(ORBAX / name))[0]
    assert loaded
    for value, whole in zip(loaded, wholes, strict=True):
        assert_shards(value, whole)


def test_a_huge_compressed_chunk_split_by_columns_is_read_once(tmp_path):
    whole = normal((1280, 4096))
    path = foreign(tmp_path / "big", whole, whole.shape, **FOREIGN["zarr3 zstd"])
    with watching() as seen:
        loaded = pt.load(path, placement=pt.Placement.split(pt.Devices.memory(8), 1))
    assert_shards(loaded["w"], whole)
    assert list(seen.decodes.values()) == [1] and not seen.spills
    assert seen.bytes < whole.nbytes


def test_replicas_are_read_once_and_other_shards_are_owned(tmp_path):
    whole, devices = normal((512, 512)), pt.Devices.memory(4)
    path = saved(tmp_path / "a.zarr", {"w": whole})
    with watching() as seen:
        copies = pt.load(path, placement=pt.Placement.on(devices))["w"]
    assert whole.nbytes < seen.bytes < 1.01 * whole.nbytes
    assert len({shard.array.ctypes.data for shard in copies.shards()}) == 1
    alone = pt.load(path, placement=pt.Placement.device(devices, devices[1]))["w"]
    address = alone.read(lambda array: array.ctypes.data)
    assert pt.Sharded.apply(np.negative, alone.donate()).array().ctypes.data == address


def test_damage_is_found_by_those_who_read_it(tmp_path):
    whole, devices = normal((1024, 256)), pt.Devices.memory(4)
    path, rows = saved(tmp_path / "a.zarr", {"w": whole}), pt.Placement.split(devices, 0)
    flip_bit(path / "w/c/0/0", 300 << 10)  # In device 1's half of the first chunk.
    assert_shards(pt.load(path, placement=rows, devices=[devices[2]])["w"], whole, [devices[2]])
    with pytest.raises(DamageError, match=r"w: chunk .* fails its checksum"):
        pt.load(path, placement=rows, devices=[devices[0]])


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_part_of_a_zip_member_is_checked_too(tmp_path, write):
    whole, devices, path = (
        random_array((4096, 1100), "uint8"),
        pt.Devices.memory(4),
        tmp_path / "a.npz",
    )
    options = {"placement": pt.Placement.split(devices, 0), "devices": [devices[1]]}
    write(path, w=whole)
    assert_shards(pt.load(path, **options)["w"], whole, [devices[1]])
    flip_bit(path, whole.size * 3 // 8)
    with pytest.raises(DamageError):
        pt.load(path, **options)


def test_a_function_or_a_template_places_each_array(tmp_path):
    tree = {"w": normal((6, 4)), "step": np.array(3), "rate": 0.5}
    path, rows = saved(tmp_path / "a", tree), pt.Placement.split(pt.Devices.memory(4), 0)
    first = pt.load(path, placement=lambda at, leaf: rows if str(at) == "w" else None)
    for loaded in (first, pt.load(path, like=first)):
        assert (loaded["w"].placement, loaded["rate"]) == (rows, 0.5)
        assert type(loaded["step"]) is np.ndarray
        assert_shards(loaded["w"], tree["w"])
    moved = pt.load(path, like=first | {"step": 0}, placement=rows.uncut())
    assert (moved["w"].placement, moved["step"]) == (rows.uncut(), 3)


def test_refusals_come_before_any_data_is_read(tmp_path):
    devices = pt.Devices.memory(2)
    path = saved(tmp_path / "a", {"a": normal((4, 4)), "z": normal((4,))})
    for options, reason in [
        ({"placement": pt.Placement.split(devices, 1)}, "z: load: .* rank 1 has no axis 1"),
        ({"placement": lambda path, leaf: "rows"}, "a: load: a str is not a Placement"),
        ({"devices": devices}, "needs a placement"),
        ({"placement": pt.Placement.on(devices), "devices": [0]}, "0 is not a local device"),
        ({"placement": pt.Placement.on(devices), "devices": pt.Devices.memory(3)}, "mem:2 is not"),
    ]:
        with watching() as seen, pytest.raises(UsageError, match=reason):
            pt.load(path, **options)
        assert not seen.decodes
