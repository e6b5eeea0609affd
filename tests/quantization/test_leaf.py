"""Every scheme that is written, there and back."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.quantization.leaf import Quantized, quantize
from ptreecli.quantization.scaled import E8M0, F32, FP8, I8, Mxfp4, Nvfp4, Packed, Scaled

BF16, U4 = BY_TAG["bf16"], BY_TAG["u4"]
ERRORS = {
    Scaled(FP8, BF16): 0.04,
    Scaled(FP8, F32, (0, 0)): 0.04,
    Scaled(FP8, F32, (16, 24)): 0.04,
    Scaled(FP8, E8M0, (1, 32)): 0.04,
    Scaled(I8, BF16): 0.012,
    Packed(U4, BF16, (1, 32)): 0.13,
    Packed(U4, BF16, (1, 32), has_zero=True): 0.11,
    Packed(BY_TAG["u8"], F32, has_zero=True): 0.01,
    Mxfp4(): 0.15,
    Nvfp4(): 0.12,
    Nvfp4(divides=False): 0.12,
}


def quantized(values, scheme):
    given = scheme.overall(np.abs(values).max().reshape(1))
    return quantize(as_leaf(values), scheme, "w", {n: as_leaf(x) for n, x in given.items()})


@given(
    st.sampled_from(list(ERRORS)),
    st.sampled_from([(8, 64), (40, 96), (3, 24, 64)]),
    st.sampled_from([1e-6, 1.0, 1e6]),
    st.sampled_from([256, 20_000, 300_000]),
    st.data(),
)
def test_any_window_in_any_memory_is_the_same_and_near(scheme, shape, size, allowance, data):
    values = (np.random.default_rng(0).normal(size=shape) * size).astype("f4")
    values[..., 1, :] = 0
    leaf = quantized(values, scheme)
    stored = {name: as_leaf(part.read()) for name, part in leaf.parts.items()}
    whole = Quantized(scheme, stored, shape).read()
    assert np.linalg.norm(whole - values) < ERRORS[scheme] * np.linalg.norm(values)
    assert not whole[..., 1, :].any()
    for each, wanted in [(leaf, whole), *[(leaf.parts[n], stored[n].read()) for n in stored]]:
        starts = [data.draw(st.integers(0, n - 1)) for n in each.shape]
        window = tuple(
            [(a, data.draw(st.integers(a + 1, n))) for a, n in zip(starts, each.shape, strict=True)]
        )
        found = each.block(window, Scratch(allowance))
        assert found.tobytes() == wanted[tuple([slice(*span) for span in window])].tobytes()


@pytest.mark.parametrize("name", ["out.safetensors", "out.zarr"])
def test_each_weight_is_read_once_for_its_codes_and_scales(tmp_path, monkeypatch, name):
    weight, counts = as_leaf(np.ones((256, 512), "f4")), []
    fill = type(weight).fill
    monkeypatch.setattr(
        type(weight), "fill", lambda *given: (counts.append(given[2].size), fill(*given))
    )
    pt.save(tmp_path / name, quantize(weight, Mxfp4(), "w").parts, max_memory="1MiB")
    assert sum(counts) == weight.size
