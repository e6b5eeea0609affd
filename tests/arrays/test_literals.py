import json
from math import inf, nan

import numpy as np
import pytest
import tensorstore as ts
import zarr
from hypothesis import given, strategies as st

from ptreecli.arrays.const import CONST_TAGS, Const
from ptreecli.arrays.dtypes import BY_TAG, ELEMENT_TYPES
from ptreecli.arrays.literals import fill_bytes, parse_literal, zero_fill
from ptreecli.errors import FormatError, UsageError

IN_TENSORSTORE = [element for element in ELEMENT_TYPES if hasattr(ts, element.name)]


@pytest.mark.parametrize(
    ("text", "default", "tag", "value"),
    [
        ("42:i32", None, "i32", 42),
        ("42:i32", "f32", "i32", 42),
        (" 42 : int32 ", None, "i32", 42),
        ("42", "f32", "f32", 42),
        ("42", None, "weakint", 42),
        ("1e3:i16", None, "i16", 1000),
        ("0.1", None, "f64", 0.1),
        ("0.1:bf16", None, "bf16", 0.1),
        ("-0:f32", None, "f32", -0.0),
        ("True", None, "bool", True),
        ("0", "bool", "bool", False),
        ("-inf:f16", None, "f16", -inf),
        ("NaN", "fp8e4m3", "fp8e4m3", nan),
        ("65519:f16", None, "f16", 65519),
        ("18446744073709551615:u64", None, "u64", 2**64 - 1),
        ("9007199254740993.0:i64", None, "i64", 2**53 + 1),
    ],
)
def test_literals(text, default, tag, value):
    assert parse_literal(text, BY_TAG.get(default)) == Const.of_scalar(tag, value)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *[(text, "range is") for text in ("300:u8", "-1:u64", "2:bool", "nan:i8", "inf:i8")],
        *[(text, "range is") for text in ("1e999999999:i64", str(2**63), "9" * 5000)],
        *[(text, "largest") for text in ("1e6:f16", "65520:f16", "500:fp8e4m3", "1e400")],
        *[(text, "fraction") for text in ("7.9:i32", "1e-999999999:i32")],
        *[(text, "to zero") for text in ("1e-10:f16", "1e-400")],
        ("inf:fp8e4m3", "no infinity"),
        ("true:i32", "not a number"),
        *[(text, "not a literal") for text in ("", ":i32", "abc", "1,5", "snan", "0x10", "1e")],
        *[(text, "unsupported dtype") for text in ("1:", "1:i33", "1:i32:i32")],
        ("1:c64", "no constants"),
        ("1:f32×4", "not a scalar"),
    ],
    ids=lambda text: text[:24],
)
def test_refused_literals(text, reason):
    with pytest.raises(UsageError, match=reason):
        parse_literal(text, None)


@given(st.floats(), st.integers(-(2**63), 2**63 - 1))
def test_repr_digits_parse_back(real, integer):
    assert parse_literal(f"{real!r}:f64", None) == Const.float("f64", real)
    assert parse_literal(f"{integer}:i64", None) == Const.int("i64", integer)


@given(st.text("0123456789+-.einfa", max_size=6), st.sampled_from(CONST_TAGS))
def test_any_text_parses_or_is_refused(value, tag):
    try:
        assert parse_literal(f"{value}:{tag}", None).dtype.tag == tag
    except UsageError as error:
        assert value in error.message


@pytest.mark.parametrize(
    ("tag", "fill", "data"),
    [
        ("f32", None, "00000000"),
        ("f32", "0x7fc00001", "0100c07f"),
        ("f32", "NaN", "0000c07f"),
        ("bf16", "-Infinity", "80ff"),
        ("f16", "Infinity", "007c"),
        ("bool", True, "01"),
        ("i16", -2.0, "feff"),
        ("i16", "3", "0300"),
        ("u4", 15, "0f"),
        ("fp6e2m3", 1.5, "0c"),
        ("fp8e8m0", 0, "00"),
        ("c64", [1, "NaN"], "0000803f0000c07f"),
        ("c64", 1, "0000803f00000000"),
    ],
)
def test_fill_values(tag, fill, data):
    assert fill_bytes(BY_TAG[tag], fill).hex() == data


@pytest.mark.parametrize(
    ("tag", "fill"),
    [
        *[("f32", fill) for fill in ("", "zero", "0x", "0x100000000", [0, 0], {}, 10**400, "é")],
        *[("u8", fill) for fill in (256, -1, 0.5, "NaN", inf, "Aw==")],
        *[("c64", fill) for fill in ([], [1, 2, 3], [[1], 2], [None, 0])],
        ("bool", 2),
        ("fp4e2m1", "AAAA"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_garbage_fill_values(tag, fill):
    with pytest.raises(FormatError, match="not a fill value"):
        fill_bytes(BY_TAG[tag], fill)


@pytest.mark.parametrize("element", IN_TENSORSTORE, ids=str)
@pytest.mark.parametrize(("driver", "file"), [("zarr", ".zarray"), ("zarr3", "zarr.json")])
def test_fill_values_that_tensorstore_writes(element, driver, file):
    for value in [None, 1, -1, *([1.5, nan, -inf] if element.kind == "float" else [])]:
        store = ts.open(
            {"driver": driver, "kvstore": "memory://"},
            create=True,
            dtype=ts.dtype(element.name),
            shape=[1],
            fill_value=None if value is None else np.array(value).astype(element.numpy),
        ).result()
        fill = json.loads(store.kvstore[file])["fill_value"]
        ours = np.frombuffer(fill_bytes(element, fill), element.numpy)
        assert repr(ours.item()) == repr(store.read().result().item())


@pytest.mark.parametrize("element", ELEMENT_TYPES, ids=str)
def test_zero_fill_is_zero_bytes_for_every_reader(element, tmp_path):
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [1],
        "data_type": element.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1]}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        "fill_value": zero_fill(element),
    }
    (tmp_path / "zarr.json").write_text(json.dumps(metadata))
    assert fill_bytes(element, zero_fill(element)) == bytes(element.size)
    if element in IN_TENSORSTORE:
        store = ts.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}/"}).result()
        assert store.read().result().tobytes() == bytes(element.size)
    if element.in_numpy:
        assert zarr.open_array(tmp_path, mode="r")[:].tobytes() == bytes(element.size)
