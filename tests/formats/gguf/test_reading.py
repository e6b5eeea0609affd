"""GGUF files that the gguf package wrote, against what it reads from them."""

import struct

import gguf
import ml_dtypes
import pytest
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import DamageError, FormatError, UsageError
from ptreecli.formats.gguf.blocks import BLOCK_TYPES, block_type
from tests.formats.gguf.files import Q8_0, sample_tensors, write_gguf
from tests.support import assert_same, normal, random_array


def arrays(path):
    return {str(at): leaf.read() for at, leaf in pt.open(path).leaves()}


def by_gguf(*files):
    return {each.name: each.data for file in files for each in gguf.GGUFReader(file).tensors}


@pytest.fixture
def shards(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_every_type_is_read_as_gguf_reads_it(tmp_path):
    tensors = {
        name: normal((3, 5)).astype(name) for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")
    }
    for code in BLOCK_TYPES:
        kind = gguf.GGMLQuantizationType(code)
        tensors[kind.name] = random_array((2, 3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), "u8"), kind
    file = write_gguf(tmp_path / "m.gguf", tensors)
    assert_same(arrays(file), by_gguf(file))
    checkpoint = pt.open(file)
    for tensor in gguf.GGUFReader(file).tensors[7:]:
        leaf, shape = checkpoint[tensor.name], tensor.shape.tolist()[::-1]
        assert leaf.fixed and block_type(leaf).name == tensor.tensor_type.name
        assert list(block_type(leaf).logical_shape(leaf.shape)) == shape


def test_bfloat16_is_a_dtype_and_no_block(tmp_path):
    weight = normal((2, 4)).astype(ml_dtypes.bfloat16)
    tensors = {"w": (weight.view("u1"), gguf.GGMLQuantizationType.BF16)}
    assert_same(arrays(write_gguf(tmp_path / "m.gguf", tensors)), {"w": weight})


def test_blocks_show_their_type_and_shape_and_keep_them_in_zarr(ptree, tmp_path):
    file = write_gguf(tmp_path / "m.gguf")
    assert "Q8_0[3, 64]" in ptree("inspect", file).out
    ptree("convert", file, tmp_path / "m.zarr", "--cast", "bf16")
    stored = pt.open(tmp_path / "m.zarr")
    assert block_type(stored["blk.0.attn_q.weight"]).name == "Q8_0"
    assert_same(stored["blk.0.attn_q.weight"].read(), by_gguf(file)["blk.0.attn_q.weight"])
    assert stored.metadata == pt.open(file).metadata


TEXT = st.text(st.characters(codec="utf-8"), min_size=1)
SCALARS = [st.booleans(), st.integers(-(2**31), 2**31 - 1), st.floats(width=32), TEXT]
VALUES = st.one_of(*SCALARS, *[st.lists(each, min_size=1) for each in SCALARS])


@given(st.dictionaries(TEXT, VALUES, max_size=4), st.sampled_from(gguf.GGUFEndian))
def test_metadata_and_plain_tensors_in_either_byte_order(tmp_path_factory, metadata, order):
    file, weight = tmp_path_factory.mktemp("gguf") / "m.gguf", normal((2, 3))
    checkpoint = pt.open(write_gguf(file, {"w": weight.copy()}, metadata, endianess=order))
    assert_same(dict(checkpoint.metadata), {"general.architecture": "llama"} | metadata)
    assert_same(checkpoint["w"].read(), weight)


def test_metadata_that_is_no_json_still_gives_json(ptree, tmp_path):
    file = write_gguf(tmp_path / "m.gguf", metadata={"scores": [float("-inf")], "token": "é"})
    file.write_bytes(file.read_bytes().replace("é".encode(), b"\xff\xfe", 1))
    assert len(ptree("inspect", file, "--json").json["metadata"]) == 3
    ptree("inspect", file)


def test_a_vocabulary_without_tensors(tmp_path):
    assert pt.load(write_gguf(tmp_path / "m.gguf", {})) == {}


def test_any_shard_or_the_folder_opens_the_whole_model(shards):
    assert len(shards) == 2
    for path in (*shards, shards[0].parent):
        assert_same(arrays(path), by_gguf(*shards))
    assert "split.no" not in pt.open(shards[1]).metadata


def test_a_lost_shard(shards):
    shards[1].unlink()
    with pytest.raises(DamageError, match=r"00002-of-00002\.gguf: this shard is missing"):
        pt.open(shards[0])


def test_a_renamed_shard_is_no_model(shards):
    with pytest.raises(DamageError, match="shard 1 of 2"):
        pt.open(shards[0].rename(shards[0].with_name("model.gguf")))


def test_a_shard_of_another_split(shards, tmp_path):
    (tmp_path / "other").mkdir()
    write_gguf(tmp_path / "other/m.gguf", split_max_tensors=3)
    (tmp_path / "other" / shards[1].name).replace(shards[1])
    with pytest.raises(DamageError, match="have 3 tensors, and should have 4"):
        pt.open(shards[0])


def test_a_folder_of_several_models_names_them(tmp_path):
    for name in ("q4.gguf", "q8.gguf"):
        write_gguf(tmp_path / name)
    with pytest.raises(UsageError, match=r"q4\.gguf, q8\.gguf"):
        pt.open(tmp_path)


def test_a_type_from_a_fork_is_unread(ptree, tmp_path):
    file = write_gguf(tmp_path / "m.gguf")
    entry = struct.pack("<QQ", 64, 3)
    old, new = (entry + struct.pack("<I", kind) for kind in (Q8_0, 137))
    file.write_bytes(file.read_bytes().replace(old, new))
    assert "ggml type 137" in ptree("inspect", file, "--flat").out
    assert_same(pt.open(file)["output.weight"].read(), sample_tensors()["output.weight"])


def header(*fields):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + b"".join(fields)


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (b"GGUF\1\0\0\0", FormatError, "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), DamageError, "cut short"),
        (header(struct.pack("<IQ", 8, 1 << 62)), DamageError, "cut short"),
        (header(struct.pack("<IIQ", 9, 0, 5_000_000), bytes(5_000_000)), FormatError, "limit"),
        (
            header(b"\x09\0\0\0", struct.pack("<IQ", 9, 1) * 10_000),
            DamageError,
            "nested too deeply",
        ),
    ],
    ids=["old", "many tensors", "long text", "many values", "deep"],
)
def test_no_size_is_taken_on_trust(tmp_path, content, error, words):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(error, match=words):
        pt.open(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "edit", ["--slice=blk.**.attn_q.*=:2", "--pad=blk.**.attn_q.*=4", "--cast=blk.**.attn_q.*=f32"]
)
def test_edited_blocks_are_still_not_taken_for_weights(ptree, tmp_path, edit):
    file = write_gguf(tmp_path / "m.gguf")
    assert "Q8_0" in ptree("convert", file, tmp_path / "m.safetensors", edit, status=2).err
    ptree("convert", file, tmp_path / "m.zarr", edit)
    again = ptree("convert", tmp_path / "m.zarr", tmp_path / "x.zarr", "--dequantize", status=2)
    assert "cannot dequantise Q8_0" in again.err
