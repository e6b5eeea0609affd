"""`compress="blosc"`: smaller weights, that every reader of the format takes."""

import ml_dtypes
import numcodecs
import numpy as np
import orbax.checkpoint as ocp
import pytest
import zarr
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import DamageError
from ptreecli.formats.zarr import compression
from tests.formats.test_native import EVERY_DTYPE, NOT_IN_TENSORSTORE, SHAPES, read_with_tensorstore
from tests.support import assert_same, flip_bit, normal, saved, snapshot

WEIGHTS = {"w": (0.02 * normal((2048, 1024))).astype(ml_dtypes.bfloat16)}


def stored_bytes(folder):
    return sum(map(len, snapshot(folder).values()))


@pytest.mark.parametrize("format", ["zarr", "ocdbt"])
def test_tensorstore_and_zarr_python_read_every_dtype(tmp_path, format):
    pt.register_zarr_dtypes()
    tree = EVERY_DTYPE | SHAPES
    out = saved(tmp_path / f"out.{format}", tree, compress="blosc", chunk_size="100KiB")
    assert_same(pt.load(out), tree)
    for name in tree.keys() - NOT_IN_TENSORSTORE:
        assert_same(read_with_tensorstore(out, format, name), tree[name])
    if format == "zarr":
        arrays = dict(zarr.open_group(out, mode="r").arrays())
        assert_same({name: np.asarray(array[...]) for name, array in arrays.items()}, tree)
        assert isinstance(arrays["uneven"].compressors[0], zarr.codecs.BloscCodec)


@given(
    st.sampled_from([1, 2, 4, 8, 16]),
    st.lists(
        st.tuples(st.sampled_from([1, 3, 200, 33_000, 140_001]), st.sampled_from([1, 4, 256])),
        min_size=1,
        max_size=3,
    ),
)
def test_blosc_itself_decodes_any_mix_of_runs_and_noise(item_size, stretches):
    random = np.random.default_rng(0)
    pieces = [
        random.integers(0, high, count * item_size, np.uint8).data for count, high in stretches
    ]
    data = b"".join(pieces)
    [packed] = compression.compressed(compression.SHUFFLED_ZSTD, pieces, len(data), item_size)
    assert numcodecs.Blosc().decode(packed) == data
    assert len(packed) <= len(data) + 16


def test_orbax_restores_it(tmp_path):
    tree = WEIGHTS | {"step": np.int32(3), "long": SHAPES["long"]}
    out = saved(tmp_path / "out", tree, format="orbax", compress="blosc")
    assert_same(ocp.StandardCheckpointer().restore(out), tree)


def test_weights_are_smaller_than_with_zstd(tmp_path):
    blosc, zstd = (
        stored_bytes(saved(tmp_path / f"{each}.zarr", WEIGHTS, compress=each))
        for each in ("blosc", "zstd")
    )
    assert blosc < 0.70 * WEIGHTS["w"].nbytes < zstd


def test_its_chunks_are_copied_without_decoding(ptree, tmp_path, monkeypatch):
    source = saved(tmp_path / "in.zarr", WEIGHTS, compress="blosc")
    with monkeypatch.context() as patch:
        patch.delattr("ptreecli.lazy.codecs._undo")
        ptree("convert", source, tmp_path / "copy.zarr")
        ptree("convert", source, tmp_path / "again.zarr", "--compress=blosc")
    assert snapshot(tmp_path / "copy.zarr") == snapshot(tmp_path / "again.zarr") == snapshot(source)
    ptree("convert", source, tmp_path / "plain.zarr", "--compress=none")
    assert stored_bytes(tmp_path / "plain.zarr") > WEIGHTS["w"].nbytes


def test_another_writers_blosc_is_packed_anew(ptree, tmp_path):
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="noshuffle")
    data = normal((1024, 512)).round(1)
    zarr.open_group(tmp_path / "in").create_array(
        "w", data=data, compressors=[codec, zarr.codecs.Crc32cCodec()]
    )
    ptree("convert", tmp_path / "in", tmp_path / "out.zarr", "--compress=blosc")
    direct = saved(tmp_path / "direct.zarr", {"w": data}, compress="blosc")
    assert snapshot(tmp_path / "out.zarr" / "w" / "c") == snapshot(direct / "w" / "c")


def test_damage_is_found_and_costs_only_its_own_chunk(ptree, tmp_path):
    source = saved(tmp_path / "in.zarr", WEIGHTS, compress="blosc")
    flip_bit(source / "w" / "c" / "0" / "0", 5000)
    leaf = pt.open(source).tree["w"]
    assert_same(leaf[1000:], WEIGHTS["w"][1000:])
    with pytest.raises(DamageError, match="checksum"):
        leaf[:1]
    ptree("validate", source, status=1)
    ptree("convert", source, tmp_path / "copy.zarr", status=2, saying="fails its checksum")


def test_whole_chunks_count_against_the_budget(ptree, tmp_path):
    source = saved(tmp_path / "in.safetensors", WEIGHTS)
    options = "--chunk-size=4MiB", "--max-memory=1MiB", "--dry-run", "--json"
    plans = [
        ptree("convert", source, tmp_path / "out.zarr", f"--compress={each}", *options).json
        for each in ("zstd", "blosc")
    ]
    assert plans[0]["plan"]["memory"] <= 1 << 20 and plans[1]["plan"]["memory"] >= 12 << 20
