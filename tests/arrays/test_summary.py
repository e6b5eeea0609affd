import bisect
import math
import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays

from ptreecli.arrays.const import Const
from ptreecli.arrays.dtypes import BY_TAG, ELEMENT_TYPES, element_type
from ptreecli.arrays.summary import Summary, summarise, summarise_rows
from tests.support import normal, random_array


def summary_of(*blocks):
    return summarise(blocks, element_type(blocks[0].dtype), sum(block.size for block in blocks))


def check(array, summary):
    """Against Python's exact arithmetic."""
    with np.errstate(all="ignore"):
        is_float = element_type(array.dtype).kind == "float"
        values = (array.astype(float) if is_float else array).tolist()
    finite, found = [value for value in values if math.isfinite(value)], summary.to_json()
    counts = values.count(0), sum(map(math.isnan, values)), sum(map(math.isinf, values))
    assert (found["zeros"], found["nan"], found["inf"]) == counts
    if not finite:
        assert [found[name] for name in ("min", "max", "mean", "std")] == [None] * 4
        return
    assert (found["min"], found["max"]) == (min(finite), max(finite))
    spread = statistics.pstdev(finite)
    assert found["std"] == pytest.approx(spread, rel=1e-11, abs=1e-322)
    assert found["mean"] == pytest.approx(statistics.mean(finite), rel=1e-15, abs=spread * 1e-13)
    edges, counts = found["histogram"]["edges"], found["histogram"]["counts"]
    bins = [bisect.bisect_right(edges, value) - 1 for value in finite]
    assert counts == [bins.count(n) for n in range(len(edges) - 1)]
    assert sum(counts) == len(finite) and len(counts) <= 16 and counts[0] and counts[-1]


@settings(max_examples=250)
@given(st.data(), st.sampled_from(["f2", "f4", "f8", "i1", "i4", "i8", "u8", "?"]))
def test_any_values_in_any_blocks(data, dtype):
    array = data.draw(arrays(dtype, st.integers(0, 30)))
    cut = data.draw(st.integers(0, len(array)))
    merged = summary_of(array[cut:]).merge(summary_of(array[:cut]))
    check(array, merged)
    assert merged.histogram == summary_of(array).histogram


@pytest.mark.parametrize("element", [e for e in ELEMENT_TYPES if e.kind != "complex"], ids=str)
def test_random_bits_of_every_type(element):
    # Enough of the narrow types to have their bit patterns counted.
    array = random_array((66_000 if element.size == 2 else 601,), element)
    check(array, summary_of(array[:101], array[101:]))


def test_complex_values_count_by_their_size():
    found = summary_of(np.array([3 + 4j, 0, 1j, complex("nan")], np.complex64)).to_json()
    assert [found[name] for name in ("min", "max", "mean", "zeros", "nan")] == [0, 5, 2, 1, 1]


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e6), ("f8", 1e14), ("i8", 2**62)])
def test_a_large_offset_does_not_swamp_the_spread(dtype, offset):
    array = (normal((3000,)) * 8).astype(dtype) + offset
    check(array, summary_of(*np.split(array, 3)))


def test_a_sampled_histogram_keeps_its_total_and_its_outliers():
    array = np.ones(200_000, np.float32)
    array[1], array[2] = -7, 8
    histogram = summary_of(array).histogram
    assert histogram.sampled and histogram.counts == (1, *[0] * 7, 199_998, *[0] * 6, 1)


def test_large_counts_stay_exact():
    summary = summary_of(np.array([1, 1, 1, 256], BY_TAG["bf16"].numpy))
    deviation = summary.deviation
    for _ in range(60):
        summary = summary.merge(summary)
    assert (summary.finite, summary.total) == (2**62, Fraction(259 * 2**60))
    assert (summary.mean, summary.deviation) == (Const.float("f64", 64.75), deviation)


def test_nothing_is_the_identity_and_has_invalid_figures():
    empty, some = Summary.empty(BY_TAG["fp8e4m3"]), summary_of(random_array((9,), "fp8e4m3"))
    assert empty.merge(some) == some == some.merge(empty)
    assert (empty.minimum, empty.mean) == (Const.invalid("fp8e4m3"), Const.invalid("f64"))


@given(
    arrays(st.sampled_from(["f2", "f4", "f8", "c8", "?", "i1", "i8", "u8"]), (4, 5)),
)
def test_rows_are_summarised_together_as_they_are_alone(rows):
    element = element_type(rows.dtype)
    assert summarise_rows(rows, element) == [summarise([row], element, 5) for row in rows]
