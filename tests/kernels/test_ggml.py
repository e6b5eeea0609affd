import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli.errors import UsageError
from ptreecli.formats.gguf.blocks import BY_NAME
from ptreecli.formats.gguf.scheme import Blocks
from tests.kernels.reference import on_each

ERRORS = {"Q8_0": 0.006, "Q4_0": 0.09, "Q5_0": 0.045, "Q5_1": 0.04}
ERRORS |= {"Q4_K": 0.072, "Q5_K": 0.036, "Q6_K": 0.018}


@st.composite
def weights(draw):
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    values = random.standard_t(draw(st.sampled_from([3, 50])), (draw(st.integers(1, 5)), 256))
    values += draw(st.sampled_from([0, 0, 5, -5]))
    values[0, : draw(st.sampled_from([0, 32, 100, 256]))] = draw(st.sampled_from([0, 1, -1]))
    values *= draw(st.sampled_from([1e-40, 1e-12, 1e-5, 0.02, 1, 100]))
    return values.astype(draw(st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16])))


@pytest.mark.parametrize("name", ERRORS)
@given(values=weights())
def test_the_kernel_gives_the_blocks_of_numpy_and_their_true_error(name, values):
    scheme = Blocks(BY_NAME[name])
    wanted, others = on_each(lambda: scheme.encode_measured(values, {}))
    for parts, error, norm in [wanted, *others]:
        np.testing.assert_array_equal(parts["codes"], wanted[0]["codes"])
        exact = values.astype("f8")
        decoded = gguf.dequantize(parts["codes"], gguf.GGMLQuantizationType[name])
        sums = np.square(decoded - exact).sum(), np.square(exact).sum()
        assert (error, norm) == pytest.approx(sums, rel=1e-3, abs=1e-9 * norm + 1e-35)


@pytest.mark.parametrize("name", ERRORS)
def test_the_error_on_normal_values(name):
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    _, error, norm = Blocks(BY_NAME[name]).encode_measured(values, {})
    assert (error / norm) ** 0.5 < ERRORS[name]


@pytest.mark.parametrize("name", ERRORS)
def test_values_that_blocks_cannot_hold_are_noticed(name):
    scheme, values = Blocks(BY_NAME[name]), np.ones((1, 256), np.float32)
    for values[0, 7] in np.nan, -np.inf:
        first, others = on_each(lambda: scheme.encode_measured(values, {})[2])
        assert not np.isfinite([first, *others]).any()
    values[0, 7] = 1e12

    def fails():
        with pytest.raises(UsageError, match="too large"):
            scheme.encode_measured(values, {})

    on_each(fails)
