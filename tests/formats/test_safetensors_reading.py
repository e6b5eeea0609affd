"""Files that the safetensors library wrote, in the folders that the Hub's tools make of them."""

import json
import shutil

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import ptreecli as pt
from ptreecli.errors import PtreeWarning
from ptreecli.formats.safetensors.header import CODES
from tests.formats import damage
from tests.support import assert_same, normal, random_array

INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 9\n"


@pytest.fixture
def model(tmp_path):
    damage.safetensors_shards(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def found(ptree):
    def validate(path, status):
        findings = ptree("validate", path, "--quick", "--json", status=status).json["findings"]
        return [finding["code"] for finding in findings]

    return validate


def edit_index(model, edit):
    index = json.loads((model / INDEX).read_text())
    edit(index)
    (model / INDEX).write_text(json.dumps(index))


def raw_file(folder, header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (folder / "m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder / "m.safetensors"


def entry(begin, end, **fields):
    return {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end], **fields}


def test_every_dtype_and_rank(tmp_path):
    named = {
        f"{element.name}_{len(shape)}": random_array(shape, element.name)
        for element in CODES
        if element.bits >= 8
        for shape in ((), (0, 2), (3, 1, 5))
    }
    save_file(named, tmp_path / "m.safetensors", {"note": "é"})
    assert_same(pt.load(tmp_path / "m.safetensors"), named)
    assert pt.open(tmp_path / "m.safetensors").metadata == {"note": "é"}


@pytest.mark.parametrize(
    ("header", "size", "code"),
    [
        ({}, 0, None),
        ({"a": entry(2, 4), "b": entry(0, 2), "c": entry(2, 2)}, 4, None),
        ({"__metadata__": None, "a": entry(0, 1, unknown=1)}, 1, None),
        (' {"a": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}  ', 3, None),
        ({"a": entry(0, 3), "b": entry(2, 4)}, 4, "overlapping-offsets"),
        ({"a": entry(0, 2), "b": entry(0, 2)}, 2, "overlapping-offsets"),
        ({"a": entry(1, 4)}, 4, "unclaimed-bytes"),
        ({"a": entry(0, 4), "b": entry(4, 8), "c": entry(8, 9)}, 5, "truncated"),
        ({"a": entry(0, 4)}, 5, "trailing-bytes"),
        ({"a": entry(0, 1 << 40)}, 5, "truncated"),
        ({"a": entry(0, 4, shape=[5])}, 4, "bad-metadata"),
        ({"a": entry(0, 4, shape=[-2, -2])}, 4, "bad-metadata"),
        ({"a": entry(0, 2, dtype="F4", shape=[3])}, 2, "bad-metadata"),
        ({"__metadata__": {"a": 1}}, 0, "bad-metadata"),
        ({"__metadata__": []}, 0, "bad-metadata"),
    ],
)
def test_accepts_and_refuses_as_the_library_does(found, tmp_path, header, size, code):
    file = raw_file(tmp_path, header, bytes(size))
    assert found(file, int(bool(code))) == [code] * bool(code)
    if code:
        with pytest.raises(safetensors.SafetensorError):
            safetensors.deserialize(file.read_bytes())
    else:
        assert len(safetensors.deserialize(file.read_bytes())) == len(
            [leaf for _, leaf in pt.open(file).leaves() if hasattr(leaf, "shape")]
        )


def test_a_name_given_twice(found, tmp_path):
    one = json.dumps(entry(0, 1))
    assert found(raw_file(tmp_path, f'{{"a": {one}, "a": {one}}}', b"1"), 1) == ["duplicate-name"]


def test_a_folder_its_index_and_the_hubs_cache(found, model, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(model.iterdir()):
        shutil.copy(file, tmp_path / "blobs" / f"{number:040x}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number:040x}")
    for path in (model, model / INDEX, snapshot, snapshot / INDEX):
        assert_same(pt.load(path), damage.arrays())
        assert found(path, 0) == []
    (snapshot / "config.json").symlink_to("../../blobs/none")
    assert found(snapshot, 0) == ["missing-file"]
    (snapshot / SHARDS[1]).resolve().unlink()
    assert found(snapshot, 1) == ["missing-shard", "missing-file"]


def test_every_bad_shard_is_reported(found, model):
    (model / SHARDS[0]).unlink()
    (model / SHARDS[1]).write_text(LFS_POINTER)
    (model / SHARDS[2]).write_bytes(b"")
    assert found(model, 1) == ["missing-shard", "lfs-pointer", "truncated"]
    assert found(model / SHARDS[1], 1) == ["lfs-pointer"]


def test_the_index_decides_between_two_copies(ptree, found, model):
    save_file({"a": damage.arrays()["a"], "c": np.zeros(5, "int32")}, model / SHARDS[0])
    assert found(model, 1) == ["stale-duplicate"]
    with pytest.warns(PtreeWarning, match="second copy"):
        assert_same(pt.load(model), damage.arrays())


@pytest.mark.parametrize(
    ("edit", "codes", "status"),
    [
        (lambda index: index["weight_map"].update(new=SHARDS[0]), ["missing-array"], 1),
        (lambda index: index["weight_map"].pop("a"), ["orphan-array"], 1),
        (lambda index: index["weight_map"].update(z="../x.safetensors"), ["unsafe-name"], 1),
        (lambda index: index["metadata"].update(total_size=5), ["stale-index"], 0),
        (lambda index: index.pop("metadata"), [], 0),
        (lambda index: index.pop("weight_map"), ["bad-metadata"], 1),
    ],
)
def test_a_stale_index(found, model, edit, codes, status):
    edit_index(model, edit)
    assert found(model, status) == codes


def test_a_stray_file_is_not_read(found, model):
    save_file({"other": normal((2,))}, model / "consolidated.safetensors")
    assert found(model, 0) == ["stray-file"]


@pytest.mark.parametrize(
    "names",
    [
        SHARDS,
        [f"model-0000{n}-of-000003.safetensors" for n in (1, 2, 3)],
        [f"model-0000{n}-of-00002.safetensors" for n in (0, 1, 2)],
        [f"model-0000{n}-of-00003.safetensors" for n in (0, 1, 2)],
    ],
)
def test_shards_without_an_index(found, tmp_path, names):
    for file, (name, array) in zip(names, damage.arrays().items(), strict=True):
        save_file({name: array}, tmp_path / file)
    with pytest.warns(PtreeWarning, match="index"):
        assert_same(pt.load(tmp_path), damage.arrays())
    shutil.copy(tmp_path / names[0], tmp_path / names[2])
    (tmp_path / names[1]).unlink()
    assert found(tmp_path, 1) == ["missing-shard", "duplicate-name", "missing-index"]


def test_limits(ptree, tmp_path):
    file = raw_file(tmp_path, {"a": entry(0, 1, shape=[1] * 33)}, b"1")
    assert "rank" in ptree("validate", file, status=2).err
    with file.open("wb") as sparse:
        sparse.write((200_000_000).to_bytes(8, "little") + b"{")
        sparse.truncate(300_000_000)
    assert "limit" in ptree("validate", file, status=2).err
    file = raw_file(tmp_path, '{"a":' + "[" * 100_000)
    assert "nested too deeply" in ptree("validate", file, status=2).err
    file = raw_file(tmp_path, '{"a":[' + "[]," * 16_000_001)
    assert "containers" in ptree("validate", file, status=2).err
