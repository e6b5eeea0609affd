"""Any stored layout converts to any other, in little memory, and decodes a chunk once."""

import tracemalloc

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given
from hypothesis import strategies as st

import ptreecli as pt
from ptreecli.formats import codecs
from ptreecli.units import MiB
from tests.support import assert_same, random_array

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
