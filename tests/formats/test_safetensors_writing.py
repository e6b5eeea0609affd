"""The safetensors library reads what ptree writes."""

import json

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import ptreecli as pt
from ptreecli.errors import UsageError
from ptreecli.formats.safetensors.header import CODES
from tests.support import assert_same, normal, random_array, saved


def raw_tensors(file):
    return dict(safetensors.deserialize(file.read_bytes()))


def test_every_dtype(tmp_path):
    tree = {code: random_array((3, 8), element.name) for element, code in CODES.items()}
    tree |= {"scalar": normal(()), "empty": normal((0, 2)), "é": normal(3)}
    file = saved(tmp_path / "out.safetensors", tree)
    tensors = raw_tensors(file)
    for element, code in CODES.items():
        assert (tensors[code]["dtype"], tensors[code]["shape"]) == (code, [3, 8])
        if element.bits >= 8:
            assert bytes(tensors[code]["data"]) == tree[code].tobytes()
    assert "é".encode() in file.read_bytes()
    assert_same(pt.load(file), tree)
    assert_same(pt.open(file)["F6_E2M3"][1:, 3:6], tree["F6_E2M3"][1:, 3:6])


def test_float4_has_its_first_element_in_the_low_bits(tmp_path):
    array = np.uint8([1, 2, 3, 15]).view(random_array((), "float4_e2m1fn").dtype)
    assert (
        bytes(raw_tensors(saved(tmp_path / "a.safetensors", {"w": array}))["w"]["data"])
        == b"\x21\xf3"
    )


def test_the_whole_tree_comes_back(tmp_path):
    tree = {"layers": [{"w": normal((2, 3))}, None], "pair": (1, "x"), "ints": {3: normal(1)}}
    file = saved(tmp_path / "out.safetensors", tree)
    assert_same(pt.load(file), tree)
    assert set(load_file(file)) == {"layers.0.w", "ints.3"}


def test_foreign_names_survive_every_format(ptree, tmp_path):
    names = ["a", "a.b", "a..c", "h.0.w", "h.007.w", ".x", "y.", "h/1"]
    tensors = {name: normal((2, 3), seed) for seed, name in enumerate(names)}
    save_file(tensors, tmp_path / "in.safetensors", {"note": "kept"})
    ptree("convert", tmp_path / "in.safetensors", tmp_path / "one.zarr")
    ptree("convert", tmp_path / "one.zarr", tmp_path / "two", "--to", "orbax")
    ptree("convert", tmp_path / "two", tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), tensors)
    with safetensors.safe_open(tmp_path / "out.safetensors", "np") as file:
        assert file.metadata().items() >= {"note": "kept", "format": "pt"}.items()


def test_shards_and_their_index(ptree, tmp_path):
    tree = {"layers": [normal((16, 16), n) for n in range(12)], "step": 3}
    out = tmp_path / "out"
    ptree("convert", saved(tmp_path / "in", tree), out, "--to=safetensors", "--max-shard-size=5KiB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 12 * 1024
    assert index["weight_map"]["layers.10"] == "model-00003-of-00003.safetensors"
    for n, layer in enumerate(tree["layers"]):
        assert_same(load_file(out / index["weight_map"][f"layers.{n}"])[f"layers.{n}"], layer)
    assert_same(pt.load(out), tree)


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({"a": random_array((2,), "int4")}, "cannot hold int4"),
        ({"a": random_array((2,), "complex128")}, "cannot hold complex128"),
        ({"a": random_array((3,), "float4_e2m1fn")}, "not whole bytes"),
        ({"a.b": normal(2), "a": {"b": normal(2)}}, "both be named"),
        ({"__metadata__": normal(2)}, "reserves"),
        (normal(2), "no name"),
    ],
)
def test_what_it_cannot_hold_is_refused_before_any_write(tmp_path, tree, words):
    with pytest.raises(UsageError, match=words):
        pt.save(tmp_path / "out.safetensors", tree)
    assert not list(tmp_path.iterdir())
