"""Holds compiled kernels to their numpy references."""

import os

import numpy as np
import pytest

from ptreecli import kernels


def on_each(compute):
    """What `compute()` gives with numpy, and a list of what it gives on each instruction set."""
    if kernels.CHOICES == ("numpy",):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the kernels are not built")
    before, results = kernels.in_use, []
    try:
        for choice in kernels.CHOICES:
            kernels.use(choice)
            with np.errstate(all="ignore"):
                results.append(compute())
    finally:
        kernels.use(before)
    return results[0], results[1:]


def assert_same_bits(found, expected):
    """Any NaN stands for any other, as numpy's own differ between machines."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    word = f"u{found.itemsize}"
    with np.errstate(all="ignore"):
        compared = (found == found) | (expected == expected)
    np.testing.assert_array_equal(found.view(word)[compared], expected.view(word)[compared])
