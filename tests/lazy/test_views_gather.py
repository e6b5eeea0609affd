"""Strided reads, on which every stored array and the transpose rest."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli.arrays import windows
from ptreecli.lazy import raw


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 40)), max_size=4), st.data())
def test_any_strides_gap_and_block_give_numpys_window(axes, data):
    shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
    stored = np.arange(1000, dtype=np.uint16)
    array = np.ndarray(shape, stored.dtype, stored, strides=[2 * stride for stride in strides])
    edges = [st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True) for n in shape]
    window = tuple(tuple(sorted(data.draw(each))) for each in edges)

    def read_into(offset, buffer):
        buffer[:] = stored.tobytes()[offset : offset + len(buffer)]

    for gap in (0, 8, 30, 1000):
        for block in (16, 50, 4096):
            out = np.zeros(windows.extents(window), stored.dtype)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(raw, "GAP_WORTH_READING", gap)
                raw.gather(read_into, strides, window, out, block)
            assert np.array_equal(out, array[windows.selector(window)])
