"""Files that flax's own serialiser wrote."""

import jax
import msgpack
import numpy as np
import pytest
from flax import serialization
from hypothesis import given, settings, strategies as st

import ptreecli as pt
from ptreecli.arrays.dtypes import ELEMENT_TYPES
from ptreecli.errors import DamageError, FormatError
from tests.support import assert_same, normal, random_array

arrays = st.builds(
    random_array,
    st.lists(st.integers(0, 5), max_size=3).map(tuple),
    st.sampled_from([each.name for each in ELEMENT_TYPES if hasattr(jax.numpy, each.name)]),
)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.complex_numbers(),
    st.text(max_size=40),
    st.binary(max_size=300),
)
trees = st.recursive(
    arrays | scalars,
    lambda inner: st.dictionaries(st.text(max_size=5), inner, max_size=20) | st.lists(inner),
    max_leaves=20,
)


def written(folder, data):
    (folder / "state.msgpack").write_bytes(data)
    return folder / "state.msgpack"


@settings(max_examples=30)
@given(tree=trees)
def test_reads_as_flax_restores(tmp_path_factory, tree):
    folder = tmp_path_factory.mktemp("flax")
    for data in (serialization.to_bytes({"x": tree}), serialization.msgpack_serialize({"x": tree})):
        assert_same(pt.load(written(folder, data)), serialization.msgpack_restore(data))


def test_a_bare_array_and_a_numpy_scalar(tmp_path):
    assert_same(pt.load(written(tmp_path, serialization.to_bytes(normal((3,))))), normal((3,)))
    data = serialization.to_bytes({"x": np.float16(2)})
    assert_same(pt.load(written(tmp_path, data)), {"x": np.array(2, "float16")})


def test_an_array_in_many_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 52)
    array = normal((23, 11))
    leaf = pt.open(written(tmp_path, serialization.to_bytes({"w": array})))["w"]
    assert_same(leaf.read(), array)
    assert_same(leaf[3:19, 2:5], array[3:19, 2:5])


def test_a_folder_of_steps(ptree, tmp_path):
    for step in (9, 10):
        (tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes({"step": step}))
    (tmp_path / "checkpoint_tmp").write_bytes(b"\x81")
    assert pt.load(tmp_path) == {"step": 10}
    checked = ptree("validate", tmp_path, "--json", status=1).json["checked"]
    assert [each["ok"] for each in checked] == [True, True, False]


def test_an_array_that_lies_elsewhere_is_not_taken_for_a_string(ptree, tmp_path):
    file = written(tmp_path, serialization.to_bytes({"w": "//GDAPlaceholder:w"}))
    assert ptree("inspect", file, "--json").json["leaves"][0]["kind"] == "opaque"


def extension(code, *payload):
    return msgpack.ExtType(code, msgpack.packb(payload if len(payload) > 1 else payload[0]))


@pytest.mark.parametrize(
    "data",
    [
        b"\x82\xa1a\x01\xa1a\x02",
        b"\xdf\xff\xff\xff\xff",
        b"\x81\xa1a\xc6\xff\xff\xff\xff",
        msgpack.packb({"a": extension(1, [1 << 40], "float32", b"1234")}),
        msgpack.packb({"a": extension(4, extension(1, [1 << 40, 0], "float32", b""))}),
    ],
)
def test_claims_that_the_file_cannot_hold(tmp_path, data):
    with pytest.raises(DamageError):
        pt.open(written(tmp_path, data))


def test_depth_has_a_limit(tmp_path):
    with pytest.raises(FormatError, match="depth"):
        pt.open(written(tmp_path, b"\x81\xa1a" * 5000 + b"\x01"))
