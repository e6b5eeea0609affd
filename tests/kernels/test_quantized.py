"""The kernels for quantised codes, against their references."""

import numpy as np
from hypothesis import given, strategies as st

from ptreecli.quantization import grid
from tests.kernels.reference import assert_same_bits, on_each

shapes = st.tuples(st.integers(1, 3), st.sampled_from([2, 14, 64, 514, 1100]))
groups = st.sampled_from([1, 3, 16, 128, 600, 2000])
seeds = st.integers(0, 99).map(np.random.default_rng)


def assert_all_agree(compute):
    expected, others = on_each(compute)
    for found in others:
        assert_same_bits(found, expected)


@given(shapes, groups, st.sampled_from(grid.ROUNDED), st.booleans(), seeds)
def test_rounding(shape, group, code, has_zeros, random):
    # Multiples of a power of two are full of ties, subnormal codes and values beyond the largest.
    values = (random.integers(-64, 64, shape) * 2.0 ** random.integers(-14, 5, shape)).astype("f4")
    assert_all_agree(lambda: grid.largest(values, group))
    cells = grid.largest(values, group).shape
    scales = random.choice([0.5, 1, 1.7], cells)
    zeros = random.integers(-8, 8, cells) if has_zeros else None
    assert_all_agree(lambda: grid.rounded(values, group, code, scales, zeros))


@given(shapes, groups, st.integers(1, 8), st.booleans(), seeds)
def test_scaling(shape, group, bits, has_zeros, random):
    rows, count = shape[0], shape[1] - 1
    stream = random.integers(0, 256, (rows, -(-count * bits // 8)), np.uint8)
    table = random.normal(size=1 << bits).astype("f4")
    scales, zeros = random.normal(size=(2, rows, -(-count // group)))
    zeros = zeros if has_zeros else None
    assert_all_agree(lambda: grid.scaled(stream, table, count, group, scales, zeros))


@given(st.sampled_from(grid.ROUNDED))
def test_the_value_of_every_code(code):
    stream, table = np.arange(256, dtype=np.uint8), grid.values_of(code)
    assert_all_agree(lambda: grid.scaled(stream, table, 256, 256, np.ones(1)))


@given(shapes, seeds)
def test_sums_of_squares(shape, random):
    first, second = (random.normal(size=(2, *shape)) * 1e30).astype("f4")
    expected, others = on_each(lambda: [grid.squares(first), grid.squares(first, second)])
    np.testing.assert_allclose(expected[0], np.sum(first.astype("f8") ** 2))
    np.testing.assert_allclose(others, [expected] * len(others))
