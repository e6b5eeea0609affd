import itertools
from fractions import Fraction
from math import inf, isfinite, nan

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli.arrays.casting import cast_into, check_cast
from ptreecli.arrays.dtypes import BY_TAG, ELEMENT_TYPES
from ptreecli.arrays.scalars import decode, encode, float_format, integer_range
from ptreecli.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error")

REAL = [element for element in ELEMENT_TYPES if element.kind != "complex"]
# e8m0 is a bare exponent, with rules of its own.
FLOATS = [element for element in REAL if element.kind == "float" and element.tag != "fp8e8m0"]
INTEGERS = [element for element in REAL if element.kind in ("int", "uint")]


def cast(source, tag):
    out = np.empty(source.shape, BY_TAG[tag].numpy)
    return out, cast_into(source, out)


def samples(element):
    """Every value of a type of one byte; the limits and random bits of a wider one."""
    if element.size == 1:
        return np.arange(2 if element.kind == "bool" else 2**element.bits, dtype="u1").view(
            element.numpy
        )
    limits = [nan, inf, -inf, -0.0, 2.0**31, 2.0**63] if element.kind == "float" else [0, -1]
    data = b"".join(encode(element, value) for value in [*limits, 1, 7, 100, 464, 465, 65520])
    return np.frombuffer(data + np.random.default_rng(0).bytes(60 * element.size), element.numpy)


@pytest.mark.parametrize(
    ("source", "values", "target", "expected", "lost"),
    [
        ("f32", [1, 3.4e38, -inf, nan], "bf16", [1.0, inf, -inf, nan], 1),
        ("f64", [1 + 2**-8 + 2**-30], "bf16", [1.0078125], 0),
        ("f64", [1 + 2**-4 + 2**-40, 1e300], "fp8e4m3", [1.125, 448.0], 1),
        ("i64", [2**60 + 2**52 + 1, -(2**60) - 2**52], "bf16", [2.0**60 + 2**53, -(2.0**60)], 0),
        ("f32", [65519, 65520], "f16", [65504.0, inf], 1),
        ("f32", [464, 465, inf, nan], "fp8e4m3", [448.0, 448.0, nan, nan], 2),
        ("f32", [nan, inf, 6.9], "fp4e2m1", [-0.0, 6.0, 6.0], 2),
        ("f32", [4, 0, -1, 3e38], "fp8e8m0", [4.0, nan, nan, 2.0**127], 3),
        ("f32", [-7.9, 127.9, 128, nan, -inf], "i8", [-7, 127, 127, 0, -128], 3),
        ("f64", [2.0**63, -(2.0**63)], "i64", [2**63 - 1, -(2**63)], 1),
        ("i32", [255, 256, -1], "u8", [255, 0, 255], 2),
        ("u4", [7, 8], "i4", [7, -8], 1),
        ("bf16", [0, -0.0, 2, nan], "bool", [False, False, True, True], 0),
        ("c128", [1 + 1e300j], "c64", [complex(1, inf)], 1),
    ],
)
def test_casts(source, values, target, expected, lost):
    out, counted = cast(np.array(values).astype(BY_TAG[source].numpy), target)
    assert (repr(out.tolist()), counted) == (repr(expected), lost)


def test_every_pair_of_types_keeps_one():
    for source, target in itertools.product(ELEMENT_TYPES, repeat=2):
        if source.kind == "complex" and target.kind != "complex":
            with pytest.raises(UsageError, match="imaginary"):
                check_cast(source, target)
            continue
        for shape in [(), (0, 2), (2, 3)]:
            out, lost = cast(np.ones(shape, np.int8).astype(source.numpy), target.tag)
            assert (out.tolist(), lost) == (np.ones(shape).tolist(), 0), (source, target)


@pytest.mark.parametrize("source", REAL, ids=str)
def test_casts_to_floats_round_as_single_elements_do(source):
    array = samples(source)
    for target in FLOATS:
        out, lost = cast(array, target.tag)
        form, expected_lost = float_format(target), 0
        for value, kept in zip(array.tolist(), out.tolist(), strict=True):
            if abs(value) < 2**53 or source.kind == "float":
                expected = decode(target, encode(target, value))
                assert repr(kept) == repr(expected) or not isfinite(value), (value, target)
            if isfinite(value):
                expected_lost += abs(form.round(value)) > form.largest
            else:
                expected_lost += repr(kept) != repr(value)
        assert lost == expected_lost, target


@pytest.mark.parametrize("source", REAL, ids=str)
def test_casts_to_integers_keep_or_count_each_value(source):
    array = samples(source)
    for target in INTEGERS:
        out, lost = cast(array, target.tag)
        fits = [isfinite(value) and int(value) in integer_range(target) for value in array.tolist()]
        assert out[fits].tolist() == [int(value) for value in array[fits].tolist()], target
        assert lost == fits.count(False), target
        assert cast(array[fits], target.tag)[1] == 0


@given(
    st.sampled_from(["bf16", "f32"]),
    st.integers(0, 2**22),
    st.integers(1, 38),
    st.integers(-1, 1),
    st.sampled_from([1, -1]),
)
def test_integers_near_a_tie_round_once(tag, fraction, shift, nudge, sign):
    digits = float_format(BY_TAG[tag]).fraction_bits
    step = 2 ** (shift + 24 - digits)
    value = sign * ((2**digits + fraction % 2**digits) * step + step // 2 + nudge)
    out, _ = cast(np.array(value, np.int64), tag)
    assert out.item() == round(Fraction(value, step)) * step


@pytest.mark.parametrize("target", [e for e in FLOATS if e.bits <= 16], ids=str)
def test_doubles_next_to_every_tie_round_once(target):
    patterns = np.arange(2**target.bits, dtype=f"u{target.size}").view(target.numpy)
    with np.errstate(invalid="ignore"):
        values = np.unique(patterns.astype(np.float64))
    values = values[np.isfinite(values)]
    ties = (values[:-1] + values[1:]) / 2
    for direction, nearest in [(-inf, values[:-1]), (inf, values[1:])]:
        out, lost = cast(np.nextafter(ties, direction), target.tag)
        assert (out.tolist(), lost) == (nearest.tolist(), 0)


def test_large_strided_arrays_of_the_other_byte_order():
    source = np.random.default_rng(0).normal(size=(700, 900)).astype(">f4").T
    source[0, 0] = source[-1, -1] = 1e9
    out = np.zeros((900, 1400), np.float16)
    assert cast_into(source, out[:, ::2]) == 2
    with np.errstate(over="ignore"):
        assert np.array_equal(out[:, ::2], source.astype(np.float16))
    assert not out[:, 1::2].any()


def test_shapes_must_agree():
    with pytest.raises(UsageError, match="shapes differ"):
        cast_into(np.zeros(1), np.zeros(3))
