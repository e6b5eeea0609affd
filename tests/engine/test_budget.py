"""Any stored layout converts to any other, in little memory, and decodes a chunk once."""

import tracemalloc

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.lazy import codecs
from ptreecli.units import MiB
from tests.support import assert_same, flip_bit, random_array

shapes = st.lists(st.integers(1, 12), max_size=3)


def one_chunk(path, array):
    zarr.open_group(path).create_array("w", data=array, chunks=array.shape)
    return path


@given(
    data=st.data(),
    shape=shapes,
    dtype=st.sampled_from(["float32", "bfloat16", "int4", "complex128", "bool"]),
    codecs=st.sets(st.sampled_from(["zstd", "crc32c"])),
    options=st.sampled_from([[], ["--chunk-size=40"], ["--compress=zstd", "--chunk-size=1MiB"]]),
    budget=st.sampled_from(["200", "2KiB", "64MiB"]),
    format=st.sampled_from(["zarr", "ocdbt", "orbax"]),
)
def test_any_chunking_under_any_budget(
    ptree, tmp_path_factory, data, shape, dtype, codecs, options, budget, format
):
    folder, array = tmp_path_factory.mktemp("case"), random_array(shape, dtype)
    chunk = [data.draw(st.integers(1, extent + 2)) for extent in shape]
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "codecs": [{"name": name} for name in ["bytes", *sorted(codecs, reverse=True)]],
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/in", "metadata": metadata}
    spec["store_data_equal_to_fill_value"] = True
    ts.open(spec, create=True, dtype=array.dtype, shape=shape).result()[...] = array
    ptree(
        "convert", folder / "in", folder / "out", "--to", format, "--max-memory", budget, *options
    )
    assert_same(pt.load(folder / "out"), array)


@pytest.mark.parametrize("output", ["out.safetensors", "out.zarr", "out.ocdbt"])
def test_a_large_chunk_is_streamed_once(ptree, tmp_path, monkeypatch, output):
    array = np.arange(20 * MiB, dtype=np.float32).reshape(-1, 1024)
    source, decoded = one_chunk(tmp_path / "in", array), []
    start = codecs.Decoder.__init__
    monkeypatch.setattr(codecs.Decoder, "__init__", lambda *a: decoded.append(a[1]) or start(*a))
    tracemalloc.start()
    try:
        ptree("convert", source, tmp_path / output, "--cast", "w=i32", "--max-memory", "16MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(decoded) == 1 and peak < 16 * MiB
    assert_same(pt.load(tmp_path / output)["w"], array.astype(np.int32))


def test_a_codec_that_cannot_stream_is_announced(ptree, tmp_path):
    array = np.ones((1024, 1024), np.float32)
    blosc = zarr.codecs.BloscCodec()
    zarr.create_array(tmp_path / "in", data=array, chunks=array.shape, compressors=blosc)
    result = ptree("convert", tmp_path / "in", tmp_path / "out", "--max-memory", "1MiB", "-n")
    assert "cannot be streamed" in result.err


@pytest.mark.parametrize("output", ["out.zarr", "out.safetensors"])
@pytest.mark.parametrize("codec", [zarr.codecs.GzipCodec(), zarr.codecs.ZstdCodec(checksum=True)])
def test_a_codecs_own_checksum_is_checked_beyond_the_edge(ptree, tmp_path, codec, output):
    array, group = random_array((100_000,), "uint8"), zarr.open_group(tmp_path / "in")
    group.create_array("w", data=array, chunks=(60_000,), compressors=codec)
    flip_bit(tmp_path / "in/w/c/1", 20_000)
    result = ptree("convert", tmp_path / "in", tmp_path / output, "--max-memory", "64KiB", status=2)
    assert "chunk c/1" in result.err


def test_json_of_a_large_array_is_refused(ptree, tmp_path):
    source = one_chunk(tmp_path / "in", np.ones(100_000, np.float32))
    assert "--slice" in ptree("get", source, "w", "--json", "--max-memory=1MiB", status=2).err
