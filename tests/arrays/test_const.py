import itertools
import math
import operator
import pickle
import struct
import subprocess
import sys
from math import inf, nan

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli.arrays.const import CONST_TAGS, Const, ConstType
from ptreecli.arrays.dtypes import BY_TAG, ELEMENT_TYPES

STORED = [BY_TAG[tag] for tag in CONST_TAGS if tag != "weakint"]
FLOATS = [element.tag for element in STORED if element.kind == "float"]
LARGEST_U64 = Const.int("u64", 2**64 - 1)


def bits(value):
    return struct.pack(">d", value).hex()


def f32(value):
    return Const.float("f32", value)


@pytest.mark.parametrize(
    ("const", "text"),
    [
        (Const.bool(True), "true:bool"),
        (Const.int("i32", 42), "42:i32"),
        (Const.int64("weakint", 7), "7:weakint"),
        (Const.int("u8", 300), "300:u8"),
        (LARGEST_U64, "18446744073709551615:u64"),
        (Const.invalid(), "Invalid:weakint"),
        (Const.invalid("f32×4"), "Invalid:f32×4"),
        (Const.of_scalar("f32", True), "1:f32"),
        (Const.of_scalar("bool", 0), "false:bool"),
        (Const.of_scalar("bool", -0.0), "false:bool"),
        (Const.of_scalar("bool", 2), "true:bool"),
        (Const.of_scalar("bool", nan), "true:bool"),
        (Const.of_scalar("i32", 7.9), "7:i32"),
        (Const.of_scalar("i32", -7.9), "-7:i32"),
        (Const.of_scalar("i32", True), "1:i32"),
        (Const.of_scalar("i32", 3e10), "30000000000:i32"),
        (Const.of_scalar("f32×4", 1), "1:f32×4"),
        (Const.of_scalar("f32×0", 1), "1:f32×0"),
        (Const.of_view("f32", Const.INVALID), "Invalid:f32"),
        (Const.of_view("i32", 2.5), "2:i32"),
        (Const.of_view("f64", LARGEST_U64.view), "-1:f64"),
        (f32(3.14), "3.14:f32"),
        (f32(-0.0), "-0:f32"),
        (f32(1e5), "100000:f32"),
        (f32(1e6), "1e+06:f32"),
        (f32(1e-5), "1e-05:f32"),
        (f32(inf), "inf:f32"),
        (f32(nan), "nan:f32"),
        (f32(1234567.0), "1.23457e+06:f32"),
    ],
)
def test_printing(const, text):
    assert str(const) == text


def test_payloads_are_not_narrowed():
    assert Const.float("f16", 0.1).view == 0.1
    assert f32(1e300).view == 1e300
    assert Const.of_scalar("f64", 2**53 + 1).view == 2.0**53
    assert (LARGEST_U64.view, LARGEST_U64.item()) == (-1, 2**64 - 1)
    assert Const.invalid().item() is None
    assert Const.of_scalar("f32×4", 1).dtype == ConstType("f32", 4)


@pytest.mark.parametrize("make", [Const.float, Const.of_scalar])
def test_there_is_one_nan(make):
    (odd,) = struct.unpack(">d", bytes.fromhex("fff8000000000123"))
    assert bits(make("f32", odd).view) == "7ff8000000000000"


@pytest.mark.parametrize(
    ("make", "arguments", "reason"),
    [
        *[(Const.int, (t, 1), "not a scalar integer dtype") for t in ("f32", "bool", "i32×4")],
        *[(Const.float, (t, 1.0), "not a scalar float dtype") for t in ("i32", "f32×4")],
        *[(Const.int, ("u64", n), "does not fit") for n in (2**64, -(2**63) - 1)],
        *[(Const.of_scalar, ("i32", x), "does not fit") for x in (nan, inf, 1e19)],
        (Const.of_scalar, ("f64", 10**400), "does not fit"),
        (Const.of_scalar, ("i32", "7"), "not a number"),
        *[(Const.zero, (t,), "no constants") for t in ("c64", "i4", "fp8e8m0")],
        (Const.zero, ("void",), "unsupported dtype"),
        (ConstType, ("f32", -1), "lanes"),
        *[
            (make, (vector,), "not a scalar dtype")
            for make in (Const.zero, Const.one, Const.min_value, Const.max_value)
            for vector in ("f32×4", "bool×4", "i8×0")
        ],
        (Const.emit, (Const.invalid("f32"),), "no bytes"),
        (Const.emit, (Const.int("weakint", 7),), "no width"),
        (Const.of_array, (np.zeros(1),), "shape"),
        (Const.from_bytes, (BY_TAG["f32"], b"abc"), "takes 4 bytes"),
    ],
)
def test_refusals(make, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        make(*arguments)


def test_equality_goes_by_bits():
    assert f32(nan) == f32(-nan)
    assert Const.invalid("f32") == Const.invalid("f32")
    assert len({f32(nan), f32(-nan), Const.invalid("f32"), Const.invalid("f32")}) == 2
    assert f32(0.0) != f32(-0.0)
    assert Const.int("i32", 1) != Const.int("i64", 1)
    assert Const.invalid("f32") != Const.invalid("i32")
    assert Const.bool(True) != Const.int("u8", 1) != 1
    assert f32(0.1) != f32(0.10000000149011612)
    assert f32(0.1).emit() == f32(0.10000000149011612).emit()


@pytest.mark.parametrize(
    "ascending",
    [
        [Const.int("i8", 100), Const.int("u8", 0)],
        [Const.bool(False), Const.bool(True), Const.invalid("bool")],
        [*map(f32, [-0.0, -1, -2, -inf, 0, 1, 2, inf, nan]), Const.invalid("f32")],
        [LARGEST_U64, Const.int("u64", 0)],
        [
            ConstType.of(text)
            for text in [
                *("bool", "weakint", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"),
                *("fp8e4m3", "fp8e4m3fnuz", "fp8e5m2", "fp8e5m2fnuz", "f16", "bf16"),
                *("f32×0", "f32", "f32×4", "f64"),
            ]
        ],
    ],
)
def test_order(ascending):
    assert all(a < b and not b < a for a, b in itertools.combinations(ascending, 2))


@pytest.mark.parametrize(
    ("tag", "lowest", "highest"),
    [
        ("bool", False, True),
        ("weakint", -(2**63), 2**63 - 1),
        *[(f"i{n}", -(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)],
        *[(f"u{n}", 0, 2**n - 1) for n in (8, 16, 32, 64)],
        *[(tag, -inf, inf) for tag in FLOATS],
    ],
)
def test_identities(tag, lowest, highest):
    made = [make(tag) for make in (Const.zero, Const.one, Const.min_value, Const.max_value)]
    kind = type(lowest)
    assert repr([const.item() for const in made]) == repr([kind(0), kind(1), lowest, highest])


def test_invalid_absorbs_arithmetic():
    assert Const.compute("f64", operator.sub, f32(3), f32(1)) == Const.float("f64", 2)
    assert Const.compute("f64", operator.sub, f32(3), Const.invalid()) == Const.invalid("f64")
    assert Const.compute("i8", operator.neg, Const.invalid("f32")) == Const.invalid("i8")


@pytest.mark.parametrize(
    ("tag", "value", "emitted"),
    [
        ("u8", 256, 0),
        ("u8", -1, 255),
        ("i8", 128, -128),
        ("f32", 0.1, 0.10000000149011612),
        ("f16", 0.1, 0.0999755859375),
        ("bf16", 1234, 1232.0),
        ("f16", 65519, 65504.0),
        ("f16", 65520, inf),
        ("f32", 1e300, inf),
        ("bf16", -sys.float_info.max, -inf),
        ("fp8e4m3", 500, 448.0),
        ("fp8e4m3fnuz", 1000, 240.0),
        ("fp8e5m2", 1e6, 57344.0),
        ("fp8e5m2fnuz", 1e6, 57344.0),
        ("fp8e5m2", inf, inf),
        *[(tag, inf, nan) for tag in ("fp8e4m3", "fp8e4m3fnuz", "fp8e5m2fnuz")],
        ("fp8e4m3", -0.0, -0.0),
        ("fp8e4m3fnuz", -0.0, 0.0),
        ("fp8e5m2fnuz", -0.0, 0.0),
        ("f16", 4e-8, 2**-24),
        ("bf16", 1 + 2**-8 + 2**-30, 1.0078125),
    ],
)
def test_emission(tag, value, emitted):
    array = Const.of_scalar(tag, value).to_array()
    assert (array.shape, array.dtype) == ((), BY_TAG[tag].numpy)
    assert repr(array.item()) == repr(emitted)


def test_a_vector_emits_every_lane():
    assert Const.of_scalar("i16×3", 7).to_array().tolist() == [7, 7, 7]


@pytest.mark.parametrize("tag", FLOATS)
@given(value=st.floats(width=32, allow_nan=False) | st.floats(-500, 500, width=16))
def test_rounding_agrees_with_numpy(tag, value):
    dtype = BY_TAG[tag].numpy
    if abs(value) <= float(ml_dtypes.finfo(dtype).max) or math.isinf(value):
        assert Const.float(tag, value).emit() == np.float32(value).astype(dtype).tobytes()


@pytest.mark.parametrize("element", STORED, ids=str)
@given(data=st.binary(min_size=8, max_size=8))
def test_bytes_decode_as_in_numpy(element, data):
    data = data[: element.size]
    array = np.frombuffer(data, element.numpy).reshape(())
    const = Const.from_bytes(element, data)
    assert repr(const.item()) == repr(array.item())
    assert const == Const.of_array(array) == Const.of_array(array[()])
    assert const == Const.of_array(const.to_array()) == pickle.loads(pickle.dumps(const))


def test_arrays_of_the_other_byte_order():
    assert Const.of_array(np.array(258, ">i4")) == Const.int("i32", 258)


def test_other_element_types_have_no_constants():
    others = set(ELEMENT_TYPES) - set(STORED)
    assert {Const.from_bytes(element, bytes(element.size)) for element in others} == {None}


def test_common_constants_need_no_numpy():
    script = """
import sys
from ptreecli.arrays.const import Const
from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.arrays.literals import fill_bytes, parse_literal
for tag in ("bool", "i8", "u64", "f16", "bf16", "f32", "f64"):
    data = parse_literal(f"1:{tag}").emit()
    assert data == fill_bytes(BY_TAG[tag], 1)
    print(Const.from_bytes(BY_TAG[tag], data), end=" ")
print("numpy" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "true:bool 1:i8 1:u64 1:f16 1:bf16 1:f32 1:f64 False\n"
