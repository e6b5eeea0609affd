"""Every kernel gives what numpy gives, on each instruction set of this machine."""

import itertools
import struct
import threading

import google_crc32c
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from ptreecli import kernels
from ptreecli.arrays.casting import cast_into, count_lost
from ptreecli.arrays.dtypes import element_type
from ptreecli.arrays.summary import summarise
from ptreecli.editing.arithmetic import formulas
from ptreecli.lazy.codecs import as_stored, checksums_of, crc32c, read_run
from ptreecli.lazy.elementwise import Identity
from ptreecli.ops.diff.distance import measure, measure_fused
from ptreecli.storage.store import InMemory
from tests.kernels.reference import assert_same_bits, on_each

BF16 = ml_dtypes.bfloat16
TYPES = [BF16, np.float16, np.float32]
# Each tail of an unrolled loop over vectors, alone and after a tile.
LENGTHS = [*range(1, 140), *range(505, 530)]


def placed(values, offset):
    """A copy that starts `offset` bytes into its memory, and ends where that does."""
    moved = np.empty(offset + values.nbytes, np.uint8)[offset:].view(values.dtype)
    moved[...] = values
    return moved


def every_value(dtype):
    """Of float32: each value of the two others, the ties between them, and their neighbours."""
    patterns = np.arange(1 << 16, dtype="u2")
    if dtype != np.float32:
        return patterns.view(dtype)
    halves = [(BF16, 0x8000), (np.float16, 0x1000)]
    exact = [
        patterns.view(t).astype("f4").view("u4") + np.uint32(x) for t, h in halves for x in (0, h)
    ]
    exact.append((np.arange(2048, dtype="f4") * 2.0**-25).view("u4"))
    return np.concatenate([x + np.uint32(step) for x in exact for step in (0, 1, 2**32 - 1)]).view(
        "f4"
    )


@st.composite
def blocks(draw, count):
    """Of one length, any types and any alignment: weights, tiny ones, or any bits."""
    random, length = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(1, 1100))
    kind, made = draw(st.sampled_from(["weights", "grid", "subnormal", "special", "bits"])), []
    for dtype in draw(st.lists(st.sampled_from(TYPES), min_size=count, max_size=count)):
        info, values = ml_dtypes.finfo(dtype), random.normal(0, 3, length)
        unit = float(info.smallest_subnormal) if kind == "subnormal" else 1
        values = ((values if kind == "weights" else np.round(values)) * unit).astype(dtype)
        if kind == "special":
            special = [np.nan, np.inf, -np.inf, info.max, info.min, 1]
            values[random.integers(length)] = draw(st.sampled_from(special))
        if kind == "bits":
            values = np.frombuffer(random.bytes(values.nbytes), dtype)
        made.append(placed(values, draw(st.integers(0, 32))))
    return made


def formula_of(name, weights, dtype, size, first=0):
    """With the factors that it takes before the arrays, which are one more than the weights."""
    count = len(weights)
    seeds = [2**64 - 1 - n * 2**62 for n in range(count)]
    drop = formulas.Dropout([0.3, 1, 0.9][:count], [1 / 0.3, 1, 1][:count], seeds, (first + size,))
    thresholds = [np.float64([0, 1, 0.3][:count])[:, None]]
    return {
        "mean": (formulas.Mean([1, *map(abs, weights)], dtype), []),
        "weighted": (formulas.Weighted(dtype), [np.float64([0.7, *weights])[:, None]]),
        "task": (formulas.TaskArithmetic(weights, dtype), []),
        "dare": (formulas.TaskArithmetic(weights, dtype, drop), []),
        "ties": (formulas.Ties(weights, "float32"), thresholds),
        "dare-ties": (formulas.Ties(weights, "float32", False, 0.9, drop), thresholds),
    }[name]


FORMULAS = ["mean", "weighted", "task", "dare", "ties", "dare-ties"]


def by_numpy(formula, inputs, dtype, first=0):
    out, window = np.empty(len(inputs[-1]), dtype), ((first, first + len(inputs[-1])),)
    exact = np.asarray(formula((each.copy() for each in inputs), window))
    cast_into(exact, out)
    return out, count_lost(exact, out) if formula == Identity() else 0


def check(formula, inputs, dtype, first=0, offset=0):
    """A kernel declines exactly if a result is not finite. Returns numpy's results."""

    def compute():
        if kernels.in_use == "numpy":
            return by_numpy(formula, inputs, dtype, first)
        out = placed(np.zeros(len(inputs[-1]), dtype), offset)
        return out, formula.fused(inputs, ((first, first + len(out)),), out)

    (expected, flushed), found = on_each(compute)
    for out, result in found:
        if np.isfinite(expected.astype("f4")).all():
            assert result == flushed
            assert_same_bits(out, expected)
        else:
            assert result is None
    return expected.astype("f4")


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(("source", "target"), [*itertools.permutations(TYPES, 2)])
def test_casts_of_every_value(source, target):
    values = every_value(source)
    fits = np.isfinite(check(Identity(), [values], target))
    assert_same_bits(
        check(Identity(), [values[fits]], target), values[fits].astype(target).astype("f4")
    )
    sizes = np.unique(values[~fits].astype("f4").view("u4") & 0x7FFFFFFF).view("f4")
    for size in [*sizes[:3], np.inf, np.nan]:
        for value, length in itertools.product((size, -size), (1, 16)):
            assert not np.isfinite(
                check(Identity(), [np.full(length, value, source)], target)
            ).any()


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", TYPES[:2])
def test_formulas_on_every_value(name, dtype):
    values = every_value(dtype)
    values = values[np.isfinite(values.astype("f4"))]
    formula, factors = formula_of(name, [0.3, -0.2], "float32", len(values))
    for place in range(3):
        arrays = [np.random.default_rng(n).permutation(values) for n in range(3)]
        arrays[place] = values
        # Where the result overflows, the other inputs step back.
        for stand_in in (np.zeros_like(values), values):
            fits = np.isfinite(by_numpy(formula, factors + arrays, np.float32)[0])
            arrays = [x if x is values else np.where(fits, x, stand_in) for x in arrays]
        assert np.isfinite(check(formula, factors + arrays, np.float32)).all()


@pytest.mark.parametrize("name", ["cast", *FORMULAS])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_length_and_alignment_of_a_tail(name, dtype):
    values = np.random.default_rng(0).normal(0, 1, (3, LENGTHS[-1])).astype(dtype)
    cases = [(n, n % 33) for n in LENGTHS] + [(37, offset) for offset in range(33)]
    if name == "cast":
        cases = itertools.product(LENGTHS[:40], range(33))
    for length, offset in cases:
        arrays = [placed(row[:length], offset) for row in values]
        formula, factors = Identity(), arrays[:1]
        if name != "cast":
            formula, factors = formula_of(name, [0.3, 2], "float32", length)
            factors += arrays
        check(formula, factors, dtype, offset=offset)


@settings(max_examples=400)
@given(
    st.data(),
    st.sampled_from(FORMULAS),
    st.lists(st.sampled_from([1, 0.5, 0.3, -0.7, 3]), min_size=1, max_size=3),
    st.sampled_from([*[("float32", each) for each in TYPES], ("float64", np.float32)]),
    st.sampled_from([0, 5, 2**40]),
)
def test_formulas_on_any_blocks(data, name, weights, dtypes, first):
    arrays = data.draw(blocks(len(weights) + 1))
    formula, factors = formula_of(name, weights, dtypes[0], len(arrays[0]), first)
    check(formula, factors + arrays, dtypes[1], first, data.draw(st.integers(0, 32)))
    check(formulas.Sum(dtypes[0]), arrays[:2], dtypes[1])


def statistic_of(statistic, arrays, shape):
    def sweep(zeros, visit):
        copies = (placed(each, 1) for each in arrays)
        visit(total := zeros.copy(), ((0, len(arrays[0])),), copies)
        return total

    return statistic(sweep, shape)


def check_measures(a, b, keep):
    thresholds = formulas.Thresholds([keep], "float32")
    expected, found = on_each(lambda: statistic_of(thresholds, [a, b], (1,)))
    for each in found:
        assert_same_bits(each, expected)
    expected, found = on_each(lambda: statistic_of(formulas.Arc(0.3), [a, b], (2,)))
    for each in found:
        np.testing.assert_allclose(each, expected, rtol=1e-9)

    expected, found = on_each(lambda: summarise([a], element_type(a.dtype), a.size))
    for each in found:
        assert each._replace(total=0, squares=0) == expected._replace(total=0, squares=0)
        slack = 1e-12 * float(max(-each.low, each.high))
        assert each.figures == pytest.approx(expected.figures, rel=1e-12, abs=max(slack, 0))

    window = ((2, 3), (7, 7 + a.size))
    (expected,), found = (
        measure(a[None], b[None], window, None),
        on_each(lambda: measure_fused(a, b, window))[1],
    )
    sizes = np.abs(np.concatenate([a.astype("f8"), b.astype("f8")]))
    for each in found:
        if each is None:
            assert not ((sizes == 0) | (sizes > 1e-7) & (sizes < 1e15)).all()
            continue
        assert (each[:2], each.non_finite) == (expected[:2], expected.non_finite)
        norms = (expected.sums.first * expected.sums.second) ** 0.5
        relative = expected.largest_relative if expected.largest_relative < 3.4e38 else np.inf
        assert each[2:5] == pytest.approx((expected[2], relative, expected[4]), rel=1e-5)
        assert each.sums[:3] == pytest.approx(expected.sums[:3], rel=1e-5)
        assert each.sums.product == pytest.approx(expected.sums.product, abs=1e-5 * norms)


@settings(max_examples=150)
@given(blocks(2), st.floats(0, 1))
def test_statistics_and_distances_of_any_blocks(arrays, density):
    check_measures(*arrays, max(int(density * len(arrays[0])), 1))


@pytest.mark.parametrize("dtype", TYPES)
def test_statistics_and_distances_of_every_value_and_tail(dtype):
    values = every_value(dtype)[: 1 << 18]
    values = np.concatenate([values, values[:9]])
    sizes = np.abs(values.astype("f4"))
    for chosen in (values, values[np.isfinite(sizes)], values[sizes < 1e15]):
        check_measures(chosen, np.roll(chosen, 1), len(chosen) // 3)
    a, b = np.random.default_rng(0).normal(0, 1, (2, LENGTHS[-1])).astype(dtype)
    for length in LENGTHS:
        changed = np.concatenate([a[: length - 1], b[:1]])
        check_measures(placed(a[:length], length % 33), placed(changed, length % 31), 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_patterns_are_counted_at_every_tail(dtype):
    values = np.random.default_rng(0).integers(0, 200, 65_560).astype(dtype)
    for length in range(65_537, len(values)):
        block = placed(values[:length], length % 8)
        expected, found = on_each(lambda x=block: summarise([x], element_type(dtype), x.size))
        assert all(each == expected for each in found)


def test_checksums_of_every_length_and_alignment():
    data = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    for length in [*range(40), *range(4090, 4125), len(data)]:
        for offset in range(8):
            view = placed(data[:length], offset).data
            _, found = on_each(lambda view=view: crc32c(view, 0xFEDCBA98))
            assert set(found) == {google_crc32c.extend(0xFEDCBA98, bytes(view))}
    assert crc32c(b"123456789") == 0xE3069283


@given(st.integers(1, 5000), st.integers(1, 4), st.integers(0, 10**6))
def test_chunks_get_their_checksums_and_any_damage_shows(size, count, place):
    data = np.random.default_rng(size).bytes(size * count)
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    sums = [struct.pack("<I", google_crc32c.value(chunk)) for chunk in chunks]

    def compute():
        view = memoryview(data)
        stored = bytearray().join(as_stored(view, size, checksums_of(view, size)))
        assert stored == b"".join(map(bytes.__add__, chunks, sums))
        file, read = InMemory(stored, "file"), memoryview(bytearray(len(data)))
        assert read_run(file, 0, b"".join(sums), read) and read == data
        assert not read_run(file, 0, b"".join(sums[:-1]) + bytes(4), read)
        stored[place % len(stored)] ^= 1
        assert not read_run(file, 0, b"".join(sums), read)

    on_each(compute)


def test_other_arrays_are_left_to_numpy_and_other_sizes_are_errors():
    values, out = np.ones(8, "f4"), np.zeros(8, "f2")

    def compute():
        for other in (
            values.astype(">f4"),
            values.astype("f8"),
            np.ones(16, "f4")[::2],
            b"12345678",
        ):
            assert kernels.run("cast", out, other) is None
        assert kernels.run("cast", np.frombuffer(bytes(16), "f2"), values) is None
        assert kernels.run("weighted_sum", out, 0, np.ones(99), 1, *[values] * 99) is None
        if kernels.in_use != "numpy":
            with pytest.raises(ValueError, match="do not fit"):
                kernels.run("cast", out, values[1:])

    on_each(compute)
    assert not out.any()


def test_a_kernel_lets_other_threads_run():
    """The other thread can see the array half written only if the GIL is free meanwhile."""
    values = np.ones(1 << 22, "f4")

    def is_seen_half_written():
        out = np.zeros(values.shape, "f2")
        ends, seen = out.view("u2").data[:: out.size - 1], set()
        thread = threading.Thread(target=kernels.run, args=("cast", out, values))
        thread.start()
        while thread.is_alive():
            seen.add(tuple(ends.tolist()))
        return (0x3C00, 0) in seen

    assert all(
        on_each(
            lambda: kernels.in_use != "numpy" and any(is_seen_half_written() for _ in range(500))
        )[1]
    )
