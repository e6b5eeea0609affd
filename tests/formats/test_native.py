"""The native format: other libraries read it, and every tree comes back as it went in."""

import json
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.arrays.dtypes import ELEMENT_TYPES
from ptreecli.errors import DamageError, FormatError
from ptreecli.formats.zarr.native import nodes
from tests.support import ORBAX, assert_same, normal, random_array, saved

EVERY_DTYPE = {e.name: random_array((5, 6), e.name) for e in ELEMENT_TYPES}
NOT_IN_TENSORSTORE = {"uint2", "uint4", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3"}
SHAPES = {
    "scalar": normal(()),
    "empty": normal((0, 4)),
    "uneven": normal((1031, 257)),
    "long": normal((300_007,)),
}


def read_with_tensorstore(folder, format, key):
    files = {"driver": "file", "path": f"{folder}/"}
    kvstore = {"driver": "ocdbt", "base": files} if format == "ocdbt" else files
    spec = {"driver": "zarr3", "kvstore": kvstore, "path": key, "fill_missing_data_reads": False}
    return ts.open(spec).result().read().result()


@pytest.mark.parametrize("format", ["zarr", "ocdbt"])
@pytest.mark.parametrize("options", [[], ["--compress", "zstd", "--chunk-size", "20KiB"]])
def test_tensorstore_reads_it(ptree, tmp_path, format, options):
    tree, out = {"group": EVERY_DTYPE | SHAPES}, tmp_path / f"out.{format}"
    ptree("convert", saved(tmp_path / "in.zarr", tree), out, *options)
    assert_same(pt.load(out), tree)
    for name in tree["group"].keys() - NOT_IN_TENSORSTORE:
        assert_same(read_with_tensorstore(out, format, f"group/{name}"), tree["group"][name])


@pytest.mark.parametrize("options", [[], ["--compress", "zstd", "--chunk-size", "20KiB"]])
def test_zarr_python_reads_it(ptree, tmp_path, options):
    pt.register_zarr_dtypes()
    tree = {"group": EVERY_DTYPE | SHAPES}
    ptree("convert", saved(tmp_path / "in.zarr", tree), tmp_path / "out.zarr", *options)
    group = zarr.open_group(tmp_path / "out.zarr", mode="r")["group"]
    assert_same({name: np.asarray(array[...]) for name, array in group.arrays()}, tree["group"])


def test_zarr_python_reads_chunks_copied_from_orbax(ptree, tmp_path):
    """In a process that never imports ptree: the bfloat16 array does not hide the others."""
    ptree("convert", ORBAX / "sharded_8dev", tmp_path / "out.zarr")
    code = "import sys, zarr; sys.stdout.buffer.write(zarr.open(sys.argv[1])['both'][:].tobytes())"
    read = subprocess.check_output([sys.executable, "-c", code, tmp_path / "out.zarr"])
    assert read == pt.load(ORBAX / "sharded_8dev")["both"].tobytes()


def test_small_types_are_declared_as_entry_points():
    points = metadata.distribution("ptreecli").entry_points.select(group="zarr.data_type")
    declared = {point.load()().to_native_dtype().name for point in points}
    assert declared == {element.name for element in ELEMENT_TYPES if not element.in_numpy}


AWKWARD = ["", "/", "..", ".", "__x", "zarr.json", "a", "A", "é", "e\u0301", "%", "%41", "x" * 300]
keys = st.sampled_from([*AWKWARD, "c", "0", "a.b", "x.__lock", "\0", "\udc80"]) | st.text(
    max_size=4
)
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=5), st.binary(max_size=5)
)
arrays = st.builds(
    random_array,
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.sampled_from([element.name for element in ELEMENT_TYPES]),
)
trees = st.recursive(
    scalars | arrays,
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.lists(parts, max_size=3).map(tuple),
        st.dictionaries(keys | st.integers(0, 2), parts, max_size=4),
    ),
    max_leaves=8,
)


@given(tree=trees, format=st.sampled_from(["zarr", "ocdbt"]))
def test_any_tree_comes_back(ptree, tmp_path_factory, tree, format):
    path = saved(tmp_path_factory.mktemp("tree") / "out", tree, format=format)
    assert_same(pt.load(path), tree)
    assert not list(pt.open(path).audit())


def test_awkward_keys_are_valid_zarr_nodes(tmp_path):
    path = saved(tmp_path / "out", {key: np.int32([n]) for n, key in enumerate(AWKWARD)})
    found = dict(zarr.open_group(path, mode="r").arrays())
    assert sorted(int(array[0]) for array in found.values()) == list(range(len(AWKWARD)))
    assert len({name.casefold() for name in found}) == len(AWKWARD)


def test_new_arrays_are_few_files_of_small_chunks(tmp_path):
    path = saved(tmp_path / "out", {"w": np.zeros((3000, 1000), np.float32)})
    array = zarr.open_array(path / "w", mode="r")
    assert array.shards == (3000, 1000) and array.chunks == (125, 1000)
    assert (path / "w/c/0/0").stat().st_size < 1.001 * array.nbytes  # Zeros are stored too.


def test_a_database_is_a_handful_of_files(tmp_path):
    path = saved(tmp_path / "out.ocdbt", {str(n): normal((300,), n) for n in range(400)})
    assert len([file for file in path.rglob("*") if file.is_file()]) < 10


def test_swapped_chunks_are_found_even_by_a_small_read(tmp_path):
    path = saved(tmp_path / "out", {"a": normal((4, 4), 1), "b": normal((4, 4), 2)})
    (path / "a/c/0/0").write_bytes((path / "b/c/0/0").read_bytes())
    with pytest.raises(DamageError, match="swapped or stale"):
        pt.open(path)["a"][0]


@pytest.mark.parametrize("harm", ["flip a value", "flip a checksum", "swap", "cut"])
@pytest.mark.parametrize("place", [0, 2, 4])
def test_damage_to_any_chunk_of_a_shard_stops_a_load(tmp_path, harm, place):
    path = saved(tmp_path / "out", {"w": normal((768, 1024))})
    assert zarr.open_array(path / "w", mode="r").chunks == (128, 1024)
    shard, length = path / "w/c/0/0", 128 * 1024 * 4 + 4
    data = bytearray(shard.read_bytes())
    start, end = place * length, (place + 1) * length
    if harm == "swap":
        data[start : end + length] = data[end : end + length] + data[start:end]
    elif harm == "cut":
        del data[start : start + 4]
    else:
        data[start if harm == "flip a value" else end + length - 1] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DamageError, match="w/c/0/0"):
        pt.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest["walk"][1].update(key="\ud800"), "no file can be called"),
        (lambda manifest: manifest["walk"][1].update(key="a\0"), "no file can be called"),
        (lambda manifest: manifest.update(layout='{"orbax": 1}'), "damaged"),
    ],
)
def test_a_forged_description_is_damage(tmp_path, edit, message):
    root = saved(tmp_path / "in", {"a": normal((4,))}) / "zarr.json"
    document = json.loads(root.read_text())
    edit(manifest := document["attributes"]["ptree"])
    manifest["checksum"] = nodes.checksum(manifest)
    root.write_text(json.dumps(document))
    with pytest.raises(DamageError, match=message):
        pt.convert(root.parent, tmp_path / "out", format="orbax")


def test_a_higher_version_says_to_upgrade(tmp_path):
    root = saved(tmp_path / "out", {"a": 1}) / "zarr.json"
    document = json.loads(root.read_text())
    document["attributes"]["ptree"]["version"] = 99
    root.write_text(json.dumps(document))
    with pytest.raises(FormatError, match="Upgrade"):
        pt.open(root.parent)


def test_a_database_of_many_leaves_is_not_mostly_old_indexes(tmp_path):
    path = saved(tmp_path / "out.ocdbt", {str(n): normal((240,), n) for n in range(3000)})
    sizes = [file.stat().st_size for file in path.rglob("*") if file.is_file()]
    assert len(sizes) < 5 and sum(sizes) < 3 * 3000 * 960


def test_a_database_with_numbered_manifests(tmp_path):
    base = f"file://{tmp_path}/db/"
    kvstore = {"driver": "ocdbt", "base": base, "config": {"manifest_kind": "numbered"}}
    spec = {"driver": "zarr3", "kvstore": kvstore}
    ts.open(spec, create=True, dtype="float32", shape=[3]).result()[...] = normal(3)
    assert_same(pt.load(tmp_path / "db"), normal(3))


def test_thousands_of_tiny_chunks_are_packed_as_they_are(ptree, tmp_path):
    array = normal(8200)
    spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": f"file://{tmp_path}/in/"}}
    layout = ts.ChunkLayout(chunk_shape=[2])
    with ts.Transaction(atomic=True) as transaction:
        options = {"dtype": "float32", "shape": array.shape, "chunk_layout": layout}
        ts.open(spec, create=True, transaction=transaction, **options).result()[...] = array
    assert (
        ptree("convert", tmp_path / "in", tmp_path / "out", "--json").json["plan"]["encoded"] == 0
    )
    assert len(list((tmp_path / "out/c").iterdir())) == 2
    assert_same(zarr.open_array(tmp_path / "out")[:], array)
