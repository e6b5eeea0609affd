"""Work, memory and open files grow no faster than the job does."""

import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr
import zstandard
from hypothesis import given, settings, strategies as st

import ptreecli as pt
from ptreecli.editing.arrays import stacked, transposed, unstacked
from ptreecli.editing.tracing import trace
from ptreecli.lazy import scratch, team
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.raw import RawArray
from ptreecli.storage.local import store
from ptreecli.tree.stored import leaves
from ptreecli.units import MiB
from tests.support import assert_same, random_array

ZSTD = {"id": "zstd", "level": 1}


def counted(monkeypatch, owner, name, amount=lambda *_: 1):
    """A list that gets an amount for each call of a method."""
    method, amounts = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *a, **k: amounts.append(amount(*a)) or method(*a, **k))
    return amounts


@pytest.mark.parametrize("compressor", [ZSTD, None])
@pytest.mark.parametrize("chunks", [(2048, 2048), (2048, 64)])
def test_fortran_order_is_read_a_few_times_at_most(
    ptree, tmp_path, monkeypatch, compressor, chunks
):
    array = random_array((2048, 2048), "float32")
    group = zarr.open_group(tmp_path / "in", zarr_format=2)
    group.create_array("w", data=array, chunks=chunks, order="F", compressors=compressor)
    readers = store._LocalReader, team.Spill
    reads = [counted(monkeypatch, each, "read_into", lambda *a: len(a[2])) for each in readers]
    ptree("convert", tmp_path / "in", tmp_path / "out.safetensors", "--max-memory=4MiB")
    assert array.nbytes // 2 < sum(map(sum, reads)) <= 4 * array.nbytes
    assert_same(pt.load(tmp_path / "out.safetensors")["w"], array)


@settings(max_examples=20)
@given(st.data(), st.permutations(range(3)), st.sampled_from(["big", "little"]))
def test_any_window_of_reordered_chunks_is_right(tmp_path_factory, data, order, endian):
    array, path = random_array((40, 30, 50), "float32"), tmp_path_factory.mktemp("in")
    chunks = [data.draw(st.sampled_from([17, 30, 50])) for _ in order]
    codecs = {
        "filters": zarr.codecs.TransposeCodec(order=order),
        "serializer": zarr.codecs.BytesCodec(endian=endian),
    }
    zarr.create_array(path, data=array, chunks=chunks, **codecs)
    leaf = pt.open(path).tree
    with scratch.Scratch(data.draw(st.sampled_from([1 << 14, 1 << 20]))) as room:
        for _ in range(3):
            starts = [data.draw(st.integers(0, n - 1)) for n in array.shape]
            window = tuple(
                (a, data.draw(st.integers(a + 1, n)))
                for a, n in zip(starts, array.shape, strict=True)
            )
            wanted = array[tuple(slice(*span) for span in window)]
            leaf.fill(window, out := np.empty_like(wanted), room)
            assert_same(out, wanted)


@pytest.mark.parametrize("output", ["out.safetensors", "out.zarr", "out.orbax"])
def test_unstacking_a_stack_visits_each_layer_a_few_times(ptree, tmp_path, monkeypatch, output):
    tree = {"layers": {str(n): np.full(3, n, np.float32) for n in range(100)}}
    pt.save(tmp_path / "in.safetensors", tree)
    (tmp_path / "there.toml").write_text(
        '[[step]]\nstack = "layers.{i}"\nto = "all"\n[[step]]\nunstack = "all"\nto = "layers.{i}"\n'
    )
    visits = [
        counted(monkeypatch, RawArray, "faults"),
        counted(monkeypatch, RawArray, "__hash__"),
    ]
    options = "--recipe", tmp_path / "there.toml", "--to", output[4:]
    ptree("convert", tmp_path / "in.safetensors", tmp_path / output, *options)
    assert all(100 <= len(each) <= 2000 for each in visits)
    ptree("diff", tmp_path / "in.safetensors", tmp_path / output)


@pytest.mark.parametrize(
    ("name", "part", "what"),
    [
        ("_METADATA", b'"key_metadata"' + b" " * 20, "leaves"),
        ("zarr.json", b"[" * 34, "JSON containers"),
    ],
    ids=["leaves", "containers"],
)
def test_too_many_parts_are_refused_before_they_are_parsed(ptree, tmp_path, name, part, what):
    (tmp_path / name).write_bytes(b"{" + part * 1_100_000)
    assert f"the number of {what}" in ptree("inspect", tmp_path, status=2).err


def test_the_slices_of_a_stack_share_one_list_of_sources():
    layers = [as_leaf(np.full(3, n)) for n in range(50)]
    moves = trace(leaves(layers), leaves(unstacked(transposed(stacked(layers, 1), None), 0)))
    assert len(moves) == len(moves[0].sources) == 50
    assert all(move.sources is moves[0].sources for move in moves)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_stack_comes_apart_into_its_own_layers(axis):
    layers = [as_leaf(random_array((2, 3), "float32") + n) for n in range(5)]
    again = unstacked(stacked(layers, axis), axis)
    assert [[x.leaf for x in move.sources] for move in trace(leaves(layers), leaves(again))] == [
        [x] for x in layers
    ]
    assert_same([x.read() for x in again], [x.read() for x in layers])


def long_window(path, array, window_log):
    """One chunk, from a stream of unknown length, so that its header asks for the whole window."""
    zarr.open_group(path, zarr_format=2).create_array(
        "w", shape=array.shape, dtype=array.dtype, chunks=array.shape, compressors=ZSTD
    )
    settings = zstandard.ZstdCompressionParameters(window_log=window_log, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    (path / "w" / "0").write_bytes(stream.compress(array.data) + stream.flush())
    return path


@pytest.mark.parametrize(
    ("window_log", "is_announced"), [(20, False), (25, True), (28, True), (31, True)]
)
def test_long_zstd_windows_are_read_and_counted(ptree, tmp_path, window_log, is_announced):
    array = np.arange(8 * MiB, dtype=np.int32) % 1000
    source = long_window(tmp_path / "in", array, window_log)
    result = ptree("convert", source, tmp_path / "out.safetensors", "--max-memory=16MiB")
    assert ("takes about 32 MiB" in result.err) == is_announced
    assert_same(pt.load(tmp_path / "out.safetensors")["w"], array)
    ptree("validate", source)


def test_many_streams_share_few_open_files(tmp_path):
    array = np.arange(MiB + 1024, dtype=np.float32) % 64
    group = zarr.open_group(tmp_path / "0")
    for name in "abcd":
        group.create_array(name, data=array, chunks=array.shape)
    inputs = [tmp_path / "0"] * 24
    options = (
        "--average",
        "--max-memory=4G",
        "--jobs=4",
        "--chunk-size=1MiB",
        "-o",
        tmp_path / "out.zarr",
    )
    for number in range(1, len(inputs)):
        inputs[number] = shutil.copytree(inputs[0], tmp_path / str(number))
    done = subprocess.run(
        [sys.executable, "-m", "ptreecli", "merge", *inputs, *options],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(pt.load(tmp_path / "out.zarr")["d"], array, rtol=1e-6)
