"""The lazy transpose, reshape, concatenation and slice: their values, reads and memory."""

import itertools
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli.arrays import windows
from ptreecli.editing import arrays as views
from ptreecli.lazy.memory import HeldArray
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.team import Team
from ptreecli.lazy.transposed import TransposedArray
from ptreecli.lazy.views import JoinedArray, ReshapedArray
from ptreecli.units import KiB, MiB
from tests.support import assert_same, random_array

shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)
dtypes = st.sampled_from(["uint8", "bfloat16", "float32", "complex128", "int4", "bool"])


class Watched(HeldArray):
    """Remembers the windows that were read, and pins each row that they touch."""

    def __init__(self, array):
        super().__init__(array)
        self.array, self.windows = array, []

    def fill(self, window, out, scratch):
        self.windows.append(window)
        super().fill(window, out, scratch)

    def pins(self, window, block):
        return [(self, row) for row in range(*window[0])]

    @property
    def passes(self):
        return sum(map(windows.volume, self.windows)) / self.size

    @property
    def only_rises(self):
        edges = [edge for each in self.windows for edge in windows.flat_range(each, self.shape)]
        return edges == sorted(edges)


def swept(leaf, allowance):
    out = np.empty(leaf.shape, leaf.dtype)
    with Scratch(allowance) as scratch:
        for window, block in leaf.blocks(windows.whole(leaf.shape), scratch):
            out[windows.selector(window)] = block
    return out


def check(leaf, wanted, data):
    """Whole, block by block, and any windows in any order into strided memory."""
    leaf = pickle.loads(pickle.dumps(leaf))
    allowance = data.draw(st.sampled_from([256, 1024, MiB]))
    assert_same(leaf.read(), wanted)
    assert_same(swept(leaf, allowance), wanted)
    edges = [st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True) for n in leaf.shape]
    with Scratch(allowance) as scratch:
        for _ in range(3):
            window = tuple(tuple(sorted(data.draw(each))) for each in edges)
            out = np.empty((*windows.extents(window), 2), leaf.dtype)[..., 0]
            leaf.fill(window, out, scratch)
            assert_same(out, wanted[windows.selector(window)])


@given(shapes, dtypes, st.data())
def test_transposes_equal_numpys(shape, dtype, data):
    array, axes = random_array(shape, dtype), data.draw(st.permutations(range(len(shape))))
    check(TransposedArray(HeldArray(array), axes), array.transpose(axes), data)


@given(st.lists(st.sampled_from([1, 2, 2, 3, 5]), max_size=6), dtypes, st.data())
def test_reshapes_equal_numpys(factors, dtype, data):
    def some_shape():
        order = data.draw(st.just(factors) | st.permutations(factors))
        cuts = sorted(data.draw(st.sets(st.integers(0, len(order)))) | {0, len(order)})
        return tuple(math.prod(order[a:b]) for a, b in itertools.pairwise(cuts))

    array, shape = random_array(some_shape(), dtype), some_shape()
    check(ReshapedArray(HeldArray(array), shape), array.reshape(shape), data)


@given(shapes.filter(len), st.lists(st.integers(0, 4), min_size=1).filter(any), st.data())
def test_concatenations_equal_numpys(shape, sizes, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    parts = [
        random_array((*shape[:axis], size, *shape[axis + 1 :]), seed=seed)
        for seed, size in enumerate(sizes)
    ]
    check(JoinedArray([*map(HeldArray, parts)], axis), np.concatenate(parts, axis), data)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1024, 2048), (1, 0)), ((3, 1000, 700), (0, 2, 1)), ((64, 128, 256), (1, 0, 2))],
)
def test_a_large_transpose_reads_its_source_once_in_order_and_within_the_allowance(shape, axes):
    source, allowance = Watched(random_array(shape)), 2 * MiB
    leaf, wanted = TransposedArray(source, axes), source.array.view("u4").transpose(axes)
    tracemalloc.start()
    with Scratch(allowance) as scratch:
        for window, block in leaf.blocks(windows.whole(leaf.shape), scratch):
            assert np.array_equal(block.view("u4"), wanted[windows.selector(window)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert source.passes == 1 and source.only_rises
    assert peak < allowance / 2 < source.nbytes / 4


def test_one_small_or_whole_read_of_a_transpose_spills_nothing(monkeypatch):
    monkeypatch.delattr(Team, "spill")
    source = Watched(random_array((1024, 1024)))
    leaf = TransposedArray(source, (1, 0))
    assert_same(leaf[5:7], source.array.T[5:7])
    assert source.passes == 2 / 1024
    assert_same(leaf.read(), source.array.T)


def test_windows_of_one_matrix_share_a_pin_and_those_of_two_do_not():
    leaf = TransposedArray(HeldArray(np.zeros((2, 256, 256), "f4")), (0, 2, 1))

    def pins(layer, rows):
        return set(leaf.pins(((layer, layer + 1), rows, (0, 256)), 64 * KiB))

    assert pins(0, (0, 8)) & pins(0, (128, 136))
    assert not pins(0, (0, 8)) & pins(1, (0, 8))
    assert not pins(0, (0, 256))


def test_a_stack_pins_only_the_layers_that_a_window_touches():
    layers = [Watched(np.zeros((4, 6))) for _ in range(3)]
    stack = views.stacked(layers, 0)
    assert stack.pins(((1, 2), (2, 4), (0, 6)), MiB) == [(layers[1], 2), (layers[1], 3)]


def test_a_reshape_pins_only_the_rows_that_a_window_touches():
    source = Watched(np.zeros((6, 4, 5)))
    pins = ReshapedArray(source, (3, 40)).pins(((1, 2), (25, 30)), MiB)
    assert pins == [(source, 3)]


@pytest.mark.parametrize("shape", [(-1,), (35, 66), (11, 7, 30), (2, 1155)])
def test_a_reshape_reads_each_element_once_and_in_order(shape):
    source = Watched(random_array((6, 5, 77)))
    assert_same(swept(views.reshaped(source, shape), 4 * KiB), source.array.reshape(shape))
    assert source.passes == 1 and source.only_rises


def test_unstacking_an_inner_axis_takes_one_pass_for_all_layers():
    source = Watched(random_array((256, 24, 16)))
    with Scratch(64 * KiB) as scratch:
        for number, layer in enumerate(views.unstacked(source, 1)):
            for window, block in layer.blocks(windows.whole(layer.shape), scratch):
                assert_same(block, source.array[:, number][windows.selector(window)])
    assert source.passes == 1


def test_key_types_outlive_only_the_edits_that_keep_the_last_axis():
    notes = {"prng_impl": "threefry2x32", "sharding": "data,-,- on data=2", "tie": "other"}
    keys = HeldArray(np.zeros((2, 3, 2), "u4")).annotated(**notes)
    kept = [
        views.stacked([keys, keys], 0),
        views.unstacked(keys, 1)[0],
        views.reshaped(keys, (6, 2)),
        views.split(keys, 2, 0, None)[1],
    ]
    lost = [
        views.stacked([keys, keys], -1),
        views.stacked([keys, HeldArray(keys.read())], 0),
        views.unstacked(keys, 2)[0],
        views.reshaped(keys, (4, 3)),
        views.transposed(keys, (2, 1, 0)),
    ]
    assert [leaf.facts.notes for leaf in kept] == [{"prng_impl": "threefry2x32"}] * len(kept)
    assert [leaf.facts.notes for leaf in lost] == [{}] * len(lost)
